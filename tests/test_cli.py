import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, TINY_SETTINGS, format_flags, run_cli, run_cli_expecting_error

from red.config import resolve
from red.config.commands import format_command
from red.config.experiments import expand_runs, get_run_directory
from red.config.naming import get_resource_path
from red.config.source_list import split_sources
from red.config.yaml_files import read_profile
from red.errors import RedError
from red.files import read_csv, write_csv, write_text
from red.runs.records import get_recorded_data, read_record
from red.training import train


def test_train_and_eval_write_to_one_directory(faces, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("epochs: 5\nlr: 1e-3\nmax-samples: 16\n", "utf-8-sig")
    settings = {name: value for name, value in TINY_SETTINGS.items() if name != "lr"}
    run_cli("train", "--config", tmp_path / "c.yaml", *format_flags(**settings, data=faces, outdir=tmp_path))
    record = read_record(tmp_path, "train")
    assert [record["key"][name] for name in ("epochs", "lr", "max_samples")] == [2, 0.001, 16]
    assert "--epochs 2" in record["command"] and record["hardware"] and record["versions"]["torch"]
    run_cli(
        "eval",
        tmp_path / "best.pt",
        "--data",
        faces,
        "--outdir",
        tmp_path,
        "--sweep",
        8,
        "--eval-pgd-steps",
        2,
    )
    assert "jpeg75" in capsys.readouterr().out
    assert {"none", "jpeg75", "fgsm", "pgd", "worst"} <= set(read_csv(tmp_path / "metrics.csv").attack)
    assert "eps is 8" in run_cli_expecting_error(
        "eval", tmp_path / "best.pt", "--data", faces, "--outdir", tmp_path, "--eps", 4
    )


def test_several_seeds_report_mean_and_standard_deviation(faces, tmp_path, capsys):
    settings = TINY_SETTINGS | {"epochs": 1, "data": faces, "outdir": tmp_path}
    flags = ["--profile", "demo", "--seeds", 1, 2, *format_flags(**settings)]
    run_cli("train", *flags)
    run_cli("eval", "--no-attack", *flags)
    assert "±" in capsys.readouterr().out
    assert (tmp_path / "resnet50-seed2/best.pt").exists()


@pytest.mark.parametrize(
    "command, expected",
    [
        ("train --data nowhere", "nowhere does not exist"),
        ("train --data {tmp}", "Class 'fake' has 0"),
        ("train --data {faces} --epocs 3", "--epochs"),
        ("train --data {faces} --lr -1", "lr cannot be"),
        ("train --data {faces} --adv-train pdg", "pgd"),
        ("train --data {faces} --model resnet5 --outdir {tmp}/out", "did you mean"),
        ("train --profile papr", "Unknown profile"),
        ("train --config {tmp}/typo.yaml", "did you mean 'batch_size'"),
        ("train", "--data"),
        ("train --data {faces} --seed 99999999999999999999", "seed cannot be"),
        ("eval --profile demo --eps 0.03", "write 7.65"),
        ("eval --profile demo --eps 8/255", "so write 8"),
        ("eval --data {faces}", "No checkpoint was named"),
        ("eval bundled:nonesuch --data {faces}", "bundled:detector"),
        ("train --data {faces} --draw-by family", "not a column"),
        ("bench --out {tmp}/typo.yaml", "Name another"),
        ("eval {tmp}/typo.yaml --data {faces}", "is damaged"),
        ("explain missing.pt --data {faces}", "no checkpoint"),
        ("predict {tmp}/fake", "holds no images"),
        ("predict {faces} --out {tmp}/typo.yaml", "not a .csv"),
    ],
)
def test_invalid_input_gives_a_one_line_error(command, expected, faces, tmp_path):
    (tmp_path / "fake").mkdir()
    (tmp_path / "real").symlink_to(faces / "real")
    (tmp_path / "typo.yaml").write_text("batchsize: 3")
    assert expected in run_cli_expecting_error(
        *(argument.format(tmp=tmp_path, faces=faces) for argument in command.split())
    )


def test_every_profile_resolves():
    for file in get_resource_path("profiles").glob("*.yaml"):
        assert read_profile(file.stem) and expand_runs(resolve(profile=file.stem))
    assert resolve(ROOT / "config.example.yaml").max_samples == 2000


def test_the_paper_profile_is_table_1():
    assert format_command("train", resolve(profile="paper", data="x")).split()[2:] == [
        *("--no-keep-split", "--data", "x", "--model", "xception,resnet50,vit_b16"),
        *("--normalisation", "imagenet", "--max-samples", "2000", "--no-degrade"),
    ]
    cfg = resolve(profile="paper")
    expected = {"epochs": 10, "batch_size": 32, "lr": 3e-4, "seed": 42, "image_size": 224, "flip": True}
    assert cfg.dump_settings(expected) == expected


def test_sources_are_split_once_and_recorded(faces):
    shutil.copytree(faces, "a,b")
    cfg = resolve(**TINY_SETTINGS | {"epochs": 0}, data="a,b")
    train(cfg, Path("run"))
    shutil.rmtree("a,b")
    assert split_sources(cfg.data) == ["a,b"]
    assert split_sources(get_recorded_data(read_record(Path("run"), "train"))) == [os.path.abspath("a,b")]
    assert split_sources(resolve(data="a,b").data) == ["a", "b"]


def test_default_run_directory_names_match_release_0_2():
    cfg = resolve(data="my/faces", model="resnet18", epochs=3)
    assert get_run_directory(cfg) == Path("runs/faces-resnet18-3epochs-6934d5")


def test_imports_are_lazy_and_change_no_global_state():
    program = """
import sys, red.cli
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["fastcore", "nbdev", "papermill", "IPython", "ipywidgets"]))  # absent
import torch, PIL.Image, matplotlib
def get_global_state():
    return (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.get_rng_state().tolist(),
            PIL.Image.MAX_IMAGE_PIXELS, matplotlib.rcParams["font.size"])
before = get_global_state()
import red
red.models.build, red.attacks.pgd, red.explain.saliency, red.training.train, red.evaluation.evaluate
assert get_global_state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("profile: [demo]", "Unknown profile"),
        ("runs: &all {a: {runs: *all}}", "nested too deeply"),
        ("model: " + "[" * 5000, "nested too deeply"),
        ("lr: 1\nepochs: 2\nlr: 3", "lr is set twice"),
        ("batch-size: 4\nbatch_size: 8", "batch_size is set twice"),
    ],
    ids=range(5),
)
def test_invalid_yaml_gives_a_one_line_error(text, expected, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    assert expected in run_cli_expecting_error("train", "--config", tmp_path / "c.yaml")


def test_a_users_files_are_never_replaced(checkpoint, faces, tmp_path):
    manifest = f"path,label\n{faces}/real/0000.png,real\n"
    for name in ("groups.csv", "report.pdf", "figures/figure1.png"):
        file = tmp_path / name[:3] / name
        file.parent.mkdir(parents=True)
        file.write_text(manifest)
    groups = tmp_path / "gro/groups.csv"
    assert "Name another" in run_cli_expecting_error("predict", groups, "--out", groups)
    assert "Name another" in run_cli_expecting_error(
        "predict", faces, "--report", tmp_path / "rep/report.pdf"
    )
    assert "same file" in run_cli_expecting_error("predict", faces, "--out", "a.pdf", "--report", "./a.pdf")
    assert "already holds groups.csv" in run_cli_expecting_error(
        "eval", checkpoint, "--data", faces, "--outdir", groups.parent
    )
    for directory in ("rep", "fig"):
        assert "exists" in run_cli_expecting_error(
            "paper", ROOT / "paper/results", "--outdir", tmp_path / directory
        )
    assert {file.read_text() for file in tmp_path.rglob("[!.]*.*") if file.is_file()} == {manifest}


def test_a_locked_file_is_kept_and_reported(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(13, "Access is denied")

    write_text(tmp_path / "a.csv", "old")
    monkeypatch.setattr(Path, "replace", raise_permission_error)
    with pytest.raises(RedError, match="Close it"):
        write_csv(tmp_path / "a.csv", pd.DataFrame({"a": [1]}))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
