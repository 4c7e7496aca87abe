"""Decodes a sound file or a clip's track, in step with the clip's frames."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from av.stream import Disposition

from wdsloader.errors import SampleFault
from wdsloader.media.compressed import gunzipped
from wdsloader.media.ffmpeg import LENIENT_METADATA
from wdsloader.media.formats import Data, identify
from wdsloader.media.video.container_track import ContainerTrack, video_streams
from wdsloader.media.video.demuxing import JoinedPart

# Playlists, which name other files, are not among them.
_DEMUXERS = (
    "wav,w64,flac,mp3,ogg,aac,aiff,ac3,mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,ivf,gif,apng"
)
_MOST_VALUES = 2**28  # 1 GiB: over two hours of stereo at 16 kHz

# In seconds:
_ROUNDING = 0.01  # Containers round timestamps, so a smaller step is no gap.
_MOST_WOBBLE = 0.04  # of the timestamps of a track that has all its samples
_LOOK_AHEAD = 1.0  # how long a step must last to be a gap
_CLOCK_JUMP = 0.1

# Each speaker's share of left and right, after ITU-R BS.775. Any other goes to both.
_HALF_POWER = 0.5**0.5
_DOWNMIX: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("FL", "DL"), (1, 0)),
    **dict.fromkeys(("FR", "DR"), (0, 1)),
    **dict.fromkeys(("FLC", "BL", "SL", "TFL", "TBL", "WL", "SDL"), (_HALF_POWER, 0)),
    **dict.fromkeys(("FRC", "BR", "SR", "TFR", "TBR", "WR", "SDR"), (0, _HALF_POWER)),
    **dict.fromkeys(("LFE", "LFE2"), (0, 0)),
}


class _AudioFrame(NamedTuple):
    stated: int  # where its timestamp puts it, in samples from the start
    length: int
    samples: np.ndarray | None  # None if it lies well before the part that is wanted


def decode_sound(
    data: Data, rate: int, seconds: tuple[float, float] | None = None, channels: int | None = None
) -> np.ndarray | None:
    """Float32 (channels, samples) between two times, or shorter if the track ends first.

    Time starts with a clip's first frame. Without `channels`, mono stays mono, and all else is
    stereo. None if there is no track.
    """
    first, stop = 0, _MOST_VALUES + 1
    if seconds:
        first = round(seconds[0] * rate)
        stop = first + round((seconds[1] - seconds[0]) * rate)
    data, options = bytes(gunzipped(data)), {"format_whitelist": _DEMUXERS}
    try:
        with av.open(io.BytesIO(data), "r", options=options, **LENIENT_METADATA) as container:
            if not container.streams.audio:
                return None
            track = None
            if video_streams(container):
                track = ContainerTrack(identify(data), data)
            frames = _resampled(_decoded(container, track), rate)
            pieces, stored_channels = _pieces(frames, track, rate, first, stop)
    except (av.FFmpegError, ValueError) as error:
        raise SampleFault(f"is not audio that can be decoded: {error}") from None
    if not pieces:
        raise SampleFault("is corrupt: its audio track holds no sound")

    starts = _starts(pieces, rate)
    end = min(stop, max(start + piece.length for start, piece in zip(starts, pieces, strict=True)))
    _check_length(stored_channels * (end - first))
    wave = np.zeros((stored_channels, max(0, end - first)), np.float32)
    for start, piece in zip(starts, pieces, strict=True):
        low, high = max(start, first), min(start + piece.length, end)
        if piece.samples is not None and low < high:
            wave[:, low - first : high - first] = piece.samples[:, low - start : high - start]
    if channels == 1:
        return wave.mean(axis=0, keepdims=True)
    if channels == 2 and len(wave) == 1:
        return wave.repeat(2, axis=0)
    return wave


def _decoded(container: Any, track: ContainerTrack | None) -> Iterator[Any]:
    """The frames of the track that a player would choose."""
    streams = container.streams.audio
    stream = min(streams, key=lambda stream: not stream.disposition & Disposition.default)
    packets = container.demux(stream)
    if track and len(track.segments) > 1:
        packets = _on_one_clock(list(packets), track.segments)
    for packet in packets:
        yield from packet.decode()


def _on_one_clock(packets: list[Any], segments: Sequence[JoinedPart]) -> list[Any]:
    """Move the sound of each of several joined files as far as its frames were moved."""
    stamped = [packet for packet in packets if packet.pts is not None]
    runs = [stamped[:1]]
    for last, packet in itertools.pairwise(stamped):
        if abs(packet.pts - last.pts - (last.duration or 0)) * packet.time_base > _CLOCK_JUMP:
            runs.append([])
        runs[-1].append(packet)
    for run in runs:
        # A file's sound may come a little before its first frame, so its middle decides.
        middle = np.median([packet.pos for packet in run if packet.pos is not None] or [0])
        number = max(np.searchsorted([one.first_byte for one in segments], middle, "right") - 1, 0)
        for packet in run:
            packet.pts += round(segments[number].shift / packet.time_base)
            packet.dts = packet.pts
    return packets


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    """As planar floats. A broadcast may change its channels or its rate on the way."""

    def form(frame: Any) -> tuple[str, str, int]:
        return frame.format.name, frame.layout.name, frame.sample_rate

    for _, alike in itertools.groupby(frames, form):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(alike, [None]):  # None flushes.
            yield from resampler.resample(frame)


def _pieces(
    frames: Iterable[Any], track: ContainerTrack | None, rate: int, first: int, stop: int
) -> tuple[list[_AudioFrame], int]:
    """Those up to a little past `stop`, and whether they have one channel or two."""
    origin = track.start if track else None
    margin = round(_LOOK_AHEAD * rate)
    pieces, following, channels, kept = [], 0, 1, 0
    for frame in frames:
        if origin is None:
            origin = frame.time or 0.0
        stated = following
        if frame.time is not None:
            stated = round((frame.time - origin) * rate)
        following, samples = stated + frame.samples, None
        channels = max(channels, min(len(frame.layout.channels), 2))
        if following > first - margin:
            samples = _at_most_stereo(frame)
            kept += samples.size
            _check_length(kept)
        pieces.append(_AudioFrame(stated, frame.samples, samples))
        if stated > stop + margin:
            break
    return pieces, channels


def _at_most_stereo(frame: Any) -> np.ndarray:
    samples = frame.to_ndarray()
    if len(samples) <= 2:
        return samples
    both = (_HALF_POWER, _HALF_POWER)
    weights = np.array([_DOWNMIX.get(one.name, both) for one in frame.layout.channels], np.float32)
    weights /= weights.sum(axis=0).max()  # so that it can't clip
    # Not a matrix product, which would start the BLAS library's threads.
    return (weights[:, :, None] * samples[:, None]).sum(axis=0)


def _starts(pieces: Sequence[_AudioFrame], rate: int) -> list[int]:
    """Each piece follows the last, unless the timestamps step aside for good.

    Those of a screen recording wobble although no sample is missing.
    """
    lengths = np.array([piece.length for piece in pieces])
    unbroken = np.cumsum(lengths) - lengths
    offsets = np.array([piece.stated for piece in pieces]) - unbroken
    ends = np.searchsorted(unbroken, unbroken + _LOOK_AHEAD * rate, "right")
    starts, shift = [], int(offsets[0])
    for number, offset in enumerate(offsets.tolist()):
        if abs(offset - shift) > _ROUNDING * rate:
            ahead = np.sort(offsets[number : ends[number]])
            low, middle, high = (ahead[len(ahead) * quarter // 4] for quarter in (1, 2, 3))
            wobble = min(2 * (high - low), _MOST_WOBBLE * rate)
            if len(ahead) < 8:  # At the end, too few are left to tell.
                wobble = _MOST_WOBBLE * rate
            if min(abs(offset - shift), abs(middle - shift)) > _ROUNDING * rate + wobble:
                shift = offset
        starts.append(int(unbroken[number]) + shift)
    return starts


def _check_length(values: int) -> None:
    if values > _MOST_VALUES:
        raise SampleFault(f"is too long: the limit is {_MOST_VALUES:,} values")
