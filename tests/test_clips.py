"""Clips are sampled by time and tracked. A stand-in for the models reads faces off coloured squares."""

import io
import weakref
import zipfile
from concurrent.futures import CancelledError
from pathlib import Path
from threading import Event

import av
import numpy as np
import pytest
from conftest import GENERATED_PORTRAIT, PORTRAIT, run_cli, run_cli_expecting_error
from PIL import Image
from scipy import ndimage

from red.data.alignment import Face, detect_largest_face, make_whole_image_face
from red.data.images import open_image
from red.predict import Judge
from red.predict.clip_evaluation import evaluate_clips, summarize_clips
from red.predict.declarations import Declaration
from red.predict.file_predictions import UNCONFIRMED_FAKE
from red.predict.frame_predictions import MAX_EVIDENCE_FRAMES, FilePredictor
from red.predict.inputs import InputFile, list_inputs
from red.predict.output import EMPTY_ROW, rows_to_table
from red.predict.terminal import format_predictions

COLOURS = {"real": (0, 255, 0), "fake": (255, 0, 0), "unsure": (0, 0, 255)}
SCORES = {"real": 0.01, "fake": 0.99, "unsure": 0.5}


def draw_frame(*faces, background=0):
    """Draw a square for each (verdict, left) of `faces`; one is too small to make a cut."""
    image = Image.new("RGB", (96, 48), (background,) * 3)
    for verdict, left in faces:
        image.paste(COLOURS[verdict], (left, 16, left + 12, 28))
    return image


REAL = draw_frame(("real", 10))
FAKE = draw_frame(("fake", 10))
FAKE_IN_ANOTHER_SHOT = draw_frame(("fake", 60), background=120)


def find_squares(image, largest_only=False):
    labels, _ = ndimage.label(np.ptp(np.asarray(image), axis=2) > 128)
    boxes = sorted((x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels))
    return [Face(image.crop(box), box, 256) for box in boxes] or [make_whole_image_face(image, False)]


def predict_squares(faces):
    predictions = []
    for face in faces:
        channel = np.asarray(face.crop).mean((0, 1)).argmax()
        verdict = ["fake", "real", "unsure"][channel] if face.is_detected else "unsure"
        box = dict(zip(("left", "top", "right", "bottom"), face.box))
        predictions.append({"verdict": verdict, "p_fake": SCORES[verdict], **box})
    return predictions


@pytest.fixture(scope="module")
def judge():
    return Judge("bundled:detector")


@pytest.fixture
def predict_clip(judge, monkeypatch):
    monkeypatch.setattr("red.data.alignment.find_faces", find_squares)
    monkeypatch.setattr(judge, "predict_faces", predict_squares)

    def predict_content(content):
        (prediction,) = judge.predict_files(list_inputs([content]))
        return prediction

    return predict_content


def encode_clip(images, rate=25):
    stream = io.BytesIO()
    with av.open(stream, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "qp": "10"}
        track = container.add_stream("libx264", rate, options, width=images[0].width, height=images[0].height)
        for frame in [*map(av.VideoFrame.from_image, images), None]:
            container.mux(track.encode(frame))
    return stream.getvalue()


def encode_pictures(images, image_format, **options):
    stream = io.BytesIO()
    images[0].save(stream, image_format, save_all=True, append_images=images[1:], **options)
    return stream.getvalue()


def list_times(prediction, verdict=None):
    return [row["time"] for row in prediction.rows if verdict in (None, row["verdict"])]


@pytest.mark.parametrize("sample_rate, expected_count", [(2, 41), (0.5, 11), (5, 101)])
def test_samples_follow_the_rate(sample_rate, expected_count, predict_clip, judge, monkeypatch):
    monkeypatch.setattr(judge, "sample_rate", sample_rate)
    prediction = predict_clip(encode_clip([REAL] * 500))
    assert prediction.rows[0]["summary"].startswith(f"no sign of generation; {expected_count} of 500 frames")
    assert [track.span for track in prediction.tracks] == [(0, 20)]


@pytest.mark.parametrize("insert", [FAKE, FAKE_IN_ANOTHER_SHOT], ids=["same position", "cut"])
@pytest.mark.parametrize("rate", [1, 2, 3, 5, 10, 25, 60])
def test_one_second_insert_is_found_at_any_offset(insert, rate, predict_clip):
    for start in {0, 1, rate // 2 + 1, rate + rate // 3, 2 * rate - 1, 2 * rate}:
        images = [insert if start <= number < start + rate else REAL for number in range(3 * rate)]
        prediction = predict_clip(encode_clip(images, rate))
        assert prediction.most_severe_row["verdict"] == "fake"
        assert prediction.rows[0]["summary"].startswith("fake at 0:0")
        assert all(start / rate - 0.001 < time < start / rate + 1 for time in list_times(prediction, "fake"))


@pytest.mark.parametrize("stray", [FAKE, FAKE_IN_ANOTHER_SHOT], ids=["same position", "cut"])
@pytest.mark.parametrize("rate", [2, 5, 25])
def test_stray_frames_are_unsure(stray, rate, predict_clip):
    for numbers in ([0], [rate], [4 * rate - 1], [0, rate, 2 * rate]):
        prediction = predict_clip(
            encode_clip([stray if n in numbers else REAL for n in range(4 * rate)], rate)
        )
        assert [row["frame"] for row in prediction.rows if row["verdict"] != "real"] == numbers
        assert prediction.most_severe_row["verdict"] == "unsure"
        assert prediction.rows[0]["summary"].startswith("unsure")
        assert UNCONFIRMED_FAKE.reason in prediction.rows[0]["summary"]


def test_stray_frames_at_every_scheduled_instant_are_unsure(predict_clip):
    prediction = predict_clip(encode_clip([draw_frame() if n % 10 else FAKE for n in range(80)], 20))
    assert list_times(prediction, "fake") == []


@pytest.mark.parametrize(
    "images, expected_verdict",
    [
        *[([FAKE] * count, "fake") for count in range(1, 10)],
        ([REAL], "real"),
        ([REAL, REAL], "real"),
        ([REAL, FAKE], "fake"),
        ([REAL, REAL, FAKE], "unsure"),
    ],
)
def test_very_short_clips(images, expected_verdict, predict_clip):
    assert predict_clip(encode_clip(images)).most_severe_row["verdict"] == expected_verdict


def test_rapid_montage_of_fakes_is_fake(predict_clip):
    images = [FAKE_IN_ANOTHER_SHOT if number // 2 % 2 else FAKE for number in range(50)]
    prediction = predict_clip(encode_clip(images))
    assert {row["verdict"] for row in prediction.rows} == {"fake"}
    assert len(prediction.rows) < 25


def test_tracks_follow_faces_and_end_at_cuts(predict_clip):
    images = [draw_frame(("real", 40 + number // 4)) for number in range(28)]
    images += [draw_frame(("fake", 4), ("real", 47 + number // 4)) for number in range(29)]
    images += [draw_frame(("real", 54), background=120)] * 18
    prediction = predict_clip(encode_clip(images))
    summaries = [(track.most_severe_row["verdict"], track.p_fake, track.span) for track in prediction.tracks]
    assert summaries == [("real", 0.01, (0, 2.28)), ("fake", 0.99, (1.48, 2.28)), ("real", 0.01, (2.28, 3))]


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "AVIF"])
@pytest.mark.parametrize("milliseconds, expected_verdict", [(1000, "fake"), (40, "unsure")])
def test_animation_frames_have_their_own_durations(
    image_format, milliseconds, expected_verdict, predict_clip
):
    content = encode_pictures([REAL, FAKE, REAL], image_format, duration=[5000, milliseconds, 3000])
    prediction = predict_clip(content)
    assert list_times(prediction) == [0, 5, 5 + milliseconds / 1000]
    assert prediction.most_severe_row["verdict"] == expected_verdict


def test_every_tiff_page_is_a_still(predict_clip):
    prediction = predict_clip(encode_pictures([REAL] * 13 + [FAKE] + [REAL] * 6, "TIFF"))
    assert prediction.rows[0]["summary"].startswith("fake; 20 pages judged")
    assert prediction.most_severe_row["frame"] == 13
    assert {(row["time"], row["track"]) for row in prediction.rows} == {(None, None)}


def test_video_in_an_archive(predict_clip):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("clip.mp4", encode_clip([REAL] * 30 + [FAKE_IN_ANOTHER_SHOT] * 25))
    assert predict_clip(stream.getvalue()).rows[0]["summary"].startswith("fake at 0:01.2 to 0:02.2;")


def test_long_clip_keeps_few_frames_and_prints_few_lines(predict_clip, judge, monkeypatch):
    crops = []
    live_counts = []

    def predict_and_count(faces):
        crops.append(weakref.ref(faces[0].crop))
        live_counts.append(sum(crop() is not None for crop in crops))
        return predict_squares(faces)

    monkeypatch.setattr(judge, "predict_faces", predict_and_count)
    images = [draw_frame(("real", 10), background=120 * (number // 4 % 2)) for number in range(400)]
    images[301:303] = [FAKE_IN_ANOTHER_SHOT] * 2
    prediction = predict_clip(encode_clip(images, 2))
    assert len(prediction.rows) == 400
    assert max(live_counts) <= MAX_EVIDENCE_FRAMES + 4
    assert prediction.thumbnails == []
    assert prediction.most_severe_row["frame"] == 301
    text = format_predictions(rows_to_table(prediction.rows), "")
    assert len(text.splitlines()) < 20
    assert text.count("2:30.5 to 2:31.5") == 2  # the track and the summary


@pytest.mark.parametrize(
    "limit, content",
    [
        ("frame_sampling.MAX_SAMPLES", encode_clip([REAL] * 6, 1)),
        ("video.MAX_VIDEO_FRAMES", encode_clip([REAL] * 6)),
        ("video.MAX_VIDEO_PIXELS", encode_clip([REAL])),
        ("video_frames.MAX_SAMPLES", encode_pictures([REAL] * 6, "TIFF")),
        ("video_frames.MAX_SAMPLES", encode_pictures([REAL, FAKE] * 3, "GIF")),
    ],
    ids=["samples", "frames", "pixels", "pages", "animation"],
)
def test_input_past_a_limit_is_refused_before_any_frame_is_judged(limit, content, predict_clip, monkeypatch):
    monkeypatch.setattr(f"red.predict.{limit}", 5)
    monkeypatch.setattr("red.data.alignment.find_faces", None)
    assert "above the limit" in predict_clip(content).most_severe_row["reason"]


def test_cancellation_stops_a_clip(predict_clip):
    cancellation = Event()

    def predict_and_cancel(faces):
        assert not cancellation.is_set()
        cancellation.set()
        return predict_squares(faces)

    item = InputFile("clip.mp4", encode_clip([REAL] * 50))
    predictor = FilePredictor(predict_and_cancel, "aligned", False, 2, EMPTY_ROW, cancellation)
    with pytest.raises(CancelledError):
        predictor.predict(item, item.open(), Declaration())


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_invalid_sample_rate_is_an_error(value):
    assert "expected a positive number" in run_cli_expecting_error(
        "predict", PORTRAIT, f"--sample-rate={value}"
    )


def test_bundled_models_find_an_insert_in_a_twenty_second_clip(capsys):
    genuine, generated = (
        detect_largest_face(open_image(path)).crop for path in (PORTRAIT, GENERATED_PORTRAIT)
    )
    Path("clip.mp4").write_bytes(encode_clip([genuine] * 93 + [generated] * 10 + [genuine] * 97, 10))
    run_cli("predict", "clip.mp4", "--sample-rate", 0.1, "--base-rate", 0.01, "--report", "report.html")
    for text in (capsys.readouterr().out, Path("report.html").read_text("utf-8")):
        assert "fake at 0:09.3 to 0:10.3" in text.lower()


@pytest.mark.parametrize("is_photograph_fake", [False, True])
def test_clip_evaluation_separates_inserts_from_false_positives(is_photograph_fake, predict_clip, judge):
    for name, verdict in (
        ("photograph.png", "fake" if is_photograph_fake else "real"),
        ("generated.png", "fake"),
    ):
        Image.new("RGB", (256, 256), COLOURS[verdict]).save(name)
    clips = evaluate_clips(judge, ["photograph.png"] * 4, ["generated.png"], seconds=1.6)
    assert list(summarize_clips(clips)["count"]) == [is_photograph_fake, is_photograph_fake, 1, 1]
    assert 0.3 < clips.insert_run.item() <= 1
