"""The user's false-positive rate and base rate, calibration on genuine pictures, and `red adapt`."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import GENERATED_PORTRAIT, run_cli, run_cli_expecting_error
from PIL import Image
from test_calibration import detect_centred_face

from red import models
from red.data.alignment import make_whole_image_face
from red.data.synthetic import draw_face
from red.errors import RedError
from red.evaluation.confidence_intervals import compute_wilson_interval
from red.models.checkpoints import get_model_id
from red.predict import Judge
from red.predict.adaptation import adapt
from red.predict.calibration import save_calibrated_checkpoint
from red.predict.decision_rule import DecisionRule
from red.predict.embedding import embed_faces
from red.predict.reference_set import predict_reference_set, set_false_positive_rate


def draw_faces(count, seed, tint=None):
    rng = np.random.default_rng(seed)
    faces = [draw_face(rng, size=64).resize((128, 128), Image.Resampling.BICUBIC) for _ in range(count)]
    return [Image.blend(face, Image.new("RGB", face.size, tint), 0.5) for face in faces] if tint else faces


def write_pictures(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        image.save(directory / f"{index}.png", compress_level=1)
    return directory


@pytest.fixture
def centred_faces():
    with patch("red.data.alignment.detect_landmarks", detect_centred_face):
        yield


@pytest.fixture(scope="module")
def small_checkpoint(tmp_path_factory):
    """An untrained detector with a reference set of 60 validation and 20 test photographs."""
    torch.manual_seed(0)
    model = models.build("resnet50", small=True, pretrained=False, image_size=32)
    model.metadata["data"] = {"framing": "whole"}
    reference = embed_faces(Judge(model), map(make_whole_image_face, draw_faces(80, seed=0)), 80)
    reference["columns"] |= {
        "kind": ["real"] * 80,
        "source": [f"source {index % 5}" for index in range(80)],
        "split": ["val"] * 60 + ["test"] * 20,
        "is_unseen": [True] * 80,
    }
    model.metadata["reference"] = reference
    path = tmp_path_factory.mktemp("small") / "small.pt"
    rule = DecisionRule(slope=0.5, offset=-1, bands=[{"side": 32, "detail": 0, "low": 0.1, "high": 0.9}])
    save_calibrated_checkpoint(path, model, rule)
    return path


@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_bundled_threshold_gives_the_requested_rate_on_held_out_photographs(rate):
    model = models.load()
    rule = set_false_positive_rate(model, DecisionRule(**model.metadata["calibration"]), rate)
    rows = predict_reference_set(rule, model.metadata["reference"])
    photographs = rows.query("split == 'test' and kind == 'real' and is_unseen")
    measured, lower, upper = compute_wilson_interval(photographs.verdict == "fake")
    assert lower <= rate <= upper
    assert next(line["fake"] for line in rule.card if line["kind"] == "real") == pytest.approx(measured)


def test_bundled_robust_model_was_calibrated_beside_the_bundled_detector():
    assert models.load("bundled:robust").metadata["calibration"]["beside"] == str(get_model_id(models.load()))


def test_base_rate_changes_the_probability_and_not_the_verdict(capsys):
    rows = []
    for flags in ([], ["--base-rate", 0.01, "--false-positive-rate", 0.05]):
        run_cli("predict", GENERATED_PORTRAIT, "--checkpoint", "bundled:detector", "--json", *flags)
        rows += json.loads(capsys.readouterr().out)
    even_odds, rare_odds = (row["p_fake"] / (1 - row["p_fake"]) for row in rows)
    assert rare_odds == pytest.approx(even_odds / 99, rel=1e-3)
    assert [row["verdict"] for row in rows] == ["fake", "fake"]


@pytest.mark.parametrize(
    "flag, value, expected",
    [
        ("--false-positive-rate", 5, "0.01 for 1%"),
        ("--false-positive-rate", 0, "0.01 for 1%"),
        ("--false-positive-rate", "nan", "0.01 for 1%"),
        ("--false-positive-rate", 0.001, "at least 999"),
        ("--base-rate", 1, "0.01 for 1%"),
    ],
)
def test_unsupported_rate_is_an_error(small_checkpoint, flag, value, expected):
    arguments = ["predict", GENERATED_PORTRAIT, "--checkpoint", small_checkpoint, flag, value]
    assert expected in run_cli_expecting_error(*arguments)


def test_false_positive_rate_needs_held_out_photographs(checkpoint):
    with pytest.raises(RedError, match="red calibrate"):
        Judge(checkpoint, false_positive_rate=0.05)


def test_genuine_pictures_set_the_threshold(small_checkpoint, centred_faces, tmp_path):
    genuine = write_pictures(tmp_path / "genuine", draw_faces(19, seed=1))
    arguments = ["calibrate", small_checkpoint, "--genuine", genuine, "--out", "mine.pt"]
    run_cli(*arguments, "--false-positive-rate", 0.2)
    # The threshold lies just above the fourth highest of 19 scores, whose rank is 0.2 × 20.
    assert (Judge("mine.pt").predict(genuine).verdict == "fake").sum() == 3
    assert (Judge("mine.pt", false_positive_rate=0.1).predict(genuine).verdict == "fake").sum() == 1

    content = (tmp_path.cwd() / "mine.pt").read_bytes()
    assert "at least 99" in run_cli_expecting_error(*arguments, "--false-positive-rate", 0.01)
    shutil.copy(genuine / "0.png", genuine / "1.png")
    assert "has 18" in run_cli_expecting_error(*arguments, "--false-positive-rate", 0.05)
    assert "used together" in run_cli_expecting_error(*arguments)
    assert (tmp_path.cwd() / "mine.pt").read_bytes() == content
    assert "genuine" in run_cli_expecting_error(
        "adapt", genuine, "--checkpoint", "mine.pt", "--out", "new.pt"
    )


def test_genuine_archive_is_recognised_whatever_its_name(small_checkpoint, centred_faces, tmp_path):
    genuine = write_pictures(tmp_path / "genuine", draw_faces(9, seed=1))
    archive = tmp_path / "download"
    shutil.move(shutil.make_archive(archive, "zip", genuine), archive)
    run_cli(
        "calibrate", small_checkpoint, "--genuine", archive, "--false-positive-rate", 0.2, "--out", "mine.pt"
    )
    assert len(Judge("mine.pt").rule.genuine_scores) == 9


def test_too_many_pictures_are_refused_before_any_is_scored(small_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("red.predict.adaptation.MAX_PICTURE_COUNT", 2)
    monkeypatch.setattr(Judge, "predict_file", lambda *_: pytest.fail("A picture was scored."))
    pictures = write_pictures(tmp_path / "pictures", draw_faces(3, seed=1))
    error = run_cli_expecting_error("adapt", pictures, "--checkpoint", small_checkpoint, "--out", "new.pt")
    assert "more than 2 pictures" in error


def test_adapting_learns_each_generator_and_forgets_none(small_checkpoint, centred_faces, tmp_path, capsys):
    blue = write_pictures(tmp_path / "blue", draw_faces(15, seed=2, tint="blue"))
    run_cli("adapt", blue, "--checkpoint", small_checkpoint, "--out", "first.pt")
    assert "blue, held out" in capsys.readouterr().out
    table = adapt(draw_faces(15, seed=3, tint="red"), "second.pt", "first.pt", name="red").set_index("images")
    assert table.fake_before["red, held out"] == 0
    assert table.fake_after["red, held out"] > 0.8
    assert table.fake_after["photographs, unseen sources"] <= 0.05

    images = [*draw_faces(3, seed=4, tint="blue"), *draw_faces(3, seed=5, tint="red"), *draw_faces(3, seed=6)]
    before, first, second = (
        Judge(file).predict(images) for file in (small_checkpoint, "first.pt", "second.pt")
    )
    assert not (before.verdict == "fake").any()
    assert (first.verdict == "fake").tolist() == [True] * 3 + [False] * 6
    assert (second.verdict == "fake").tolist() == [True] * 6 + [False] * 3
    assert (second.p_fake >= first.p_fake - 1e-6).all()
    assert "blue, red" in Judge("second.pt").scope
    with pytest.raises(RedError, match="has adapters"):
        models.build("second.pt")
    assert "not a checkpoint that RED wrote" in run_cli_expecting_error(
        "adapt", blue, "--out", blue / "0.png"
    )
