"""Clips that are cut short, damaged, irregular or past a limit."""

import io
import itertools
import struct
import subprocess
import sys
import textwrap
import threading
import time

import av
import numpy as np
import psutil
import pytest

from tests.media.cases import draw, output_for, probe, read
from tests.media.made import (
    clip,
    frame_numbers,
    numbered_frames,
)
from tests.media.test_video import FRAMES, MOVING, animation, check, refuse
from tests.paths import ROOT
from wdsloader.errors import SampleFault
from wdsloader.media import formats
from wdsloader.media.video import clip as video_module
from wdsloader.media.video.clip import Video
from wdsloader.media.video.decoding import FrameDecoder


@pytest.mark.parametrize(
    ("format", "muxer"),
    [
        ("matroska", {}),
        ("matroska", {"live": "1"}),
        ("mov", {"movflags": "frag_every_frame+empty_moov"}),
        ("avi", {}),
        ("mpegts", {}),
        ("flv", {}),
    ],
)
def test_truncation(format, muxer):
    data = clip(MOVING, format, muxer=muxer)
    assert probe(data).frames == len(MOVING)
    for share in (0.3, 0.6, 0.85):
        refuse(data[: int(len(data) * share) | 1], "is truncated")


@pytest.mark.parametrize("format", ["matroska", "avi"])
def test_truncation_between_frames(format):
    data = clip(MOVING, format)
    with av.open(io.BytesIO(data)) as container:
        end = [packet.pos for packet in container.demux()][8]
    refuse(data[:end], "is truncated")


def test_data_after_the_last_box_is_harmless():
    check(clip(FRAMES) + b"trailer that a phone appended")


def damaged(codec):
    data = clip(MOVING, "mp4", codec)
    with av.open(io.BytesIO(data)) as container:
        packet = next(container.demux())
        at = packet.pos + packet.size * 2 // 3
    return data[:at] + np.random.default_rng(1).bytes(400) + data[at + 400 :]


def python_threads():
    """Old torchvision sends FFmpeg's log to Python, which then lists FFmpeg's threads for ever."""
    return sum(not thread.name.startswith("Dummy") for thread in threading.enumerate())


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize("threads", [1, 3])
def test_damage_is_a_fault_and_leaves_no_thread(codec, threads):
    data = damaged(codec)
    before = psutil.Process().num_threads(), python_threads()
    with pytest.raises(SampleFault, match=r"^is corrupt") as kept:
        draw(data, frames=[5, 6], threads=threads)
    assert kept.traceback
    assert python_threads() == before[1]
    deadline = time.monotonic() + 2  # the system lists a joined thread for a moment longer
    while psutil.Process().num_threads() > before[0]:
        assert time.monotonic() < deadline


@pytest.mark.slow
def test_damage_does_not_hang_when_ffmpeg_logs_to_python(tmp_path):
    """Old torchvision turns that on. In a process of its own, since no signal ends such a hang."""
    (path := tmp_path / "a.mp4").write_bytes(damaged("libx264"))
    script = """
        import contextlib, pathlib, sys, av.logging
        from tests.media.cases import draw
        from wdsloader.errors import SampleFault
        av.logging.set_level(av.logging.DEBUG)
        for _ in range(60):
            with contextlib.suppress(SampleFault):
                draw(pathlib.Path(sys.argv[1]).read_bytes(), frames=[5, 6], threads=3)
                sys.exit("the damage was missed")
    """
    command = [sys.executable, "-c", textwrap.dedent(script), path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=60, capture_output=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_damage_in_the_last_frames_is_no_early_end(threads):
    data = clip(MOVING, "mp4", "mpeg4")
    with av.open(io.BytesIO(data)) as container:
        at = [packet.pos for packet in container.demux()][-2] + 40
    with pytest.raises(SampleFault, match=r"^is corrupt"):
        Video(data[:at] + bytes(40) + data[at + 40 :], threads=threads).read()


def test_a_clip_that_ends_early_reports_how_much_was_written(monkeypatch):
    video, output, decode = (
        Video(clip(FRAMES)),
        output_for((64, 96), frames=5),
        FrameDecoder._decode,
    )
    monkeypatch.setattr(FrameDecoder, "_decode", lambda *args: itertools.islice(decode(*args), 4))
    assert video.render([0, 2, 2, 5, 8], [output]) == 3
    assert frame_numbers(video.read()) == [0, 1, 2, 3]


def test_a_change_of_resolution_is_scaled_and_one_of_shape_reported():
    def joined(height, width):
        file, count = io.BytesIO(), itertools.count()
        with av.open(file, "w", format="mpegts") as out:
            for frames in (FRAMES, numbered_frames(18, height, width)[9:]):
                part = av.open(io.BytesIO(clip(frames, "mpegts", options={"bf": "0"})))
                if not out.streams:
                    out.add_stream_from_template(part.streams[0])
                for packet in list(part.demux())[:-1]:
                    packet.pts = packet.dts = next(count) * 90_000 // 16
                    packet.stream = out.streams[0]
                    out.mux(packet)
        return file.getvalue()

    check(joined(128, 192), count=18)
    refuse(joined(96, 64), "changes shape midway", (read, draw))


def test_playlists_are_not_followed(tmp_path):
    target = tmp_path / "secret.ts"
    target.write_bytes(clip(FRAMES, "mpegts"))
    playlists = [
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n".encode(),
        f"ffconcat version 1.0\nfile {target}\n".encode(),
    ]
    for playlist in playlists:
        refuse(playlist, "is not an image or a video", (probe, Video))
        refuse(b"\0\0\0\x08free" + playlist, "has no index", (probe, Video))
        refuse(b"OggS\0" + playlist, "is corrupt", (probe, Video))


def test_limits(monkeypatch):
    data = clip(FRAMES)
    monkeypatch.setattr(video_module, "MAX_CLIP_BYTES", 9 * 64 * 96 * 3 - 1)
    refuse(data, "is too large to read whole", [read])
    monkeypatch.setattr(formats, "MAX_FRAMES", 8)
    for long in (data, clip(FRAMES, "matroska"), animation("GIF"), animation("WEBP")):
        refuse(long, "has too many frames")


def test_a_huge_stated_size_is_refused():
    data = bytearray(clip(FRAMES, "avi", "rawvideo"))
    struct.pack_into("<ii", data, data.index(b"strf") + 12, 70_000, 2)
    refuse(bytes(data), "is too large")
