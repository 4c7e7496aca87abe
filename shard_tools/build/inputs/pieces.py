"""Cuts the input into pieces for the workers, with each named file found."""

import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from shard_tools.build.draft import Choices, Drafts, FileName, Piece, RowDraft
from shard_tools.build.inputs.finder import Finder
from shard_tools.build.inputs.folders import match_folder
from shard_tools.build.inputs.listing import Listing
from shard_tools.build.inputs.paths import Roots, renamed
from shard_tools.build.inputs.recognition import Recognised, Recogniser, Table
from shard_tools.build.inputs.rows import RowReader, examples_of
from shard_tools.build.inputs.tars import side_table, tar_pieces
from shard_tools.build.inputs.unpacking import mount, tidy, unpack
from shard_tools.build.mapping import header_names
from shard_tools.build.write.out_folder import Output
from shard_tools.cli.console import track
from shard_tools.tables.formats import (
    Row,
    batch_rows,
    has_binary,
    is_text_table,
    open_parquet,
    parquet_rows,
    read_rows,
)
from shard_tools.workers.engine import Engine
from wdsloader import DataError
from wdsloader.storage import Storage, file_name, redact

Samples = Iterable[Mapping[str, Any]]

_PIECE_ROWS = 256
_DECODED_PIECE_ROWS = 16
_PIECE_BYTES = 16 * 2**20
_ROW_GROUP_SPLITS = 16


class Job(NamedTuple):
    piece: Piece
    roots: Roots
    from_text: bool = False  # its columns are cells of a text table
    reusable: bool = True  # its `repr` is short, and identifies it


@dataclass
class ParquetPiece:
    """Rows `start` to `stop` of some row groups, which have `before` rows ahead of them."""

    url: str
    version: str | None
    groups: list[int]
    before: int
    start: int
    stop: int
    reader: RowReader
    storage: Storage = field(repr=False)

    def drafts(self) -> Iterator[RowDraft]:
        rows = parquet_rows(self.storage, self.url, self.groups, self.before)
        return self.reader.drafts(itertools.islice(rows, self.start, self.stop))


class _Part(NamedTuple):
    """Rows that name their files. `drafts` can be called again."""

    drafts: Callable[[], Iterable[RowDraft]]
    root: str
    base: str
    from_text: bool = False


class Input:
    """`data` is a list of places, or an iterable of dicts.

    `jobs` fills in `roles`, which says what was taken for what, `notes`, `used` and `finders`.
    """

    def __init__(
        self,
        data: list[str] | Samples,
        choices: Choices,
        root: str | None,
        allow: Sequence[str],
        output: Output,
        engine: Engine,
        exits: ExitStack,
    ) -> None:
        self._data, self._choices, self._root, self._allow = data, choices, root, list(allow)
        self._output, self._storage, self._engine, self._exits = (
            output,
            output.storage,
            engine,
            exits,
        )
        self.roles: dict[str, str] = {}
        self.notes: dict[str, None] = {}
        self.used: set[str] = set()  # tables and shards
        self.finders: dict[str, Finder] = {}  # by root
        self.sources: list[Recognised] = []
        self.kind = "samples"
        if isinstance(data, Places):
            recogniser = Recogniser(
                self._storage, choices, output.folder, partial(mount, output, self._unpack)
            )
            self.sources = recogniser.recognise(data)
            self.kind = self.sources[0].kind
            self.notes |= dict.fromkeys(recogniser.notes)
        if choices.where and self.kind != "tars":
            raise DataError(
                "--where takes a part of an existing set. Build the whole input first, or give "
                "`where` to the loader."
            )
        self._parts: list[Any] | None = None

    def jobs(self) -> Iterator[Job]:
        if self.kind == "samples":
            yield from self._sample_jobs()
        elif self.kind == "tars":
            for source in self.sources:
                yield from self._tar_jobs(source)
        for part in self._prepared():
            yield from self._path_jobs(part) if isinstance(part, _Part) else part()

    def _unpack(self, tasks: Sequence[Any]) -> Iterator[str]:
        done = self._engine.map(partial(unpack, self._output), tasks)
        return track(done, "Reading archives", len(tasks)) if tasks else iter(())

    def _prepared(self) -> list[Any]:
        """Settles the roles of every table, and finds the files that they name, just once."""
        if self._parts is None:
            self._parts, by_root, archives = [], defaultdict(list), {}
            for source in self.sources:
                parts = [self._table_part(table, source) for table in source.tables]
                self._parts += parts if source.files is None else [self._folder_part(source)]
                archives[source.folder] = source.archives
            for part in self._parts:
                if isinstance(part, _Part) and not part.root.startswith(("http://", "https://")):
                    by_root[part.root].append(part)
            for root, own in by_root.items():
                listing = Listing(self._storage, root, self._output.folder)
                paths = (path for part in own for path in self._paths(part))
                finder = Finder(listing, paths, self._output, self._unpack, archives.get(root, ()))
                self.finders[root] = self._exits.enter_context(finder)
                self.notes |= dict.fromkeys(finder.notes)
        return self._parts

    def _folder_part(self, source: Recognised) -> _Part:
        if self._choices.start or self._choices.end:
            raise DataError("--start and --end name the columns of a table, and the input has none")
        folder = source.folder or ""
        self.roles, drafts, notes = match_folder(source.files or [], self._choices, redact(folder))
        self.notes |= dict.fromkeys(notes)
        self._allow += filter(None, [self._root])
        return _Part(lambda: drafts, folder, "")

    def _table_part(self, table: Table, source: Recognised) -> _Part | Callable[[], Iterator[Job]]:
        self.used.add(table.url)
        root, base = (self._root, "") if self._root else (table.root, table.base)
        rows = partial(read_rows, table.url, header_names(self._choices), self._storage)
        roots = Roots(posixpath.join(root, base) if base else root, self._allow)
        name, sizes = file_name(table.url).lower(), None
        if name.endswith(".parquet"):
            with open_parquet(self._storage, table.url) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                sizes = (
                    [(g.num_rows, g.total_byte_size) for g in groups] if has_binary(file) else None
                )
        if sizes is not None:
            reader = self._reader(itertools.islice(rows(), 8), table.url)
            return lambda: (
                Job(piece, roots) for piece in self._row_groups(table.url, sizes, reader)
            )
        if name.endswith(".arrow"):
            reader = self._reader(itertools.islice(rows(), 8), table.url)
            return lambda: (
                Job(p, roots, reusable=False) for p in self._pieces(reader.drafts(rows()))
            )
        try:
            reader = self._reader(itertools.islice(rows(), _PIECE_ROWS), table.url)
        except DataError:  # A later row of JSON may have the column that the first ones lack.
            if not name.endswith((".json", ".jsonl", ".ndjson")):
                raise
            reader = self._reader(rows(), table.url)
        return _Part(lambda: reader.drafts(rows()), root, base, is_text_table(table.url))

    def _reader(self, rows: Iterable[Row], label: str) -> RowReader:
        reader = RowReader.for_examples(examples_of(rows), self._choices, redact(label))
        self.roles = reader.roles.describe() | self.roles
        return reader

    def _address(self, part: _Part, name: FileName) -> tuple[str, str] | None:
        """Its path from the root and its text, unless it is a URL or a file outside the root."""
        text = renamed(name.text, self._choices.rename)
        if "://" in text or "\0" in text or text.encode(errors="replace").decode() != text:
            return None
        path = tidy(posixpath.join(part.base, text).removeprefix(f"{part.root}/"))
        is_outside = path.startswith(("/", "../")) or path in (".", "..")
        if is_outside and os.path.lexists(os.path.join(part.root, path)):
            return None
        return path, tidy(text)

    def _paths(self, part: _Part) -> Iterator[tuple[str, str]]:
        names = (
            n for draft in part.drafts() for n in draft.members.values() if isinstance(n, FileName)
        )
        files = (file for name in names for file in name.frames or [name])
        return filter(None, (self._address(part, file) for file in files))

    def _path_jobs(self, part: _Part) -> Iterator[Job]:
        finder, roots = self.finders.get(part.root), Roots(part.root, self._allow)

        def located(name: FileName) -> FileName:
            if name.frames:
                return name._replace(frames=tuple(map(located, name.frames)))
            if finder and finder.has_searched and (address := self._address(part, name)):
                name = finder.locate(address[0], name)
            if name.copies or name.frames or not (part.base or self._choices.rename):
                return name
            text = renamed(name.text, self._choices.rename)
            return name._replace(
                copies=(text if "://" in text else posixpath.join(part.base, text),)
            )

        drafts = (_with_files(draft, located) for draft in part.drafts())
        return (Job(piece, roots, part.from_text) for piece in self._pieces(drafts))

    def _tar_jobs(self, source: Recognised) -> Iterator[Job]:
        for piece in tar_pieces(self._storage, source.shards, self._choices, source.members):
            start = f"{piece.url}/"
            piece.excluded = tuple(e[len(start) :] for e in source.excluded if e.startswith(start))
            self.used.update((piece.url, side_table(piece.url)))
            yield Job(piece, Roots("/", []))

    def _sample_jobs(self) -> Iterator[Job]:
        rows = _sample_rows(self._data)
        first = list(itertools.islice(rows, 1))  # The iterable may hand out the same buffers again.
        drafts = self._reader(first, "the samples").drafts(itertools.chain(first, rows))
        if prefixes := self._choices.rename:
            drafts = (
                _with_files(draft, lambda n: n._replace(copies=(renamed(n.text, prefixes),)))
                for draft in drafts
            )
        roots = Roots(self._root or os.getcwd(), self._allow if self._root else None)
        return (Job(piece, roots, reusable=False) for piece in self._pieces(drafts))

    def _row_groups(
        self, url: str, sizes: list[tuple[int, int]], reader: RowReader
    ) -> Iterator[ParquetPiece]:
        version = (info := self._storage.stat(url)) and info.version
        groups: list[int] = []
        before = rows = size = 0
        for number, (group_rows, group_size) in enumerate(sizes):
            groups.append(number)
            rows, size = rows + group_rows, size + group_size
            if rows >= _PIECE_ROWS or size >= _PIECE_BYTES or number == len(sizes) - 1:
                # A row group is read from its start, so splitting pays only if rows are decoded.
                step = max(_DECODED_PIECE_ROWS, -(-rows // _ROW_GROUP_SPLITS))
                step = step if self._choices.decodes else max(1, rows)
                for at in range(0, rows, step):
                    yield ParquetPiece(
                        url, version, groups, before, at, at + step, reader, self._storage
                    )
                groups, before, rows, size = [], before + rows, 0, 0

    def _pieces(self, drafts: Iterable[RowDraft]) -> Iterator[Drafts]:
        most = _DECODED_PIECE_ROWS if self._choices.decodes else _PIECE_ROWS
        items: list[RowDraft] = []
        size = 0
        for draft in drafts:
            items.append(draft)
            size += sum(len(data) for data in draft.members.values() if isinstance(data, bytes))
            has_frames = any(getattr(file, "frames", ()) for file in draft.members.values())
            if len(items) >= (_DECODED_PIECE_ROWS if has_frames else most) or size >= _PIECE_BYTES:
                yield Drafts(items)
                items, size = [], 0
        if items:
            yield Drafts(items)


class Places(list[str]):
    """Paths, patterns and URLs, as opposed to a list of samples."""


def _with_files(draft: RowDraft, change: Callable[[FileName], FileName]) -> RowDraft:
    members = {n: change(c) if isinstance(c, FileName) else c for n, c in draft.members.items()}
    return draft._replace(members=members)


def _sample_rows(samples: Any) -> Iterator[Row]:
    if hasattr(samples, "with_format") and getattr(samples, "format", {}).get("type") != "custom":
        # A Hugging Face data set would decode its pictures, and they would be stored as PNG.
        yield from batch_rows(samples.with_format("arrow").iter(16), "the data set")
        return
    for number, sample in enumerate(samples):
        if isinstance(sample, Mapping) and all(isinstance(name, str) for name in sample):
            # WebDataset adds `__url__` and the like.
            values = {k: v for k, v in sample.items() if k == "__key__" or not k.startswith("__")}
            yield Row(f"sample {number}", values)
        else:
            yield Row(f"sample {number}", {}, f"is not a dict of names: {type(sample).__name__}")
