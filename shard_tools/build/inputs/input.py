"""Opens the input as streams, finds the files that they name, and cuts them into workers' jobs."""

import itertools
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shard_tools.build.advice.missing import check_found
from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.files.paths import Roots
from shard_tools.build.files.unpacking import Unpacking, unpack
from shard_tools.build.inputs.dicts import DictReader
from shard_tools.build.inputs.folder.folder_stream import folder_stream
from shard_tools.build.inputs.locator import Locator
from shard_tools.build.inputs.recognition import Recognised, Recogniser
from shard_tools.build.inputs.split_lists import SplitLists
from shard_tools.build.inputs.stream import Stream
from shard_tools.build.inputs.tables import FIRST_ROWS, InputTable, in_pieces
from shard_tools.build.inputs.tars import side_table, tar_pieces
from shard_tools.build.mapping import split_of_files
from shard_tools.build.options import BuildOptions
from shard_tools.build.row_draft import FileName, Piece
from shard_tools.build.splits import BY_PATH, are_mixed
from shard_tools.build.write.out_folder import OutFolder
from shard_tools.cli.console import counted, track
from shard_tools.workers.engine import Engine
from wdsloader.storage import file_name

_ALIKE_ROWS = 16


class Job(NamedTuple):
    piece: Piece
    roots: Roots
    label: str = ""  # of its table
    from_text: bool = False  # its columns are cells of a text table
    reusable: bool = True  # its `repr` is short, and identifies it


class Input:
    """Raises `Unclear` for whatever the input's names and rows leave in doubt.

    A `trial` looks only at each table's first rows, and reads no large archive.
    """

    def __init__(
        self, asked: BuildOptions, output: OutFolder, engine: Engine, *, trial: bool = False
    ):
        self.asked, self.choices, self.output = asked, asked.choices, output
        self._engine, self._most_rows = engine, FIRST_ROWS if trial else None
        self.files = Locator(output, asked.rename, self._unpack)
        self.notes: list[str] = []
        self.found: list[Recognised] = []
        self.streams: list[Stream] = []
        self.used: set[str] = set()  # tables and shards
        self.samples = asked.samples
        recogniser = Recogniser(output, self.choices, self._unpack)
        self.found = recogniser.recognise(asked.places)
        self.notes += dict.fromkeys(recogniser.splits.notes)
        for found in self.found:
            streams = list(self._streams(found))
            if found.tree and found.lists:
                self._heed(lists := SplitLists(found.lists, set(found.tree.names)), streams)
                found.tree.used |= lists.used
            self.streams += streams
        # A folder's loose files were listed, so they are there.
        if not self.is_folder or any(found.tree and found.tree.archives for found in self.found):
            self._find_files()

    @property
    def is_tars(self) -> bool:
        return any(found.tars for found in self.found)

    @property
    def is_folder(self) -> bool:
        return any(found.folder for found in self.found)

    @property
    def readers(self) -> Sequence[Stream | DictReader]:
        return [self.samples] if self.samples else self.streams

    @property
    def selectors(self) -> dict[str, str]:
        """What was taken for what."""
        found: dict[str, str] = {}
        for reader in self.readers:
            found = reader.mapping.selectors | found
        return {name: selector for name, selector in found.items() if selector != "{stem}"}

    def jobs(self) -> Iterator[Job]:
        if self.samples:
            yield from self._sample_jobs(self.samples)
        for tars in (found.tars for found in self.found if found.tars):
            for tar in tar_pieces(self.output.storage, tars, self.choices):
                self.used.update((tar.url, side_table(tar.url)))
                yield Job(tar, Roots("/", []))
        for stream in self.streams:
            if stream.pieces:
                roots = Roots(posixpath.join(stream.root, stream.base), self.asked.allowed_folders)
                pieces = stream.pieces()
            else:
                roots = Roots(stream.root, self.asked.allowed_folders)
                pieces = in_pieces(self.files.located(stream), self.choices)
            for piece in pieces:
                is_reusable = not stream.pieces or hasattr(piece, "version")
                yield Job(piece, roots, stream.label, stream.from_text, is_reusable)

    def _unpack(self, tasks: Sequence[Unpacking]) -> Iterator[str]:
        done = self._engine.map(partial(unpack, self.output), tasks)
        return track(done, "Reading archives", len(tasks)) if tasks else iter(())

    def _streams(self, found: Recognised) -> Iterator[Stream]:
        if found.folder:
            yield folder_stream(found.folder)
        if found.tree and len(found.tables) > 1:
            _check_alike(found.tables)
        for table in found.tables:
            self.used.update(table.urls)
            if self.asked.root_folder:
                table.root, table.base = self.asked.root_folder, ""
            yield from filter(None, [table.stream(self._most_rows)])

    def _heed(self, lists: SplitLists, streams: list[Stream]) -> None:
        """The rows that the lists hold out are left out, or marked."""
        for stream in (one for one in streams if not (one.pieces or one.mapping.split)):
            stream.listed = lists.held_out(stream.drafts())
            stream.skips_listed = self.choices.split is None
            if stream.listed and stream.skips_listed:
                count = counted(len(stream.listed), "sample")
                self.notes.append(f"left out, as the lists of the splits say: {count}")

    def _find_files(self) -> None:
        splits: Counter[str | None] = Counter()
        for stream in (stream for stream in self.streams if not stream.pieces):
            paths: dict[str, set[str]] = defaultdict(set)  # by member
            for draft in itertools.islice(stream.drafts(), self._most_rows):
                if draft.members and "split" not in stream.mapping.roles:
                    splits[split_of_files(draft.members) or stream.mapping.split] += 1
                for member, name in draft.members.items():
                    if isinstance(name, FileName):
                        paths[member].update([file.text for file in name.frames or [name]])
            for member, own in paths.items():
                self.files.want(stream, member, own)
        if self.choices.split is None and are_mixed(splits):
            counts = ", ".join(f"{n:,} in {split or 'train'}" for split, n in splits.items())
            raise Unclear(
                f"the input mixes splits: by their folders, its rows are {counts}",
                [
                    Fix("To mark them in a column `split`, which loaders obey", {"split": BY_PATH}),
                    Fix("To train on all of them", {"split": ""}),
                ],
            )
        packed = {found.tree.root: found.tree.archives for found in self.found if found.tree}
        self.files.search(packed, quickly=bool(self._most_rows))
        for finder in self.files.finders.values():
            check_found(finder, self.selectors, self.choices)
            self.notes += finder.notes

    def _sample_jobs(self, samples: DictReader) -> Iterator[Job]:
        root = self.asked.root_folder
        roots = Roots(root or os.getcwd(), self.asked.allowed_folders if root else None)
        drafts = map(self.files.renamed, samples.drafts())
        return (Job(piece, roots, reusable=False) for piece in in_pieces(drafts, self.choices))


def _check_alike(tables: list[InputTable]) -> None:
    """A folder's tables are taken together only if they are parts of one."""
    kinds: dict[tuple[str | None, ...], list[str]] = defaultdict(list)
    for table in tables:
        guessed = table.choose(_ALIKE_ROWS).selectors
        kinds[tuple(guessed.get(role) for role in ("source", "target", "prompt"))] += table.urls
    if len(kinds) > 1:
        names = " and ".join(file_name(urls[0]) for urls in list(kinds.values())[:5])
        fixes = [Fix(f"For {file_name(urls[0])}", {}, urls) for urls in kinds.values()]
        raise Unclear(f"the tables {names} have different roles: name those to build", fixes)
