"""Video decoding gives the frames that a player shows, in every container format."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from conftest import PORTRAIT
from PIL import Image, ImageOps

from red.data.images import open_image
from red.predict import Judge
from red.predict.video import Video

CLOSED_GOP = {"x264-params": "keyint=25:min-keyint=25:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = {"x264-params": "keyint=14:min-keyint=14:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
FAST_START = {"movflags": "faststart"}


@pytest.fixture(scope="module")
def judge():
    return Judge("bundled:robust")


def draw_index(index):
    bits = np.unpackbits(np.uint8([index]))[None]
    return Image.fromarray(255 * bits).resize((128, 64), Image.Resampling.NEAREST).convert("RGB")


def read_index(image):
    return np.packbits(np.asarray(image)[32, 8::16, 0] > 128).item()


NUMBERED_FRAMES = [draw_index(index) for index in range(60)]


def encode_video(
    images,
    container_format="mp4",
    codec="libx264",
    options=CLOSED_GOP,
    muxer_options=None,
    configure=None,
    timestamps=None,
):
    # `faststart` needs a file that the muxer can open again; the working directory is temporary.
    with av.open("encoded", "w", format=container_format, options=muxer_options or {}) as container:
        track = container.add_stream(
            codec, 25, options=dict(options), width=images[0].width, height=images[0].height
        )
        if configure:
            configure(track)
        for pts, image in zip(timestamps or range(len(images)), images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = pts
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
    with open("encoded", "rb") as file:
        return file.read()


def read_video(content):
    video = Video(io.BytesIO(content))
    return video, {frame.number: frame.render() for frame in video.read_frames()}


@pytest.mark.parametrize(
    "container_format, codec, options",
    [
        *[(name, "libx264", CLOSED_GOP) for name in ("mp4", "mpegts", "matroska", "flv", "avi")],
        *[(name, "libx264", OPEN_GOP) for name in ("mp4", "mpegts", "matroska")],
        *[(name, "mpeg2video", {"bf": "2"}) for name in ("mpeg", "mpegts")],
        ("mpegts", "libx264", {"x264-params": "keyint=infinite:scenecut=0"}),
        ("avi", "mpeg4", {"bf": "2"}),
        ("asf", "wmv2", {}),
        ("webm", "libvpx", {}),
    ],
)
def test_frame_indices_and_times_are_exact(container_format, codec, options):
    video, frames = read_video(encode_video(NUMBERED_FRAMES, container_format, codec, options))
    assert list(frames) == [read_index(image) for image in frames.values()] == list(range(60))
    assert np.allclose(video.times, np.arange(61) / 25, atol=0.002)
    assert not video.is_damaged


def test_concatenated_transport_streams_are_counted_through():
    content = encode_video(NUMBERED_FRAMES[:30], "mpegts") + encode_video(NUMBERED_FRAMES[30:], "mpegts")
    video, frames = read_video(content)
    assert list(frames) == [read_index(image) for image in frames.values()] == list(range(60))
    assert np.allclose(video.times, np.arange(61) / 25)


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "mpegts"])
def test_variable_frame_rate_and_start_time(container_format):
    timestamps = [2500, 2501, 2502, 2550, 2551, 2600]
    video, frames = read_video(encode_video(NUMBERED_FRAMES[:6], container_format, timestamps=timestamps))
    assert [read_index(image) for image in frames.values()] == list(range(6))
    assert np.allclose(video.times[:6], [0, 0.04, 0.08, 2, 2.04, 4])
    assert not video.is_damaged


def test_frame_numbers_recover_after_corrupt_data():
    content = bytearray(encode_video(NUMBERED_FRAMES))
    with av.open(io.BytesIO(content)) as container:
        packet = list(container.demux())[9]
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    video, frames = read_video(bytes(content))
    assert video.is_damaged
    assert [read_index(frames[index]) for index in range(25, 60)] == list(range(25, 60))


def test_frames_hidden_by_an_edit_list_are_not_sampled():
    video, frames = read_video(encode_video(NUMBERED_FRAMES, timestamps=range(-40, 20)))
    assert [read_index(image) for image in frames.values()] == list(range(40, 60))
    assert video.times[0] == 0
    assert not video.is_damaged


@pytest.mark.parametrize(
    "container_format, muxer_options",
    [("mp4", FAST_START), ("matroska", {}), ("mpegts", {}), ("avi", {}), ("flv", {})],
)
def test_truncation_is_detected(container_format, muxer_options):
    noise = np.random.default_rng(0).integers(256, size=(40, 48, 48, 3), dtype=np.uint8)
    content = encode_video(list(map(Image.fromarray, noise)), container_format, muxer_options=muxer_options)
    video, frames = read_video(content[: len(content) * 2 // 3])
    assert video.is_damaged and 0 in frames and video.frame_count < 40


def test_truncated_video_is_not_predicted_real(judge, monkeypatch):
    monkeypatch.setattr(judge.rule, "decide_verdict", lambda *_, **__: ("real", ""))
    content = encode_video([open_image(PORTRAIT).reduce(2)] * 20, "matroska", "mpeg4", {"g": "1"})
    assert set(judge.predict(content).verdict) == {"real"}
    rows = judge.predict(content[: len(content) // 2])
    assert set(rows.verdict) == {"unsure"}
    assert "truncated" in rows.reason[0] and "truncated" in rows.summary[0]


@pytest.mark.parametrize("stored_size, ratio", [((64, 64), Fraction(2)), ((128, 32), Fraction(1, 2))])
def test_sample_aspect_ratio_is_applied(stored_size, ratio):
    def set_ratio(track):
        track.codec_context.sample_aspect_ratio = ratio

    _, frames = read_video(encode_video([draw_index(77).resize(stored_size)], configure=set_ratio))
    assert frames[0].size == (128, 64) and read_index(frames[0]) == 77


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(degrees, is_mirrored):
    stored = open_image(PORTRAIT).resize((48, 64))
    content = encode_video(
        [stored], configure=lambda track: track.set_display_rotation(degrees, hflip=is_mirrored)
    )
    expected = stored.rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if is_mirrored else expected
    assert np.abs(np.asarray(read_video(content)[1][0], float) - expected).mean() < 12


def test_wide_gamut_video_is_converted():
    def set_display_p3(track):
        track.codec_context.color_primaries = 12
        track.codec_context.color_trc = 13

    _, frames = read_video(
        encode_video([Image.new("RGB", (32, 32), (200, 100, 80))], configure=set_display_p3)
    )
    assert np.allclose(frames[0].getpixel((9, 9)), (215, 93, 73), atol=4)


def test_cover_art_is_not_the_video_track():
    stream = io.BytesIO()
    with av.open(stream, "w", format="mp4") as container:
        cover = container.add_stream("png", width=128, height=64, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic
        track = container.add_stream("mpeg4", 25, width=128, height=64)
        for output, images in ((cover, [draw_index(255)]), (track, NUMBERED_FRAMES[:3])):
            for frame in [*map(av.VideoFrame.from_image, images), None]:
                container.mux(output.encode(frame))
    assert [read_index(image) for image in read_video(stream.getvalue())[1].values()] == [0, 1, 2]


def test_audio_only_file_names_the_cause(judge, tmp_path):
    with av.open(str(tmp_path / "voice.mp4"), "w") as container:
        track = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(track.encode(silence) + track.encode(None))
    assert "no video track" in judge.predict(tmp_path).reason.item()


def test_same_as_compares_every_sampled_frame(judge):
    opening = NUMBERED_FRAMES[20:22]
    clips = [
        encode_video([*opening, draw_index(last)], name)
        for last, name in ((1, "mp4"), (2, "mp4"), (1, "matroska"))
    ]
    rows = judge.predict(*clips, opening[0]).drop_duplicates("path")
    assert list(rows.same_as) == ["", "", "<input 1>", ""]
