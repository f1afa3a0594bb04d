"""`red predict` on still images: face detection, framing, verdicts, kinds and reports."""

import csv
import os
import re
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import GENERATED_PORTRAIT, PORTRAIT, run_cli, run_cli_expecting_error, run_cli_in_subprocess
from PIL import Image, PngImagePlugin
from pypdf import PdfReader

from red import models
from red.data.alignment import detect_largest_face, find_faces
from red.data.framing import estimate_framing
from red.data.images import open_image
from red.data.preprocessing import Preprocessing
from red.device import select_device
from red.evaluation import evaluate
from red.files import hash_file, read_csv
from red.models.checkpoints import BUNDLED_DETECTOR, BUNDLED_ROBUST, resolve_checkpoint_path
from red.predict import Judge, predict
from red.predict.decision_rule import SWAPS_NOT_RULED_OUT
from red.predict.declarations import Declaration
from red.predict.file_predictions import NO_FACE_CROP, apply_declaration, apply_doubts
from red.predict.inputs import list_inputs
from red.predict.output import rows_to_table
from red.predict.perturbation import perturb_face
from red.predict.report import Case, get_report_writer
from red.predict.report_entries import EntryBuilder
from red.predict.terminal import format_predictions
from red.predict.transforms import FRAMINGS, downscale_and_recompress, make_thumbnail
from red.predict.workbench import Workbench
from red.training import train


@pytest.fixture(scope="module")
def crop():
    return find_faces(open_image(PORTRAIT))[0].crop


@pytest.fixture(scope="module")
def generated_crop():
    return detect_largest_face(open_image(GENERATED_PORTRAIT)).crop


@pytest.fixture(scope="module")
def judge():
    return Judge()


def test_each_face_gets_a_row(judge, tmp_path):
    pair = Image.new("RGB", (1024, 600))
    for left in (0, 512):
        pair.paste(open_image(PORTRAIT), (left, 0))
    pair.save(tmp_path / "pair.png")
    rows = judge.predict(tmp_path)
    assert len(rows) == 2
    assert rows.right[0] < 512 < rows.left[1]
    assert set(rows.sha256) == {hash_file(tmp_path / "pair.png")}


def test_threads_change_neither_the_rows_nor_their_order(judge, crop, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    sides = list(range(240, 120, -20))
    for index, side in enumerate(sides):
        crop.resize((side, side)).save(tmp_path / f"{index}.png")
    tables = []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        tables.append(judge.predict(tmp_path))
        assert torch.get_num_threads() == thread_count
    assert list(tables[1].right) == sides
    assert np.allclose(tables[0].p_fake, tables[1].p_fake, atol=1e-4)


@pytest.mark.parametrize("side", [28, 256, 1500])
def test_aligned_crop_is_scored_whole(side, judge, crop):
    image = crop.resize((side, side))
    rows = judge.predict(image)
    assert rows.equals(judge.predict(image, aligned=True))
    assert rows.right.item() == side
    assert ("too small" in rows.reason[0]) == (side == 28)


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (4000, 3)])
def test_image_without_a_face_is_unsure_and_has_no_score(size, judge):
    row = judge.predict(Image.new("RGB", size, "grey")).iloc[0]
    assert (row.verdict, row.reason) == ("unsure", "no face was found")
    assert np.isnan(row.p_fake)


def test_second_face_in_an_aligned_portrait_gets_a_row(judge, crop):
    image = crop.resize((640, 640))
    image.paste(crop.resize((140, 140)), (0, 0))
    rows = judge.predict(image)
    assert len(rows) == 2
    assert rows.right.max() == 640 and rows.right.min() <= 140


def test_uncalibrated_checkpoint_states_its_training_data(checkpoint, faces, capsys):
    run_cli("predict", PORTRAIT, "--checkpoint", checkpoint, "--out", "rows.csv", "--report", "evidence.pdf")
    outputs = (
        capsys.readouterr().out,
        read_csv("rows.csv").caveat[0],
        PdfReader("evidence.pdf").pages[0].extract_text(),
    )
    for text in outputs:
        assert f"trained on {faces.name}, and was never calibrated" in " ".join(text.split())


def test_unencodable_file_names_reach_the_csv(tmp_path):
    for name in (b"caf\xe9.jpg", b"two\rlines.jpg", "脸.jpg".encode()):
        shutil.copy(PORTRAIT, tmp_path / os.fsdecode(name))
    process = run_cli_in_subprocess(
        "predict", tmp_path, "--out", "rows.csv", env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert process.returncode == 0, process.stderr
    with open("rows.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3
    assert len({row["p_fake"] for row in rows}) == 1


def test_rows_survive_memory_errors_and_interrupts(tmp_path, monkeypatch):
    errors_by_width = {41: MemoryError, 43: KeyboardInterrupt}

    def detect_landmarks(image, largest_only=False):
        if image.width in errors_by_width:
            raise errors_by_width[image.width]
        return []

    monkeypatch.setattr("red.data.alignment.detect_landmarks", detect_landmarks)
    for width in range(40, 45):
        Image.new("RGB", (width, 40)).save(tmp_path / f"{width}.png")
    message = run_cli_expecting_error("predict", tmp_path, "--out", tmp_path / "40.png/rows.csv")
    assert "Cannot write" in message
    with pytest.raises(SystemExit, match="130"):
        run_cli("predict", tmp_path, "--out", "rows.csv")
    assert list(read_csv("rows.csv").verdict == "error") == [False, True, False]
    assert read_csv("rows.csv").reason[1] == "The file does not fit in memory"


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda crop: crop, id="unchanged"),
        pytest.param(downscale_and_recompress, id="recompressed"),
        *[
            pytest.param(FRAMINGS[name], id=name)
            for name in ("upside down", "cropped tightly", "pasted and tilted")
        ],
    ],
)
def test_bundled_detector_separates_generated_from_real(transform, judge, crop, generated_crop):
    rows = judge.predict(transform(generated_crop), transform(crop))
    assert rows.verdict[0] == "fake"
    assert rows.kind[0] == ("generated" if len(judge.model.classes) > 2 else "")
    assert rows.verdict[1] != "fake" and rows.p_fake[1] < 0.5
    assert set(rows.caveat) == {""}


@pytest.mark.parametrize("kernel", [Image.Resampling.BICUBIC, Image.Resampling.NEAREST])
@pytest.mark.parametrize("aligned", [False, True])
def test_enlarged_thumbnail_is_still_too_small(kernel, aligned, judge, generated_crop):
    thumbnail = make_thumbnail(generated_crop, 32)
    rows = judge.predict(thumbnail, thumbnail.resize((400, 400), kernel), aligned=aligned)
    assert set(rows.verdict) == {"unsure"}
    assert rows.reason.str.contains("too small").all()


def test_96_pixel_thumbnail_is_large_enough(judge, generated_crop):
    assert "too small" not in judge.predict(make_thumbnail(generated_crop, 96), aligned=True).reason[0]


@pytest.mark.parametrize(
    "kind_log_odds, expected_kind, expected_label",
    [
        ((9, 0), "generated", "fake (generated)"),
        ((0, 9), "swapped", "fake (swapped)"),
        ((9, -np.inf), "", "fake"),
        ((-9, -9), "", f"no sign of generation ({SWAPS_NOT_RULED_OUT})"),
    ],
)
def test_kind_or_swap_reason_is_shown_with_every_verdict(
    kind_log_odds, expected_kind, expected_label, crop, monkeypatch
):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    judge = Judge(models.wrap(network, image_size=8, mean=[0.5] * 3, std=[0.5] * 3, fake=1))
    monkeypatch.setattr(
        "red.predict.inference.compute_kind_log_odds",
        lambda logits, _: logits.new_tensor(kind_log_odds).expand(len(logits), 2),
    )
    monkeypatch.setattr("red.predict.evidence.saliency", lambda _, x, __: torch.zeros_like(x[:, 0]))
    (prediction,) = judge.predict_files(list_inputs([crop]))
    (row,) = prediction.rows
    assert row["kind"] == expected_kind
    assert apply_doubts(row, [NO_FACE_CROP])["kind"] == ""
    assert apply_declaration(row, Declaration("generated", True))["kind"] == "generated"
    assert SWAPS_NOT_RULED_OUT not in apply_declaration(row, Declaration("edited"))["reason"]

    terminal_line = format_predictions(rows_to_table([row]), judge.scope).splitlines()[2]
    assert expected_kind in terminal_line
    assert (SWAPS_NOT_RULED_OUT in terminal_line) == (row["verdict"] == "real")

    for path in (Path("report.html"), Path("report.pdf")):
        get_report_writer(path)(judge, [prediction], path, Case())
    html_text = re.sub("<.*?>", "", Path("report.html").read_text("utf-8"))
    for text in (html_text, PdfReader("report.pdf").pages[0].extract_text()):
        assert f":{expected_label}.".replace(" ", "") in "".join(text.split())

    monkeypatch.setattr("red.predict.workbench._load_judge", lambda *_: judge)
    verdict = Workbench("nowhere").view.verdict.value
    assert f": {expected_label}, score" in re.sub("<.*?>", "", verdict)


def test_heatmap_is_drawn_on_the_models_own_crop(monkeypatch):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
    model = models.wrap(
        network, 32, 0.5, 0.5, fake=1, interpolation="bicubic", crop_pct=0.5, crop_mode="center"
    )
    judge = Judge(model)
    preprocessing = Preprocessing(32, "bicubic", 0.5, "center")
    monkeypatch.setattr("red.predict.evidence.saliency", lambda _, x, __: torch.zeros_like(x[:, 0]))
    judge.rule.low = 0  # a cleared face has no heatmap
    (prediction,) = judge.predict_files(list_inputs([PORTRAIT]))
    entry = EntryBuilder(judge, lambda image: image, 100, 4, runs_attack=False).build_entry(prediction)
    (face,) = entry["frames"][0]["faces"]
    workbench_image = perturb_face(judge, prediction.evidence[0], 100, 0).image
    expected = preprocessing.transform_image(open_image(PORTRAIT))
    for image in (face["crop"], face["heatmap"], workbench_image):
        assert np.abs(np.asarray(image.resize((32, 32)), float) - expected).mean() < 12


def test_training_and_evaluation_use_the_same_crop_as_predict(tiny, tmp_path):
    portrait = open_image(PORTRAIT).reduce(2)
    for index in range(10):
        class_directory = tmp_path / "data" / ("fake" if index % 2 else "real")
        class_directory.mkdir(parents=True, exist_ok=True)
        image = portrait.rotate(6 * index - 30, translate=(9 * index - 40, 0), fillcolor=(25 * index,) * 3)
        image.save(class_directory / f"{index}.png")
    best = train(tiny(data=tmp_path / "data", align=True, epochs=1), tmp_path / "run")
    evaluate([best], tiny(data=tmp_path / "data", attack=False), tmp_path / "run")
    scored = read_csv(tmp_path / "run/predictions.csv").query("attack == 'none'")
    assert np.allclose(predict(*scored.path, checkpoint=best).p_fake, scored.p_fake, atol=1e-4)
    assert not np.allclose(
        predict(*scored.path, checkpoint=best, aligned=True).p_fake, scored.p_fake, atol=1e-4
    )


def test_unreadable_file_and_markup_in_a_name_reach_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    markup_name = '=cmd #panic("x") $<b>.jpg'
    shutil.copy(PORTRAIT, markup_name)
    (tmp_path / "a-broken.jpg").write_text("not a picture")
    assert "1 of 2 files" in run_cli_expecting_error(
        "predict", ".", "--out", "rows.csv", "--report", "evidence.pdf"
    )
    rows = read_csv("rows.csv")
    assert list(rows.columns[:3]) == ["path", "verdict", "p_fake"]
    assert list(rows.path) == [f"./{markup_name}", "a-broken.jpg"]
    assert list(rows.verdict == "error") == list(rows.p_fake.isna()) == [False, True]
    text = "".join("".join(page.extract_text() for page in PdfReader("evidence.pdf").pages).split())
    for expected_text in (
        markup_name,
        hash_file(markup_name),
        hash_file(resolve_checkpoint_path(BUNDLED_DETECTOR)),
        "A person must make the decision",
        "stability checks",
    ):
        assert expected_text.replace(" ", "") in text


def test_bundled_weights_are_under_60_mb():
    sizes = [resolve_checkpoint_path(name).stat().st_size for name in (BUNDLED_DETECTOR, BUNDLED_ROBUST)]
    assert sum(sizes) <= 60_000_000


def test_aligned_gives_a_verdict_only_on_a_face_crop(crop, monkeypatch):
    judge = Judge("bundled:detector")
    monkeypatch.setattr(judge.rule, "decide_verdict", lambda *_, **__: ("real", ""))
    fractal = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 100)
    rows = judge.predict(crop, fractal, PORTRAIT, aligned=True)
    assert list(rows.verdict) == ["real", "unsure", "unsure"]
    assert rows.reason[1:].str.contains("not a face crop").all() and rows.p_fake.notna().all()


@pytest.mark.parametrize(
    "box, expected_framing",
    [((0, 0, 512, 600), "whole"), ((160, 90, 370, 350), "cropped"), (None, "aligned")],
)
def test_predict_frames_pictures_as_training_did(box, expected_framing, crop, tmp_path):
    picture = open_image(PORTRAIT).crop(box) if box else crop
    picture.save(tmp_path / "picture.png")
    manifest = pd.DataFrame({"path": [str(tmp_path / "picture.png")], "split": "train", "sha": ""})
    model = models.build("resnet50", small=True, pretrained=False, image_size=32).eval()
    model.metadata["data"] = {"align": False, "framing": estimate_framing(manifest)}
    assert model.metadata["data"]["framing"] == expected_framing
    rows = predict(picture, PORTRAIT, checkpoint=model)
    assert rows.p_fake[0] == pytest.approx(
        model(model.prepare_images([picture])).softmax(1)[0, 1].item(), abs=1e-5
    )
    assert (rows.right[1] == 512) == (expected_framing == "whole")


def test_imported_model_scores_the_whole_file():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    model = models.wrap(network, image_size=8, mean=[0.5] * 3, std=[0.5] * 3, fake=1)
    expected = model(model.prepare_images([open_image(PORTRAIT)])).softmax(1)[0, 1].item()
    assert predict(PORTRAIT, checkpoint=model).p_fake.item() == pytest.approx(expected, abs=1e-5)


def test_library_calls_leave_process_settings_unchanged(monkeypatch):
    libc = Mock()
    monkeypatch.setattr("red.process.ctypes", Mock(CDLL=lambda _: libc))
    monkeypatch.setattr("red.process._is_tuned", False)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2000)
    assert predict(PORTRAIT).face.item() == 1
    assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == (1000, 2000)
    libc.mallopt.assert_not_called()


@pytest.mark.parametrize("is_tuned", [False, True])
def test_tf32_is_enabled_only_in_a_tuned_process(is_tuned, monkeypatch):
    set_precision = Mock()
    monkeypatch.setattr("red.process._is_tuned", is_tuned)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch, "set_float32_matmul_precision", set_precision)
    select_device("cuda:0")
    assert set_precision.called == is_tuned
