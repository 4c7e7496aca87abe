"""A few frames of a long clip cost a few of its bytes."""

import functools
import gzip
import io
import os
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import shard_tools
import wdsloader as wl
from tests.samples import write_tar
from tests.servers import HttpServer
from wdsloader.fields.member_bytes import _ClipParts
from wdsloader.media.video import packet_table
from wdsloader.media.video.track import Track

pytestmark = pytest.mark.slow

COUNT, FPS, RATE = 480, 8, 8000
RUN = wl.Frames(9, pick="random_start")


@functools.cache
def long_clip(group=16, format="mp4"):
    """A minute. Bars give each frame's number, and the sound's level is the time in minutes."""
    stream, random = io.BytesIO(), np.random.default_rng(group)
    with av.open(stream, "w", format=format) as container:
        parameters = f"keyint={group}:scenecut=0:bframes=2"
        video = container.add_stream(
            "libx264", FPS, {"preset": "ultrafast", "crf": "8", "x264-params": parameters}
        )
        video.height, video.width = 48, 72
        audio = container.add_stream("pcm_s16le", RATE, layout="mono") if format == "mov" else None
        for number in range(COUNT):
            picture = random.integers(0, 256, (48, 72, 3), np.uint8)
            picture[:16] = (255 * (number >> np.arange(9) & 1)).repeat(8)[:, None]
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            if audio:
                levels = np.full((1, RATE // FPS), 32768 * number // COUNT, np.int16)
                sound = av.AudioFrame.from_ndarray(levels, "s16", "mono")
                sound.sample_rate, sound.time_base = RATE, Fraction(1, RATE)
                sound.pts = number * RATE // FPS
                container.mux(audio.encode(sound))
        container.mux(video.encode())
    return stream.getvalue()


def numbers(pixels):
    return ((pixels[0, 0, :, 8, 4::8] > 128) * 2 ** torch.arange(9)).sum(1).tolist()


def write_pairs(folder, source, target, suffix="mp4"):
    members = {"src.mp4": source, f"tgt.{suffix}": target, "txt": "edit"}
    pairs = [(f"{key}.{name}", data) for key in range(4) for name, data in members.items()]
    return write_tar(folder / "a.tar", pairs)


def load(data, frames=RUN, **options):
    options = {"batch_size": 1, "dtype": torch.uint8, "on_error": "raise"} | options
    loader = wl.Loader(data, frames=frames, **options)
    return list(loader), loader.stats()["bytes_read"]


def load_whole(tar, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packet_table, "_LEAST_FRAMES", COUNT + 1)
        copy = tar.parent / "whole" / "a.tar"
        copy.parent.mkdir()
        copy.write_bytes(tar.read_bytes())
        return load(copy, *arguments, **options)


def assert_same(batches, expected):
    assert len(batches) == len(expected) == 4
    for batch, other in zip(batches, expected, strict=True):
        assert all(torch.equal(batch[name], other[name]) for name in ("source", "target", "fps"))


@pytest.fixture
def no_late_read(monkeypatch):
    monkeypatch.setattr(_ClipParts, "_read_late", lambda *_: pytest.fail("was not read ahead"))


@pytest.mark.usefixtures("no_late_read")
@pytest.mark.parametrize(
    "frames",
    [
        RUN,
        wl.Frames(5, fps=2),
        wl.Frames(5, pick="uniform", snap=True),
        wl.Frames(1, pick="random"),
    ],
)
def test_a_tenth_of_the_bytes_gives_the_same_batches(tmp_path, frames):
    tar = write_pairs(tmp_path, long_clip(), long_clip(12, "matroska"), "mkv")
    (batches, read), (expected, whole) = load(tar, frames), load_whole(tar, frames)
    assert_same(batches, expected)
    assert 10 * read < whole


@pytest.mark.usefixtures("no_late_read")
def test_a_built_set_is_read_in_part_from_a_server(tmp_path):
    rows = [{"src": long_clip(), "tgt": long_clip(12), "prompt": f"edit {n}"} for n in range(4)]
    shard_tools.build(rows, tmp_path / "set", workers=1)
    with HttpServer(tmp_path) as server:
        loader = wl.Loader(f"{server.url}/set", frames=RUN, batch_size=1, dtype=torch.uint8)
        server.reset_counts()
        assert_same(list(loader), load(tmp_path / "set")[0])
        assert loader.stats()["bytes_read"] <= server.bytes_sent < 8 * len(long_clip()) / 10


@pytest.mark.parametrize(
    ("suffix", "make"),
    [("ts", lambda: long_clip(16, "mpegts")), ("mp4.gz", lambda: gzip.compress(long_clip(), 1))],
)
@pytest.mark.usefixtures("no_late_read")
def test_a_partner_with_no_table(tmp_path, suffix, make):
    tar = write_pairs(tmp_path, long_clip(), make(), suffix)
    assert_same(load(tar)[0], load_whole(tar)[0])


def test_a_false_key_frame_costs_a_later_read_that_is_counted(tmp_path, monkeypatch):
    tar, runs = write_pairs(tmp_path, long_clip(), long_clip()), Track.runs
    expected, planned = load(tar)

    def start_too_late(track, frames):
        return [(start + 1, taken) for start, taken in runs(track, frames)]

    monkeypatch.setattr(Track, "runs", start_too_late)
    batches, read = load(tar)
    assert_same(batches, expected)
    assert read > planned + sum(numbers(b["source"])[0] for b in batches) * len(long_clip()) / COUNT


def test_a_changed_shard_is_noticed(tmp_path):
    tar = write_pairs(tmp_path, long_clip(), long_clip())
    shard_tools.index(tmp_path, workers=1)
    loader, before = wl.Loader(tmp_path, frames=RUN, batch_size=1), tar.stat()
    tar.write_bytes(tar.read_bytes().replace(b"2.tgt.mp4", b"2.tgt.mov"))
    os.utime(tar, ns=(before.st_atime_ns, before.st_mtime_ns))  # so that only its header tells
    with pytest.raises(wl.DataError, match="sample 2: the shard has changed since it was indexed"):
        list(loader)


@pytest.mark.parametrize("pick", ["random_start", "uniform", "random"])
@pytest.mark.parametrize("group", [60, 50])
def test_snapped_clips_show_the_same_instants_as_planned(tmp_path, pick, group):
    tar = write_pairs(tmp_path, long_clip(60), long_clip(group))
    frames = wl.Frames(5, pick=pick, snap=True)
    batches, _ = load(tar, frames)
    assert_same(batches, load_whole(tar, frames)[0])
    for batch in batches:
        shown = numbers(batch["source"])
        assert shown == numbers(batch["target"]) == sorted(set(shown))
        assert len(shown) == 5
        assert shown[0] % 60 == 0 or shown[0] % group == 0


@pytest.mark.usefixtures("no_late_read")
def test_sound_follows_the_snapped_frames(tmp_path):
    tar = write_pairs(tmp_path, long_clip(), long_clip(16, "mov"), "mov")
    fields = {
        "source": "src",
        "target": "tgt",
        "sound": wl.Field("tgt", kind="audio", sample_rate=RATE),
    }
    batches, _ = load(tar, wl.Frames(9, pick="random_start", snap=True), fields=fields)
    for batch in batches:
        heard = (batch["sound"][0, 0, 500::1000] * COUNT).round().tolist()
        assert heard == numbers(batch["target"])
        assert heard[0] % 16 == 0
