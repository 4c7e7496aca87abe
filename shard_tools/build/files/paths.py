"""Keeps the files that an input names inside the folders that the user allowed."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shard_tools.build.row_draft import FileName
from wdsloader.errors import SampleFault
from wdsloader.storage import is_remote, join, redact


class Renaming:
    """`--rename`. Of the old prefixes that fit a path, the longest is replaced."""

    def __init__(self, prefixes: Mapping[str, str] | None) -> None:
        self._prefixes = dict(sorted((prefixes or {}).items(), key=lambda pair: -len(pair[0])))
        self._used: set[str] = set()

    def apply(self, text: str) -> str:
        text = text.replace("\\", "/")
        for old, new in self._prefixes.items():
            start, rest = old.replace("\\", "/").removeprefix("./"), text.removeprefix("./")
            if rest.startswith(start):
                self._used.add(old)
                return new + rest[len(start) :]
        return text

    def unused(self) -> list[str]:
        return [old for old in self._prefixes if old not in self._used]


class Roots:
    """Paths are relative to `root`. With `allowed=None` they are trusted, and may lead anywhere."""

    def __init__(self, root: str, allowed: Sequence[str] | None) -> None:
        self._root, self._is_remote = root, is_remote(root)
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
            if self._is_remote:
                return join(self._root, text)
            return text if text.startswith("/") else f"{self._root}/{text}"
        if is_remote(text) and text.startswith(self._allowed or ()):
            return text
        raise SampleFault(
            f"is not a local file: {redact(text)[:200]!r}; download it first, or --allow its folder"
        )

    def resolve(self, text: str) -> str:
        """A remote file's URL."""
        url = self.join(text)
        if ".." in url.split("/") or posixpath.isabs(text):
            raise self._outside()
        return url

    def real_path(self, path: str, is_link: bool) -> str:
        """Where a local file really lies."""
        folder, _, name = path.rpartition("/")
        if folder not in self._real_folders:
            if len(self._real_folders) > 10_000:
                self._real_folders.clear()
            self._real_folders[folder] = os.path.realpath(folder or "/").rstrip("/")
        path = f"{self._real_folders[folder]}/{name}"
        if is_link or name in ("..", "."):
            path = os.path.realpath(path)
        if self._allowed is not None and not f"{path}/".startswith(self._allowed):
            raise self._outside()
        return path

    def _outside(self) -> SampleFault:
        return SampleFault(
            f"lies outside the root: it is not in {redact(self._root)}. "
            "Give another --root, or add its folder with --allow"
        )

    def urls(self, name: FileName) -> Iterator[str]:
        """Where its remote files are."""
        for place in (place for file in name.frames or [name] for place in file.places):
            with suppress(SampleFault):
                if isinstance(place, str) and is_remote(self.join(place)):
                    yield self.resolve(place)


def _hub_blobs(folder: str) -> list[str]:
    """In Hugging Face's cache, the files of REPO/snapshots/REVISION are links into REPO/blobs."""
    return [
        str(above.parent / "blobs")
        for above in Path(folder).parents
        if above.name == "snapshots" and above.parent.name.startswith(("datasets--", "models--"))
    ]
