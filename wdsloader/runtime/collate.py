"""A batch's keys: those that its fields give, and those that describe its rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from wdsloader.dataset.computed.provenance import GEOMETRY, GEOMETRY_BYTES, GEOMETRY_KEYS
from wdsloader.fields.field import RESERVED_KEYS
from wdsloader.fields.kind import BatchColumn
from wdsloader.fields.picture_column import PictureColumn
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import BatchTable
from wdsloader.fields.tensors import common_dtype, pad_into, padded_shape, to_tensor
from wdsloader.geometry.pad import FitPad
from wdsloader.geometry.policy import alternatives
from wdsloader.geometry.template import Template, has_scales


class Batch(TypedDict):
    """The keys of a batch with the default fields. It is a plain dict, and yours to keep.

    Other fields add keys under their own names, and `<field>_mask` if they have their own shape.

    Attributes:
        source, target: (B, C, F, H, W), with zeros at the end of F, H and W.
        prompt: Each row's text.
        mask: bool (B, 1, F, H, W), true on content.
        key, shard, dataset: Where each row is from.
        valid: bool (B,), false on a filler: a row that only keeps the batch's shape.
        size: int (B, 3), each row's F, H and W of content.
        fps: float (B,), the rate of the frames delivered; 0 for images.
        original_size, resized_size, crop: int (B, 2): the upright size, the size before cropping,
            and the crop's (y, x) in it, before any flip.
        flipped: bool (B,).
        loss_weight: Multiply the masked sum of the errors by it.
        state: The position after this batch, for `load_state_dict({"state": ...})`.
        field_info: Each field's kind and normalisation as JSON, for `wl.rows`.
    """

    source: torch.Tensor
    target: torch.Tensor
    prompt: list[str]
    mask: torch.Tensor
    key: list[str]
    shard: list[str]
    dataset: list[str]
    valid: torch.Tensor
    size: torch.Tensor
    fps: torch.Tensor
    original_size: torch.Tensor
    resized_size: torch.Tensor
    crop: torch.Tensor
    flipped: torch.Tensor
    loss_weight: float
    state: str
    field_info: str
    source_mask: NotRequired[torch.Tensor]
    target_mask: NotRequired[torch.Tensor]
    dropped: NotRequired[dict[str, torch.Tensor]]
    tokens: NotRequired[torch.Tensor]
    cu_seqlens: NotRequired[torch.Tensor]
    stage: NotRequired[int]
    scales: NotRequired[list[list[int]]]
    image_info: NotRequired[torch.Tensor]
    prompt_bytes: NotRequired[torch.Tensor]
    prompt_length: NotRequired[torch.Tensor]
    pixel_values: NotRequired[torch.Tensor]
    image_grid_thw: NotRequired[torch.Tensor]
    image_grid_row: NotRequired[torch.Tensor]
    pixel_values_videos: NotRequired[torch.Tensor]
    video_grid_thw: NotRequired[torch.Tensor]
    video_grid_row: NotRequired[torch.Tensor]


def collate(
    rows: BatchRows, columns: Mapping[str, BatchColumn], planned: BatchTable
) -> dict[str, Any]:
    """`planned` has the rows' own keys, which stay when they show a stand-in."""
    batch: dict[str, Any] = {}
    for column in columns.values():
        batch |= column.keys()
    recipe, shown = rows.recipe, rows.shown
    sizes = rows.sizes
    batch |= recipe.layout.content_mask(rows, sizes)
    if recipe.transform:
        batch |= _added_by_transform(rows)
    batch["size"] = _column(planned.rows["size"] if rows.is_stand_in else sizes, np.int64)
    batch |= _geometry(rows) | _policys_keys(rows)
    if recipe.prompt_bytes:
        batch |= _prompts_as_bytes(batch["prompt"], recipe.prompt_bytes)
    if recipe.patches:
        pictures = [column for column in columns.values() if isinstance(column, PictureColumn)]
        batch |= _patches(rows, pictures, "image", "pixel_values")
        batch |= _patches(rows, pictures, "video", "pixel_values_videos")
    if recipe.dropout:
        names = dict.fromkeys(name for case in recipe.dropout for name in case.fields)
        batch["dropped"] = {n: torch.from_numpy(rows.table.are_dropped(n)[shown]) for n in names}
    # JSON in one string, which every framework passes on untouched.
    batch["field_info"] = "{" + ", ".join([field.info for field in rows.fields.values()]) + "}"
    return batch | identify(planned, rows.valid)


def token_keys(tokens: list[int], is_packed: bool) -> dict[str, torch.Tensor]:
    keys = {"tokens": _column(tokens, np.int64)}
    if is_packed:
        keys["cu_seqlens"] = _column([0, *itertools.accumulate(tokens)], np.int32)
    return keys


def identify(table: BatchTable, valid: np.ndarray) -> dict[str, Any]:
    rows = table.rows
    return {
        "key": rows["key"].tolist(),
        "shard": rows["shard"].tolist(),
        "dataset": [table.readings[number].dataset for number in rows["dataset"].tolist()],
        "valid": _column(valid, bool),
    }


def _column(values: Any, dtype: type) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype))


def _added_by_transform(rows: BatchRows) -> dict[str, Any]:
    by_row = [rows.added[row] for row in rows.shown.tolist()]
    added: dict[str, Any] = {}
    for name in dict.fromkeys(name for own in by_row for name in own):
        owner = rows.fields.get(name.removesuffix("_mask"))
        if (
            name in RESERVED_KEYS
            or name in rows.recipe.added_keys
            or (owner and owner.kind.has_mask(owner))
        ):
            raise ValueError(f"transform added {name!r}, which is a reserved batch key")
        values: list[Any] = [own.get(name) for own in by_row]
        added[name] = values
        if not rows.recipe.pack and all(isinstance(value, torch.Tensor) for value in values):
            shape = (len(values), *padded_shape(value.shape for value in values))
            dtype, first = common_dtype(values), values[0]
            is_plain = first.is_cpu and dtype.itemsize <= 8
            out = rows.empty(shape, dtype) if is_plain else first.new_empty(shape, dtype=dtype)
            added[name] = pad_into(out, values)
    return added


def _geometry(rows: BatchRows) -> dict[str, torch.Tensor]:
    """What was done to each row's pictures: just now, or when its latents were computed."""
    own, shown = rows.table.rows, rows.shown
    keys = {
        "fps": rows.clips.rates()[shown],
        "original_size": own["original"].take(shown, axis=0),
        "resized_size": own["resized"].take(shown, axis=0),
        "crop": own["crop"].take(shown, axis=0),
        "flipped": own["flip"][shown],
    }
    if GEOMETRY in rows.table.columns:
        stored = rows.table.columns[GEOMETRY][shown]
        known = stored.astype(bool)
        numbers = np.frombuffer(b"".join(stored[known]), "<f4").reshape(-1, GEOMETRY_BYTES // 4)
        start = 0
        for key, width in GEOMETRY_KEYS.items():
            keys[key].reshape(-1, width)[known] = numbers[:, start : start + width]
            start += width
    return {key: torch.from_numpy(values) for key, values in keys.items()}


def _policys_keys(rows: BatchRows) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    geometries = rows.table.rows["geometry"][rows.shown]
    policies = alternatives(rows.readings[rows.shown[0]].recipe.policy)
    if geometries[0].image_info or any(isinstance(policy, FitPad) for policy in policies):
        keys["image_info"] = _column([one.image_info or [0] * 7 for one in geometries], np.float32)
    if all(map(has_scales, policies)) and not rows.recipe.pack:
        (height, width), frames = geometries[0].size, rows.shape[0]
        schedules = (p.scales(height, width, frames) for p in policies if isinstance(p, Template))
        keys["scales"] = next(filter(None, schedules), None)
    return keys


def _prompts_as_bytes(prompts: Sequence[str], length: int) -> dict[str, torch.Tensor]:
    """UTF-8 cut on a character boundary and padded with zeros, and each row's length."""
    cut = [p.encode(errors="replace")[:length].decode(errors="ignore").encode() for p in prompts]
    padded = np.frombuffer(b"".join(row.ljust(length, b"\0") for row in cut), np.uint8)
    return {
        "prompt_bytes": _column(padded.reshape(-1, length), np.uint8),
        "prompt_length": _column([len(row) for row in cut], np.int64),
    }


def _patches(
    rows: BatchRows, columns: Sequence[PictureColumn], kind: str, key: str
) -> dict[str, torch.Tensor]:
    """As in `transformers`, the keys of a kind are left out when the batch has none of it."""
    found = [
        (to_tensor(patches.values), patches.grid, row)
        for row, shown in enumerate(rows.shown.tolist())
        for column in columns
        for patches in column.patches.get(shown, ())
        if patches.is_video == (kind == "video")
    ]
    if not found:
        return {}
    values, grids, places = zip(*found, strict=True)
    out = rows.empty((sum(map(len, values)), values[0].shape[1]), values[0].dtype)
    return {
        key: torch.cat(values, out=out),
        f"{kind}_grid_thw": _column(grids, np.int64),
        f"{kind}_grid_row": _column(places, np.int64),
    }
