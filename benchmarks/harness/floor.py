"""The floor: only the step that no loader can avoid, on every core, with the result thrown away.

Each function takes a member's bytes, which are in memory, and the frames that are wanted of a clip.
"""

import collections
import ctypes.util
import functools
import io
import itertools
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import av
import numpy as np
import simplejpeg

from harness.latents import floor_batches
from harness.timing import Unavailable
from harness.workloads import CORES, PICTURES, mapped_samples, shards_in

_MOST_SAMPLES = 4096
_GOLDEN = 0.618034  # Its multiples cover 0..1 evenly, so that a few starts cost what many do.

_per_thread = threading.local()


class Wanted(NamedTuple):
    size: tuple[int, int]
    numbers: list[int]


def _buffer():
    if not hasattr(_per_thread, "buffer"):
        _per_thread.buffer = np.empty(2**29, np.uint8)  # only the pages that are used count
    return _per_thread.buffer


def decode_jpeg(data, _=None):
    return simplejpeg.decode_jpeg(data, buffer=_buffer())


def inflate_png(data, _):
    from isal import igzip_lib

    at, parts = 8, []
    while at < len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        parts += [data[at + 8 : at + 8 + length]] * (kind == b"IDAT")
        at += length + 12
    width, height = struct.unpack_from(">II", data, 16)
    igzip_lib.decompress(b"".join(parts), igzip_lib.DECOMP_ZLIB, bufsize=height * (4 * width + 1))


@functools.cache
def _libwebp():
    if not (name := ctypes.util.find_library("webp")):
        raise Unavailable("libwebp is not installed")
    return ctypes.CDLL(name)


def decode_webp(data, _):
    given, width, out = (bytes(data), ctypes.c_size_t(len(data))), ctypes.c_int(), _buffer()
    _libwebp().WebPGetInfo(*given, ctypes.byref(width), None)
    if not _libwebp().WebPDecodeRGBInto(
        *given, out.ctypes, ctypes.c_size_t(len(out)), 3 * width.value
    ):
        raise ValueError("libwebp could not decode a picture")


def decode_frames(data, count):
    # Without the option, opening decodes a few frames to learn about the stream.
    with av.open(io.BytesIO(data), options={"skip_frame": "all"}) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        yield from itertools.islice(container.decode(stream), count)


class _Clip:
    def __init__(self, data):
        with av.open(io.BytesIO(data), options={"skip_frame": "all"}) as container:
            stream = container.streams.video[0]
            self.codec, self.extradata = stream.codec.name, stream.codec_context.extradata
            self.size = stream.height, stream.width
            self.packets = [packet for packet in container.demux(stream) if packet.size]
        self.places = np.argsort([packet.pts for packet in self.packets])  # of each frame's packet
        self.keys = np.flatnonzero([self.packets[at].is_keyframe for at in self.places])

    def pick(self, workload, share):
        count, available = workload.frames.used(len(self.packets)), len(self.packets)
        if workload.frames.pick == "uniform":
            numbers = np.rint(np.linspace(0, available - 1, count)).astype(int)
            if not workload.snap:
                return Wanted(self.size, numbers.tolist())
            keys = self.keys[abs(self.keys - numbers[:, None]).argmin(axis=1)]
            steps = np.arange(count)  # Those that meet at a key frame take the frames after it.
            return Wanted(self.size, (np.maximum.accumulate(keys - steps) + steps).tolist())
        start = int(share * (available - count)) if workload.frames.pick == "random_start" else 0
        if workload.snap:
            start = int(self.keys[self.keys <= start][-1])
        return Wanted(self.size, list(range(start, start + count)))


_clips = {}  # by the id of their bytes


def decode_packets(data, frames):
    """From the key frame before each wanted frame, without those that no frame refers to."""
    clip = _clips[id(data)]
    decoder = av.CodecContext.create(clip.codec, "r")
    decoder.extradata, decoder.thread_count = clip.extradata, 1
    wanted = set(clip.places[frames.numbers].tolist())
    starts = clip.keys[np.searchsorted(clip.keys, frames.numbers, "right") - 1]
    spans = map(range, clip.places[starts], clip.places[frames.numbers] + 1)
    for at in sorted(wanted.union(*spans)):
        decoder.skip_frame = "DEFAULT" if at in wanted else "NONREF"
        decoder.decode(clip.packets[at])
    decoder.decode(None)


def planned_samples(workload, folder):
    """Endless samples, with the `frames` that are wanted of each."""
    stored = itertools.chain.from_iterable(map(mapped_samples, shards_in(folder)))
    samples = list(itertools.islice(stored, _MOST_SAMPLES))
    _clips.clear()
    if workload.frames:
        _clips.update({id(row[name]): _Clip(row[name]) for row in samples for name in PICTURES})
    for number, row in enumerate(itertools.cycle(samples)):
        clip = _clips.get(id(row["source"]))
        yield row | {"frames": clip and clip.pick(workload, number * _GOLDEN % 1)}


def on_all_cores(make_batch, samples, batch_size):
    with ThreadPoolExecutor(CORES) as pool:
        ahead = collections.deque()
        while True:
            ahead.append(pool.submit(make_batch, list(itertools.islice(samples, batch_size))))
            if len(ahead) > CORES:
                yield ahead.popleft().result()


_DECODERS = {"jpeg": decode_jpeg, "png": inflate_png, "webp": decode_webp, "mp4": decode_packets}


def batches(workload, folder):
    def decode_batch(rows):
        for row, field in itertools.product(rows, PICTURES):
            _DECODERS[workload.format](row[field], row["frames"])
        return {"key": [row["key"] for row in rows]}

    if workload.latents:
        return floor_batches(workload, folder)
    return on_all_cores(decode_batch, planned_samples(workload, folder), workload.batch_size)
