"""Turns a batch's tensors back into small pictures, a card for each row."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from shard_tools.inspect.loader_facts import field_formats
from wdsloader import Loader
from wdsloader.media.output import PixelFormat

LEGEND = (
    "Pink stripes lie where the mask is false: on padding, and on filler rows. "
    "The difference is black where source and target agree, and white where they are far apart."
)

_STRIPE_COLOUR, _STRIPE_OPACITY, _STRIPE_PERIOD = (255, 64, 160), 170, 10
_LONGEST_TEXT = 2000
_DIFFERENCE_GAIN = 4  # so that a faint edit, or a shift of colour, shows

# A sample's columns, from its shard and key.
ColumnsOf = Callable[[str, str], Mapping[str, Any]]


@dataclass(frozen=True)
class Tile:
    """One picture or clip. `frames` are some of its `length`, by number."""

    label: str
    frames: dict[int, Image.Image]
    length: int

    @property
    def size(self) -> tuple[int, int]:
        return self.frames[0].size


@dataclass(frozen=True)
class Card:
    key: str
    shard: str
    valid: bool
    prompt: str | None
    facts: str
    values: list[str]  # of the other fields, and of the columns
    fps: float
    tiles: list[Tile]


@dataclass(frozen=True)
class Section:
    heading: str
    cards: list[Card]


@dataclass(frozen=True)
class Viewer:
    """Shows pictures `side` pixels on their longer side, and up to `frames` frames of a clip."""

    formats: Mapping[str, PixelFormat | None]  # by field
    side: int
    frames: int
    columns_of: ColumnsOf | None = None

    @classmethod
    def of(
        cls, loader: Loader, side: int, frames: int, columns_of: ColumnsOf | None = None
    ) -> "Viewer":
        return cls(field_formats(loader), side, frames, columns_of)

    def section(self, title: str, batch: Mapping[str, Any], rows: int | None = None) -> Section:
        mask, valid = batch["mask"], batch["valid"]
        count = min(len(mask), rows or len(mask))
        if "cu_seqlens" in batch:
            facts = [f"{len(mask)} rows, packed into {int(batch['cu_seqlens'][-1]):,} tokens"]
            masked = [not mask[row].all() for row in range(count)]
        else:
            content = int(mask.count_nonzero()) / max(1, mask[0].numel() * int(valid.sum()))
            padding = f"{1 - content:.1%} padding" if valid.any() else "only fillers"
            facts = [
                f"{len(mask)} x {_times(mask.shape[2:])} (rows x frames x height x width)",
                padding,
            ]
            masked = [not mask.all()] * count
        if count < len(mask):
            facts.append(f"the first {count} shown")
        cards = [self._card(batch, row, masked[row]) for row in range(count)]
        return Section(f"{title}: {', '.join(facts)}", cards)

    def _card(self, batch: Mapping[str, Any], row: int, masked: bool) -> Card:
        tiles, values, remarks = [], [], []
        for name, format in self.formats.items():
            if format:
                found = self._tiles(name, format, batch, row)
                tiles += found
                if not found:
                    remarks.append(f"no {name}")
            elif name != "prompt" or not isinstance(batch[name][row], str):
                values.append(f"{name}: {_in_words(batch[name][row])}")
        if (pair := self._difference(batch, row)) and pair[0].any():
            tiles.append(self._tile("difference", *pair, PixelFormat()))
        elif pair and pair[1].any():
            remarks.append("the target equals the source")
        if masked:
            tiles.append(self._tile("mask", batch["mask"][row], None, PixelFormat("float32")))
        columns: Mapping[str, Any] = {}
        if self.columns_of:
            columns = self.columns_of(batch["shard"][row], batch["key"][row])
        values += [f"{n}: {_in_words(v)}" for n, v in columns.items() if n not in self.formats]
        has_text = isinstance(batch.get("prompt"), list)
        return Card(
            key=batch["key"][row],
            shard=batch["shard"][row],
            valid=bool(batch["valid"][row]),
            prompt=_in_words(batch["prompt"][row]) if has_text else None,
            facts=", ".join([*_geometry_in_words(batch, row), *remarks]),
            values=values,
            fps=float(batch["fps"][row]),
            tiles=tiles,
        )

    def _tiles(
        self, name: str, format: PixelFormat, batch: Mapping[str, Any], row: int
    ) -> list[Tile]:
        pixels, mask = batch[name][row], _mask_of(name, batch)[row]
        if pixels is None:
            return []
        many = isinstance(pixels, list) or pixels.ndim == 5
        labelled = [(name, pixels, mask)]
        if many:
            entries = enumerate(zip(pixels, mask, strict=True))
            labelled = [(f"{name}[{n}]", picture, content) for n, (picture, content) in entries]
        return [
            self._tile(label, picture, content, format)
            for label, picture, content in labelled
            if f"{name}_mask" not in batch or content.any() or picture.any()  # Else it is absent.
        ]

    def _difference(
        self, batch: Mapping[str, Any], row: int
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Grey levels and their mask, if source and target lie on one grid. A still is repeated."""
        format = self.formats.get("target")
        if not format or format != self.formats.get("source"):
            return None
        source, target = batch["source"][row], batch["target"][row]
        if not (torch.is_tensor(source) and torch.is_tensor(target)):  # absent, or several
            return None
        if source.ndim != 4 or source.shape not in (target.shape, target[:, :1].shape):
            return None
        mask = _mask_of("source", batch)[row] & _mask_of("target", batch)[row]
        scale = torch.tensor(format.std)[:, None, None, None] * 255
        gaps = (source.float() - target.float()).abs()
        if format.dtype != "uint8":
            gaps = gaps * scale
        levels = gaps.amax(0, keepdim=True) * mask * _DIFFERENCE_GAIN
        return levels.clamp(0, 255).round().byte(), mask

    def _tile(
        self, label: str, pixels: torch.Tensor, mask: torch.Tensor | None, format: PixelFormat
    ) -> Tile:
        _, length, height, width = pixels.shape
        scale = self.side / max(height, width)
        size = max(1, round(width * scale)), max(1, round(height * scale))
        # Enlarged pixels stay squares, so that nothing is shown that isn't there.
        filter = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
        frames = {}
        for number in np.linspace(0, length - 1, min(length, self.frames)).round().astype(int):
            picture = to_picture(pixels[:, number], format).resize(size, filter)
            if mask is not None:
                add_stripes(picture, mask[0, number])
            frames[int(number)] = picture
        return Tile(label, frames, length)


def _geometry_in_words(batch: Mapping[str, Any], row: int) -> list[str]:
    size = _times(batch["size"][row].tolist())
    if fps := float(batch["fps"][row]):
        size += f" at {fps:.3g} fps"
    facts = [size, f"stored {_times(batch['original_size'][row].tolist()[-2:])}"]
    if "cu_seqlens" in batch:
        facts.append(f"{int(batch['tokens'][row]):,} tokens")
    if batch["flipped"][row]:
        facts.append("flipped")
    return facts


def _mask_of(name: str, batch: Mapping[str, Any]) -> torch.Tensor:
    return batch.get(f"{name}_mask", batch["mask"])


def to_picture(pixels: torch.Tensor, format: PixelFormat) -> Image.Image:
    """Undo the normalisation of one (C, H, W) frame."""
    levels = pixels.permute(1, 2, 0).float().expand(-1, -1, 3).numpy()
    if format.dtype != "uint8":
        levels = (levels * np.array(format.std, "f4") + np.array(format.mean, "f4")) * 255
    return Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))


def add_stripes(picture: Image.Image, mask: torch.Tensor) -> None:
    """Mark where `mask` is false. What the tensor holds there shows between the stripes."""
    content = Image.fromarray(mask.numpy()).resize(picture.size, Image.Resampling.NEAREST)
    y, x = np.ogrid[: picture.height, : picture.width]
    stripes = ((x + y) % _STRIPE_PERIOD < math.ceil(_STRIPE_PERIOD / 4)) & ~np.asarray(content)
    picture.paste(_STRIPE_COLOUR, mask=Image.fromarray(stripes * np.uint8(_STRIPE_OPACITY)))


def _in_words(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    text = str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def _times(shape: Any) -> str:
    return " x ".join(map(str, shape))
