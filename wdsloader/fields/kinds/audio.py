"""The audio kind: an audio member or a clip's track, over the time that the row's frames cover."""

from __future__ import annotations

from typing import Any

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.errors import SampleFault
from wdsloader.fields.arrays.columns import TensorKind
from wdsloader.fields.arrays.layout import ArrayShape
from wdsloader.fields.field import Slot
from wdsloader.fields.kind import BatchField, Candidates
from wdsloader.fields.rows import BatchRows

_EXTENSIONS = frozenset(
    {"wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff", "mka", "wma", "ac3"}
)
_DEFAULT_RATE = 16_000


class Audio(TensorKind):
    name = "audio"
    member_kinds = ("binary", "video")
    settings = ("dtype", "sample_rate", "channels")
    follows_clips = True
    follows_loaders_dtype = False
    can_pack = False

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
        if field.spec.channels not in (None, 1, 2):
            raise ValueError(f"the field {field.name} is audio, so it has 1 or 2 channels")

    def decode(self, name: str, rows: BatchRows, row: int) -> np.ndarray | None:
        from wdsloader.media.sound import decode_sound  # The shard tools need no FFmpeg.

        field, wave = rows.field(name, row), None
        if rows.slots(name, row):
            rate = field.sample_rate or _DEFAULT_RATE
            seconds = rows.clips.seconds(row, rows.table.member(name, row).suffix)
            wave = decode_sound(rows.data.of(name, row), rate, seconds, field.channels)
        if wave is None and not field.optional:
            raise SampleFault("has no audio track: make the field optional to keep such samples")
        return wave

    def editable(self, value: Any) -> torch.Tensor | None:
        return None if value is None else torch.from_numpy(value)

    def read(self, name: str, rows: BatchRows, row: int) -> torch.Tensor | None:
        wave, dtype = super().read(name, rows, row), rows.field(name, row).dtype
        return wave if wave is None or dtype is None else wave.to(getattr(torch, dtype))

    def reads_dropped(self, members: np.ndarray) -> bool:
        return True  # for its length

    def blank(self, name: str, rows: BatchRows, row: int) -> np.ndarray | None:
        wave = self.decode(name, rows, row)
        return None if wave is None else np.zeros_like(wave)

    def fitted(self, field: BatchField, arrays: list[Any], rows: BatchRows) -> list[Any]:
        """Mono is repeated in each channel of its batch."""
        channels = max((len(wave) for wave in arrays if wave is not None), default=1)
        are_mono = [wave is not None and len(wave) == 1 for wave in arrays]
        return [
            wave.repeat(channels, axis=0) if is_mono else wave
            for wave, is_mono in zip(arrays, are_mono, strict=True)
        ]

    def least_shape(
        self, field: BatchField, shapes: set[ArrayShape], rows: BatchRows
    ) -> ArrayShape:
        return field.spec.channels or 1, 0

    def masked_axes(self, count: int) -> slice:
        return slice(1, None)


def _is_audio(slot: Slot) -> bool:
    return slot.suffix.removesuffix(".gz").rpartition(".")[2] in _EXTENSIONS
