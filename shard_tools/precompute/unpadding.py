"""Padding would change what an encoder computes, so a loader's batch is cut to its content."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from wdsloader.fields.kind import BatchField
from wdsloader.rows import PATCH_KEYS, bounds, content, contents

EncoderBatch = dict[str, Any]


def unpadded(
    batch: EncoderBatch, fields: Mapping[str, BatchField], rows: Sequence[int]
) -> Iterator[tuple[list[int], EncoderBatch]]:
    """These rows, in batches whose fields have one shape. A pattern gives a list for each row.

    The rows were planned to have one shape, so there is one batch unless a clip ended early, or
    the resize policy pads.
    """
    names = ["mask", *(f"{name}_mask" for name, field in fields.items() if not field.many)]
    masks = [batch[name] for name in names if name in batch and not batch[name].all()]
    alike = defaultdict(list)
    for row in rows:
        alike[tuple(bounds(mask[row]) for mask in masks)].append(row)
    for own_rows in alike.values():
        yield own_rows, _cropped(_taken(batch, own_rows), fields)


def _taken(batch: EncoderBatch, rows: list[int]) -> EncoderBatch:
    count = len(batch["key"])
    if len(rows) == count:
        return dict(batch)
    taken = dict(batch)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and value.shape[:1] == (count,):
            taken[name] = value[rows]
        elif isinstance(value, list) and name != "scales":
            taken[name] = [value[row] for row in rows]
    for patches, (grids, grid_rows) in PATCH_KEYS.items():
        if grid_rows in batch:
            is_kept = torch.isin(batch[grid_rows], torch.tensor(rows))
            taken[patches] = batch[patches][is_kept.repeat_interleave(batch[grids].prod(1))]
            taken[grids] = batch[grids][is_kept]
            taken[grid_rows] = torch.searchsorted(torch.tensor(rows), batch[grid_rows][is_kept])
    return taken


def _cropped(batch: EncoderBatch, fields: Mapping[str, BatchField]) -> EncoderBatch:
    """A field that the rows lack becomes None."""
    whole = batch.get("mask")
    for name, field in fields.items():
        values, mask = batch[name], batch.pop(f"{name}_mask", None)
        if not isinstance(values, torch.Tensor):
            continue
        if mask is None:
            batch[name] = values if whole is None else _cut(values, whole)
        elif field.many:
            rows = map(contents, values, mask)
            batch[name] = [[one.contiguous() for one in row] for row in rows]
        elif mask.any():
            batch[name], batch[f"{name}_mask"] = _cut(values, mask), _cut(mask, mask)
        else:
            batch[name] = None
    if whole is not None:
        batch["mask"] = _cut(whole, whole)
    return batch


def _cut(rows: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return content(rows, mask).contiguous()


def on_device(value: Any, device: torch.device | str | int | None) -> Any:
    if device is None:
        return value
    if isinstance(value, Mapping):
        return {name: on_device(one, device) for name, one in value.items()}
    if isinstance(value, list):
        return [on_device(one, device) for one in value]
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return value
