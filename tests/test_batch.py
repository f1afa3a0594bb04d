"""Batches of mixed files: every file gets a row, and the rows reach a report or another program."""

import datetime
import io
import json
import shutil
import zipfile
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from conftest import GENERATED_PORTRAIT, PORTRAIT, run_cli, run_cli_expecting_error
from PIL import ExifTags, Image, TiffImagePlugin
from pypdf import PdfReader

from red.data.alignment import detect_largest_face
from red.data.corruptions import compress_jpeg
from red.data.images import open_image, rescale_image
from red.predict import Judge


@pytest.fixture(scope="module")
def judge():
    return Judge()


@pytest.fixture(scope="module")
def frames():
    """Twenty frames, of which only the second half show a face."""
    face = Image.open(PORTRAIT).resize((256, 300))
    return [
        face.rotate(index - 15) if index >= 10 else Image.new("RGB", face.size, (9 * index,) * 3)
        for index in range(20)
    ]


def write_video(file, frames, container_format="mp4"):
    with av.open(str(file), "w", format=container_format) as container:
        track = container.add_stream(
            "mpeg4", 10, width=frames[0].width, height=frames[0].height, bit_rate=4_000_000
        )
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(track.encode(frame))


def test_every_file_gets_a_row_or_is_counted(frames, tmp_path, capfd):
    for name in ("photo.jpg_large", "no_extension"):
        shutil.copy(PORTRAIT, tmp_path / name)
    frames[-1].save(tmp_path / "still.gif")
    write_video(tmp_path / "clip.mp4", frames[8:12])
    (tmp_path / "notes.txt").write_text("three accounts")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "clip.mp4").read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        content = Path(PORTRAIT).read_bytes()
        archive.writestr("../inside.png", content)
        archive.writestr("readme", b"nothing")
        archive.writestr("__MACOSX/._inside.png", content[:99])
    assert "1 of 6 files" in run_cli_expecting_error("predict", tmp_path, "--out", "rows.json")
    rows = {Path(row["path"]).name: row for row in json.loads(Path("rows.json").read_bytes())}
    assert {name for name, row in rows.items() if row["face"]} == {
        "photo.jpg_large",
        "no_extension",
        "still.gif",
        "clip.mp4",
        "inside.png",
    }
    assert rows["cut.mp4"]["verdict"] == "error"
    assert rows["no_extension"]["same_as"].endswith("more.zip/../inside.png")
    output = capfd.readouterr()
    assert "Skipped 3 files" in output.err
    assert " of 4 frames judged" in output.out


@pytest.mark.parametrize("name", ["a.webp", "a.gif", "a.png", "a.mp4", "matroska", "avi"])
def test_animations_and_videos_are_sampled(name, frames, judge, tmp_path):
    frames = [frame.reduce(2) for frame in frames]
    if name in ("a.mp4", "matroska", "avi"):
        write_video(tmp_path / name, frames, name.split(".")[-1])
    else:
        frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:], duration=100)
    rows = judge.predict(tmp_path)
    assert list(rows.frame) == [0, 5, 10, 15, 19]
    assert list(rows.time) == [0, 0.5, 1, 1.5, 1.9]
    assert list(rows.track.fillna(0)) == [0, 0, 1, 1, 1]
    assert "2 no face" in rows.summary[0]


def test_archive_limits_are_enforced(judge, monkeypatch):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("huge.jpg", bytes(10**6))
        archive.write(PORTRAIT, "photo.jpg")
    monkeypatch.setattr("red.predict.inputs.MAX_MEMBER_BYTES", 500_000)
    rows = judge.predict(file)
    assert "above the limit" in rows.reason[0] and rows.face[1] == 1
    monkeypatch.setattr("red.predict.inputs.MAX_MEMBERS", 1)
    assert "limit of 1 files" in judge.predict(file).reason.item()


def test_every_input_type_gives_the_same_prediction(judge):
    image = Image.open(PORTRAIT)
    content = Path(PORTRAIT).read_bytes()
    with open(PORTRAIT, "rb") as file:
        rows = judge.predict(
            PORTRAIT,
            content,
            [file, io.BytesIO(content)],
            image,
            np.asarray(image),
            np.asarray(image)[None] / 255,
        )
    assert len(rows) == 7 and np.ptp(rows.p_fake) < 1e-4 and set(rows.same_as[1:]) == {PORTRAIT}
    with pytest.raises(ValueError, match="H×W×3"):
        judge.predict(np.zeros((3, 64, 64), np.uint8))


def test_reduced_jpeg_decoding_matches_full_decoding(judge):
    image = Image.new("RGB", (4000, 3000), "grey")
    image.paste(Image.open(PORTRAIT), (2900, 300))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = io.BytesIO()
    image.rotate(90, expand=True).save(file, "JPEG", quality=95, exif=exif)
    reduced, full = judge.predict(file, open_image(file)).itertuples()
    assert abs(reduced.left - full.left) < 20 and reduced.left > 2900
    assert abs(reduced.p_fake - full.p_fake) < 0.15


def test_json_is_printed_and_no_face_shows_no_probability(tmp_path, capsys):
    Image.new("RGB", (90, 60)).save(tmp_path / "wall.png")
    run_cli("predict", tmp_path, "--json")
    (row,) = json.loads(capsys.readouterr().out)
    assert list(row)[:3] == ["path", "verdict", "p_fake"] and row["p_fake"] is None
    run_cli("predict", tmp_path, "--report", "report.html")
    assert "nan" not in capsys.readouterr().out.replace(str(tmp_path), "").lower()


def test_first_pdf_page_is_a_summary(tmp_path):
    shutil.copy(PORTRAIT, tmp_path / "a 脸.jpg")
    shutil.copy(GENERATED_PORTRAIT, tmp_path / "z.jpg")
    assert ".pdf or an .html" in run_cli_expecting_error("predict", tmp_path, "--report", "r.docx")
    for _ in range(2):  # the second run replaces the first report
        run_cli("predict", tmp_path, "--report", "r.pdf", "--note", "Case *7* #x")
    first_page, *other_pages = (" ".join(page.extract_text().split()) for page in PdfReader("r.pdf").pages)
    for expected_text in (
        datetime.date.today().isoformat(),
        "Case *7* #x",
        "1 fake",
        "wrongly cleared",
        "forged or stripped",
    ):
        assert expected_text in first_page
    unspaced_text = first_page.replace(" ", "")
    assert unspaced_text.index("z.jpg") < unspaced_text.index("\\u8138.jpg")
    assert "by its pixels" in other_pages[-1]


def test_every_image_of_a_heic_is_scored(frames, judge, tmp_path):
    pillow_heif.register_heif_opener()
    frames[0].save(tmp_path / "burst.heic", save_all=True, append_images=[frames[15]], primary_index=1)
    rows = judge.predict(tmp_path)
    assert list(rows.frame) == [0, 1] and list(rows.face.notna()) == [False, True]


@pytest.mark.parametrize("thumbnail_index", [0, 1])
def test_tiff_thumbnail_is_not_scored(thumbnail_index, frames, judge, tmp_path):
    pages = [(frames[15], 0)]
    pages.insert(thumbnail_index, (frames[15].reduce(4), 1))
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scan.tif", True) as writer:
        for page, subfile_type in pages:
            page.save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    rows = judge.predict(tmp_path / "scan.tif", frames[15])
    assert len(rows) == 2 and rows.frame.isna().all() and rows.p_fake[0] == rows.p_fake[1]


def test_same_as_distinguishes_screenshots_of_different_people(judge):
    screenshots = []
    for file in (PORTRAIT, GENERATED_PORTRAIT):
        screenshot = Image.new("RGB", (360, 720), "white")
        for top in range(200, 700, 60):
            screenshot.paste("steelblue", (20, top, 40 + top // 3, top + 30))
        screenshot.paste(detect_largest_face(open_image(file)).crop.resize((64, 64)), (20, 40))
        screenshots.append(screenshot)
    rows = judge.predict(screenshots, compress_jpeg(rescale_image(screenshots[1], 0.6), 60))
    assert list(rows.same_as) == ["", "", "<input 2>"]
