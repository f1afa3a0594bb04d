"""The evidence report, as a PDF and as an HTML page."""

import html
import io
import re
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from chromium import open_page
from conftest import GENERATED_PORTRAIT, PORTRAIT, run_cli, run_cli_expecting_error
from PIL import ExifTags, Image
from pypdf import PdfReader

from red import models
from red.data.alignment import detect_image_faces
from red.files import hash_file
from red.predict import Judge
from red.predict.camera_metadata import read_camera_metadata
from red.predict.evidence import render_heatmap
from red.predict.file_view import FileView
from red.predict.inputs import InputFile, list_inputs
from red.predict.perturbation import METHOD_IMAGE_COUNTS, track_heatmap_progress
from red.predict.report import Case, get_report_writer
from red.predict.report_entries import EntryBuilder
from red.predict.report_paths import shorten_paths
from red.predict.workbench_widgets import Progress

FAKE_COLOUR = (150, 128, 110)
REAL_COLOUR = (110, 128, 150)


@pytest.fixture(scope="module")
def colour_model():
    """A detector that calls a picture fake if it is red, or greener on the left than on the right."""
    weights = torch.zeros(2, 3, 8, 8)
    weights[1, 0] = 0.15
    weights[1, 2] = -0.15
    weights[1, 1, :, :4] = 0.6
    weights[1, 1, :, 4:] = -0.6
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2, bias=False))
    network[1].weight.data = weights.flatten(1)
    return models.wrap(network, image_size=8, mean=[0.5] * 3, std=[0.5] * 3, fake=1)


@pytest.fixture(scope="module")
def judge(colour_model):
    """A judge with `colour_model`, for which every picture is one face."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            "red.predict.video_frames.frame_picture", lambda image, _: detect_image_faces(image, aligned=True)
        )
        yield Judge(colour_model)


def make_picture(colour, seed=0, right_colour=None):
    """Return a noisy picture of `colour`, whose right half has `right_colour` if that is given."""
    pixels = np.full((128, 128, 3), colour)
    pixels[:, 64:] = right_colour or colour
    rng = np.random.default_rng(seed)
    pixels += rng.integers(-30, 30, (128, 128, 1))
    blocks = rng.integers(-30, 30, (8, 8, 1)).repeat(16, 0).repeat(16, 1)
    pixels += blocks * [1, 0, 1]  # tells pictures apart, and cancels in the score
    return Image.fromarray(pixels.astype(np.uint8))


def write_report(judge, directory, path, **case):
    skipped_names = []
    items = list_inputs([directory], skipped_names.append)
    predictions = judge.predict_files(items, on_skip=skipped_names.append)
    case = Case(input_paths=[directory], skipped_names=skipped_names, **case)
    get_report_writer(Path(path))(judge, predictions, Path(path), case)
    return Path(path)


def remove_spaces(text):
    """Return `text` without whitespace, which a PDF does not keep."""
    return "".join(text.split())


def read_pages(path):
    """Return the text of each page of a report, without whitespace."""
    if path.suffix == ".pdf":
        return [remove_spaces(page.extract_text()) for page in PdfReader(path).pages]
    markup = re.sub(r"<(script|style)>.*?</\1>", "", path.read_text("utf-8"), flags=re.S)
    return [remove_spaces(html.unescape(re.sub("<.*?>", "", markup, flags=re.S)))]


def assert_in_order(text, *phrases):
    offset = 0
    for phrase in phrases:
        assert remove_spaces(phrase) in text[offset:], f"{phrase!r} is missing or out of order"
        offset = text.index(remove_spaces(phrase), offset)


def build_entry(judge, source):
    builder = EntryBuilder(judge, lambda image: image, 100, 4, runs_attack=False)
    return builder.build_entry(judge.predict_file(list_inputs([source])[0]))


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private_case")
    (directory / "tips").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "Canon"
    exif[ExifTags.Base.Model] = 'EOS <i>#panic("x")'
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: "2019:05:04 13:02:11"}
    exif[ExifTags.IFD.GPSInfo] = {
        ExifTags.GPS.GPSLatitude: (48.0, 51.0, 29.75),
        ExifTags.GPS.GPSMapDatum: "WGS",
    }
    make_picture(REAL_COLOUR).save(directory / "camera.jpg", exif=exif)
    make_picture(FAKE_COLOUR, 1).save(directory / "tips/z.png")
    make_picture((128, 90, 128), 2, right_colour=(128, 170, 128)).save(directory / "one-sided.png")
    make_picture(REAL_COLOUR, 3).save(directory / ".hidden.png")
    (directory / "broken.jpg").write_text("not a picture")
    (directory / "notes.txt").write_text("a note")
    with zipfile.ZipFile(directory / "letter.docx", "w") as archive:
        archive.writestr("word/document.xml", "<a/>")
        archive.writestr("word/styles.xml", "<a/>")
    return directory


@pytest.fixture(scope="module", params=["report.pdf", "report.html"])
def report(request, judge, batch, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / request.param
    return write_report(judge, batch, path, analyst="Zoë *X* <b>", source_url="https://example.invalid/é?a=1")


def test_finding_and_its_picture_precede_every_caveat(report):
    first_page = read_pages(report)[0]
    assert_in_order(
        first_page,
        "Zoë *X* <b>",
        "1 of the 4 files looks fake.",
        f"{Path('tips/z.png')}: fake",
        "The face looks AI-generated",
        "no proof",
        "if half of all faces are",
        '"fake" verdicts',
    )
    if report.suffix == ".pdf":
        assert max(image.image.width for image in PdfReader(report).pages[0].images) == 600


def test_summary_marks_only_the_unstable_verdict(report):
    instability = "Unstable: the verdict changes in 1 of 5 checks."
    first_page = read_pages(report)[0]
    assert_in_order(first_page, "one-sided.png", instability)
    assert remove_spaces(instability) not in first_page.partition("one-sided.png")[0]
    assert_in_order("".join(read_pages(report)), "becomes “fake” when the face is mirrored")


def test_camera_and_date_are_shown_without_the_position(report):
    text = "".join(read_pages(report))
    assert_in_order(text, 'Canon EOS <i>#panic("x")', "2019-05-04 13:02:11")
    assert not re.search(r"GPS|WGS|29\.75", text)


def test_skipped_files_are_named_and_paths_are_relative(report, batch):
    text = "".join(read_pages(report))
    assert_in_order(
        text, "4 more skipped", "Not judged", ".hidden.png", "letter.docx (2 inside it)", "notes.txt"
    )
    assert "styles.xml" not in text
    assert batch.name not in text
    assert batch.name.encode() not in report.read_bytes()


def test_every_score_is_explained_and_the_attack_is_in_plain_words(report):
    text = "".join(read_pages(report))
    scores = re.findall(r"Score(?:over|under)?\d+%(.{19})", text)
    assert scores == [":thechanceofafake,i"] * 3
    assert ("deliberateedit" in text) == (report.suffix == ".pdf")


def list_links(path):
    if path.suffix == ".html":
        return re.findall('href="([^#][^"]*)"', path.read_text("utf-8"))
    annotations = [item.get_object() for page in PdfReader(path).pages for item in page.get("/Annots", [])]
    return sorted({item["/A"]["/URI"] for item in annotations if "/URI" in item.get("/A", {})})


def test_http_source_is_linked(report):
    assert list_links(report) == ["https://example.invalid/%C3%A9?a=1"]


@pytest.mark.parametrize("name", ["report.pdf", "report.html"])
def test_other_source_stays_text(name, judge, tmp_path):
    make_picture(REAL_COLOUR).save(tmp_path / "a.png")
    report = write_report(judge, tmp_path, name, source_url="javascript:alert(1)")
    (page,) = read_pages(report)
    assert_in_order(page, "javascript:alert(1)", "The face shows no sign of generation", "no proof")
    assert list_links(report) == []


def test_same_names_in_several_inputs_stay_distinct():
    paths = ["/case/monday/a.jpg", "/case/tuesday/a.jpg", "/case/b.jpg", "/elsewhere/tips/deep/c.jpg"]
    names = shorten_paths(paths, [*map(Path, paths[:3]), Path("/elsewhere/tips")])
    expected = ["monday/a.jpg", "tuesday/a.jpg", "b.jpg", "tips/deep/c.jpg"]
    assert [Path(name).as_posix() for name in names.values()] == expected


def test_only_a_judged_face_that_is_not_cleared_has_a_heatmap(judge):
    pictures = [make_picture(FAKE_COLOUR), make_picture(REAL_COLOUR), make_picture(FAKE_COLOUR).reduce(4)]
    fake, real, small = (build_entry(judge, picture)["frames"][0]["faces"][0] for picture in pictures)
    assert fake["heatmap"].size == (256, 256)
    assert (real["verdict"], real["heatmap"]) == ("no sign of generation", None)
    assert small["heatmap"] is None
    assert small["sentences"] == ["The face is too small to judge (32 pixels)."]


@pytest.fixture
def uniform_saliency(monkeypatch):
    monkeypatch.setattr("red.predict.evidence.saliency", lambda _, x, __: torch.ones_like(x[:, 0]))


def test_workbench_does_not_tint_a_cleared_face(judge, uniform_saliency):
    view = FileView(Progress())
    for colour in (FAKE_COLOUR, REAL_COLOUR):
        (item,) = list_inputs([make_picture(colour)])
        view.show_prediction(judge, item.name, judge.predict_file(item), "")
        assert (view.heatmap.image.value == view.crop.image.value) == (colour == REAL_COLOUR)


def test_base_rate_changes_the_score_but_not_the_evidence(colour_model, judge, uniform_saliency, tmp_path):
    picture = make_picture(FAKE_COLOUR)
    rare_judge = Judge(colour_model, base_rate=0.0001)
    heatmaps = [
        build_entry(member, picture)["frames"][0]["faces"][0]["heatmap"] for member in (judge, rare_judge)
    ]
    assert np.abs(np.asarray(heatmaps[0], float) - heatmaps[1]).max() <= 1
    picture.save(tmp_path / "a.png")
    (page,) = read_pages(write_report(rare_judge, tmp_path, "report.pdf"))
    assert_in_order(page, "if 0.01% of all faces are fake", "score as a photograph", "from a score of 0.09%")


def test_declared_file_is_never_unstable(judge):
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = "Midjourney"
    stream = io.BytesIO()
    make_picture((128, 90, 128), right_colour=(128, 170, 128)).save(stream, "JPEG", exif=exif)
    entry = build_entry(judge, stream)
    assert entry["finding"].startswith("The file declares that it was generated")
    assert entry["instability"] == ""


@pytest.mark.parametrize("name", ["report.pdf", "report.html"])
def test_clip_has_a_timeline_and_timestamps(name, judge, tmp_path):
    colours = [REAL_COLOUR] * 10 + [FAKE_COLOUR] * 10 + [REAL_COLOUR] * 10
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        container.metadata["creation_time"] = "2024-02-01T09:30:00Z"
        track = container.add_stream("mpeg4", 10, width=128, height=128, bit_rate=4_000_000)
        for frame in [*(av.VideoFrame.from_image(make_picture(colour)) for colour in colours), None]:
            container.mux(track.encode(frame))
    report = write_report(judge, tmp_path, name)
    text = "".join(read_pages(report))
    assert_in_order(text, "at 0:01.0 to 0:02.0.", "of 30 frames judged", "2024-02-01 09:30:00 UTC")
    if name == "report.pdf":
        assert max(image.image.width for image in PdfReader(report).pages[0].images) > 1000
    else:
        assert 'alt="The score of each face over time"' in report.read_text("utf-8")


def test_camera_is_read_from_xmp_and_a_generators_graph_is_not_one():
    xmp = (
        b'<d xmlns:t="http://ns.adobe.com/tiff/1.0/" xmlns:x="http://ns.adobe.com/xap/1.0/" '
        b't:Make="Sony" x:CreateDate="2021-03-04T05:06:07+01:00"/>'
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = 'prompt:{"1": "a private prompt"}'
    stream = io.BytesIO()
    make_picture(REAL_COLOUR).save(stream, "WEBP", xmp=xmp, exif=exif)
    metadata = read_camera_metadata(InputFile("a.webp", stream.getvalue()))
    assert metadata == {"Camera": "Sony", "Created": "2021-03-04 05:06:07 +01:00"}


@pytest.mark.parametrize("method", METHOD_IMAGE_COUNTS)
def test_heatmap_progress_ends_with_the_heatmap(method, colour_model):
    judge = Judge(models.wrap(torch.nn.Sequential(torch.nn.AvgPool2d(4), colour_model), 32, 0.0, 1.0, fake=1))
    fractions = []
    with track_heatmap_progress(judge.model, method, fractions.append):
        render_heatmap(judge, torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)), 1, method)
    assert fractions[-1] == 1
    assert fractions.count(1) <= 2


def test_command_reports_the_most_suspect_of_several_faces():
    pair = Image.new("RGB", (800, 400))
    pair.paste(Image.open(PORTRAIT).resize((341, 400)))
    pair.paste(Image.open(GENERATED_PORTRAIT).resize((400, 400)), (400, 0))
    pair.save("pair.png")
    assert "Pass --report" in run_cli_expecting_error("predict", "pair.png", "--analyst", "Zoë")
    options = ["--analyst", "Zoë", "--source-url", "a group chat", "--base-rate", 0.01]
    run_cli("predict", Path("pair.png").resolve(), "--report", "report.html", *options)
    (page,) = read_pages(Path("report.html"))
    assert_in_order(
        page,
        "Analyst: Zoë Source: a group chat Face 2 of 2 looks AI-generated. pair.png: fake",
        "Face 2, by its pixels",
        "Face 1, by its pixels",
        "If 1% of the faces that you check are fake",
        "Stable Diffusion",
    )
    assert not re.search(r"\bsd[123]\b", page)


@pytest.fixture(scope="module")
def phone_page(judge, tmp_path_factory):
    """Yield the HTML report on 24 files at 390 px, its input directory and the URLs that it requested."""
    directory = tmp_path_factory.mktemp("inputs")
    names = [
        "a <img src=x>",
        "two-people",
        "Zoe\u0308",
        "long" * 40,
        *(f"IMG_{index}" for index in range(20)),
    ]
    for index, name in enumerate(names):
        make_picture(FAKE_COLOUR if index % 4 == 1 else REAL_COLOUR, index).save(directory / f"{name}.png")
    report = write_report(judge, directory, tmp_path_factory.mktemp("report") / "report.html")
    with open_page(390, 844) as page:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(report.as_uri())
        yield page, directory, urls


@pytest.mark.browser
def test_html_report_fits_a_phone(phone_page):
    page, _, urls = phone_page
    page.reload()
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
    boxes = page.locator(".file .verdict").evaluate_all(
        "all => all.map(p => p.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == 24
    assert all(box["width"] > 250 and box["right"] <= 390 for box in boxes)
    page.locator(".file > summary").first.click()
    assert page.get_by_alt_text("Its heatmap").first.bounding_box()["width"] > 170
    assert page.locator(".scale").first.is_visible()
    page.evaluate("onbeforeprint()")
    assert page.locator(".file[open]").count() == 24
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert {url for url in urls if not url.startswith("data:")} == {page.url}


@pytest.mark.browser
def test_html_report_sorts_and_searches_only_a_files_own_text(phone_page):
    page, directory, _ = phone_page
    page.reload()
    names = page.locator(".file:visible h3")
    expected_by_query = {
        "two": ["two-people.png"],
        "zoë": ["Zoe\u0308.png"],
        "generation": [],
        "mirrored": [],
        hash_file(directory / "IMG_7.png")[:8]: ["IMG_7.png"],
    }
    for query, expected in expected_by_query.items():
        page.fill("#text", query)
        assert names.all_inner_texts() == expected
    page.fill("#text", "")
    page.select_option("#order", "name")
    assert names.all_inner_texts()[:3] == ["a <img src=x>.png", "IMG_0.png", "IMG_1.png"]
    page.select_option("#verdict", "fake")
    assert page.locator("#count").inner_text() == "6 of 24 files"
