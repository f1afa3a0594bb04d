"""Several sources, leave-one-out, L2 attacks, certificates, a defence, and every explanation method."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import TINY_SETTINGS, format_flags, run_cli, run_cli_expecting_error
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack
from torch import nn

from red import attacks, models
from red.config import resolve
from red.data.images import open_image
from red.data.manifest import build_manifest
from red.data.preprocessing import stack
from red.data.synthetic import write_faces
from red.evaluation import adversarial, evaluate
from red.explain import explain
from red.files import read_csv
from red.models.lineage import compute_image_ids
from red.training import train

TRAINING_FLAGS = format_flags(**TINY_SETTINGS | {"epochs": 1})


def write_dataset_tree(root, directories):
    """Write six synthetic faces into each of `directories` below `root`."""
    for index, directory in enumerate(directories):
        seed = index + len(root.name) * 100
        faces = write_faces(root.parent / f"synthetic-{root.name}-{index}", 6, 32, seed)
        shutil.copytree(faces / ("fake" if "fake" in directory else "real"), root / directory)
    return root


@pytest.mark.parametrize(
    "directories, expected",
    [
        (["set/sd/0_real", "set/sd/1_fake", "set/mj/0_real", "set/mj/1_fake"], {"set/sd", "set/mj"}),
        (["train/sd/0_real", "test/sd/1_fake", "test/mj/1_fake"], {"sd", "mj"}),
        (["real", "fake/sd", "fake/mj"], {"sd", "mj"}),
        (["real/a", "real/b", "real/c", "fake/sd/a", "fake/sd/b", "fake/mj/c"], {"sd", "mj"}),
        (["real/a", "real/b", "real/c", "fake/d", "fake/e", "fake/f"], set()),
        (["set/real", "set/fake"], set()),
    ],
)
def test_sources_are_inferred_from_the_directory_layout(tmp_path, directories, expected):
    manifest = build_manifest(resolve(data=write_dataset_tree(tmp_path / "data", directories)))
    assert set(manifest.reindex(columns=["source"]).source.dropna()) == expected


def test_several_sources_make_one_run(tmp_path):
    first = write_dataset_tree(tmp_path / "a,1", ["real", "fake"])
    second = write_dataset_tree(tmp_path / "b", ["real", "fake/sd"])
    source_counts = build_manifest(resolve(data=[first, second])).source.value_counts()
    assert source_counts.to_dict() == {"a,1": 12, "b": 6, "sd": 6}
    run_cli("train", "--data", first, "--data", second, *TRAINING_FLAGS, "--outdir", "run")
    run_cli("eval", "run", "--no-attack", "--outdir", "one")
    run_cli("eval", "--data", f"{first},{second}", "run/best.pt", "--no-attack", "--outdir", "two")
    assert read_csv("one/metrics.csv").n[0] == read_csv("two/metrics.csv").n[0] == 4


def test_leave_one_out_never_trains_on_the_excluded_value(tmp_path):
    directories = ["real/a", "real/b", "fake/x/1", "fake/x/2", "fake/y/1", "fake/y/2"]
    data = write_dataset_tree(tmp_path / "data", directories)
    arguments = ["leave-one-out", "--data", data, *TRAINING_FLAGS]
    arguments += ["--no-balance", "--outdir", "run", "--group-by", "none"]
    assert "did you mean" in run_cli_expecting_error(*arguments, "--by", "source", "--values", "xx")
    assert "not a column" in run_cli_expecting_error(*arguments, "--by", "maker")
    for _ in range(2):
        run_cli(*arguments, "--by", "source", "--values", "x,y")
    results = read_csv("run/leave_out_source.csv")
    assert list(results.n) == [12, 12]
    assert results[["auc", "ap"]].notna().all(axis=None)
    manifest = build_manifest(resolve(data=data))
    for excluded, included in [("x", "y"), ("y", "x")]:
        lineage = models.load(next(Path.cwd().glob(f"run/without-{excluded}-*/best.pt"))).metadata["data"]
        excluded_ids = compute_image_ids(manifest.sha[manifest.source == excluded])
        assert not torch.isin(excluded_ids, lineage["seen"]).any()
        assert lineage["generators"] == [included]


def test_l2_attacks_are_exact_and_certificates_are_sound_on_a_linear_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    x = 0.35 + 0.3 * torch.rand(16, 3, 8, 8)
    y = model(x).argmax(1)
    expected = (model(x).diff().abs()[:, 0] / model[1].weight.diff(dim=0).norm()).detach()
    adv, distances = attacks.deepfool(model, x, y)
    assert torch.allclose(distances, expected, rtol=1e-3, atol=1e-4)
    assert (model(adv).argmax(1) != y).all()
    for image, label, distance in zip(x.split(1), y.split(1), expected[:4].tolist()):
        assert attacks.survives(model, image, label, 0.99 * distance, steps=30, norm="l2")
        assert not attacks.survives(model, image, label, 1.01 * distance, steps=30, norm="l2")
    assert (attacks.pgd(model, x, y, 0.1, norm="l2") - x).flatten(1).norm(dim=1).max() <= 0.1 + 1e-6
    predictions, radii = attacks.certify(model, x, 0.2, 5000)
    assert (radii <= expected).all()
    assert (predictions == y)[radii > 0].all()
    assert radii.sum() > 0.8 * expected.sum()


def test_l2_attacks_and_certificates_are_reported(tiny, tmp_path, capsys):
    checkpoint = train(tiny(noise=0.03, epochs=6), tmp_path / "noisy")
    flags = ["--no-attack", "--l2", "0.01,3", "--smoothing", 0.03, "--smoothing-samples", 100]
    run_cli("eval", checkpoint, *flags, "--attack-samples", 8, "--outdir", "out")
    metrics = read_csv("out/metrics.csv").set_index("attack")
    assert list(metrics.eps["l2"]) == [2.55, 765]
    assert metrics.accuracy["l2"].iloc[0] > metrics.accuracy["l2"].iloc[1]
    assert metrics.accuracy["certified"].iloc[1] > 0.5
    assert list(metrics.eps["certified"]) == [0, 2.55]  # 100 samples certify at most 1.5 * 0.03
    output = capsys.readouterr().out
    assert "L2 0.01" in output
    assert "median smallest change" in output


def test_the_jpeg_defence_is_attacked_adaptively(checkpoint, faces):
    undefended = evaluate(checkpoint, faces, attack=False).set_index("attack")
    defended = evaluate(checkpoint, faces, sweep=16, eps=16, jpeg_defence=75).set_index("attack")
    assert defended.accuracy["none"] == undefended.accuracy["jpeg75"]
    assert "behind JPEG 75" in defended.model["none"]
    assert defended.ari["worst"] < 0.5
    assert "zero gradients" not in str(defended.note["worst"])


def test_every_explanation_method_is_measured(checkpoint, faces):
    methods = explain(checkpoint, faces, method="all", explain_samples=2).set_index("method")
    assert {"gradcam", "lime", "shap", "rise", "lrp", "blob"} <= set(methods.index)
    assert (methods.blank[["lime", "shap", "rise", "lrp"]] == 0).all()
    assert methods.seconds["rise"] > 0
    fidelity = explain(checkpoint, faces, explain_samples=2).query("images == 'blend'").set_index("map")
    for name in ("gradcam", "blob", "random"):
        assert methods.ef[name] == pytest.approx(fidelity.ef[name])
    assert methods.ef[["lime", "shap", "rise", "lrp"]].abs().min() > 0


def test_thorough_evaluation_is_no_weaker_than_autoattack(tiny, tmp_path, monkeypatch):
    query_count = 100
    step_count = 20
    monkeypatch.setattr(adversarial, "SQUARE_QUERIES", query_count)
    monkeypatch.setattr(adversarial, "APGD_STEPS", step_count)
    cfg = tiny(adv_train="fast", eps=2, eps_ramp=3, epochs=8, sweep=3, thorough=True)
    checkpoint = train(cfg, tmp_path)
    worst = evaluate(checkpoint, cfg.model_copy(update={"eps": 3}), tmp_path).iloc[-1]
    rows = read_csv(tmp_path / "predictions.csv").query("attack == 'none' and pred == label")
    model = models.load(checkpoint)
    x = stack(list(map(open_image, rows.path)), 32).contiguous()
    y = torch.tensor(rows.label.tolist())
    for attack in (
        APGDAttack(model, n_iter=step_count, eps=3 / 255, device="cpu"),
        SquareAttack(model, n_queries=query_count, eps=3 / 255, device="cpu"),
    ):
        is_robust = model(attack.perturb(x, y)).argmax(1) == y
        x = x[is_robust]
        y = y[is_robust]
    assert 0 < round(worst.accuracy * worst.n) <= len(x) < len(rows)
