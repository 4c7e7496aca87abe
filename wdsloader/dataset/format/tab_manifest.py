"""The tab-separated manifest: lines of name, samples, shards."""

import csv
import io
from typing import NamedTuple

from wdsloader.dataset.format.manifest import check_relative
from wdsloader.errors import DataError
from wdsloader.limits import MAX_MANIFEST_BYTES, MAX_SHARDS
from wdsloader.storage import Storage, redact

_HEADER = ["name", "samples", "shards"]


class TabRow(NamedTuple):
    name: str
    samples: int
    shards: int

    def shard_names(self) -> list[str]:
        return [tab_shard_name(self.name, number) for number in range(self.shards)]


def tab_shard_name(name: str, number: int) -> str:
    return f"wds_{name}_{number:04d}.tar"


def read_tab_manifest(storage: Storage, url: str, *, least_shards: int = 1) -> list[TabRow]:
    data, name = storage.read_file(url, MAX_MANIFEST_BYTES), redact(url)
    if data is None:
        raise DataError(f"{name}: the manifest does not exist")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{name}: the manifest is not UTF-8; save it as UTF-8") from None
    rows: dict[str, TabRow] = {}
    lines = csv.reader(io.StringIO(text, newline=""), delimiter="\t")
    try:
        for line in lines:
            cells = [cell.strip() for cell in line if cell.strip()]
            if cells and [cell.lower() for cell in cells] != _HEADER:
                row = _parse_row(cells)
                if rows.setdefault(row.name, row) is not row:
                    raise ValueError(f"{row.name!r} is listed twice")
    except (ValueError, csv.Error) as error:
        raise DataError(f"{name}: malformed row at line {lines.line_num}: {error}") from None
    total = sum(row.shards for row in rows.values())
    if not least_shards <= total <= MAX_SHARDS:
        raise DataError(
            f"{name}: the manifest lists {total:,} shards; 1 to {MAX_SHARDS:,} are allowed"
        )
    return list(rows.values())


def _parse_row(cells: list[str]) -> TabRow:
    if len(cells) != 3:
        found = "\t".join(cells)[:80]
        raise ValueError(f"expected name, samples and shards with tabs between, found {found!r}")
    for column, cell in zip(_HEADER[1:], cells[1:], strict=True):
        if not cell.isdecimal():
            raise ValueError(f"{column} must be a whole number in plain digits, not {cell[:40]!r}")
    check_relative(tab_shard_name(cells[0], 0))
    return TabRow(cells[0], int(cells[1]), int(cells[2]))
