"""Says once if this installation lacks compiled code that would load the data faster."""

import os
from collections.abc import Iterable
from functools import cache

from wdsloader.dataset.open import Dataset
from wdsloader.errors import logger
from wdsloader.media.image.compiled import fallbacks_in_use

_ENDINGS = {"JPEG": ("jpg", "jpeg"), "PNG": ("png",), "WebP": ("webp",)}


def warn_of_slow_paths(datasets: Iterable[Dataset]) -> None:
    if os.environ.get("WDSLOADER_KERNEL") == "torch":  # the user's own choice
        return
    suffixes = {
        slot.suffix.lower()
        for dataset in datasets
        if any(field.kind in ("picture", "reference") for field in dataset.fields.values())
        for layout in dataset.layouts
        for slot in layout
    }
    missing = [
        step
        for step in fallbacks_in_use()
        if any(suffix.endswith(_ENDINGS.get(step, "")) for suffix in suffixes)
    ]
    if missing:
        _warn_once(", ".join(missing))


@cache
def _warn_once(steps: str) -> None:
    logger.warning(
        "wdsloader was installed without its compiled code for %s, so pictures load more slowly. "
        "Install it again with a C compiler and the headers of libjpeg-turbo and libwebp.",
        steps,
    )
