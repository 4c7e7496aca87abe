"""The audio kind: an audio member or a clip's track, over the time that the row's frames cover."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field, Slot
from wdsloader.fields.kind import BatchField, Candidates, Kind, Rows
from wdsloader.fields.sample_plan import OpenSample
from wdsloader.fields.stacking import stack_with_mask
from wdsloader.lazy import torch
from wdsloader.media.packing import gunzipped

_EXTENSIONS = frozenset(
    {"wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff", "mka", "wma", "ac3"}
)
# Playlists, which name other files, are not among them.
_DEMUXERS = (
    "wav,w64,flac,mp3,ogg,aac,aiff,ac3,mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,ivf,gif,apng"
)
_DEFAULT_RATE = 16_000
_MOST_VALUES = 2**28  # 1 GiB: over two hours of stereo at the default rate
_JITTER_SECONDS = 0.01  # Containers round timestamps, so a smaller step is no gap.


class Audio(Kind):
    name = "audio"
    member_kinds = ("binary", "video")
    settings = ("dtype", "sample_rate")

    def accepts(self, slot: Slot) -> bool:
        return slot.kind in self.member_kinds or _is_audio(slot)

    def can_use(self, slot: Slot) -> bool:
        return slot.usable or _is_audio(slot)  # It need hold no picture.

    def claims(self, found: Candidates) -> bool:
        is_named = any(_is_audio(slot) for slot in found.named)
        return is_named or found.field.sample_rate is not None

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        if "float" not in (field.spec.dtype or "float"):
            raise ValueError(f"the field {field.name} is audio, so its dtype must be a float")

    def decode(self, name: str, sample: OpenSample) -> torch.Tensor | None:
        field, wave = sample.field(name), None
        for member in sample.members(name):
            data = bytes(gunzipped(sample.data.of(member)))
            wave = _decode(data, field.sample_rate or _DEFAULT_RATE, sample.seconds)
        if wave is None and not field.optional:
            raise SampleFault("has no audio track: make the field optional to keep such samples")
        return None if wave is None else torch.from_numpy(wave)

    def read(self, name: str, sample: OpenSample) -> torch.Tensor | None:
        wave, dtype = self.decode(name, sample), sample.field(name).dtype
        return wave if wave is None or dtype is None else wave.to(getattr(torch, dtype))

    def blank(self, field: Field, value: Any) -> Any:
        return None if value is None else torch.zeros_like(value)

    def has_mask(self, field: BatchField) -> bool:
        return True

    def collate(self, field: BatchField, rows: Rows) -> dict[str, Any]:
        waves = rows.values(field.name)
        channels = max((len(wave) for wave in waves if wave is not None), default=1)
        waves = [w.expand(channels, -1) if w is not None and len(w) == 1 else w for w in waves]
        batch, mask = stack_with_mask(field, waves, rows, (channels, 0), slice(1, None))
        return {field.name: batch, f"{field.name}_mask": mask.unsqueeze(1)}


def _is_audio(slot: Slot) -> bool:
    return slot.suffix.removesuffix(".gz").rpartition(".")[2] in _EXTENSIONS


def _decode(data: bytes, rate: int, seconds: tuple[float, float] | None) -> np.ndarray | None:
    """Float32 (channels, samples) between two times; shorter if the track ends first."""
    import av

    first = round(seconds[0] * rate) if seconds else 0
    stop = first + round((seconds[1] - seconds[0]) * rate) if seconds else _MOST_VALUES + 1
    kept, end, channels = [], first, 0
    try:
        with av.open(io.BytesIO(data), options={"format_whitelist": _DEMUXERS}) as container:
            if not container.streams.audio:
                return None
            for start, chunk in _chunks(container, rate):
                channels, end = max(channels, len(chunk)), min(stop, start + chunk.shape[1])
                if channels * (end - first) > _MOST_VALUES:
                    raise SampleFault(f"is too long: the limit is {_MOST_VALUES:,} values")
                if end > max(start, first):
                    kept.append((max(start, first), chunk[:, max(0, first - start) : end - start]))
                if end == stop:
                    break
    except (av.FFmpegError, ValueError) as error:
        raise SampleFault(f"is not audio that can be decoded: {error}") from None
    if not channels:
        raise SampleFault("is corrupt: its audio track holds no sound")
    wave = np.zeros((channels, max(0, end - first)), np.float32)
    for start, chunk in kept:
        place = wave[: len(chunk), start - first : start - first + chunk.shape[1]]
        place[:] = chunk[:, : place.shape[1]]
    return wave


def _chunks(container: Any, rate: int) -> Iterator[tuple[int, np.ndarray]]:
    """Resampled pieces and their places, counted from the clip's first frame if it has any."""
    import av

    clips = [s for s in container.streams.video if not s.disposition & s.disposition.attached_pic]
    origin = float((clips[0].start_time or 0) * clips[0].time_base) if clips else None
    resampler, place = av.AudioResampler("fltp", rate=rate), None
    for decoded in itertools.chain(container.decode(audio=0), [None]):  # None flushes.
        for frame in resampler.resample(decoded):
            origin = (frame.time or 0.0) if origin is None else origin
            stated = (place or 0) if frame.time is None else round((frame.time - origin) * rate)
            if place is None or abs(stated - place) > _JITTER_SECONDS * rate:
                place = stated
            yield place, frame.to_ndarray()
            place += frame.samples
