"""Applies a resize policy to one picture outside the loader, through the same pixel path."""

import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from wdsloader.geometry.draws import Draws
from wdsloader.geometry.policy import ResizePolicy, check_geometry
from wdsloader.media.image.pillow import image_pixels
from wdsloader.media.output import Output
from wdsloader.media.resample.render import render

_ARRAY_LAYOUTS = {2: ["HW"], 3: ["HWC", "CHW"], 4: ["FHWC", "CFHW", "FCHW"]}
_TENSOR_LAYOUTS = {2: ["HW"], 3: ["CHW", "HWC"], 4: ["CFHW", "FCHW", "FHWC"]}
_ROUNDING = 0.02  # floats may overshoot their range by this much, as resampled ones do


def apply_policy(policy: ResizePolicy, picture: Any, draws: Draws, layout: str | None) -> Any:
    if isinstance(picture, Image.Image):
        pixels = image_pixels(
            ImageOps.exif_transpose(picture), picture.info.get("icc_profile") or b""
        )
        resized = _resize(policy, pixels[None], draws)[0]
        return Image.fromarray(np.broadcast_to(resized, (*resized.shape[:2], 3)).copy())
    if isinstance(picture, np.ndarray):
        return _resize_array(policy, picture, draws, layout, _ARRAY_LAYOUTS)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(picture, torch.Tensor):
        raise TypeError(f"expected a PIL image, an array or a tensor, not {type(picture).__name__}")
    tensor = picture.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()
    resized = _resize_array(policy, tensor.numpy(), draws, layout, _TENSOR_LAYOUTS)
    return torch.from_numpy(resized).to(picture.device, picture.dtype)


def _resize_array(
    policy: ResizePolicy,
    array: np.ndarray,
    draws: Draws,
    layout: str | None,
    usual: dict[int, list[str]],
) -> np.ndarray:
    layout = _settle_layout(array.shape, layout, usual)
    absent = [axis for axis in "FC" if axis not in layout]
    order = [(layout + "".join(absent)).index(axis) for axis in "FHWC"]
    low, high = _value_range(array)
    clip: np.ndarray = array.reshape(array.shape + (1,) * len(absent)).transpose(order)
    if array.dtype != np.uint8 or clip.shape[3] in (2, 4):
        unit = np.clip((clip.astype(np.float32) - low) / (high - low), 0, 1)
        if clip.shape[3] in (2, 4):  # transparency shows white, as in the loader
            unit = 1 + (unit[..., :-1] - 1) * unit[..., -1:]
        clip = np.rint(unit * 255).astype(np.uint8)
    resized = _resize(policy, clip, draws).transpose(np.argsort(order))
    resized = resized.reshape(resized.shape[: len(layout)])
    if array.dtype != np.uint8:
        resized = resized / 255 * (high - low) + low
        if array.dtype.kind != "f":
            resized = np.rint(resized)
    return np.ascontiguousarray(resized, array.dtype)


def _settle_layout(shape: tuple[int, ...], layout: str | None, usual: dict[int, list[str]]) -> str:
    """The usual layout wherever it fits, so that a picture 3 pixels high isn't taken for planes."""
    if layout is not None and (
        len(layout) != len(shape) or sorted(layout) not in map(sorted, ("HW", "HWC", "FHW", "FHWC"))
    ):
        raise ValueError(f"layout must name each axis of {shape} with F, C, H or W, not {layout!r}")
    candidates = usual.get(len(shape), [])
    if layout:
        candidates = [layout]
    for candidate in candidates:
        if "C" not in candidate or 1 <= shape[candidate.index("C")] <= 4:
            return candidate
    raise ValueError(f"{shape} is not a picture or a clip with 1 to 4 channels")


def _value_range(array: np.ndarray) -> tuple[int, int]:
    if array.dtype in (np.uint8, np.uint16):
        return 0, np.iinfo(array.dtype).max
    if array.dtype.kind not in "fb":
        raise TypeError(f"pixels must be uint8, uint16, bool or floats, not {array.dtype}")
    least, most = float(array.min()), float(array.max())
    if not -1 - _ROUNDING <= least <= most <= 1 + _ROUNDING:
        raise ValueError(
            f"float pixels must lie in [0, 1] or [-1, 1], not [{least:g}, {most:g}]; "
            "give 8-bit levels as uint8"
        )
    if least < -_ROUNDING:
        return -1, 1
    return 0, 1


def _resize(policy: ResizePolicy, clip: np.ndarray, draws: Draws) -> np.ndarray:
    """From uint8 (F, H, W, C) to the same. Padding is level 0."""
    frames, height, width, channels = clip.shape
    geometry = check_geometry(policy.draw(height, width, draws))
    planar = np.zeros((3, frames, *geometry.size), np.uint8)
    content = planar[:, :, : geometry.content[0], : geometry.content[1]]
    for index, picture in enumerate(clip):
        render(picture, Output(content, geometry, (height, width)), index)
    return planar[:channels].transpose(1, 2, 3, 0)
