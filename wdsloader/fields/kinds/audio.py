"""The audio kind: an audio member or a clip's track, over the time that the row's frames cover."""

from __future__ import annotations

from typing import Any

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field, Slot
from wdsloader.fields.kind import BatchField, Candidates, Kind, Rows
from wdsloader.fields.sample_plan import OpenSample
from wdsloader.fields.stacking import stack_with_mask
from wdsloader.lazy import torch

_EXTENSIONS = frozenset(
    {"wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff", "mka", "wma", "ac3"}
)
_DEFAULT_RATE = 16_000


class Audio(Kind):
    name = "audio"
    member_kinds = ("binary", "video")
    settings = ("dtype", "sample_rate", "channels")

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

    def decode(self, name: str, sample: OpenSample) -> torch.Tensor | None:
        from wdsloader.media.sound import decode_sound  # The shard tools need no FFmpeg.

        field, wave = sample.field(name), None
        for member in sample.members(name):
            rate = field.sample_rate or _DEFAULT_RATE
            wave = decode_sound(sample.data.of(member), rate, sample.seconds, field.channels)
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
        channels = max(
            (len(wave) for wave in waves if wave is not None), default=field.spec.channels or 1
        )
        waves = [w.expand(channels, -1) if w is not None and len(w) == 1 else w for w in waves]
        batch, mask = stack_with_mask(field, waves, rows, (channels, 0), slice(1, None))
        return {field.name: batch, f"{field.name}_mask": mask.unsqueeze(1)}


def _is_audio(slot: Slot) -> bool:
    return slot.suffix.removesuffix(".gz").rpartition(".")[2] in _EXTENSIONS
