"""The options that decide what a sample looks like in a batch, and the parts that they choose."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from wdsloader.fields.dropout import Dropout
from wdsloader.fields.patches import PATCH_KEYS, Patches
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.policy import ResizePolicy
from wdsloader.media.formats import ReadSpan
from wdsloader.media.masks import MaskReader
from wdsloader.media.members import Member
from wdsloader.media.output import BoundCall, Output, PixelFormat, PlainDrawer


class OpenClip(AbstractContextManager[Any], Protocol):
    times: np.ndarray
    key_frames: np.ndarray

    def render(self, frames: Sequence[int], outputs: Sequence[Output]) -> int:
        """Draw these frames. Returns how many there were, since a stream may end early."""


class PixelDecoder(Protocol):
    """From bytes to pixels. `mask` says how to read a region mask, and is None for a picture."""

    def bind_still(
        self, data: memoryview, member: Member, outputs: Sequence[Output], mask: MaskReader | None
    ) -> BoundCall: ...

    def plain_drawer(self, format: PixelFormat) -> PlainDrawer | None:
        """A quicker way than `bind_still` for many ordinary pictures, if it has one."""

    def open_clip(
        self, read: ReadSpan, member: Member, threads: int, mask: MaskReader | None
    ) -> OpenClip: ...


class PixelBuffer(Protocol):
    """How one field's pictures lie in a batch. `pixels` is given to it before any is drawn."""

    packs: bool  # Rows lie end to end, and a field is a list of them.
    spec: tuple[tuple[int, ...], np.dtype]
    format: PixelFormat
    pixels: np.ndarray
    room: Sequence[int]  # the slots, F, H and W that each row is padded to

    def view(self, row: int, slot: int, size: Sequence[int]) -> np.ndarray:
        """The (C, F, H, W) that a picture of this F, H, W is drawn into."""

    def stills(self, rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """The first frame of each of these pictures' `view`, as (C, H, W)."""

    def finish(self, some: range, sizes: np.ndarray) -> None:
        """Record the (rows, slots, 3) of F, H, W that were drawn, and clear the rest."""

    def repeat(self, row: int, donor: int) -> None: ...

    def keys(self, name: str, has_mask: bool, rows: Any) -> dict[str, Any]: ...

    @staticmethod
    def content_mask(rows: Any, sizes: np.ndarray) -> dict[str, Any]:
        """The batch's `mask`: true on the content of its leading fields."""


@dataclass(frozen=True)
class Recipe:
    policy: ResizePolicy
    frames: Frames
    format: PixelFormat
    flip: float
    prompt_dropout: float
    dropout: Sequence[Dropout]
    prompt_bytes: int | None
    patches: Patches | None
    transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None
    pad_to: Sequence[int] | None
    decoder: PixelDecoder
    layout: Any  # the class of a `PixelBuffer`
    on_device: bool  # Pixels cross as uint8, and are normalised and masked there.
    tokens: Sequence[str] = ()  # the fields that count, if batches say how many tokens they have
    token_size: Sequence[int] = (4, 16, 16)

    @property
    def pack(self) -> bool:
        return bool(self.layout.packs)

    @property
    def added_keys(self) -> list[str]:
        """Batch keys that come only with their options, so that a field may otherwise have one."""
        options: dict[str, Any] = {
            "dropped": self.dropout,
            "tokens": self.tokens,
            "cu_seqlens": self.pack,
        }
        options |= dict.fromkeys(PATCH_KEYS, self.patches)
        return [key for key, option in options.items() if option]
