"""Adds or replaces a data set's columns from a table, in a new version. No tar is touched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shard_tools.build.presets import KEY_NAMES
from shard_tools.cli.console import counted, track
from shard_tools.edit.changing import change
from shard_tools.edit.matching import Matches, find_samples, is_identity, proof_columns
from shard_tools.inspect.opening import shape_fields, stored_indexes
from shard_tools.inspect.reading import column_names
from shard_tools.tables.column_kinds import (
    TwoReadings,
    column_types,
    is_scalar,
    kind_of,
    to_array,
)
from shard_tools.tables.formats import plain_name, python_values
from shard_tools.tables.listings import ABSENT, Listing, Source
from wdsloader import DataError
from wdsloader.dataset.format.columns import is_hidden
from wdsloader.dataset.format.find_index import index_url, is_current
from wdsloader.dataset.format.index import OWN_COLUMNS
from wdsloader.dataset.format.shapes import leading_shapes
from wdsloader.dataset.locate import locate
from wdsloader.dataset.origin import open_set
from wdsloader.dataset.shards import Place
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.commit import Draft, upgraded
from wdsloader.dataset.versions.history import read_newest
from wdsloader.dataset.where import SHAPE_COLUMNS
from wdsloader.storage import Storage, parent, redact

_UNKNOWN_KEPT = 10

Write = Callable[[int, dict[str, pa.Array]], None]  # takes a shard's number and its new columns


@dataclass
class AnnotateResult:
    """`matched` of the `samples` had a row. `unknown` rows fit no sample; a few are named.

    `version` has the new columns. It is None for tars that have no manifest, or several.
    """

    samples: int
    matched: int
    unknown: int
    unknown_examples: list[str]
    columns: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    version: int | None = None


def annotate(
    data: Place | Sequence[Place],
    table: Source,
    *,
    key: str | None = None,
    on: str = "key",
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> AnnotateResult:
    """Copy the columns of `table` into `data`: a file, a pattern of files or an iterable of dicts.

    The table's column `key` is matched with the data set's column `on`. A sample with no row keeps
    the value that it had. Nothing is written until the whole table has been checked.
    """
    storage = Storage(storage_options)
    whole = _open(storage, data)
    job = _Annotation(storage, Listing(storage, table, key, [on], bare=False), on, columns)
    results = [job.apply(whole, lambda *_: None)] if len(whole.homes) != 1 else []
    for home in whole.homes:
        shards = [shard for shard in whole.shards if shard.home is home]
        if home.folder:
            edit = partial(_edit, job, {shard.record.path for shard in shards})
            results.append((done := change(storage, home.folder, "annotate", edit))[0])
            results[-1].version = done[1]
        else:
            results.append(_edit_indexes(storage, job, Table(shards)))
    if not results[0].matched:
        example = job.table.names[0].text
        raise DataError(
            f"{job.table.label}: no row, such as {example!r}, matches any sample's {on}"
        )
    return results[0]


def _open(storage: Storage, data: Place | Sequence[Place]) -> Table:
    located = locate(storage, data)
    if located.manifest:
        return Table.of(storage, located.folder, upgraded(storage, located.folder))
    for folder in {parent(url) for url in located.shards}:
        if read_newest(storage, folder):
            upgraded(storage, folder)
    return open_set(storage, data)


def _edit(job: "_Annotation", paths: set[str], draft: Draft) -> AnnotateResult:
    numbers = [number for number, record in enumerate(draft.records) if record.path in paths]
    data = Table([draft.base.shards[number] for number in numbers])
    return job.apply(data, lambda n, new: draft.set_columns(draft.base.places([numbers[n]]), new))


def _edit_indexes(storage: Storage, job: "_Annotation", data: Table) -> AnnotateResult:
    """Tars with no manifest have no versions, and keep their columns in their indexes."""
    for url, index in zip(data.urls, stored_indexes(storage, data.urls), strict=True):
        if not is_current(storage, url, index):
            raise DataError(f"{redact(url)}: its index is stale. Run `wdsloader index` first.")

    def write(number: int, columns: dict[str, pa.Array]) -> None:
        (index,) = stored_indexes(storage, [data.urls[number]])
        storage.write_file(index_url(data.urls[number]), index.with_columns(columns).to_bytes())

    return job.apply(data, write)


class _Annotation:
    def __init__(
        self, storage: Storage, table: Listing, on: str, columns: Sequence[str] | None
    ) -> None:
        self._storage, self.table, self._on = storage, table, on
        self._asked = {plain_name(name) for name in columns or ()}
        if lacking := sorted(self._asked - set(map(plain_name, table.columns))):
            raise DataError(f"{table.label}: it has no column {lacking[0]!r}")
        self._kinds = {
            name: self._kinds_of(name)
            for name in table.columns
            if plain_name(name) in self._asked or not (self._asked or name in KEY_NAMES)
        }
        if not self._kinds:
            raise DataError(f"{table.label}: it has no column besides the key")
        try:
            self._types = column_types(self._kinds)
        except TwoReadings as error:
            raise DataError(f"{table.label}: {error}. Write them as 1250 or 1.25.") from None

    def _kinds_of(self, name: str) -> set[str]:
        values = [value for value in self.table.columns[name] if value is not ABSENT]
        is_reserved = name in OWN_COLUMNS or is_hidden(name)
        if is_reserved or not all(map(is_scalar, values)):
            cause = "has a reserved name" if is_reserved else "is not text or a number"
            raise DataError(f"{self.table.label}: {name!r} {cause}. Choose columns with --column.")
        from_text = self.table.from_text and not (_is_prose(name) or is_identity(name))
        return {kind_of(value, from_text) for value in values}

    def apply(self, data: Table, write: Write) -> AnnotateResult:
        storage, known = self._storage, column_names(self._storage, data)
        checks = [name for name in proof_columns(known) if name not in self._asked]
        every = find_samples(storage, data, self.table, [self._on], checks)
        unknown, matches = every.unmatched(self.table), self._one_row_each(data, every)
        result = AnnotateResult(data.live, len(matches.row), len(unknown), unknown[:_UNKNOWN_KEPT])
        if not result.matched:
            return result
        new = {}  # by name: the table's values, where it has any, and whether none stay
        for name in self._kinds:
            is_shape = name in SHAPE_COLUMNS and name not in known
            if name in checks or (is_shape and self._only_repeats(data, matches, name)):
                continue
            given = np.array([value is not ABSENT for value in self.table.columns[name]])
            lacking = result.samples - int(given[matches.name].sum())
            old = self._stored_type(data, name) if lacking and name in known else None
            values = self._array(name, self._type_of(name, old))
            new[name], result.columns[name] = (values, given, old is None), str(values.type)
            if is_shape:
                result.notes.append(
                    f"a filter tests the table's {name} as 'column:{name}', and the picture's own "
                    f"as 'picture:{name}'"
                )
            if _is_prose(name) and values.type == pa.string():
                result.notes += self._blanks(name, matches, lacking if old is None else 0)
        if not new:
            raise DataError(f"{self.table.label}: it has no column that the data set lacks")
        if every.unchecked:
            result.notes.append(
                "the keys are row numbers, which name other samples after a rebuild, and nothing "
                "shows that the table is about this build. Start from `wdsloader export` and keep "
                "its target_hash column, which is then checked."
            )
        kept = [name for name, (_, _, replaces) in new.items() if not replaces]
        for shard in track(data.contents(storage, kept), "Writing", len(data.shards)):
            own = matches.within(shard.number)
            rows = np.full(len(shard.table), -1)
            rows[matches.row[own]] = matches.name[own]
            write(shard.number, {n: _merged(shard.table, n, rows, *new[n]) for n in new})
        return result

    def _one_row_each(self, data: Table, matches: Matches) -> Matches:
        """Leaves out removed samples, and refuses what is in doubt."""
        keep, table = np.ones(len(matches.row), bool), self.table
        for shard, rows, _ in matches.by_shard(self._storage, data, []):
            keep[matches.within(shard.number)] = ~shard.removed[rows]
        shards, rows, names = (array[keep] for array in matches[:3])
        again = np.flatnonzero((np.diff(shards) == 0) & (np.diff(rows) == 0)) + 1
        for one, other in zip(names[again - 1], names[again], strict=True):
            if any(
                repr(table.columns[n][one]) != repr(table.columns[n][other]) for n in self._kinds
            ):
                raise DataError(
                    f"{table.label}: the {self._on} {table.names[one].text!r} is given twice, "
                    "with different values"
                )
        matches = Matches(np.delete(shards, again), np.delete(rows, again), np.delete(names, again))
        if self._on == "key" and (several := np.flatnonzero(np.bincount(matches.name) > 1)).size:
            raise DataError(
                f"{table.label}: several samples have the key {table.names[several[0]].text!r}. "
                "Give the table a column `shard` with each tar's name, or repack the samples with "
                "`wdsloader build`."
            )
        return matches

    def _only_repeats(self, data: Table, matches: Matches, name: str) -> bool:
        """Whether the table's height, say, only repeats what the set knows."""
        type = self._types[name].type
        if name in self._asked or not _is_number(type):
            return False
        given = self._array(name, type).to_numpy(zero_copy_only=False)
        for number in np.unique(matches.shard).tolist():
            members, own = data.shapes(self._storage, data.places([number])), matches.within(number)
            shapes = leading_shapes(members, shape_fields(data.layouts))
            if (abs(shapes[name][matches.row[own]] - given[matches.name[own]]) > 0.01).any():
                return False
        return True

    def _stored_type(self, data: Table, name: str) -> pa.DataType | None:
        found = (
            data.read_columns(self._storage, data.places(group), [name]).get(name)
            for group in data.groups()
        )
        types = [one.type for one in found if one is not None and one.null_count < len(one)]
        return (
            pa.float64()
            if len(set(types)) > 1 and all(map(_is_number, types))
            else [*types, None][0]
        )

    def _type_of(self, name: str, old: pa.DataType | None) -> pa.DataType:
        """Values that stay must fit the column too."""
        new = self._types[name].type
        if old is None:
            return new
        if self._kinds[name] <= {"blank"} or old in (new, pa.string()):
            return old
        if _is_number(old) and _is_number(new):
            return pa.float64()
        if {old, new} == {pa.date32(), pa.timestamp("us")}:
            return pa.timestamp("us")
        raise DataError(
            f"{self.table.label}: the column {name!r} is {new}, but the samples that the table "
            f"lacks have {old}. Mend its values, or give it another name."
        )

    def _array(self, name: str, type: pa.DataType) -> pa.Array:
        values = [None if value is ABSENT else value for value in self.table.columns[name]]
        return to_array(values, type, self._types[name].decimal)

    def _blanks(self, name: str, matches: Matches, lacking: int) -> list[str]:
        values = self.table.columns[name]
        blank = [
            row
            for row in matches.name.tolist()
            if kind_of(values[row], False) == "blank" or not str(values[row]).strip()
        ]
        found = []
        if blank:
            example = self.table.names[blank[0]].text
            found.append(f"is blank for {counted(len(blank), 'sample')}, such as {example}")
        if lacking:
            found.append(f"has no value for {counted(lacking, 'sample')}")
        hint = f'The field "column:{name};txt" falls back to the stored prompt.'
        return [f"the column {name!r} {' and '.join(found)}. {hint}"] * bool(found)


def _merged(
    table: pa.Table,
    name: str,
    rows: np.ndarray,
    values: pa.Array,
    given: np.ndarray,
    replaces: bool,
) -> pa.Array:
    """`rows` has each sample's place in `values`, or -1."""
    has_new = (rows >= 0) & given[rows]
    new = values.take(pa.array(rows, mask=~has_new))
    if replaces or name not in table.column_names:
        return new
    old = table[name]
    if old.type != values.type:
        old = to_array(python_values(old), values.type)
    return pc.if_else(has_new, new, old)


def _is_prose(name: str) -> bool:
    return any(
        word in plain_name(name).split("_")[-1]
        for word in ("prompt", "instruct", "txt", "caption", "text")
    )


def _is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type))
