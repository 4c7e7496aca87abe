"""Tables as streams of rows: one file of rows, or lists that belong together line by line."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from shard_tools.build.choices import Choices
from shard_tools.build.inputs.stream import Stream
from shard_tools.build.mapping import RowMapping, single_edits
from shard_tools.build.roles import presets
from shard_tools.build.roles.assignment import Assignment
from shard_tools.build.roles.chooser import choose_roles
from shard_tools.build.roles.names import PICTURES, extension_of, meaning, without_extension
from shard_tools.build.roles.profile import InputColumn, columns_of
from shard_tools.build.row_draft import Drafts, Piece, RowDraft
from shard_tools.build.selectors import columns_in
from shard_tools.tables.formats import (
    Row,
    has_binary,
    is_text_table,
    names_a_picture,
    open_parquet,
    parquet_rows,
    plain_name,
    read_rows,
    tabs_after_pictures,
)
from wdsloader import DataError
from wdsloader.storage import Storage, file_name, redact

FIRST_ROWS = 256
_FEW_ROWS = 16
_PIECE_ROWS = 256
_DECODED_PIECE_ROWS = 16
_PIECE_BYTES = 16 * 2**20
_ROW_GROUP_SPLITS = 16


class HeaderNames:
    """The names by which a header line is told from a title above it."""

    def __init__(self, choices: Choices) -> None:
        asked = [choices.source, choices.target, choices.prompt, *choices.fields.values()]
        self._asked = {plain_name(n) for one in asked if one for n in (one, *columns_in(one))}

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str) or (names_a_picture(name) and re.search(r"[\d/\\]", name)):
            return False
        if name in self._asked or name in presets.KEY_NAMES:
            return True
        own = meaning(name[:80])
        return bool(own.picture or own.text) or (own.picture == "" and not names_a_picture(name))


@dataclass
class InputTable:
    """Several `urls` are lists with a line for each row. Paths start from `base` in `root`."""

    urls: list[str]
    root: str
    base: str
    choices: Choices
    storage: Storage
    split: str | None = None  # what its name says

    @property
    def label(self) -> str:
        return " and ".join(map(redact, self.urls))

    @cached_property
    def is_lines(self) -> bool:
        """A `.txt` file is a list, unless it starts with a header, or with a path and more."""
        if extension_of(self.urls[0]) != "txt":
            return False
        first = next(filter(None, self._lines(self.urls[0])), "")
        cells = [plain_name(cell) for cell in re.split(r"[\t,;|]", tabs_after_pictures(first))]
        has_header = sum(cell in HeaderNames(self.choices) for cell in cells) > len(cells) // 2
        return not (has_header or (len(cells) > 1 and any(map(names_a_picture, cells))))

    @property
    def stem(self) -> str:
        return without_extension(file_name(self.urls[0]))

    @property
    def lists_files(self) -> bool:
        return self.is_lines and names_a_picture(next(filter(None, self._lines(self.urls[0])), ""))

    @property
    def has_several_lines(self) -> bool:
        return len(list(itertools.islice(filter(None, self._lines(self.urls[0])), 2))) > 1

    def rows(self) -> Iterator[Row]:
        if self.is_lines:
            return self._line_rows()
        return read_rows(self.urls[0], HeaderNames(self.choices), self.storage)

    def columns(self, most: int | None) -> list[InputColumn]:
        """As the first `most` rows show them, or all."""
        with closing(self.rows()) as rows:  # type: ignore[type-var]
            columns = columns_of(single_edits(itertools.islice(rows, most)))
        return named_by_looks(columns, self.is_lines)

    def choose(self, most: int | None) -> Assignment:
        return choose_roles(self.columns(most), self.choices)

    def stream(self, most: int | None) -> Stream | None:
        """None if it has no rows. Raises `Unclear` if its roles are in doubt."""
        first = self.columns(_FEW_ROWS)
        sizes = self._row_group_sizes()
        is_embedded = sizes is not None or any(column.form == 2 for column in first)
        chosen = self.choose(FIRST_ROWS // 4 if is_embedded else most)
        if next(self.rows(), None) is None:
            return None
        label = self.label
        if first and first[0].selector == "column1":
            label += " (the header is missing, so the columns are numbered)"
        mapping = replace(chosen.mapping(label), split=self.split)
        from_text = is_text_table(self.urls[0])
        stream = Stream(self.label, mapping, self.rows, self.root, self.base, from_text)
        stream.urls, stream.chosen = self.urls, chosen
        if sizes is not None:
            stream.pieces = partial(self._row_groups, sizes, mapping)
        elif is_embedded and not any(column.is_picture and column.form < 2 for column in first):
            stream.pieces = lambda: in_pieces(stream.drafts(), self.choices)
        return stream

    def _lines(self, url: str) -> Iterator[str]:
        try:
            with io.TextIOWrapper(self.storage.open(url), "utf-8-sig") as file:
                yield from (line.strip() for line in file)
        except UnicodeDecodeError:
            raise DataError(f"{redact(url)}: the file is not UTF-8. Save it as UTF-8.") from None

    def _line_rows(self) -> Iterator[Row]:
        """An empty line keeps its place if that makes the lists equally long."""
        lists = {without_extension(file_name(url)): list(self._lines(url)) for url in self.urls}
        for lines in lists.values():
            while lines and not lines[-1]:
                lines.pop()
        if len(set(map(len, lists.values()))) > 1:
            lists = {name: list(filter(None, lines)) for name, lines in lists.items()}
        if len(set(map(len, lists.values()))) > 1:
            counts = " and ".join(f"{len(lines):,}" for lines in lists.values())
            raise DataError(f"{self.label}: they go line by line, but have {counts} lines")
        for number, cells in enumerate(zip(*lists.values(), strict=True), 1):
            if any(cells):
                place = f"{file_name(self.urls[0])}, line {number}"
                yield Row(place, dict(zip(lists, cells, strict=True)))

    def _row_group_sizes(self) -> list[tuple[int, int]] | None:
        """The rows and bytes of each, in a Parquet file that has bytes in it."""
        if extension_of(self.urls[0]) != "parquet":
            return None
        with open_parquet(self.storage, self.urls[0]) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return [(g.num_rows, g.total_byte_size) for g in groups] if has_binary(file) else None

    def _row_groups(self, sizes: list[tuple[int, int]], mapping: RowMapping) -> Iterator[Piece]:
        url = self.urls[0]
        version = (info := self.storage.stat(url)) and info.version
        groups: list[int] = []
        before = rows = size = 0
        for number, (group_rows, group_size) in enumerate(sizes):
            groups.append(number)
            rows, size = rows + group_rows, size + group_size
            if rows >= _PIECE_ROWS or size >= _PIECE_BYTES or number == len(sizes) - 1:
                step = max(1, rows)
                if self.choices.decodes:  # A row group is read from its start, so only then.
                    step = max(_DECODED_PIECE_ROWS, -(-rows // _ROW_GROUP_SPLITS))
                for at in range(0, rows, step):
                    own = range(at, at + step)
                    yield ParquetPiece(url, version, groups, before, own, mapping, self.storage)
                groups, before, rows, size = [], before + rows, 0, 0


@dataclass
class ParquetPiece:
    """Some `rows` of some row groups, which have `before` rows ahead of them."""

    url: str
    version: str | None
    groups: list[int]
    before: int
    rows: range
    mapping: RowMapping
    storage: Storage = field(repr=False)

    def drafts(self) -> Iterator[RowDraft]:
        rows = parquet_rows(self.storage, self.url, self.groups, self.before)
        return self.mapping.drafts(itertools.islice(rows, self.rows.start, self.rows.stop))


def named_by_looks(columns: list[InputColumn], are_lists: bool = False) -> list[InputColumn]:
    """Without a header, the only column of pictures is the image, and that of text the caption.

    Of several columns of pictures, each is called like its folder, such as `input` or `gt`.
    """
    for name, looks in (("image", PICTURES), ("caption", ("prose",))):
        alike = [column for column in columns if column.looks in looks]
        for column in alike:
            is_unnamed = are_lists or re.fullmatch(r"column\d+", column.name)
            if not is_unnamed or column.meaning[:2] != (None, None) or column.undoes:
                continue
            if len(alike) == 1:
                column.name = name
            elif column.is_picture and len(folders := set(map(_folder_of, column.examples))) == 1:
                column.name = folders.pop() or column.name
    return columns


def _folder_of(path: str) -> str:
    return "".join(re.split(r"[/\\]", path)[-2:-1])


def in_pieces(drafts: Iterable[RowDraft], choices: Choices) -> Iterator[Drafts]:
    """Enough rows to be worth sending to a worker, and few enough to keep them all busy."""
    items: list[RowDraft] = []
    size, most = 0, _DECODED_PIECE_ROWS if choices.decodes else _PIECE_ROWS
    for draft in drafts:
        items.append(draft)
        for content in draft.members.values():
            if isinstance(content, bytes):
                size += len(content)
            elif getattr(content, "frames", ()):
                most = _DECODED_PIECE_ROWS
        if len(items) >= most or size >= _PIECE_BYTES:
            yield Drafts(items)
            items, size = [], 0
    if items:
        yield Drafts(items)
