"""`wl.rows`: a batch as one dict for each sample, for trainers that were written for those."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from PIL import Image

_OF_THE_WHOLE_BATCH = {"valid", "loss_weight", "state", "stage", "scales", "cu_seqlens"}
# Patches of all rows lie end to end: by their key, the keys of their grids and of each grid's row.
PATCH_KEYS = {
    "pixel_values": ("image_grid_thw", "image_grid_row"),
    "pixel_values_videos": ("video_grid_thw", "video_grid_row"),
}


def rows(batch: Mapping[str, Any], pil: bool = False) -> list[dict[str, Any]]:
    """The valid rows of a padded or packed batch, each as a dict, without padding or masks.

    A pattern such as `ref*` gives a list, and a field that the sample lacks gives None. Tensors
    are views of the batch. With `pil`, an image is a Pillow image, and a clip a list of them.
    """
    if not isinstance(batch, Mapping) or "field_info" not in batch:
        raise TypeError("rows takes a whole batch of a wl.Loader, with its key 'field_info'")
    fields = json.loads(batch["field_info"])
    patches = {key: grids for key, grids in PATCH_KEYS.items() if grids[1] in batch}
    left_out = {"field_info", "mask", *_OF_THE_WHOLE_BATCH}
    left_out |= {f"{name}_mask" for name in fields}
    left_out |= {name for key, grids in patches.items() for name in (key, *grids)}
    others = [name for name in batch if name not in left_out and name not in fields]
    found = []
    for row in torch.as_tensor(batch["valid"]).nonzero().flatten().tolist():
        sample = {name: _field(batch, name, info, row, pil) for name, info in fields.items()}
        sample |= {name: _entry(batch[name], row) for name in others}
        for key, grids in patches.items():
            sample |= _patches(batch, key, *grids, row)
        found.append(sample)
    return found


def _entry(value: Any, row: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _entry(one, row) for name, one in value.items()}
    entry = value[row]
    if isinstance(entry, torch.Tensor) and entry.ndim == 0:
        return entry.item()
    return entry


def _field(batch: Mapping[str, Any], name: str, info: dict[str, Any], row: int, pil: bool) -> Any:
    value, is_picture = batch[name][row], "mean" in info
    masks = batch.get(f"{name}_mask")
    if value is None or (masks is None and not is_picture):
        return value
    if not info["many"]:
        own_masks = batch["mask"] if masks is None else masks
        present: list[Any] = contents([value], [own_masks[row]])
    elif masks is None:  # `precompute` has cut them already.
        present = value
    else:
        present = contents(value, masks[row])
    if pil and is_picture:
        # A clip that was cut to one frame is still a clip.
        is_one_frame = bool(batch["fps"][row] > 0 and batch["size"][row][0] == 1)
        present = [_as_images(part, info, is_one_frame and info["moves"]) for part in present]
    if info["many"]:
        return present
    return next(iter(present), None)


def contents(values: Iterable[torch.Tensor], masks: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Of those values that have any."""
    return [content(value, mask) for value, mask in zip(values, masks, strict=True) if mask.any()]


def content(value: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The mask has the value's first axes. Where it has length 1, it stands for the whole axis."""
    for axis, (start, stop) in enumerate(bounds(mask)[: value.ndim]):
        if mask.shape[axis] > 1:
            value = value.narrow(axis, start, min(stop, value.shape[axis]) - start)
    return value


def bounds(mask: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """Where the content starts and stops on each axis."""
    if mask.numel() and mask.all():
        return tuple((0, length) for length in mask.shape)
    if not mask.any():
        return ((0, 0),) * mask.ndim
    lines = (mask.movedim(axis, 0).reshape(length, -1) for axis, length in enumerate(mask.shape))
    places = (line.any(dim=1).nonzero() for line in lines)
    return tuple((int(found[0]), int(found[-1]) + 1) for found in places)


def _as_images(
    pixels: torch.Tensor, info: dict[str, Any], is_clip: bool
) -> Image.Image | list[Image.Image]:
    frames = pixels.detach().cpu().permute(1, 2, 3, 0)
    if frames.dtype != torch.uint8:
        mean, std = (torch.tensor(info[name][: len(pixels)]) for name in ("mean", "std"))
        frames = ((frames.float() * std + mean) * 255).round().clamp(0, 255).byte()
    images = [Image.fromarray(frame.squeeze(2).contiguous().numpy()) for frame in frames]
    if is_clip or len(images) > 1:
        return images
    return images[0]


def _patches(
    batch: Mapping[str, Any], key: str, grid_key: str, row_key: str, row: int
) -> dict[str, torch.Tensor]:
    is_own, grids = batch[row_key] == row, batch[grid_key]
    if not is_own.any():
        return {}
    return {key: batch[key][is_own.repeat_interleave(grids.prod(dim=1))], grid_key: grids[is_own]}
