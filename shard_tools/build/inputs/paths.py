"""Keeps the files that an input names inside the folders that the user allowed."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shard_tools.build.draft import FileName
from wdsloader.errors import SampleFault
from wdsloader.storage import is_remote, join, redact


def renamed(text: str, prefixes: Mapping[str, str] | None) -> str:
    """With the longest of the old prefixes that fits replaced."""
    text = text.replace("\\", "/")
    plain = {
        old.replace("\\", "/").removeprefix("./"): new for old, new in (prefixes or {}).items()
    }
    for old in sorted(plain, key=len, reverse=True):
        if (rest := text.removeprefix("./")).startswith(old):
            return plain[old] + rest[len(old) :]
    return text


class Roots:
    """Paths are relative to `root`. With `allowed=None` they are trusted, and may lead anywhere."""

    def __init__(self, root: str, allowed: Sequence[str] | None) -> None:
        self._root = root
        self._allowed: tuple[str, ...] | None = None
        if allowed is not None:
            real = [f if is_remote(f) else os.path.realpath(f) for f in (root, *allowed)]
            folders = [*real, *(blobs for folder in real for blobs in _hub_blobs(folder))]
            self._allowed = tuple(os.path.join(f.partition("?")[0], "") for f in folders)
        self._real_folders: dict[str, str] = {}
        self.has_urls = any(map(is_remote, (root, *(allowed or ()))))

    def __repr__(self) -> str:
        return f"Roots({self._root!r}, {self._allowed!r})"

    def join(self, text: str) -> str:
        if "\0" in text:
            raise SampleFault(f"is not a path: {text[:200]!r}")
        if "://" not in text:
            text = text.replace("\\", "/")
            return (
                join(self._root, text) if is_remote(self._root) else os.path.join(self._root, text)
            )
        if is_remote(text) and text.startswith(self._allowed or ()):
            return text
        raise SampleFault(
            f"is not a local file: {redact(text)[:200]!r}; download it first, or --allow its folder"
        )

    def resolve(self, text: str) -> str:
        """The file's real path, or its URL."""
        path = self.join(text)
        if is_remote(path):
            is_inside = ".." not in path.split("/") and not posixpath.isabs(text)
        else:
            path = self._real(path)
            is_inside = self._allowed is None or path.startswith(self._allowed)
        if not is_inside:
            raise SampleFault(
                f"lies outside the root: it is not in {redact(self._root)}. "
                "Give another --root, or add its folder with --allow"
            )
        return path

    def urls(self, name: FileName) -> Iterator[str]:
        """Where its remote files are."""
        for place in (place for file in name.frames or [name] for place in file.places):
            with suppress(SampleFault):
                if isinstance(place, str) and is_remote(self.join(place)):
                    yield self.resolve(place)

    def _real(self, path: str) -> str:
        folder, name = os.path.split(path)
        if folder not in self._real_folders:
            if len(self._real_folders) > 10_000:
                self._real_folders.clear()
            self._real_folders[folder] = os.path.realpath(folder)
        path = os.path.join(self._real_folders[folder], name)
        return os.path.realpath(path) if name == ".." or os.path.islink(path) else path


def _hub_blobs(folder: str) -> list[str]:
    """In Hugging Face's cache, the files of REPO/snapshots/REVISION are links into REPO/blobs."""
    return [
        str(above.parent / "blobs")
        for above in Path(folder).parents
        if above.name == "snapshots" and above.parent.name.startswith(("datasets--", "models--"))
    ]
