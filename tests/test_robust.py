"""The robust model as a second opinion, attacks on the verdict, and robustness by family."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import (
    GENERATED_PORTRAIT,
    PORTRAIT,
    TINY_SETTINGS,
    format_flags,
    run_cli,
    run_cli_expecting_error,
)
from PIL import ImageOps

from red import models
from red.data.images import open_image
from red.device.precision import prepare_for_bfloat16
from red.files import read_csv
from red.models.checkpoints import BUNDLED_ROBUST, resolve_checkpoint_path, save_checkpoint
from red.predict import Judge
from red.predict.decision_rule import VETO_REASON
from red.predict.verdict_attack import attack_verdict


@pytest.fixture(scope="module")
def attacked_file(tmp_path_factory):
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("attacked") / "attacked.png"
    attack_verdict(Judge("bundled:detector"), open_image(GENERATED_PORTRAIT), 1).save(file)
    return file


@pytest.fixture(scope="module")
def manifest(faces, tmp_path_factory):
    """The drawn faces, with one large family of fakes and one small."""
    rows = [(path, "real", "studio") for path in sorted((faces / "real").iterdir())]
    rows += [
        (path, "fake", "small" if i < 20 else "large")
        for i, path in enumerate(sorted((faces / "fake").iterdir()))
    ]
    table = pd.DataFrame(rows, columns=["path", "label", "family"])
    file = tmp_path_factory.mktemp("manifest") / "faces.csv"
    table.to_csv(file, index=False)
    return file


def test_an_attacked_file_is_unsure_unless_the_detector_is_asked_alone(attacked_file, capsys):
    rows = []
    for arguments in ([], ["--checkpoint", "bundled:detector"]):
        run_cli("predict", attacked_file, "--json", *arguments)
        rows += json.loads(capsys.readouterr().out)
    assert [(row["verdict"], row["reason"]) for row in rows] == [
        ("unsure", VETO_REASON),
        ("real", ""),
    ]
    assert rows[0]["p_fake"] == rows[1]["p_fake"]


def test_the_veto_only_turns_real_into_unsure(attacked_file):
    judge = Judge()
    pictures = (PORTRAIT, GENERATED_PORTRAIT, attacked_file)
    alone = Judge("bundled:detector").predict(*pictures).verdict
    judge.secondary.rule.objection = -np.inf
    assert judge.predict(*pictures).verdict.tolist() == alone.replace("real", "unsure").tolist()
    assert {"real", "fake"} <= set(alone)


def test_the_report_names_both_models(attacked_file, tmp_path):
    run_cli("predict", attacked_file, "--report", tmp_path / "evidence.html")
    page = (tmp_path / "evidence.html").read_text("utf-8")
    assert all(text in page for text in ("detector.pt", "robust.pt", "altered to fool"))


def test_a_second_opinion_belongs_to_one_detector(checkpoint):
    assert "--beside" in run_cli_expecting_error(
        "predict", PORTRAIT, "--checkpoint", checkpoint, "--robust", BUNDLED_ROBUST
    )
    assert "--beside" in run_cli_expecting_error("predict", PORTRAIT, "--robust", checkpoint)


def test_the_bundled_robust_model_is_small_and_resists():
    assert resolve_checkpoint_path(BUNDLED_ROBUST).stat().st_size < 30e6
    assert Judge().predict(attack_verdict(Judge(), open_image(GENERATED_PORTRAIT), 1)).verdict[0] != "real"


def test_evade_counts_what_predict_says_of_the_saved_files(tmp_path, capfd):
    for name, file in (("real", PORTRAIT), ("fake", GENERATED_PORTRAIT)):
        (tmp_path / "data" / name).mkdir(parents=True)
        # With a border, the example is no near duplicate of a validation image, which evade would skip.
        ImageOps.expand(open_image(file), (120, 0, 0, 90)).save(tmp_path / "data" / name / "face.png")
    arguments = ["evade", "--data", tmp_path / "data", "--sweep", "1", "--outdir", tmp_path / "out"]
    run_cli(*arguments)
    rates = read_csv(tmp_path / "out/evasion.csv").set_index("model")
    assert rates.real.to_dict() == {"detector alone": 1, "with the robust model": 0}
    (saved,) = (tmp_path / "out/forged/detector_alone").glob("*-eps1.png")
    perturbation = np.asarray(open_image(saved), int) - np.asarray(
        open_image(tmp_path / "data/fake/face.png")
    )
    assert np.abs(perturbation).max() == 1 and Judge("bundled:detector").predict(saved).verdict[0] == "real"
    run_cli(*arguments)
    assert "Reusing" in capfd.readouterr().err
    assert "whole numbers" in run_cli_expecting_error("evade", "--data", tmp_path / "data", "--sweep", "0.5")


def test_attacks_are_even_over_families_and_reported_by_family(manifest, tmp_path, capsys):
    model = models.build("spectral", image_size=32)
    save_checkpoint(file := tmp_path / "untrained.pt", model)
    arguments = ["eval", file, "--data", manifest, "--sweep", 8]
    run_cli(*arguments, "--attack-samples", 16, "--outdir", "all")
    assert "by family" in capsys.readouterr().out
    table = read_csv("all/family_attacks.csv").set_index("family")
    assert table.n.to_dict() == {"all": 16, "large": 4, "small": 4, "studio": 8}
    assert table.accuracy["all"] == read_csv("all/metrics.csv").query("attack == 'worst'").accuracy.item()
    run_cli(*arguments, "--only", "family=small,family=studio", "--no-attack", "--outdir", "part")
    assert read_csv("part/metrics.csv").n[0] == 80
    assert "large" in run_cli_expecting_error(*arguments, "--only", "family=lrage")
    assert "COLUMN=VALUE" in run_cli_expecting_error(*arguments, "--only", "small")


def test_a_checkpoint_trains_on_at_another_size(checkpoint, faces):
    settings = TINY_SETTINGS | {"data": faces, "epochs": 1, "resize": 48}
    run_cli("train", *format_flags(**settings | {"model": checkpoint, "outdir": "larger"}))
    assert models.load("larger/best.pt").image_size == 48
    assert "--image-size" in run_cli_expecting_error("train", *format_flags(**settings))
    conflicting = TINY_SETTINGS | {"data": faces, "epochs": 1, "model": checkpoint, "image_size": 48}
    assert "input of 32 pixels" in run_cli_expecting_error("train", *format_flags(**conflicting))


@pytest.mark.parametrize("name", ["resnet10t", "tf_efficientnet_lite0", "test_vit"])
def test_bfloat16_does_not_round_a_perturbation_away_before_the_first_layer(name):
    model = models.build(name, pretrained=False, image_size=32)
    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    exact = first(x := torch.rand(1, 3, 32, 32))
    prepare_for_bfloat16(model, adversarial=True)
    with torch.autocast("cpu"):
        assert torch.equal(first(x), exact)
