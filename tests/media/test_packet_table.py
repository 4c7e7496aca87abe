"""A clip that is decoded from its packet table gives what the whole file gives."""

import functools
import tarfile

import numpy as np
import pytest

from tests.media.made import clip, texture
from tests.media.test_misreads import with_clean_aperture
from tests.media.test_tool_habits import copied
from tests.paths import SHARED, needs_shared
from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import Geometry
from wdsloader.media.members import VIDEO_EXTENSIONS, describe_member
from wdsloader.media.output import UINT8, Output
from wdsloader.media.video import packet_table
from wdsloader.media.video.clip import Video
from wdsloader.media.video.container_track import ContainerTrack
from wdsloader.media.video.packet_table import TableTrack

FRAMES = [np.roll(texture(64, 96), 2 * number, 1) for number in range(40)]
BT709 = {"matrix": "ITU709", "colorspace": 1, "color_primaries": 1, "color_trc": 1}


def made(format="mp4", codec="libx264", pix_fmt="yuv420p", options=(), **settings):
    options = {"g": "12"} | dict(options)
    return clip(FRAMES, format, codec, pix_fmt, options=options, **settings)


def hevc(parameters=""):
    return made(codec="libx265", options={"x265-params": f"log-level=none:{parameters}"})


def restamped(change):
    def edit(packets):
        for packet in packets:
            packet.pts, packet.dts = change(packet.pts), change(packet.dts)
        return packets

    return copied(made(), "mp4", edit)


def upside_down(stream):
    """FFmpeg scales such a clip, and it heeds the siting."""
    stream.set_display_rotation(180)


CLIPS = {
    "h264": made,
    "open groups": lambda: made(options={"x264-params": "open-gop=1:scenecut=0"}),
    "fragments": lambda: made(muxer={"movflags": "frag_keyframe+empty_moov"}),
    "matroska": lambda: made("matroska"),
    "flv": lambda: made("flv"),
    "hidden start": lambda: restamped(lambda stamp: stamp - 5 * 1024),
    "varying rate": lambda: restamped(lambda stamp: stamp + max(0, stamp - 9000)),
    "rotated": lambda: made(prepare=lambda stream: stream.set_display_rotation(90)),
    "cropped": lambda: with_clean_aperture(made(), 80, 1, 48, 1, 2, 1, 0, 1),
    "bt709": lambda: made(**BT709),
    "hdr": lambda: made(pix_fmt="yuv420p10le", color_primaries=9, color_trc=18),
    "hevc": hevc,
    "hevc in layers": lambda: hevc("temporal-layers=3"),
    "vp9": lambda: made("webm", "libvpx-vp9", **BT709),
    "vp9 with siting": lambda: made(
        "webm", "libvpx-vp9", options={"chroma_sample_location": "topleft"}, prepare=upside_down
    ),
}


@pytest.fixture(autouse=True)
def any_clip_is_long(monkeypatch):
    monkeypatch.setattr(packet_table, "_LEAST_FRAMES", 2)


@functools.cache
def sample(name):
    return CLIPS[name]()


def table_of(data, suffix="mp4"):
    return describe_member(suffix, 512, len(data), 0, data[:4096], lambda: data)[0].packets


def drawn(video, frames):
    """At half the size, where the chroma's siting shows."""
    size = tuple(max(1, side // 2) for side in video.size)
    pixels = np.zeros((3, len(frames), *size), np.uint8)
    count = video.render(frames, [Output(pixels, Geometry(size, (0, 0), size), video.size, UINT8)])
    return pixels[:, :count]


def compare(data, table, threads=1):
    """Returns the spans that were read for the last frame, and those that were foreseen."""
    spans = []

    def read(start, stop):
        spans.append((start, stop))
        return memoryview(data)[start:stop]

    track = TableTrack(table, read)
    listed, whole = Video(track, threads=threads), Video(data)
    assert (listed.size, listed.fps) == (whole.size, whole.fps)
    assert np.array_equal(listed.times, whole.times)
    assert np.array_equal(listed.key_frames, whole.key_frames)
    last = len(whole.times) - 1
    for frames in (range(min(last, 40)), [0, last // 3, last // 3, last // 2], [last]):
        spans.clear()
        assert np.array_equal(drawn(listed, frames), drawn(whole, frames))
    return spans, track.spans([last])


@pytest.mark.slow
@pytest.mark.parametrize("name", CLIPS)
def test_the_same_frames_from_the_foreseen_bytes(name):
    data = sample(name)
    for threads in (1, 2):
        read, foreseen = compare(data, table_of(data), threads)
        assert read == foreseen
        assert sum(stop - start for start, stop in read) < len(data) / 2


@needs_shared
@pytest.mark.slow
def test_the_same_frames_from_recorded_clips():
    def recorded():
        for path in sorted(SHARED.glob("**/*")):
            if path.suffix[1:] in VIDEO_EXTENSIONS:
                yield path.read_bytes()
            elif path.suffix == ".tar" and path.parent.name in ("video", "torchcodec"):
                with tarfile.open(path) as tar:
                    clips = (m for m in tar if m.name.rpartition(".")[2] in VIDEO_EXTENSIONS)
                    yield from (tar.extractfile(member).read() for member in clips)

    tables = [(data, table) for data in recorded() if (table := table_of(data))]
    assert len(tables) > 10
    for data, table in tables:
        try:
            Video(data).read()
        except SampleFault:
            continue
        compare(data, table)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("format", "codec", "pix_fmt"),
    [
        ("mpegts", "libx264", "yuv420p"),  # Packets are scattered.
        ("avi", "libx264", "yuv420p"),  # Frames are found by counting.
        ("webm", "libvpx-vp9", "yuva420p"),  # The alpha lies beside the packets.
        ("mov", "mjpeg", "yuvj420p"),
    ],
)
def test_a_clip_that_needs_its_container_has_no_table(format, codec, pix_fmt):
    assert table_of(made(format, codec, pix_fmt)) is None


def test_a_changed_packet_is_a_fault_even_where_the_decoder_is_silent():
    data = bytearray(sample("hevc"))
    table = table_of(bytes(data))
    data[TableTrack(table).spans([39])[0][1] - 2] ^= 1
    with pytest.raises(SampleFault, match="has changed since"):
        drawn(Video(TableTrack(table, lambda a, b: memoryview(data)[a:b])), [39])


def test_a_damaged_table_is_a_fault():
    table = table_of(sample("h264"))
    for damaged in (table[:1], table[:-3], table[:40] + b"?" + table[41:]):
        with pytest.raises(SampleFault, match="damaged packet table"):
            TableTrack(damaged)


@pytest.mark.parametrize(("name", "skips"), [("hevc", True), ("hevc in layers", False)])
def test_hevc_skips_only_frames_that_none_refers_to(name, skips, monkeypatch):
    data, wanted, decoded = sample(name), [10, 22, 35], []
    everything = Video(data).read()
    tagged = "wdsloader.media.video.decoding.FrameDecoder._tagged"
    monkeypatch.setattr(tagged, lambda _, frame: decoded.append(frame.pts) or frame)
    pictures = np.stack(list(Video(data).pictures(wanted)))
    assert np.array_equal(pictures.transpose(3, 0, 1, 2), everything[:, wanted])
    runs = ContainerTrack("mov", data).runs(wanted)
    assert (len(decoded) < sum(max(taken) + 1 - start for start, taken in runs)) == skips
