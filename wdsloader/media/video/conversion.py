"""Turns FFmpeg's decoded frames into upright RGB, at full size or straight into an output."""

import threading
from functools import partial
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import EXACT_FILTERS, WHOLE, Size
from wdsloader.media.ffmpeg import ffmpeg_faults
from wdsloader.media.gamut import HDR_TRANSFERS, narrow_gamut, needs_conversion, tone_map
from wdsloader.media.image.colour import split_layers, to_srgb
from wdsloader.media.masks import Layers, MaskReading
from wdsloader.media.orientation import UPRIGHT, turn_upright, upright_size
from wdsloader.media.output import BoundCall, Output
from wdsloader.media.resample.render import bind_render_ycbcr, render
from wdsloader.media.resample.scaling import supports_ycbcr
from wdsloader.media.video.track import Track

# By the codes of ITU-T H.273. Untagged video is BT.601, as FFmpeg writes it.
_MATRICES = {1: "bt709", 4: "fcc", 7: "smpte240m", 9: "bt2020"}
_UNTAGGED_OR_BT601 = (0, 2, 3, 5, 6)
_SCALER_MATRICES = {"bt601": 5, "bt709": 1, "fcc": 4, "smpte240m": 7, "bt2020": 9}  # SWS_CS_*
_SCALER_FILTERS = {
    "nearest": "POINT", "box": "AREA", "bilinear": "BILINEAR", "bicubic": "BICUBIC",
    "lanczos": "LANCZOS",
}  # fmt: skip
_KERNEL_FORMATS = {f"yuv{j}{layout}p" for j in ("", "j") for layout in (420, 422, 444)}
_FULL_RANGE = 2
_MAX_ASPECT_CHANGE = 1.03
_MAX_SCALER_RATIO = 16  # far beyond it, swscale can't build its filters


class FrameConverter:
    """Serves one track. Several threads may use it at once, each on a frame of its own."""

    def __init__(self, track: Track, mask: MaskReading | None = None, alpha: bool = False) -> None:
        self._mask, self._alpha, self._margins = mask, alpha, track.margins
        self._stored_size, self._size = track.stored_size, track.size
        self._orientation = track.orientation
        self._chroma_location = "center" if track.codec in ("mjpeg", "mpeg1video") else "left"
        self._scalers: dict[tuple[int, Size, str], Any] = {}

    def picture(self, frame: Any) -> np.ndarray:
        """Uint8 (H, W, 3) of the clip's size. A mask may have one channel, and `alpha` adds one."""
        self._check_shape(frame)
        return self._convert(frame, self._size, "bicubic")

    def layers(self, frame: Any) -> Layers:
        """The frame as stored, for choosing how to read a mask."""
        return split_layers(
            self._rgb(frame, upright_size(self._size, self._orientation), "bicubic")
        )

    def bind(self, frame: Any, output: Output, index: int) -> BoundCall:
        """Draw the frame at `index` of the output."""
        self._check_shape(frame)
        geometry = output.geometry
        is_unscaled = geometry.resized in (output.frame, (frame.height, frame.width))
        if self._margins or (self._mask and (self._mask.mode != "grey" or _has_alpha(frame))):
            return lambda: render(self.picture(frame), output, index)
        if (
            self._orientation == UPRIGHT
            and not is_unscaled  # Then it has the colours of `picture`, as its partner has.
            and geometry.filter not in EXACT_FILTERS
            and frame.format.name in _KERNEL_FORMATS
            and not needs_conversion(frame.color_primaries, frame.color_trc)
            and supports_ycbcr()
        ):
            return bind_render_ycbcr(
                [_plane(plane) for plane in frame.planes],
                output,
                index,
                matrix=_matrix(frame),
                full_range=frame.color_range == _FULL_RANGE or "j" in frame.format.name,
                chroma_location=self._chroma_location,
            )
        return partial(self._draw_with_swscale, frame, output, index)

    def _draw_with_swscale(self, frame: Any, output: Output, index: int) -> None:
        geometry = output.geometry
        if (
            geometry.rotated
            or (self._alpha and _has_alpha(frame))  # It would leave fringes.
            or output.box != WHOLE
            or geometry.filter not in _SCALER_FILTERS
            or frame.interlaced_frame  # swscale would scale each field apart
            or max(frame.height, frame.width) > _MAX_SCALER_RATIO * min(geometry.resized)
        ):
            render(self.picture(frame), output, index)
        else:
            picture = self._convert(frame, geometry.resized, geometry.filter)
            render(picture, output, index)

    def _check_shape(self, frame: Any) -> None:
        """A stream may change its resolution, as recorded calls do, but not its shape."""
        height, width = self._stored_size
        change = frame.width * height / (frame.height * width)
        if max(change, 1 / change) > _MAX_ASPECT_CHANGE:
            raise SampleFault(
                f"changes shape midway: from {height}x{width} to {frame.height}x{frame.width}"
            )

    def _convert(self, frame: Any, size: Size, filter: str) -> np.ndarray:
        pixels = self._rgb(frame, upright_size(size, self._orientation), filter)
        if self._mask:
            pixels = self._mask.levels(split_layers(pixels))
        else:
            pixels = to_srgb(pixels, alpha=self._alpha)
        return turn_upright(pixels, self._orientation)

    def _rgb(self, frame: Any, size: Size, filter: str) -> np.ndarray:
        """RGB or RGBA, as stored: what lies inside the margins, scaled to `size`."""
        (height, width), top, left = size, 0, 0
        if margins := self._margins:
            scale = width / margins.inside(self._stored_size)[1]  # the pixel aspect
            top, left = margins.top, round(margins.left * scale)
            height, width = self._stored_size[0], left + width + round(margins.right * scale)
        key = threading.get_ident(), size, filter  # a scaler is slow to set up for another job
        if key not in self._scalers:
            self._scalers[key] = VideoReformatter()
        primaries, transfer = frame.color_primaries, frame.color_trc
        layout = "rgb24"
        if transfer in HDR_TRANSFERS:
            layout = "rgb48le"
        elif _has_alpha(frame):
            layout = "rgba"
        matrix = None
        if not frame.format.is_rgb:
            matrix = _SCALER_MATRICES[_matrix(frame)]
        how = {"src_colorspace": matrix, "interpolation": _SCALER_FILTERS[filter], "threads": 1}
        with ffmpeg_faults():
            pixels = self._scalers[key].reformat(frame, width, height, layout, **how).to_ndarray()
        if transfer in HDR_TRANSFERS:
            pixels = tone_map(pixels, primaries, transfer)
        elif needs_conversion(primaries, transfer):
            colour = narrow_gamut(pixels[..., :3], primaries, transfer)
            pixels = np.dstack([colour, pixels[..., 3:]])
        if margins:
            pixels = np.ascontiguousarray(pixels[top : top + size[0], left : left + size[1]])
        return pixels


def _has_alpha(frame: Any) -> bool:
    layout = frame.format
    return layout.has_palette or any(component.is_alpha for component in layout.components)


def _matrix(frame: Any) -> str:
    code = frame.colorspace
    if code not in _MATRICES and code not in _UNTAGGED_OR_BT601:
        raise SampleFault(f"has an unsupported colour matrix: code {code} of ITU-T H.273")
    return _MATRICES.get(code, "bt601")


def _plane(plane: Any) -> np.ndarray:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, 0, (plane.line_size, 1))
