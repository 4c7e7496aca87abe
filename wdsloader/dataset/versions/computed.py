"""A set that `precompute` made holds copies, so a reader is told when their origin has moved on."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.home import Home
from wdsloader.storage import Storage, is_remote

PRECOMPUTED = "precompute"  # its entry in a manifest's `info`


def table_digests(manifest: Manifest, segments: int | None = None) -> dict[str, str]:
    """By column. An append adds segments, so it changes none of these over the first ones."""
    files: dict[str, list[tuple[int, str]]] = {}
    for number, segment in enumerate(manifest.segments[:segments]):
        for name, file in segment.columns.items():
            if file:
                files.setdefault(name, []).append((number, file.path))
    return {n: hashlib.sha256(repr(own).encode()).hexdigest()[:16] for n, own in files.items()}


def local_places(home: Home, named: Sequence[str]) -> list[str]:
    """Paths from the set's folder. A manifest is never trusted to name a host or a command."""
    if is_remote(home.folder) or any(is_remote(one) or one.startswith("pipe:") for one in named):
        return []
    return [os.path.normpath(os.path.join(home.folder, one)) for one in named]


def check_fresh(storage: Storage, dataset: Any) -> None:
    """Refuse results whose inputs have changed."""
