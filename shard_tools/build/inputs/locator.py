"""Tells the drafts of tables where their files lie, if that is not just where they say."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from shard_tools.build.files.archives import Archive
from shard_tools.build.files.finder import Finder, Group
from shard_tools.build.files.listing import Listing
from shard_tools.build.files.paths import Renaming
from shard_tools.build.files.unpacking import Unpack, tidy
from shard_tools.build.inputs.stream import Stream
from shard_tools.build.row_draft import FileName, RowDraft
from shard_tools.build.write.out_folder import OutFolder
from wdsloader.storage import redact

_ROLES = {"src": "source", "tgt": "target", "txt": "prompt"}


class Locator:
    """It is told all paths first, so that each folder is listed and each archive read once."""

    def __init__(self, output: OutFolder, rename: Mapping[str, str] | None, unpack: Unpack) -> None:
        self._output, self._unpack, self._renames = output, unpack, bool(rename)
        self._wanted: dict[str, dict[Group, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.renaming = Renaming(rename)
        self.finders: dict[str, Finder] = {}  # by root
        self.outside: set[str] = set()  # the folders and URLs that paths lead out to

    @property
    def has_paths(self) -> bool:
        return bool(self._wanted)

    def want(self, stream: Stream, member: str, paths: set[str]) -> None:
        tidied = filter(None, (self._tidy(stream, text) for text in paths))
        self._wanted[stream.root][_group(stream, member)].update(tidied)

    def search(self, packed: Mapping[str, Sequence[Archive]], *, quickly: bool) -> None:
        """`packed` has the archives that are the input, by root."""
        for root, groups in self._wanted.items():
            if not root.startswith(("http://", "https://")):  # It can't be listed.
                listing = Listing(self._output.storage, root, self._output.folder)
                finder = self.finders[root] = Finder(listing, groups, self._unpack)
                if not finder.is_done:
                    finder.search(packed.get(root, ()), quickly=quickly)

    def located(self, stream: Stream) -> Iterator[RowDraft]:
        finder = self.finders.get(stream.root)
        if not (stream.base or self._renames or (finder and finder.has_searched)):
            return stream.drafts()
        return (_with_files(draft, partial(self._locate, stream)) for draft in stream.drafts())

    def renamed(self, draft: RowDraft) -> RowDraft:
        """For paths that are not searched for."""

        def rename(_: str, name: FileName) -> FileName:
            return name._replace(copies=(self.renaming.apply(name.text),))

        return _with_files(draft, rename)

    def few_outside(self) -> list[str]:
        """One for the local folders, and one for each host."""
        hosts = {"/".join(url.split("/")[:3]) for url in self.outside if "://" in url}
        local = [folder for folder in self.outside if "://" not in folder]
        return sorted(hosts) + ([os.path.commonpath(local)] if local else [])

    def _tidy(self, stream: Stream, text: str) -> str | None:
        """The path as it is looked for. None for a URL, or a file that lies outside the root."""
        text = self.renaming.apply(text)
        if "://" in text:
            self.outside.add(redact(text).rpartition("/")[0])
            return None
        if "\0" in text or not (text.isascii() or text.encode(errors="replace").decode() == text):
            return None
        text = tidy(text)
        if text.startswith(f"{stream.root}/"):
            return posixpath.relpath(text, posixpath.join(stream.root, stream.base))
        if text.startswith(("/", "..")):
            path = os.path.normpath(os.path.join(stream.root, stream.base, text))
            if not path.startswith(f"{stream.root}/") and os.path.lexists(path):
                self.outside.add(os.path.dirname(path))
                return None
        return text

    def _locate(self, stream: Stream, member: str, name: FileName) -> FileName:
        if name.frames:
            frames = tuple(self._locate(stream, member, frame) for frame in name.frames)
            return name._replace(frames=frames)
        finder = self.finders.get(stream.root)
        text = finder and finder.has_searched and self._tidy(stream, name.text)
        if finder and text and (found := finder.locate(_group(stream, member), text, name)):
            return found
        if not (stream.base or self._renames):
            return name
        text = self.renaming.apply(name.text)
        return name._replace(copies=(text if "://" in text else posixpath.join(stream.base, text),))


def _group(stream: Stream, member: str) -> Group:
    name = member.partition(".")[0]
    return Group(_ROLES.get(name, name), stream.base, stream.mapping.split)


def _with_files(draft: RowDraft, change: Callable[[str, FileName], FileName]) -> RowDraft:
    members = {
        member: change(member, content) if isinstance(content, FileName) else content
        for member, content in draft.members.items()
    }
    return draft._replace(members=members)
