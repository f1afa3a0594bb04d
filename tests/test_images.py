"""Decoding of images and masks, the resize cache, and the audit."""

import io
import json
import shutil
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from conftest import run_cli, run_cli_expecting_error
from PIL import Image, ImageCms, PngImagePlugin

from red.config import resolve
from red.data.audit import audit_source
from red.data.images import ImageDecodeError, open_image, open_mask
from red.data.loader import Loader
from red.data.manifest import build_manifest
from red.data.synthetic import draw_face, write_faces
from red.files.listing import find_files

pillow_heif.register_heif_opener()
FACE = draw_face(np.random.default_rng(0)).crop((0, 0, 96, 64))
GREY = FACE.convert("L")
PALETTE = FACE.quantize()
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[0x0112] = 6


@pytest.mark.parametrize(
    "image, image_format, options, expected, tolerance",
    [
        (FACE, "BMP", {}, FACE, 0),
        (FACE, "WEBP", {"lossless": True}, FACE, 0),
        (FACE, "AVIF", {"quality": 100, "subsampling": "4:4:4"}, FACE, 1),
        (FACE, "HEIF", {"quality": -1, "chroma": 444}, FACE, 1),
        (FACE.convert("RGBA"), "PNG", {}, FACE, 0),
        (FACE.convert("CMYK"), "TIFF", {}, FACE, 0),
        (FACE.convert("CMYK"), "JPEG", {"quality": 100}, FACE, 1),
        (GREY, "PNG", {}, GREY, 0),
        (PALETTE, "PNG", {}, PALETTE, 0),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG", {}, GREY, 0),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "TIFF", {}, GREY, 0),
        (FACE.rotate(90, expand=True), "PNG", {"exif": ROTATED_EXIF}, FACE, 0),
        (FACE.rotate(90, expand=True), "TIFF", {"exif": ROTATED_EXIF}, FACE, 0),
        (
            FACE.rotate(90, expand=True),
            "JPEG",
            {"exif": ROTATED_EXIF, "quality": 100, "subsampling": 0},
            FACE,
            1,
        ),
        (
            FACE.rotate(90, expand=True),
            "HEIF",
            {"exif": ROTATED_EXIF.tobytes(), "quality": -1, "chroma": 444},
            FACE,
            1,
        ),
    ],
)
def test_each_format_decodes_to_the_same_pixels(tmp_path, image, image_format, options, expected, tolerance):
    file = tmp_path / "wrong ü.JPG"
    image.save(file, image_format, **options)
    assert (
        np.abs(np.asarray(open_image(file), float) - np.asarray(expected.convert("RGB"))).mean() <= tolerance
    )


def test_mask_of_ones_is_rotated_and_rescaled(tmp_path):
    mask = (np.asarray(GREY) > 128).astype(np.uint8)
    Image.fromarray(mask).rotate(90, expand=True).save(tmp_path / "m.png", exif=ROTATED_EXIF)
    assert np.array_equal(open_mask(tmp_path / "m.png"), 255 * mask)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    "side, message", [(14_200, "cannot be read"), (16_000, "megapixels"), (60_000, "megapixels")]
)
def test_the_pixel_limit_is_read_from_the_header(tmp_path, side, message):
    file = tmp_path / "huge.png"
    GREY.save(file)
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content[:200])
    with pytest.raises(ImageDecodeError, match=message):
        open_image(file)


def test_corrupt_files_are_all_listed_before_training(faces, tmp_path, capfd):
    data = shutil.copytree(faces, tmp_path / "data")
    (data / "real/0001.png").write_bytes((data / "real/0001.png").read_bytes()[:300])
    (data / "fake/0002.png").write_text("")
    assert "--skip-damaged" in run_cli_expecting_error("train", "--data", data, "--outdir", tmp_path / "run")
    messages = capfd.readouterr().err
    assert "0001.png" in messages
    assert "0002.png" in messages
    assert not (tmp_path / "run").exists()
    assert len(build_manifest(resolve(data=data, skip_damaged=True))) == 118


def test_the_cache_of_large_images_is_exact_and_never_stale(tmp_path):
    def load_pixels(cache):
        cfg = resolve(data=tmp_path / "real")
        return next(
            Loader(build_manifest(cfg), 32, cfg, torch.device("cpu"), cache=cache).iterate_batches()
        ).x

    (tmp_path / "real").mkdir()
    for image in (FACE, GREY):
        image.resize((700, 700)).save(tmp_path / "real/a.bmp")
        assert all(torch.equal(load_pixels(tmp_path / "cache"), load_pixels(None)) for _ in range(2))
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_audit_detects_a_format_shortcut_on_twenty_images(tmp_path, capsys):
    write_faces(tmp_path, 10)
    assert audit_source(resolve(data=tmp_path))["shortcut"] is False
    for file in (tmp_path / "fake").iterdir():
        open_image(file).save(file, "JPEG")
    run_cli("audit", tmp_path, "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["counts"] == {"real": 10, "fake": 10}
    assert report["shortcut"] is True


def test_audit_counts_duplicates(tmp_path):
    rng = np.random.default_rng(0)
    for directory in ("train/real", "train/fake", "test/real", "test/fake"):
        (tmp_path / directory).mkdir(parents=True)
        for i in range(5):
            Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize((128, 128)).save(
                tmp_path / directory / f"{i}.png"
            )
    shutil.copy(tmp_path / "train/real/0.png", tmp_path / "test/real/copy.png")
    open_image(tmp_path / "train/real/1.png").resize((100, 100)).save(tmp_path / "test/fake/repost.jpg")
    report = audit_source(resolve(data=tmp_path))
    counts = {kind: list(report[f"{kind}_duplicates"].values())[:3] for kind in ("exact", "near")}
    assert counts == {"exact": [1, 1, 0], "near": [1, 1, 1]}  # pairs, across splits, across labels


@pytest.mark.parametrize("kind, value", [(10, struct.pack("<i", 38)), (2, b"72\0\0")], ids=["signed", "text"])
def test_mistyped_exif_tag_is_ignored(kind, value, tmp_path):
    entries = (
        struct.pack("<HHII", 0x0112, 3, 1, 6)
        + struct.pack("<HHI", 0x011A, kind, 1 if kind == 10 else 3)
        + value
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + struct.pack("<Iii", 0, -72, 1)
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert open_image(tmp_path / "a.jpg").size == (20, 40)


def test_png_with_long_text_is_read(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "node " * 400_000, zip=True)
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", pnginfo=text)
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    "kind", ["uint16 1", "uint16 255", "uint16 65535", "int32 1", "float32 1", "palette", "white", "black"]
)
def test_mask_encodings_decode_alike(kind, tmp_path):
    is_marked = np.arange(64).reshape(8, 8) % 5 == 0
    if kind == "palette":
        image = Image.fromarray(is_marked.astype(np.uint8))
        image.putpalette([0, 0, 0, 128, 0, 0])
    elif kind in ("white", "black"):
        image = Image.new("RGB", (8, 8), kind)
        image.putalpha(Image.fromarray(is_marked))
    else:
        image = Image.fromarray((is_marked * int(kind.split()[1])).astype(kind.split()[0]))
    image.save(tmp_path / "mask.tif")
    assert np.array_equal(open_mask(tmp_path / "mask.tif"), 255 * is_marked)


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def make_display_p3_profile():
    """Return littleCMS's sRGB profile, still named sRGB, with the colorants of Display P3."""
    profile = bytearray(SRGB_PROFILE)
    colorants = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in colorants.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("source", ["icc", "icc palette", "heic nclx", "avif nclx", "png cicp"])
def test_display_p3_is_converted_to_srgb(source):
    image = Image.new("RGB", (16, 16), (200, 100, 80))
    if source == "heic nclx":
        content = encode_image(
            image, "HEIF", quality=-1, chroma=444, color_primaries=12, transfer_characteristics=13
        )
    elif source == "avif nclx":
        content = encode_image(image, "AVIF", quality=100).replace(b"colrnclx\0\1", b"colrnclx\0\x0c")
    elif source == "png cicp":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([12, 13, 0, 1]))
        content = encode_image(image, "PNG", pnginfo=chunks)
    else:
        image = image.quantize() if source == "icc palette" else image
        content = encode_image(image, "PNG", icc_profile=make_display_p3_profile())
    assert np.allclose(open_image(io.BytesIO(content)).getpixel((8, 8)), (215, 93, 73), atol=2)


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"not a profile"], ids=["srgb", "invalid"])
@pytest.mark.parametrize("image", [FACE, GREY])
def test_srgb_and_invalid_profiles_leave_pixels_unchanged(image, profile):
    content = encode_image(image, "PNG", icc_profile=profile)
    assert np.array_equal(open_image(io.BytesIO(content)), image.convert("RGB"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_may_lack_its_end_marker_and_nothing_else(mode, options):
    content = encode_image(FACE.resize((32, 32)).convert(mode), "JPEG", **options)
    expected = open_image(io.BytesIO(content))
    for missing_count in (1, 2):
        assert np.array_equal(open_image(io.BytesIO(content[:-missing_count])), expected)
    for length in range(content.index(b"\xff\xda"), len(content) - 3):
        with pytest.raises(ImageDecodeError):
            open_image(io.BytesIO(content[:length]))


def test_hidden_files_are_counted(tmp_path, capfd):
    for name in ("a.png", ".b.png", ".c.png"):
        (tmp_path / name).touch()
    assert find_files(tmp_path) == [tmp_path / "a.png"]
    assert "Skipping 2 hidden" in capfd.readouterr().err
