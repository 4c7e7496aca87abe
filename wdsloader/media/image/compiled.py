"""The optional compiled decoders. They take ordinary files, and decline whatever is odd."""

import contextlib
import importlib
import math
import threading
from typing import Any

import numpy as np

from wdsloader.media.resample.scaling import backend

MAX_KEPT_BYTES = 64 * 2**20

_per_thread = threading.local()

MODULES: dict[str, Any] = {}  # by format
for _format in ("jpeg", "png", "webp"):
    # It is missing if the build found no compiler or no library, or if the library has since gone.
    with contextlib.suppress(ImportError):
        MODULES[_format] = importlib.import_module(f"wdsloader.media.image._{_format}")


def in_kernel(format: str) -> bool:
    """Whether the compiled kernel can decode this format, and so draw a file in one call."""
    return format != "png" and format in MODULES and backend() != "torch"


def _is_in_use(format: str) -> bool:
    if format == "png":
        return "png" in MODULES
    return in_kernel(format)


def image_decoders() -> dict[str, str]:
    """What decodes an ordinary file of each format in this installation."""
    compiled = {"jpeg": "libjpeg-turbo", "png": "isal", "webp": "libwebp"}
    fallbacks = {"jpeg": "simplejpeg", "png": "ffmpeg", "webp": "pillow"}
    return fallbacks | {format: name for format, name in compiled.items() if _is_in_use(format)}


def fallbacks_in_use() -> list[str]:
    """The steps whose compiled code is missing or turned off."""
    formats = {name: _is_in_use(name.lower()) for name in ("JPEG", "PNG", "WebP")}
    steps = {"resizing": backend() != "torch"} | formats
    return [name for name, is_compiled in steps.items() if not is_compiled]


def new_picture(*shape: int, reuse: bool) -> np.ndarray:
    """A uint8 array. With `reuse` it lasts until this thread's next call, and saves page faults."""
    size = math.prod(shape)
    if not reuse or size > MAX_KEPT_BYTES:
        return np.empty(shape, np.uint8)
    buffer = getattr(_per_thread, "buffer", None)
    if buffer is None or len(buffer) < size:
        buffer = _per_thread.buffer = np.empty(size, np.uint8)
    return buffer[:size].reshape(shape)
