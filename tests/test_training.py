"""Training is reproducible, resumable and safe for its files, and its objectives do what they claim."""

import errno
import io
import os
import re
import shutil
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import TINY_SETTINGS, format_flags
from filelock import FileLock
from fork_server import ForkedPython
from PIL import Image

from red import models
from red.config import resolve
from red.config.commands import format_command
from red.config.experiments import expand_runs
from red.data import load
from red.data.synthetic import write_faces
from red.errors import RedError
from red.evaluation import evaluate
from red.explain import explain
from red.files import read_csv
from red.models import checkpoints
from red.training import find_experiment, pipeline, train, train_all
from red.training.trainer import Trainer


def load_weights(checkpoint_path):
    return torch.load(checkpoint_path, weights_only=True)["model_state_dict"]


def are_weights_equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def are_checkpoints_equal(first_path, second_path):
    return are_weights_equal(load_weights(first_path), load_weights(second_path))


def test_killed_run_resumes_to_identical_results(faces, tiny, tmp_path):
    settings = {
        "epochs": 4,
        "max_samples": 24,
        "ema": 0.5,
        "adv_train": "mix",
        "pgd_steps": 1,
        "eval_pgd_steps": 1,
        "eps": 1,
        "eps_ramp": 4,
        "degrade": True,
        "schedule": "cosine",
        "drop_path": 0.1,
    }
    killed = tmp_path / "killed"
    uninterrupted = tmp_path / "uninterrupted"
    flags = format_flags(**TINY_SETTINGS | settings, data=faces, outdir=killed)
    process = ForkedPython(["-m", "red", "train", *flags])
    while not (killed / "history.csv").exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert len(read_csv(killed / "history.csv")) < settings["epochs"]
    train(tiny(**settings), killed)
    train(tiny(**settings), uninterrupted)
    assert (killed / "history.csv").read_text() == (uninterrupted / "history.csv").read_text()
    for name in ("best.pt", "last.pt"):
        assert are_checkpoints_equal(killed / name, uninterrupted / name)


def run_distributed(program, world_size):
    """Run `program` in `world_size` processes with the environment of torchrun; return their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}
    environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    processes = [
        ForkedPython(["-c", program], environment | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        for rank in range(world_size)
    ]
    return [process.wait() for process in processes]


def test_two_processes_match_one_process(faces, tiny, tmp_path):
    settings = {"model": "vit_b16", "lr": 1e-4, "batch_size": 11}  # no batch norm, and uneven shards
    train_flags = format_flags(**TINY_SETTINGS | settings, data=faces, outdir=tmp_path / "two")
    eval_flags = format_flags(
        data=faces, outdir=tmp_path / "eval", sweep=8, eval_pgd_steps=2, eval_batch_size=4, device="cpu"
    )
    train_arguments = ["train", *train_flags]
    eval_arguments = ["eval", str(tmp_path / "two/best.pt"), *eval_flags]
    program = (
        "import torch\n"
        "from red.cli import main\n"
        f"main({train_arguments!r})\n"
        "torch.distributed.barrier()\n"
        f"main({eval_arguments!r})\n"
    )
    assert run_distributed(program, world_size=2) == [0, 0]
    train(tiny(**settings), tmp_path / "one")
    expected = read_csv(tmp_path / "one/history.csv")
    actual = read_csv(tmp_path / "two/history.csv")
    assert (expected.loss - actual.loss).abs().max() < 1e-4
    assert expected.accuracy.equals(actual.accuracy)
    paths_by_attack = read_csv(tmp_path / "eval/predictions.csv").groupby("attack").path
    assert set(paths_by_attack.size()) == set(paths_by_attack.nunique()) == {18}


def test_spawned_workers_do_not_change_weights(tiny, tmp_path):
    settings = {"max_samples": 24, "degrade": True, "shift": 0.1, "blends": 0.5, "lambda_mask": 1}
    start_method = torch.multiprocessing.get_start_method(allow_none=True)
    torch.multiprocessing.set_start_method("forkserver", force=True)  # pickles the dataset, as spawn does
    try:
        for worker_count in (0, 1):
            train(tiny(num_workers=worker_count, **settings), tmp_path / str(worker_count))
    finally:
        torch.multiprocessing.set_start_method(start_method, force=True)
    assert are_checkpoints_equal(tmp_path / "0/last.pt", tmp_path / "1/last.pt")


def test_test_labels_do_not_affect_training(tiny, tmp_path):
    cfg = tiny(max_samples=16)
    manifest = load(cfg)
    flipped = manifest.assign(label=manifest.label.where(manifest.split != "test", 1 - manifest.label))
    train(cfg, tmp_path / "original", manifest)
    train(cfg, tmp_path / "flipped", flipped)
    train(tiny(max_samples=16, seed=1), tmp_path / "reseeded", manifest)
    assert are_checkpoints_equal(tmp_path / "original/best.pt", tmp_path / "flipped/best.pt")
    assert not are_checkpoints_equal(tmp_path / "original/last.pt", tmp_path / "reseeded/last.pt")


def test_run_directory_is_reused_only_for_the_same_run(tiny, faces, tmp_path):
    settings = {"epochs": 1, "max_samples": 8}
    run_directory = tmp_path / "run"
    modification_time = train(tiny(**settings), run_directory).stat().st_mtime_ns
    moved_data = shutil.copytree(faces, tmp_path / "moved")
    reused = train(tiny(data=moved_data, eps=2, num_workers=0, **settings), run_directory)
    assert reused.stat().st_mtime_ns == modification_time
    with pytest.raises(RedError, match="lr is 0.003 there and 0.1 here"):
        train(tiny(lr=0.1, **settings), run_directory)
    (moved_data / "real/0001.png").unlink()
    with pytest.raises(RedError, match="data is"):
        train(tiny(data=moved_data, **settings), run_directory)
    with FileLock(run_directory / ".lock"), pytest.raises(RedError, match="Another run"):
        train(tiny(**settings), run_directory)


def test_later_stage_lists_existing_runs_instead_of_training(tiny, faces):
    with pytest.raises(RedError, match="No finished run matches profile=demo. Existing runs: none"):
        find_experiment(profile="demo")
    assert not Path("runs").exists()
    (best_path,) = train_all(tiny(epochs=0)).values()
    with pytest.raises(RedError, match=re.escape(f"Existing runs: {best_path.parent}.")):
        find_experiment(data=str(faces), lr=0.5)
    assert list(Path("runs").rglob("best.pt")) == [best_path]


def test_later_stage_finds_a_run_trained_from_another_directory(faces, tmp_path, monkeypatch):
    settings = TINY_SETTINGS | {"epochs": 0, "data": str(faces), "outdir": str(tmp_path / "run")}
    (best_path,) = train_all(resolve(**settings)).values()
    monkeypatch.chdir(tmp_path)
    assert [run.checkpoint for run in find_experiment(**settings).runs] == [best_path]
    with pytest.raises(RedError, match="No finished run matches"):
        find_experiment(**settings | {"epochs": 1})


def test_later_stage_without_parameters_or_runs_trains_the_demo(monkeypatch):
    trained_configs = []
    monkeypatch.setattr(pipeline, "train_all", trained_configs.append)
    assert find_experiment().cfg.profile == "demo"
    assert [cfg.profile for cfg in trained_configs] == ["demo"]


def test_full_disk_leaves_the_checkpoint_intact(checkpoint, tmp_path, monkeypatch):
    class FullDiskFile(io.FileIO):
        def write(self, data):
            if self.tell() > 10_000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    path = shutil.copy(checkpoint, tmp_path / "last.pt")
    monkeypatch.setattr(checkpoints, "open", FullDiskFile, raising=False)
    with pytest.raises(RedError, match="No space left"):
        checkpoints.save_checkpoint(path, models.load(checkpoint))
    assert path.read_bytes() == checkpoint.read_bytes()
    assert os.listdir(tmp_path) == ["last.pt"]


def test_loading_a_checkpoint_executes_no_code(tmp_path):
    marker_path = tmp_path / "executed"

    class MakesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    torch.save({"format": 1, "spec": MakesDirectoryOnLoad()}, tmp_path / "model.pt")
    with pytest.raises(RedError, match="not a RED checkpoint"):
        models.load(tmp_path / "model.pt")
    assert not marker_path.exists()


def test_local_weights_load_and_missing_weights_fail_only_their_run(tiny, tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("timm.models._builder.download_cached_file", raise_connection_error)
    pretrained_weights = timm.create_model("resnet10t").state_dict()
    torch.save(pretrained_weights, tmp_path / "resnet10t.pth")
    cfg = tiny(
        model="xception,resnet10t",
        pretrained=True,
        small=False,
        weights=tmp_path,
        freeze=True,
        epochs=1,
        max_samples=16,
        outdir=tmp_path / "run",
    )
    checkpoint_paths = train_all(cfg)
    assert list(checkpoint_paths) == ["resnet10t"]
    assert "--weights" in (tmp_path / "run/xception/failure.txt").read_text()
    frozen_weights = models.load(checkpoint_paths["resnet10t"]).net.state_dict()
    assert are_weights_equal(frozen_weights, pretrained_weights)  # batch norm statistics included


@pytest.mark.parametrize(
    "attack_settings",
    [
        {"adv_train": "fgsm"},
        {"adv_train": "fast"},
        {"adv_train": "pgd", "pgd_steps": 2},
        {"adv_train": "mix", "pgd_steps": 2},
    ],
    ids=lambda settings: settings["adv_train"],
)
def test_adversarial_training_selects_by_pgd_accuracy(attack_settings, tiny, checkpoint, tmp_path):
    cfg = tiny(
        model=checkpoint,
        teacher=checkpoint,
        lr=1e-4,
        max_samples=24,
        lambda_cons=1,
        adv_dropout=0.1,
        eps=1,
        alpha=0.5,
        eval_pgd_steps=2,
        **attack_settings,
    )
    train(cfg, tmp_path)
    history = read_csv(tmp_path / "history.csv")
    assert history.pgd_accuracy[history.best].item() == history.pgd_accuracy.max() > 0.5


def test_collapsed_adversarial_training_stops(tiny, tmp_path):
    def compute_always_real_loss(logits, _):
        return -logits.log_softmax(1)[:, 0].mean()

    cfg = tiny(model="vit_b16", adv_train="fgsm", eval_pgd_steps=1, epochs=30, max_samples=16)
    with pytest.raises(RedError, match="constant prediction"):
        train(cfg, tmp_path, criterion=compute_always_real_loss)
    assert len(read_csv(tmp_path / "history.csv")) < 30


@pytest.fixture(scope="module")
def weak_checkpoint(tiny, tmp_path_factory):
    """A model whose input is too small to show the fakes' periodic artefact."""
    return train(tiny(image_size=16, epochs=1, max_samples=8), tmp_path_factory.mktemp("weak"))


@pytest.mark.parametrize("fusion", ["average", "concat", "attention"])
def test_fusion_outperforms_its_weak_member(fusion, weak_checkpoint, tiny, tmp_path):
    fused = models.load(train(tiny(model=f"{weak_checkpoint}+spectral", fusion=fusion, epochs=6), tmp_path))
    member_auc = models.load(weak_checkpoint).metadata["validation"]["auc"]
    assert len(fused.members) == 2
    assert fused.metadata["validation"]["auc"] > max(0.85, member_auc + 0.1)


def write_two_feature_dataset(directory):
    """Every fake has a faint checkerboard, which an attack can remove; brightness predicts 80% of labels."""
    rng = np.random.default_rng(0)
    checkerboard = 7 * (np.indices((32, 32)).sum(0) % 2 * 2 - 1)[..., None]
    for index in range(240):
        is_fake = index % 2 == 1
        is_bright = is_fake if index % 20 < 16 else not is_fake
        tint = rng.uniform(-15, 15, 3)  # flat images of one colour would be near duplicates
        pixels = (160 if is_bright else 90) + tint + rng.normal(0, 1, (32, 32, 3))
        if is_fake:
            pixels += checkerboard
        class_directory = directory / ("fake" if is_fake else "real")
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.round().astype(np.uint8)).save(class_directory / f"{index}.png")
    return directory


def test_adversarial_training_is_more_robust_than_clean_training(tiny, tmp_path):
    data = write_two_feature_dataset(tmp_path / "data")
    settings_by_name = {"clean": {}, "pgd": {"adv_train": "pgd", "pgd_steps": 2, "lambda_clean": 0}}
    robust_accuracy = {}
    for name, settings in settings_by_name.items():
        cfg = tiny(data=data, epochs=6, alpha=4, sweep=8, **settings)
        metrics = evaluate([train(cfg, tmp_path / name)], cfg, tmp_path / name)
        robust_accuracy[name] = metrics.accuracy[metrics.attack == "worst"].item()
    assert robust_accuracy["pgd"] > max(0.6, robust_accuracy["clean"] + 0.15)


def test_constant_or_diverged_run_logs_a_warning(tiny, tmp_path, capfd):
    train(tiny(model="vit_b16", lr=1, epochs=1), tmp_path)
    assert re.search("Warning: .* (is a constant model|has diverged)", capfd.readouterr().err)


def test_ema_preserves_integer_buffers(tiny):
    model = models.build("spectral", image_size=32)
    model.register_buffer("indices", torch.arange(200))
    trainer = Trainer(model, load(tiny()), tiny(ema=0.9))
    trainer.run_epoch(1)
    assert torch.equal(trainer.eval_model.indices, torch.arange(200))
    assert not torch.equal(trainer.eval_model.head.weight, model.head.weight)


def test_cpu_run_resumes_with_loss_scaling_enabled(tiny, tmp_path, monkeypatch):
    train(tiny(epochs=1, max_samples=8), tmp_path)
    scaler_class = torch.GradScaler
    monkeypatch.setattr(torch, "GradScaler", lambda *args, enabled: scaler_class(*args))  # as on CUDA
    train(tiny(epochs=2, max_samples=8), tmp_path)
    assert models.load(tmp_path / "last.pt").metadata["epoch"] == 2


def test_patch_predictions_localize_the_spliced_region(tiny, tmp_path):
    data = write_faces(tmp_path / "data", 60, 64)
    best_path = train(tiny(data=data, image_size=64, lambda_local=2, blends=0.5, epochs=8), tmp_path / "run")
    fidelity = (
        explain(best_path, tiny(data=data), tmp_path / "run").query("images == 'blend'").set_index("map")
    )
    assert fidelity.ef["local"] > max(0.6, fidelity.ef["blob"])
    assert fidelity.blank["local"] == 0


def parse_recipe_flags(command):
    """Return the flags of `command` with their values, without those that name paths."""
    flags = command.split(" --")[1:]
    return {flag for flag in flags if flag.split()[0] not in ("data", "model", "outdir")}


def test_detector_profile_chains_its_runs_and_matches_the_bundled_checkpoint():
    runs = expand_runs(resolve(profile="detector", outdir="out"))
    names = list(runs)
    for previous_name, name in zip(names, names[1:]):
        assert runs[name].model == [f"out/{previous_name}/best.pt"]
        assert runs[previous_name].validation_only
    last_run = runs[names[-1]]
    assert last_run.calibrate
    assert not last_run.validation_only
    bundled_command = models.load().metadata["provenance"]["command"]
    assert parse_recipe_flags(format_command("train", last_run)) == parse_recipe_flags(bundled_command)
