"""Finds the samples that a user's list or table names, however its names were saved."""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shard_tools.cli.console import track
from shard_tools.inspect.reading import column_names
from shard_tools.tables.listings import ABSENT, Listing, Name
from wdsloader import DataError
from wdsloader.dataset.table import Contents, Table
from wdsloader.storage import Storage, file_name

# A spreadsheet drops a number's leading zeros, and pandas may add ".0".
_NUMBER = re.compile(r"0*(\d+?)(?:\.0+)?", re.ASCII)
_ROW_NUMBER = re.compile(r"\d{9}", re.ASCII)  # the key that `build` gives by default
_ABSOLUTE = re.compile(r"/|\w:/|\w+://")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}\b")


class Matches(NamedTuple):
    """Three parallel arrays, in the order of the samples. `name` is a row of the listing."""

    shard: np.ndarray
    row: np.ndarray
    name: np.ndarray
    # The keys are row numbers, and the listing has nothing that shows them to be this build's.
    unchecked: bool = False

    def within(self, shard: int) -> slice:
        return slice(*np.searchsorted(self.shard, [shard, shard + 1]))

    def by_shard(
        self, storage: Storage, data: Table, columns: Sequence[str]
    ) -> Iterator[tuple[Contents, np.ndarray, np.ndarray]]:
        """Each shard that has any, with their rows there and in the listing."""
        for shard in data.contents(storage, columns, np.unique(self.shard).tolist()):
            own = self.within(shard.number)
            yield shard, self.row[own], self.name[own]

    def unmatched(self, listing: Listing) -> list[str]:
        rows = np.setdiff1d(np.arange(len(listing.names)), self.name).tolist()
        return list(dict.fromkeys(listing.names[row].text for row in rows))


def is_identity(column: str) -> bool:
    """Whether it is named like the columns in which `build` says where a picture came from."""
    return column.endswith(("_hash", "_path"))


def proof_columns(known: Sequence[str]) -> list[str]:
    """Those of a set's columns that show whether a table is about this build of it."""
    fields = [field for field in ("target", "source") if f"{field}_hash" in known]
    return [
        name for field in fields for name in (f"{field}_hash", f"{field}_path") if name in known
    ]


def find_samples(
    storage: Storage, data: Table, listing: Listing, on: Sequence[str], checks: Sequence[str]
) -> Matches:
    """Match the listing's names with the columns `on`. Removed samples are found too.

    Where the listing has the set's columns `checks`, a matched sample must agree with them.
    """
    known = column_names(storage, data)
    if unknown := [column for column in on if column not in known]:
        raise DataError(f"--on names {unknown[0]!r}, but the data set has {', '.join(known)}")
    columns = [*on, *["original_key"] * ("key" in on and "original_key" in known)]
    names, numbered = _Names(listing.names, on), "key" in on
    found = array("q")  # for each match: the shard, its row, the name, and whether it is exact
    for shard in track(data.contents(storage, columns), "Matching", len(data.shards)):
        for column in set(columns).intersection(shard.table.column_names):
            for row, value in enumerate(shard.table[column].to_pylist()):
                for name, is_exact in names.lookup(value, shard.url):
                    found.extend((shard.number, row, name, is_exact))
                    numbered = numbered and column == "key" and bool(_ROW_NUMBER.fullmatch(value))
    table = np.array(found, np.int64).reshape(-1, 4)
    exact = table[:, 3] > 0
    table = table[exact | ~np.isin(table[:, 2], table[exact, 2])]
    matches = Matches(*np.unique(table[:, :3], axis=0).T)
    checks = [column for column in checks if column in listing.columns]
    checked = "key" in on and checks and _check(storage, data, listing, matches, checks)
    return matches._replace(unchecked=numbered and not checked)


def _check(
    storage: Storage, data: Table, listing: Listing, matches: Matches, checks: list[str]
) -> bool:
    """False if there was nothing to compare."""
    compared = False
    for shard, rows, names in matches.by_shard(storage, data, checks):
        for column in shard.table.column_names[1:]:
            for row, name, stored in zip(
                rows, names, shard.table[column].take(rows).to_pylist(), strict=True
            ):
                if not stored or (given := listing.columns[column][name]) in (ABSENT, None, ""):
                    continue
                compared = True
                if given != stored and not any(_Names([Name(str(given))], [column]).lookup(stored)):
                    raise DataError(
                        f"{listing.label}: it seems to be about another build of this data set. "
                        f"Its {column} for the key {shard.table['key'][row]} is {given!r}, and the "
                        f"sample's is {stored!r}. To match by that column, add --on {column}."
                    )
    return compared


class _Names:
    """A name that some sample has exactly matches no other.

    Failing that, a number matches whatever its leading zeros, the end of a path (such as a file
    name) matches a whole one, and an absolute path matches the relative one that it ends with.
    """

    def __init__(self, names: Sequence[Name], on: Sequence[str]) -> None:
        self._names = names
        self._has_paths = any(column.endswith("_path") for column in on)
        self._has_hashes = any(column.endswith("_hash") for column in on)
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(names):
            text = self._spell(name.text)
            self._exact[text].append(number)
            if (found := _NUMBER.fullmatch(text)) and found[1] != text:
                self._loose[found[1]].append(number)
            elif self._has_paths and _ABSOLUTE.match(text):
                for ending in _endings(text):
                    self._loose[ending].append(number)

    def lookup(self, value: Any, url: str = "") -> Iterator[tuple[int, bool]]:
        """The names of a sample of the tar at `url`, and whether each is exact."""
        if value is None:
            return
        text = self._spell(str(value))
        if found := _NUMBER.fullmatch(text):
            near = [*self._exact.get(found[1], ()), *self._loose.get(found[1], ())]
        else:
            near = list(self._loose.get(text, ()))
            for ending in _endings(text) if self._has_paths else ():
                near += self._exact.get(ending, ())
        exact = self._exact.get(text, ())
        for number in {*exact, *near}:
            shard = "" if self._has_hashes or self._has_paths else self._names[number].shard
            if not shard or f"/{url}".endswith(f"/{shard}"):
                yield number, self._spell(self._names[number].text) == text
            elif file_name(shard) == file_name(url):  # The set has been moved.
                yield number, False

    def _spell(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip())  # macOS lists é as two characters.
        if self._has_hashes and (digest := _SHA256.match(text)):
            return digest[0].lower()  # sha256sum writes the file's name after it.
        return text.replace("\\", "/").removeprefix("./") if self._has_paths else text


def _endings(path: str) -> list[str]:
    return [path[slash.end() :] for slash in re.finditer("/", path)]
