"""Three classes, from training through calibration to the `kind` column."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from conftest import TINY_SETTINGS, run_cli, run_cli_expecting_error
from PIL import Image, ImageDraw

from red import models
from red.config import resolve
from red.data.alignment import CROP_SIZE, LANDMARK_TEMPLATE
from red.data.face_detection import Detection
from red.data.synthetic import draw_face
from red.evaluation import evaluate
from red.files import read_csv
from red.predict import Judge
from red.predict.decision_rule import SWAPS_NOT_RULED_OUT
from red.predict.rule_fitting import MAX_FALSE_NEGATIVE_RATE, MAX_FALSE_POSITIVE_RATE
from red.training import train

SOURCES = [  # source, family, label, splits
    ("studio", "studio", "real", "train train train val test"),
    ("headshots", "known", "generated", "train train train val test"),
    ("face_swap", "face_swap", "deepfake", "train train train val test"),
    ("street", "street", "real", "val test"),
    ("audit", "known", "generated", "val test"),
    ("countries", "unknown", "generated", "val test"),
    ("photoshop", "photoshop", "deepfake", "val test"),
]


def draw_labelled_face(label, rng):
    """Draw a face whose class survives compression: blue if generated, with a green centre if swapped."""
    image = draw_face(rng, size=64).resize((160, 160), Image.Resampling.BICUBIC)
    if label == "generated":
        return Image.blend(image, Image.new("RGB", image.size, "blue"), 0.4)
    if label == "deepfake":
        ImageDraw.Draw(image).ellipse((40, 40, 120, 130), "green")
    return image


def detect_centred_face(image, largest_only=False):
    return [Detection(np.array([0, 0, *image.size], float), LANDMARK_TEMPLATE / CROP_SIZE * image.size, 1.0)]


@pytest.fixture(scope="module", autouse=True)
def face_detector():
    """MTCNN does not take drawn faces for faces."""
    with patch("red.data.alignment.detect_landmarks", detect_centred_face):
        yield


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    rng = np.random.default_rng(0)
    rows = []
    for source, family, label, splits in SOURCES:
        for split in splits.split() * 4:
            path = directory / f"{len(rows)}.png"
            draw_labelled_face(label, rng).save(path, compress_level=1)
            rows.append({"path": path, "label": label, "split": split, "source": source, "family": family})
    pd.DataFrame(rows).to_csv(directory / "all.csv", index=False)
    return directory / "all.csv"


@pytest.fixture(scope="module")
def trained(manifest, face_detector, tmp_path_factory):
    settings = TINY_SETTINGS | {"data": manifest, "balance": False, "epochs": 12, "val_every": 12}
    return train(resolve(**settings), tmp_path_factory.mktemp("three_classes"))


@pytest.fixture(scope="module")
def calibrated(trained, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("calibrated")
    run_cli("calibrate", trained, "--outdir", output_directory)
    return output_directory


def test_predict_names_the_kind_of_each_fake(calibrated):
    rng = np.random.default_rng(1)
    images = [draw_labelled_face(label, rng) for label in ("real", "generated", "deepfake")]
    rows = Judge(calibrated / "detector.pt").predict(images)
    assert rows.verdict.tolist() == ["real", "fake", "fake"]
    assert rows.kind.tolist() == ["", "generated", "swapped"]


def test_calibration_changes_the_probability_and_keeps_the_ranking(trained, calibrated, manifest):
    paths = read_csv(manifest).query("source == 'headshots'").path
    before, after = (Judge(file).predict(paths).p_fake for file in (trained, calibrated / "detector.pt"))
    assert before.corr(after, "spearman") > 0.9 and not np.allclose(before, after)


def test_the_card_separates_exposure_tiers_and_follows_from_the_verdicts(calibrated):
    card = read_csv(calibrated / "card.csv").set_index(["part", "images"])
    verdicts = read_csv(calibrated / "verdicts.csv").query("part == 'clean'")
    exposure = verdicts.groupby("source").exposure.first()
    assert exposure[["headshots", "audit", "countries"]].tolist() == [
        "seen source",
        "unseen source",
        "unknown generator",
    ]
    assert card.n["unseen", "all generated"] == 8 and card.n["unseen", "all of known generators"] == 4
    audit = verdicts[verdicts.source == "audit"]
    assert card.fake["unseen", "audit, generated"] == (audit.verdict == "fake").mean() > 0.5
    assert card.real["unseen", "all photographs"] > 0.5
    assert card.fake["unseen", "all photographs"] <= MAX_FALSE_POSITIVE_RATE
    assert card.real["unseen", "all generated"] <= MAX_FALSE_NEGATIVE_RATE


def test_evaluation_separates_exposure_tiers(trained, manifest, tmp_path):
    evaluate(trained, manifest, tmp_path, attack=False)
    families = read_csv(tmp_path / "families.csv").query("attack == 'none' and family == 'known'")
    assert dict(zip(families.exposure, families.n)) == {"seen source": 4, "unseen source": 4}


def test_a_clearance_mentions_swaps_unless_unseen_swaps_were_caught(trained, calibrated):
    photograph = draw_labelled_face("real", np.random.default_rng(1))
    rows = pd.concat(Judge(file).predict(photograph) for file in (trained, calibrated / "detector.pt"))
    assert rows.verdict.tolist() == ["real", "real"]
    assert rows.reason.tolist() == [SWAPS_NOT_RULED_OUT, ""]


def test_calibration_needs_the_training_split_and_faces(trained, manifest, tmp_path):
    assert "not trained on this split" in run_cli_expecting_error("calibrate", trained, "--no-keep-split")
    with patch("red.data.alignment.detect_landmarks", lambda *_: []):
        assert "A face was found in 0 of" in run_cli_expecting_error(
            "calibrate", trained, "--outdir", tmp_path
        )


def test_further_sources_with_one_directory_name_are_all_measured(trained, tmp_path):
    rng = np.random.default_rng(2)
    sources = [tmp_path / name / "fake" for name in ("first", "second")]
    for source in sources:
        source.mkdir(parents=True)
        for index in range(4):
            draw_labelled_face("generated", rng).save(source / f"{index}.png")
    run_cli("calibrate", trained, "--also", *sources, "--outdir", tmp_path / "out")
    card = read_csv(tmp_path / "out/card.csv").query("part == 'unseen'").set_index("images")
    assert all(card.fake[f"{source}, generated"] == 1 for source in sources)


def test_a_binary_robust_model_is_calibrated_beside_a_detector(trained, calibrated, manifest, tmp_path):
    settings = TINY_SETTINGS | {"data": manifest, "balance": False, "binary": True, "model": trained}
    robust = train(resolve(**settings | {"epochs": 1, "adv_train": "fast", "eps": 1}), tmp_path / "robust")
    assert models.load(robust).classes == ["real", "fake"]
    detector = calibrated / "detector.pt"
    run_cli("calibrate", robust, "--beside", detector, "--outdir", "second")
    judge = Judge(detector, robust="second/detector.pt")
    assert len(judge.card) == len(read_csv("second/card.csv"))
    assert "all swaps" in {line["images"] for line in judge.card}
    assert "beside" in run_cli_expecting_error(
        "calibrate", robust, "--beside", "bundled:detector", "--outdir", "second"
    )
