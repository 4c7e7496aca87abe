"""Reads the rows of CSV, TSV, JSON, JSONL, Parquet and Arrow tables, local or remote."""

import csv
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from shard_tools.tables.column_kinds import Duration, Moment
from wdsloader import DataError
from wdsloader.dataset.select.held_out import split_called
from wdsloader.media.members import PICTURE_EXTENSIONS
from wdsloader.storage import Storage, file_name, is_remote, redact

DELIMITED_ENDINGS = (".csv", ".tsv", ".tab", ".txt")
JSON_LINES_ENDINGS = (".jsonl", ".ndjson")
TYPED_ENDINGS = (".parquet", ".arrow")
TABLE_ENDINGS = (*TYPED_ENDINGS, ".json", *JSON_LINES_ENDINGS, *DELIMITED_ENDINGS)

MAX_JSON_BYTES = 4 * 2**30
_MAX_LINE = 64 * 2**20
_LINES_ABOVE_HEADER = 50
_DELIMITERS = "\t,;|"
_GAPS = re.compile(r"[\s-]+")
_OPENING = re.compile(r'(^|\t) *"')
_AFTER_PICTURE = re.compile(
    rf"(?i)(\.(?:{'|'.join(PICTURE_EXTENSIONS)}))(?:#\d+\s| ) *(?=[^\s,;|])"
)
_QUOTED_CELL = re.compile(r' *"([^"]|"")*"')


class Row(NamedTuple):
    """`place` tells a person where it is. A row with a `fault` could not be parsed."""

    place: str
    values: dict[str, Any]
    fault: str | None = None


def plain_name(name: str) -> str:
    """`Source Image` and `source_image` name one column."""
    return _GAPS.sub("_", name.strip().lower())


def is_delimited(url: str) -> bool:
    return file_name(url).lower().endswith(DELIMITED_ENDINGS)


def is_text_table(url: str) -> bool:
    """Whether numbers may be written as text, and so have to be recognised."""
    return not file_name(url).lower().endswith(TYPED_ENDINGS)


def read_rows(
    url: str, header_names: Container[str], storage: Storage | None = None
) -> Iterator[Row]:
    """In a delimited file, the header is the first line that has one of `header_names`."""
    storage, name, path = storage or Storage(), file_name(url).lower(), redact(url)
    if not name.endswith(TABLE_ENDINGS):
        raise DataError(
            f"{path}: not a table that can be read. Save it as UTF-8 CSV, TSV, JSON, JSONL or "
            "Parquet, with that ending."
        )
    if name.endswith(TYPED_ENDINGS):
        yield from (parquet_rows if name.endswith(".parquet") else _arrow_rows)(storage, url)
        return
    # JSONL ends its lines with LF alone: any other separator is part of a string.
    newline = "" if is_delimited(url) else "\n"
    try:
        with io.TextIOWrapper(storage.open(url), "utf-8-sig", newline=newline) as file:
            if is_delimited(url):
                yield from _delimited_rows(file, path, header_names)
            elif _has_a_row_a_line(file, name.endswith(JSON_LINES_ENDINGS)):
                yield from _json_lines(file, path)
            else:
                yield from _json_rows(file, path, header_names)
    except UnicodeDecodeError:
        raise _not_utf8(path) from None


def _not_utf8(path: str) -> DataError:
    return DataError(f'{path}: the file is not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).')


def _lines(file: TextIO, path: str) -> Iterator[str]:
    while line := file.readline(_MAX_LINE):
        if len(line) == _MAX_LINE:
            raise DataError(f"{path}: a line is longer than {_MAX_LINE:,} characters")
        if "\0" in line:
            raise _not_utf8(path)
        yield line


def _delimited_rows(file: TextIO, path: str, header_names: Container[str]) -> Iterator[Row]:
    lines, label = _lines(file, path), file_name(path)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))  # a cell may hold a picture
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if label.lower().endswith(".txt") and top and tabs_after_pictures(top[0]) != top[0]:
        top, lines = list(map(tabs_after_pictures, top)), map(tabs_after_pictures, lines)
    first, delimiter, names = _find_header(top, header_names)
    while names and not names[-1]:
        names.pop()
    if twice := sorted({name for name in names if name and names.count(name) > 1}):
        raise DataError(f"{path}: the header has the column {twice[0]!r} twice")
    body: Iterable[str] = itertools.chain(top[first:], lines)
    if delimiter == "\t":
        body = _stray_quotes_escaped(body, len(names))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 0
    while True:
        line, fault = first + reader.line_num + 1, None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if first + reader.line_num > line:  # Later rows went into this one.
                raise DataError(f"{path}: line {line}: a quote is never closed ({error})") from None
            cells, fault = ["?"], f"is not valid CSV: {error}. A quote in a cell is written twice"
        if first + reader.line_num > line and _holds_rows(cells, delimiter):
            raise DataError(
                f"{path}: line {line}: a quote is never closed, so later rows went into its cell. "
                "Put quotes round that cell, and write the quote in it twice."
            )
        cells = [cell.strip() for cell in cells]
        if not any(cells):
            continue
        if len(names) > 1 and (header := _header_again(cells, names)):
            names = header
            continue
        number += 1
        if not fault and any(cells[len(names) :]):
            fault = f"has more cells than the header: put quotes round text with {delimiter!r}"
        values = {name: cell for name, cell in itertools.zip_longest(names, cells) if name}
        yield Row(f"{label}, data row {number} (line {line})", values, fault)


def _header_again(cells: list[str], names: list[str]) -> list[str] | None:
    """Tables that were joined with `cat` each bring their header, perhaps in another order."""
    if len(cells) < len(names) or plain_name(cells[1]) not in names:
        return None
    header = [plain_name(cell.lstrip("\ufeff")) for cell in cells[: len(names)]]
    return header if sorted(header) == sorted(names) else None


def tabs_after_pictures(line: str) -> str:
    """Lists part a path from what follows by a space: `a.png b.png`, `a.avi 7`, `a.jpg#0 A dog`."""
    first = _AFTER_PICTURE.search(line)
    if not first or any(mark in line[: first.start()] for mark in _DELIMITERS + " "):
        return line
    return _AFTER_PICTURE.sub("\\1\t", line)


def _stray_quotes_escaped(lines: Iterable[str], width: int) -> Iterator[str]:
    """Most TSV is written without quoting. That shows where whole rows have unmatched quotes."""
    is_in_cell = False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        is_whole = line.count("\t") >= width - 1 and not is_in_cell
        if '"' not in line:
            yield line
        elif is_whole and (following.count("\t") >= width - 1 or not following):
            cells = line.rstrip("\r\n").split("\t")
            yield "\t".join(map(_escaped, cells)) + "\n"
        else:
            is_in_cell ^= bool(line.count('"') % 2) and (is_in_cell or bool(_OPENING.search(line)))
            yield line


def _escaped(cell: str) -> str:
    if not cell.lstrip().startswith('"') or _QUOTED_CELL.fullmatch(cell):
        return cell
    return '"' + cell.replace('"', '""') + '"'


def _holds_rows(cells: list[str], delimiter: str) -> bool:
    inner = (line for cell in cells for line in cell.splitlines()[1:] if delimiter in line)
    return any(names_a_picture(part) for line in inner for part in line.split(delimiter))


def names_a_picture(cell: str) -> bool:
    start, _, extension = cell.strip(" \r\n'\"]").rpartition(".")
    return bool(start) and extension.lower() in PICTURE_EXTENSIONS


def _find_header(lines: list[str], wanted: Container[str]) -> tuple[int, str, list[str]]:
    """The first line of data, the delimiter and the names.

    A table that starts with a picture's path has no header, and gets `column1`, `column2`...
    """
    candidates: list[tuple[tuple[int, ...], int, str, list[str]]] = []
    for number, line in enumerate(lines):
        own = []
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            names = [plain_name(cell) for cell in cells]
            width, known = sum(map(bool, names)), sum(name in wanted for name in names)
            is_whole = len(cells) > 1 or not any(mark in line for mark in _DELIMITERS)
            if is_whole and any(names_a_picture(name) and name not in wanted for name in names):
                columns = [f"column{n}" for n in range(1, len(names) + 1)]
                return _best(candidates) or (number, delimiter, columns)
            merit = min(known, 2), width > 1, width if known else 0, -number, width
            if width:
                own.append((merit, number + 1, delimiter, names))
        candidates += own
    return _best(candidates) or (1, ",", [])


def _best(candidates: list[Any]) -> tuple[int, str, list[str]] | None:
    """Of equals, the comma is the likeliest delimiter."""
    best = max(candidates, key=lambda one: (one[0], one[2] == ","), default=None)
    return best and best[1:]


def _has_a_row_a_line(file: TextIO, is_named_so: bool) -> bool:
    """ControlNet's `prompt.json` is JSONL by another name, and some `.jsonl` files are one list."""
    lines = list(itertools.islice(filter(str.strip, iter(partial(file.readline, 2**22), "")), 2))
    file.seek(0)
    if is_named_so and not "".join(lines).lstrip().startswith("["):
        return True
    try:
        return len(lines) == 2 and bool(json.loads(lines[0]))
    except (ValueError, RecursionError):
        return False


def _json_lines(file: TextIO, path: str) -> Iterator[Row]:
    label = file_name(path)
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            try:
                yield _json_row(f"{label}, line {number}", json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Row(f"{label}, line {number}", {}, f"is not valid JSON: {error}")


def _json_row(place: str, value: Any) -> Row:
    if isinstance(value, str | int) and str(value).isdecimal():
        return Row(place, {"id": value})
    if isinstance(value, str):  # a list of prompts, or of files
        return Row(place, {"file_name" if names_a_picture(value) else "prompt": value})
    if isinstance(value, list) and any(names_a_picture(str(cell)) for cell in value):
        return Row(place, {f"column{number}": cell for number, cell in enumerate(value, 1)})
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, "is not a JSON object")


def _json_rows(file: TextIO, path: str, header_names: Container[str]) -> Iterator[Row]:
    label = file_name(path)
    if file.seek(0, io.SEEK_END) > MAX_JSON_BYTES:
        raise DataError(f"{path}: JSON is read whole, up to {MAX_JSON_BYTES:,} bytes. Use JSONL.")
    file.seek(0)
    try:
        stored = json.loads(file.read())
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(
            f"{path}: not valid JSON: {error}. If it has one object a line, name it .jsonl."
        ) from None
    if isinstance(stored, dict) and any(plain_name(name) in header_names for name in stored):
        stored = _transposed(stored) or stored
    if isinstance(stored, dict):
        yield from _object_rows(stored, label)
    elif isinstance(stored, list):
        for number, value in enumerate(stored, 1):
            yield _json_row(f"{label}, entry {number}", value)
    else:
        raise DataError(f"{path}: expected a JSON list of objects")


def _transposed(stored: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of a table that was saved by columns, as pandas' `to_json` and `to_dict` do."""
    columns = [
        list(cells.values()) if isinstance(cells, dict) and "".join(cells).isdecimal() else cells
        for cells in stored.values()
    ]
    if len(columns) < 2 or not all(isinstance(cells, list) for cells in columns):
        return None
    if len(set(map(len, columns))) > 1 or any(isinstance(c, dict) for c in columns[0]):
        return None
    return [dict(zip(stored, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _object_rows(stored: dict[str, Any], label: str) -> Iterator[Row]:
    """Objects, captions or conversations by their keys; lists by their splits; or just one row."""
    lists = {
        k: v for k, v in stored.items() if isinstance(v, list) and v and isinstance(v[0], dict)
    }
    if all(map(split_called, stored)):  # They may just list names.
        lists = {split: rows for split, rows in stored.items() if isinstance(rows, list)}
    if all(isinstance(value, dict) for value in stored.values()):
        for key, value in stored.items():
            yield Row(f"{label}, entry {key}", {"key": key, **value})
    elif all(map(names_a_picture, stored)) and not lists:
        for key, value in stored.items():
            yield Row(f"{label}, entry {key}", {"file_name": key, "caption": value})
    elif len(lists) == len(stored) and all(re.search(r"\d", key) for key in stored):
        for key, value in stored.items():
            yield Row(f"{label}, entry {key}", {"key": key, "data": value})
    elif (described := _with_captions(lists)) is not None:
        for number, values in enumerate(described, 1):
            yield Row(f"{label}, entry {number}", values)
    elif len(lists) == 1 or (lists and all(map(split_called, lists))):
        for key, rows in lists.items():
            for number, value in enumerate(rows, 1):
                row = _json_row(f"{label}, {key} entry {number}", value)
                if len(lists) > 1:
                    row.values.setdefault("split", key)
                yield row
    else:
        yield Row(f"{label}, entry 1", stored)


def _with_captions(lists: dict[str, list[Any]]) -> list[dict[str, Any]] | None:
    """COCO's and MSR-VTT's pictures, each with the captions that a second list gives its id."""
    texts = lists.get("annotations") or lists.get("sentences")
    for name, id_name in (("images", "image_id"), ("videos", "video_id")):
        if texts and name in lists:
            captions = defaultdict(list)
            for text in texts:
                captions[text.get(id_name)].append(text.get("caption"))
            return [
                row | {"captions": captions[row.get(id_name, row.get("id"))]} for row in lists[name]
            ]
    return None


@contextmanager
def _typed_file(storage: Storage, url: str, format: str) -> Iterator[Any]:
    with storage.open(url) as file:
        if file.read(23) == b"version https://git-lfs":
            raise DataError(f"{redact(url)}: it is a Git LFS pointer: run `git lfs pull`")
        file.seek(0)
        try:
            yield file if is_remote(url) else pa.OSFile(url)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(f"{redact(url)}: not a readable {format} file: {error}") from None


@contextmanager
def open_parquet(storage: Storage, url: str) -> Iterator[pq.ParquetFile]:
    """Buffered, so that a page is held at a time, and not a row group."""
    with (
        _typed_file(storage, url, "Parquet") as source,
        pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file,
    ):
        yield file


def has_binary(file: pq.ParquetFile) -> bool:
    return any(
        column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
        for column in file.schema
    )


def parquet_rows(
    storage: Storage, url: str, groups: Sequence[int] | None = None, before: int = 0
) -> Iterator[Row]:
    """The rows of some row groups, which have `before` rows ahead of them."""

    def batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
        for group in range(file.num_row_groups) if groups is None else groups:
            facts = file.metadata.row_group(group)
            fitting = 2**23 * facts.num_rows // max(1, facts.total_byte_size)
            size = max(1, min(fitting, 16 if has_binary(file) else 1024))
            yield from file.iter_batches(size, [group], use_threads=False)

    with open_parquet(storage, url) as file:
        yield from batch_rows(batches(file), file_name(url), before)


def _arrow_rows(storage: Storage, url: str) -> Iterator[Row]:
    """Arrow's streaming format, which Hugging Face's `save_to_disk` writes."""
    with _typed_file(storage, url, "Arrow stream") as file:
        batches = (b[at : at + 16] for b in pa.ipc.open_stream(file) for at in range(0, len(b), 16))
        yield from batch_rows(batches, file_name(url))


def batch_rows(batches: Iterable[Any], label: str, before: int = 0) -> Iterator[Row]:
    """The rows of Arrow tables or record batches."""
    numbers = itertools.count(before + 1)
    for batch in batches:
        names = batch.schema.names
        for values in zip(*map(python_values, batch.columns), strict=True):
            yield Row(f"{label}, row {next(numbers)}", dict(zip(names, values, strict=True)))


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if pa.types.is_float32(column.type):  # 0.7 stays 0.7, and doesn't become 0.699999988
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    elif pa.types.is_duration(column.type):
        ticks = column.cast(pa.int64()).to_pylist()
        return [None if n is None else Duration.of(n, column.type.unit) for n in ticks]
    elif pa.types.is_temporal(column.type):
        return [text and Moment(text) for text in column.cast(pa.string()).to_pylist()]
    return column.to_pylist()
