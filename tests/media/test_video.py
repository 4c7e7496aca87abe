import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.media.cases import draw, output_for, probe, psnr, quadrants, read
from tests.media.made import (
    COLOURS,
    clip,
    four_colours,
    frame_numbers,
    numbered_frames,
    save,
    stored_as,
    texture,
)
from tests.paths import GOLDEN, SHARED, needs_shared
from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import Geometry
from wdsloader.geometry.scale import Area
from wdsloader.media.output import Output
from wdsloader.media.video import conversion as frames_module
from wdsloader.media.video.clip import Video
from wdsloader.media.video.decoding import FrameDecoder

FRAMES = numbered_frames(9)
MOVING = [np.roll(texture(96, 128), 3 * step, axis=1) for step in range(12)]


def check(data, count=9, fps=16, colours=COLOURS, size=(64, 96)):
    found = probe(data)
    assert (found.kind, found.height, found.width, found.frames) == ("video", *size, count)
    assert (found.fps, found.seconds) == pytest.approx((fps, count / fps))
    with Video(data) as video:
        assert (video.size, video.fps) == (size, found.fps)
        np.testing.assert_allclose(video.times, np.arange(count) / fps)
    for pixels in (read(data), draw(data), draw(data, (48, 80))):
        np.testing.assert_allclose(quadrants(pixels[:, -1]), colours, atol=6)
        assert frame_numbers(pixels) == list(range(count))


def refuse(data, cause, paths=(probe, read, draw)):
    for path in paths:
        with pytest.raises(SampleFault, match=f"^{cause}"):
            path(data)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("format", "codec", "pix_fmt"),
    [
        ("mp4", "libx264", "yuv422p"),
        ("mp4", "libx264rgb", "rgb24"),
        ("mp4", "libx265", "yuv444p12le"),
        ("mov", "prores_ks", "yuv422p10le"),
        ("mov", "png", "rgb24"),
        ("matroska", "ffv1", "yuv411p"),
        ("matroska", "libx264", "yuv420p"),
        ("webm", "libvpx", "yuv420p"),
        ("ivf", "libvpx-vp9", "yuv420p"),
        ("avi", "libx264", "yuv420p"),
        ("avi", "mjpeg", "yuvj420p"),
        ("mpegts", "libx264", "yuv420p"),
        ("mpegts", "libx265", "yuv420p"),
        ("mpegts", "mpeg2video", "yuv420p"),
        ("mpeg", "mpeg2video", "yuv420p"),
        ("flv", "libx264", "yuv420p"),
        ("asf", "wmv2", "yuv420p"),
        ("mxf", "mpeg2video", "yuv420p"),
    ],
)
def test_containers_and_codecs(format, codec, pix_fmt):
    check(clip(FRAMES, format, codec, pix_fmt, rate=25), fps=25)


@pytest.mark.parametrize("rate", [Fraction(30000, 1001), Fraction(24000, 1001), 30, 60])
def test_millisecond_timestamps_give_the_exact_rate(rate):
    check(clip(FRAMES, "matroska", rate=rate), fps=float(rate))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("matrix", "code"), [("ITU709", 1), ("SMPTE240M", 7), ("BT2020", 9)])
def test_colour_matrices(matrix, code, pix_fmt):
    check(clip(FRAMES, pix_fmt=pix_fmt, matrix=matrix, colorspace=code))


def test_interlaced():
    check(clip(FRAMES, options={"x264-params": "interlaced=1"}))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_display_matrix(turns, mirrored, format):
    stored = np.rot90(FRAMES[:, :, ::-1] if mirrored else FRAMES, -turns, axes=(1, 2))
    check(clip(stored, format, prepare=lambda s: s.set_display_rotation(90 * turns, mirrored)))


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
def test_pixel_aspect_stated_only_in_the_bitstream(format):
    data = clip(numbered_frames(9, 64, 48), format, options={"x264-params": "sar=2/1"})
    check(data.replace(b"pasp", b"free"))


def test_pixel_aspect_applies_before_rotation():
    stored = [stored_as(frame, 6) for frame in numbered_frames(9, 32, 96)]
    data = clip(
        stored, sample_aspect_ratio=Fraction(2), prepare=lambda s: s.set_display_rotation(-90)
    )
    check(data)


@pytest.mark.parametrize(
    ("format", "codec", "pix_fmt"), [("mov", "png", "rgba"), ("webm", "libvpx-vp9", "yuva420p")]
)
def test_transparency_is_white(format, codec, pix_fmt):
    frames = np.pad(FRAMES, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    frames[:, :24, :36, 3] = 0
    check(clip(frames, format, codec, pix_fmt), colours=[[255] * 3, *COLOURS[1:]])


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_is_tone_mapped(transfer):
    dim = COLOURS * 0.8
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * (dim / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        luminance = (nits / 1000 @ [0.2627, 0.678, 0.0593])[:, None]
        scene = nits / 1000 * luminance ** (-1 / 6)
        bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    frame = four_colours(colours=np.rint(signal * 65535).astype(np.uint16))
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    tags["options"] = {"x265-params": "log-level=none:bframes=0"}  # or 2 frames get random times
    data = clip([frame] * 2, "mp4", "libx265", "yuv420p10le", matrix="BT2020", **tags)
    for pixels in (read(data), draw(data, (32, 48))):
        np.testing.assert_allclose(quadrants(pixels[:, 0]), dim, atol=8)


def test_hdr_highlights_are_compressed_not_clipped():
    greys = np.rint(np.array([0.58, 0.62, 0.66, 0.75])[:, None] * np.full(3, 65535))
    frame = four_colours(colours=greys.astype(np.uint16))
    levels = quadrants(read(clip([frame], pix_fmt="yuv420p10le", color_trc=16))[:, 0])[:, 1]
    assert levels[0] > 215 and (np.diff(levels) > 2).all()


SEEKABLE = {
    "h264": ("mp4", "libx264", {"x264-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0"}),
    "h264 open": ("mp4", "libx264", {"x264-params": "keyint=8:b-adapt=0:scenecut=0:open-gop=1"}),
    "h264 refresh": ("mp4", "libx264", {"x264-params": "keyint=8:intra-refresh=1"}),
    "h264 ts": ("mpegts", "libx264", {"x264-params": "keyint=8:b-adapt=0:scenecut=0:open-gop=1"}),
    "h264 avi": ("avi", "libx264", {"x264-params": "keyint=8:b-adapt=0:scenecut=0"}),
    "hevc open": ("matroska", "libx265", {"x265-params": "keyint=8:log-level=none"}),
    "vp9": ("webm", "libvpx-vp9", {"g": "8"}),
    "mpeg2": ("mpegts", "mpeg2video", {"g": "9", "bf": "2"}),
    "mpeg4": ("mp4", "mpeg4", {"g": "9", "bf": "2"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEKABLE)
def test_any_choice_of_frames_equals_a_plain_decode_on_any_threads(name):
    format, codec, options = SEEKABLE[name]
    data = clip(numbered_frames(40), format, codec, rate=25, options=options)
    every = draw(data, (48, 80))
    assert frame_numbers(every) == list(range(40))
    random = np.random.default_rng(0)
    choices = [[frame] for frame in range(40)]
    choices += [sorted(random.integers(0, 40, count).tolist()) for count in (2, 3, 5, 9, 30)]
    for frames in choices:
        for threads in (1, 3):
            drawn = draw(data, (48, 80), frames, threads)
            np.testing.assert_array_equal(drawn, every[:, frames], f"{frames} on {threads}")


@pytest.mark.parametrize("name", ["h264", "h264 open", "hevc open", "vp9"])
def test_only_the_needed_groups_are_decoded(name, monkeypatch):
    format, codec, options = SEEKABLE[name]
    data = clip(numbered_frames(40), format, codec, options=options)
    fed, decode = [], FrameDecoder._decode
    monkeypatch.setattr(FrameDecoder, "_decode", lambda *args: fed.extend(args[1]) or decode(*args))
    assert frame_numbers(draw(data, frames=[8, 9, 33])) == [8, 9, 33]
    assert len(fed) <= 16 and min(fed) > 0


def test_a_stream_joined_late_starts_at_its_first_whole_frame():
    data = clip(numbered_frames(40), "mpegts", options=SEEKABLE["h264 ts"][2])
    with av.open(io.BytesIO(data)) as container:
        start = [packet.pos for packet in container.demux()][3]
    late = data[: 3 * 188] + data[start:]
    assert probe(late).frames == 32
    assert frame_numbers(read(late)) == list(range(8, 40))


def test_several_outputs_and_another_thread():
    outputs = [
        output_for((64, 96), size, 3, channels=c) for size, c in (((32, 48), 3), ((40, 60), 1))
    ]
    with Video(clip(FRAMES)) as video, ThreadPoolExecutor(1) as pool:
        assert pool.submit(video.render, [2, 2, 7], outputs).result() == 3
        with pytest.raises(ValueError, match=r"must ascend within 0\.\.8"):
            video.render([3, 9], outputs)
    assert [frame_numbers(output.pixels) for output in outputs] == [[2, 2, 7]] * 2


def animation(format, **options):
    first, *rest = (Image.fromarray(frame) for frame in FRAMES)
    options = {"duration": 50, "quality": 100, **options}
    return save(first, format, save_all=True, append_images=rest, **options)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_animations(format):
    data = animation(format)
    check(data, fps=20)
    assert frame_numbers(draw(data, frames=[3, 3, 8], threads=2)) == [3, 3, 8]
    refuse(data[: len(data) * 9 // 10], "is truncated")


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_animation_with_uneven_delays(format):
    data = animation(format, duration=[100] * 4 + [500] + [100] * 4)
    np.testing.assert_allclose(Video(data).times, [0, 0.1, 0.2, 0.3, 0.4, 0.9, 1, 1.1, 1.2])
    assert probe(data).seconds == pytest.approx(1.3)


def test_gif_without_delays_plays_as_in_a_browser():
    check(animation("GIF", duration=0), fps=10)


def test_the_poster_of_an_animated_png_is_no_frame():
    assert frame_numbers(read(animation("PNG", default_image=True))) == list(range(1, 9))


@pytest.mark.parametrize(
    "case", json.loads((GOLDEN / "pixels.json").read_text())["area_video"], ids=lambda c: c["key"]
)
@pytest.mark.parametrize("scaler", ["ffmpeg", "kernel"])
def test_golden(case, scaler, monkeypatch):
    if scaler == "ffmpeg":
        monkeypatch.setattr(frames_module, "supports_ycbcr", lambda: False)
    expected = np.load(GOLDEN / "area_video.npz")[case["key"]].transpose(3, 0, 1, 2)
    geometry = Geometry(tuple(case["resized"]), (0, 0), tuple(case["cropped"]))
    with Video((GOLDEN / case["input"]).read_bytes()) as video:
        output = Output(np.zeros(expected.shape, np.uint8), geometry, video.size)
        video.render(range(case["used_frames"]), [output])
    error = np.abs(output.pixels.astype(int) - expected)
    # The golden frames are FFmpeg's, so any other scaler has a wider tolerance.
    worst, mean = (24, 1.0) if scaler == "ffmpeg" else (48, 3.5)
    if geometry.resized == video.size:
        worst, mean = 3, 1.0
    assert error.max() <= worst and error.mean() <= mean


@pytest.mark.slow
@needs_shared
def test_bench_clips_keep_38_db():
    with tarfile.open(SHARED / "bench/clips-0000.tar") as tar:
        clips = [tar.extractfile(member).read() for member in tar if "src" in member.name]
    for data in clips:
        video = Video(data)
        resized = Area(480, 832).geometry(*video.size).resized
        with av.open(io.BytesIO(data)) as container:
            frame = next(container.decode(video=0))
            reference = frame.to_ndarray(height=resized[0], width=resized[1], format="rgb24")
        assert psnr(draw(data, resized, [0])[:, 0], reference.transpose(2, 0, 1)) >= 38
