"""A batch's keys: those that its fields give, and those that describe its rows."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from wdsloader.fields.field import RESERVED_KEYS
from wdsloader.fields.kind import Rows
from wdsloader.fields.sample_plan import SamplePlan
from wdsloader.fields.tensors import common_dtype, pad_into, padded_shape, to_tensor
from wdsloader.geometry.pad import FitPad
from wdsloader.geometry.policy import alternatives
from wdsloader.geometry.template import Template, has_scales
from wdsloader.runtime.occupancy import row_tokens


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


def collate(rows: Rows, plans: Sequence[SamplePlan]) -> dict[str, Any]:
    """`plans` are the rows' own: a filler shows another sample, but keeps its key."""
    batch: dict[str, Any] = {}
    for field in rows.fields.values():
        batch |= field.kind.collate(field, rows)
    batch |= rows.recipe.layout.content_mask(rows) | _added_by_transform(rows) | _geometry(rows)
    recipe = rows.recipe
    if recipe.prompt_bytes:
        batch |= _prompts_as_bytes(batch["prompt"], recipe.prompt_bytes)
    if recipe.patches:
        batch |= _patches(rows, "image", "pixel_values")
        batch |= _patches(rows, "video", "pixel_values_videos")
    if recipe.dropout:
        names = dict.fromkeys(name for case in recipe.dropout for name in case.fields)
        batch["dropped"] = {
            name: _column([name in sample.plan.dropped for sample in rows.samples], bool)
            for name in names
        }
    if recipe.tokens:
        batch["tokens"] = _column(tokens := row_tokens(rows), np.int64)
    if recipe.pack:
        batch["cu_seqlens"] = _column(np.cumsum([0, *tokens]), np.int32)
    return batch | identify(plans, rows.valid)


def identify(plans: Sequence[SamplePlan], valid: Any) -> dict[str, Any]:
    return {
        "key": [plan.key for plan in plans],
        "shard": [plan.shard for plan in plans],
        "dataset": [plan.reading.dataset for plan in plans],
        "valid": _column(valid, bool),
    }


def _column(values: Any, dtype: type) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype))


def _added_by_transform(rows: Rows) -> dict[str, Any]:
    names = (name for sample in rows.samples for name in sample.values if name not in rows.fields)
    added: dict[str, Any] = {}
    for name in dict.fromkeys(names):
        owner = rows.fields.get(name.removesuffix("_mask"))
        if (
            name in RESERVED_KEYS
            or name in rows.recipe.added_keys
            or (owner and owner.kind.has_mask(owner))
        ):
            raise ValueError(f"transform added {name!r}, which is a reserved batch key")
        added[name] = values = rows.values(name)
        if not rows.recipe.pack and all(isinstance(value, torch.Tensor) for value in values):
            shape = (len(values), *padded_shape(value.shape for value in values))
            dtype, first = common_dtype(values), values[0]
            is_plain = first.is_cpu and dtype.itemsize <= 8
            out = rows.empty(shape, dtype) if is_plain else first.new_empty(shape, dtype=dtype)
            added[name] = pad_into(out, values)
    return added


def _geometry(rows: Rows) -> dict[str, Any]:
    plans = [sample.plan for sample in rows.samples]
    batch: dict[str, Any] = {
        "size": _column([sample.size for sample in rows.samples], np.int64),
        "fps": _column([sample.fps for sample in rows.samples], np.float32),
        "original_size": _column([plan.original for plan in plans], np.int64),
        "resized_size": _column([plan.geometry.resized for plan in plans], np.int64),
        "crop": _column([plan.geometry.offset for plan in plans], np.int64),
        "flipped": _column([plan.flip for plan in plans], bool),
    }
    policies = alternatives(rows.recipe.policy)
    if plans[0].geometry.image_info or any(isinstance(policy, FitPad) for policy in policies):
        batch["image_info"] = _column([p.geometry.image_info or [0] * 7 for p in plans], np.float32)
    if all(map(has_scales, policies)) and not rows.recipe.pack:
        size = plans[0].geometry.size
        schedules = (p.scales(*size, rows.shape[0]) for p in policies if isinstance(p, Template))
        batch["scales"] = next(filter(None, schedules), None)
    return batch


def _prompts_as_bytes(prompts: Sequence[str], length: int) -> dict[str, torch.Tensor]:
    """UTF-8 cut on a character boundary and padded with zeros, and each row's length."""
    cut = [p.encode(errors="replace")[:length].decode(errors="ignore").encode() for p in prompts]
    padded = np.frombuffer(b"".join(row.ljust(length, b"\0") for row in cut), np.uint8)
    return {
        "prompt_bytes": _column(padded.reshape(-1, length), np.uint8),
        "prompt_length": _column([len(row) for row in cut], np.int64),
    }


def _patches(rows: Rows, kind: str, key: str) -> dict[str, torch.Tensor]:
    """As in `transformers`, the keys of a kind are left out when the batch has none of it."""
    found = [
        (to_tensor(patches.values), patches.grid, row)
        for row, sample in enumerate(rows.samples)
        for patches in sample.patches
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
