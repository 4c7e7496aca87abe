"""Reads a user's list of samples, or a table that has a row for each."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shard_tools.build.roles.presets import KEY_NAMES
from shard_tools.build.signatures import unsigned
from shard_tools.tables.formats import (
    TABLE_ENDINGS,
    Row,
    is_delimited,
    is_text_table,
    plain_name,
    read_rows,
)
from wdsloader import DataError
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.storage import Storage, file_name, redact

# A file, a pattern of files or a folder of them; or the rows or names themselves.
Source = PathOrUrl | Iterable[Mapping[str, Any] | str | int]

ABSENT: Any = object()  # in a column, for a row that lacks it

_HEADER_LINES = 50


class ListedName(NamedTuple):
    text: str
    shard: str = ""  # a tar, for data sets that repeat their keys


class SampleList:
    """`names` says which sample each row is about, and `columns` has the rows' other values.

    The names stand in the column `key`, or else in one that is called like one of `on`.
    """

    def __init__(
        self, storage: Storage, source: Source, key: str | None, on: Sequence[str], *, bare: bool
    ) -> None:
        """With `bare`, a file may also be a plain list of names."""
        self.names: list[ListedName] = []
        self.columns: dict[str, list[Any]] = {}
        self.modified: float | None = None  # of its oldest file
        self.label, self.from_text = "the table", False
        self._keys = [plain_name(key)] if key else [*map(plain_name, on), *KEY_NAMES]
        rows: Iterator[Row]
        if isinstance(source, str | os.PathLike):
            self.label, urls = redact(absolute(source)), _files(storage, absolute(source))
            self.from_text = any(map(is_text_table, urls))
            times = [info.modified for url in urls if (info := storage.stat(url)) and info.modified]
            self.modified = min(times, default=None)
            rows = (row for url in urls for row in self._read(storage, url, bare and not key))
        else:
            rows = self._as_rows(source, "row")
        for row in rows:
            self._add(row)
        for values in self.columns.values():
            values += [ABSENT] * (len(self.names) - len(values))
        if not self.names:
            raise DataError(f"{self.label}: it has no rows, so it names no sample")

    def _as_rows(self, items: Iterable[Any], place: str) -> Iterator[Row]:
        for number, item in enumerate(items):
            values = dict(item) if isinstance(item, Mapping) else {self._keys[0]: item}
            yield Row(f"{place} {number}", values)

    def _read(self, storage: Storage, url: str, bare: bool) -> Iterator[Row]:
        name = file_name(url).lower()
        if bare and (is_delimited(url) or not name.endswith(TABLE_ENDINGS)):
            lines = _lines(storage, url)
            if not (is_delimited(url) and any(map(self._is_header, lines[:_HEADER_LINES]))):
                names = (line for line in map(_unquoted, lines) if line)
                return self._as_rows((n for n in names if n.lower() not in self._keys), "name")
        elif bare and name.endswith(".json"):
            with suppress(ValueError, RecursionError):  # `read_rows` says what is wrong.
                if isinstance(stored := json.loads("\n".join(_lines(storage, url))), list):
                    return self._as_rows(stored, f"{file_name(url)}, entry")
        return read_rows(url, self._keys, storage)

    def _is_header(self, line: str) -> bool:
        """Of several columns. Under a single name, a line is one value even if it has commas."""
        splits = (next(csv.reader([line[:100_000]], delimiter=mark), []) for mark in ",;\t|")
        return any(
            len(cells) > 1 and any(plain_name(_unquoted(cell)) in self._keys for cell in cells)
            for cells in splits
        )

    def _add(self, row: Row) -> None:
        if row.fault:
            raise DataError(f"{row.place}: the row {row.fault}")
        spelt = {plain_name(name): name for name in row.values}
        key_column = next((spelt[name] for name in self._keys if name in spelt), None)
        if key_column is None:
            raise DataError(
                f"{row.place}: there is no column {self._keys[0]!r}. The columns found are: "
                f"{', '.join(row.values)}. Name the one with the keys with --key."
            )
        values = {name: _as_stored(value) for name, value in row.values.items()}
        key, shard = values.pop(key_column), values.pop(spelt.get("shard", ""), None)
        if key is None or not (key := str(key).strip()):
            raise DataError(f"{row.place}: the row has no {key_column}")
        for name, value in values.items():
            column = self.columns.setdefault(name, [])
            column += itertools.chain([ABSENT] * (len(self.names) - len(column)), [value])
        self.names.append(ListedName(key, str(shard or "").strip()))


def _as_stored(value: Any) -> Any:
    """A plain value. URLs lose their signatures, as they do in `build`."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return unsigned(value) if isinstance(value, str) else value


def _files(storage: Storage, place: str) -> list[str]:
    if storage.is_folder(place):
        found = storage.list_folder(place)
    elif set(place) & set("*?[") and not place.startswith("http") and not storage.stat(place):
        found = storage.glob(place)
    else:
        return [place]
    # Spark and macOS leave files such as _SUCCESS and ._part-0.csv beside the tables.
    found = [url for url in found if not file_name(url).startswith((".", "_"))]
    if not found:
        raise DataError(f"{redact(place)}: no file matches")
    return found


def _lines(storage: Storage, url: str) -> list[str]:
    with suppress(UnicodeDecodeError), io.TextIOWrapper(storage.open(url), "utf-8-sig") as file:
        if "\0" not in (text := file.read()):
            return text.split("\n")
    raise DataError(
        f'{redact(url)}: the file is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel, '
        "`-Encoding utf8` in PowerShell)."
    )


def _unquoted(line: str) -> str:
    line = line.strip()
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return line[1:-1].replace('""', '"').strip() if is_quoted else line
