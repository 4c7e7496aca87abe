"""Adds or replaces a data set's columns from a table, in a new version. No tar is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shard_tools.build.roles.presets import KEY_NAMES
from shard_tools.cli.console import counted
from shard_tools.edit.changing import change
from shard_tools.edit.copied_columns import check_not_a_copy
from shard_tools.edit.find_samples import Matches, check_same_samples, find_samples, proof_columns
from shard_tools.inspect.prompts import StoredPrompts
from shard_tools.inspect.usual_fields import shape_fields
from shard_tools.tables.column_kinds import TwoReadings, column_types, is_scalar, kind_of, to_array
from shard_tools.tables.formats import plain_name
from shard_tools.tables.listings import ABSENT, SampleList, Source
from wdsloader import DataError
from wdsloader.dataset.format.column_types import common_type, is_number_type
from wdsloader.dataset.format.columns import LIVE, is_hidden
from wdsloader.dataset.format.find_index import index_url, is_current, stored_indexes
from wdsloader.dataset.format.index import OWN_COLUMNS
from wdsloader.dataset.format.shapes import leading_shapes
from wdsloader.dataset.format.table_files import concatenate
from wdsloader.dataset.identity.names import is_prose, names_a_picture
from wdsloader.dataset.resolve.paths import locate
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.select.where import SHAPE_COLUMNS
from wdsloader.dataset.shards import PathOrUrl
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.commit import version_to_change
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import read_newest
from wdsloader.storage import Storage, parent, redact

_UNKNOWN_KEPT = 10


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


class _Edit(NamedTuple):
    """New values of one column."""

    name: str
    places: np.ndarray
    values: pa.Array


def annotate(
    data: PathOrUrl | Sequence[PathOrUrl],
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
    job = _Annotation(storage, SampleList(storage, table, key, [on], bare=False), on, columns)
    results = [] if len(whole.snapshots) == 1 else [job.plan(whole)[0]]
    for snapshot in whole.snapshots:
        shards = [shard for shard in whole.shards if shard.snapshot is snapshot]
        if snapshot.folder:
            is_all = len(shards) == len(snapshot.manifest.shards)
            numbers = None if is_all else [one.number for one in shards]
            edit = partial(_edit_draft, storage, job, numbers)
            result, version = change(storage, snapshot.folder, "annotate", edit)
            result.version = version
        else:
            result = _edit_indexes(storage, job, Table(shards))
        results.append(result)
    if not (results and results[0].matched):
        example = job.listing.names[0].text
        raise DataError(
            f"{job.listing.label}: no row, such as {example!r}, matches any sample's {on}"
        )
    return results[0]


def _open(storage: Storage, data: PathOrUrl | Sequence[PathOrUrl]) -> Table:
    located = locate(storage, data)
    if located.manifest:
        return Table.of(storage, located.folder, version_to_change(storage, located.folder))
    for folder in {parent(url) for url in located.shards}:
        if read_newest(storage, folder):
            version_to_change(storage, folder)
    return open_set(storage, data)


def _edit_draft(
    storage: Storage, job: "_Annotation", numbers: list[int] | None, draft: Draft
) -> AnnotateResult:
    """Only these shards, or all."""
    table = draft.base
    if numbers is not None:
        table = Table([table.shards[number] for number in numbers])
    result, edits = job.plan(table)
    places = draft.base.places(numbers)
    for edit in edits:
        check_not_a_copy(storage, draft, places[edit.places], edit.name, edit.values)
        draft.set_columns(places[edit.places], {edit.name: edit.values})
    draft.follows_split_rule = False
    return result


def _edit_indexes(storage: Storage, job: "_Annotation", table: Table) -> AnnotateResult:
    """Tars with no manifest have no versions, and keep their columns in their indexes."""
    for url, index in zip(table.urls, stored_indexes(storage, table.urls), strict=True):
        if not is_current(storage, url, index):
            raise DataError(f"{redact(url)}: its index is stale. Run `wdsloader index` first.")
    result, edits = job.plan(table)
    columns = {edit.name: _whole_column(storage, table, edit) for edit in edits}
    for number, index in enumerate(stored_indexes(storage, table.urls)):
        if columns and table.samples[number]:
            own = {name: values.take(table.places([number])) for name, values in columns.items()}
            storage.write_file(index_url(table.urls[number]), index.with_columns(own).to_bytes())
    return result


def _whole_column(storage: Storage, table: Table, edit: _Edit) -> pa.ChunkedArray:
    others = np.setdiff1d(table.places(), edit.places)
    values = concatenate(edit.name, [edit.values, table.stored_column(storage, others, edit.name)])
    return values.take(np.argsort(np.concatenate([edit.places, others])))


class _Annotation:
    """A user's table, with a type for each column that is to be copied."""

    def __init__(
        self, storage: Storage, listing: SampleList, on: str, columns: Sequence[str] | None
    ) -> None:
        self._storage, self.listing, self._on = storage, listing, on
        self._asked = {plain_name(name) for name in columns or ()}
        if lacking := sorted(self._asked - set(map(plain_name, listing.columns))):
            raise DataError(f"{listing.label}: it has no column {lacking[0]!r}")
        if self._asked:
            names = [name for name in listing.columns if plain_name(name) in self._asked]
        else:
            names = [name for name in listing.columns if name not in KEY_NAMES]
        if not names:
            raise DataError(f"{listing.label}: it has no column besides the key")
        self._kinds = {name: self._kinds_of(name) for name in names}
        try:
            self._types = column_types(self._kinds)
        except TwoReadings as error:
            raise DataError(f"{listing.label}: {error}. Write them as 1250 or 1.25.") from None

    def _kinds_of(self, name: str) -> set[str]:
        values = [value for value in self.listing.columns[name] if value is not ABSENT]
        advice = "Choose columns with --column."
        if name in OWN_COLUMNS or is_hidden(name):
            raise DataError(f"{self.listing.label}: {name!r} has a reserved name. {advice}")
        if not all(map(is_scalar, values)):
            raise DataError(f"{self.listing.label}: {name!r} is not text or a number. {advice}")
        from_text = self.listing.from_text and not (is_prose(name) or names_a_picture(name))
        return {kind_of(value, from_text) for value in values}

    def plan(self, table: Table) -> tuple[AnnotateResult, list[_Edit]]:
        storage, listing = self._storage, self.listing
        every = find_samples(storage, table, listing, [self._on])
        unknown = every.unmatched(listing)
        matches = self._one_row_each(table, every)
        proofs = [name for name in proof_columns(table, listing) if name not in self._asked]
        if self._on == "key":
            check_same_samples(storage, table, listing, matches, proofs)
        result = AnnotateResult(
            table.live, len(matches.place), len(unknown), unknown[:_UNKNOWN_KEPT]
        )
        if not result.matched:
            return result, []
        found = (self._edit(table, matches, name) for name in self._kinds if name not in proofs)
        edits = [edit for edit in found if edit is not None]
        if not edits:
            raise DataError(f"{listing.label}: it has no column that the data set lacks")
        for edit in edits:
            result.columns[edit.name] = str(edit.values.type)
            result.notes += self._notes(table, matches, edit)
        return result, edits

    def _one_row_each(self, table: Table, matches: Matches) -> Matches:
        """Leaves out samples that are not there, and refuses what could be read two ways."""
        listing = self.listing
        matches = matches.take(table.status(self._storage, matches.place) == LIVE)
        # A value of the user's own may stand for many samples, as a scene's name does.
        must_be_unique = self._on == "key" or names_a_picture(self._on)
        if must_be_unique and (ambiguous := next(matches.ambiguous(), None)):
            name, _ = ambiguous
            raise DataError(
                f"{listing.label}: several samples have the {self._on} "
                f"{listing.names[name].text!r}, so it is ambiguous. Give whole paths, hashes, "
                "or keys with a column `shard` that has each tar's name."
            )
        again = np.flatnonzero(np.diff(matches.place) == 0) + 1
        for one, other in zip(matches.name[again - 1], matches.name[again], strict=True):
            columns = (listing.columns[name] for name in self._kinds)
            if any(repr(values[one]) != repr(values[other]) for values in columns):
                raise DataError(
                    f"{listing.label}: the {self._on} {listing.names[one].text!r} is given twice, "
                    "with different values"
                )
        return matches.take(np.delete(np.arange(len(matches.place)), again))

    def _edit(self, table: Table, matches: Matches, name: str) -> _Edit | None:
        """None if the column only repeats what the samples themselves hold, as `export`'s do."""
        cells = self.listing.columns[name]
        matches = matches.take(np.array([cell is not ABSENT for cell in cells])[matches.name])
        places = matches.place
        given = [cells[row] for row in matches.name.tolist()]
        is_new = name not in table.columns
        if name == "prompt" and name not in self._asked:
            # A copy would hide the stored prompt, also after `build --overwrite` has mended that.
            stored = StoredPrompts(self._storage, table).at(places)
            given = [None if new == old else new for new, old in zip(given, stored, strict=True)]
            if is_new and all(prompt is None for prompt in given):
                return None
        old_type = table.column_type(self._storage, name)
        covers_all = len(places) == table.live
        new_type = self._types[name].type if covers_all else self._type_beside(name, old_type)
        values = to_array(given, new_type, self._types[name].decimal)
        if is_new and name in SHAPE_COLUMNS and self._repeats_shapes(table, name, places, values):
            return None
        if covers_all and old_type not in (pa.null(), new_type):  # Removed rows have the old type.
            rows = np.full(table.rows, -1)
            rows[places] = np.arange(len(places))
            return _Edit(name, table.places(), values.take(pa.array(rows, mask=rows < 0)))
        return _Edit(name, places, values)

    def _type_beside(self, name: str, old: pa.DataType) -> pa.DataType:
        """Values that stay must fit the column too."""
        new = self._types[name].type
        if old == pa.string() or (self._kinds[name] <= {"blank"} and old != pa.null()):
            return old
        try:
            return common_type(name, [old, new])
        except DataError:
            raise DataError(
                f"{self.listing.label}: the column {name!r} is {new}, but the samples that the "
                f"table lacks have {old}. Mend its values, or give it another name."
            ) from None

    def _repeats_shapes(
        self, table: Table, name: str, places: np.ndarray, values: pa.Array
    ) -> bool:
        if name in self._asked or not is_number_type(values.type):
            return False
        shapes = leading_shapes(table.shapes(self._storage, places), shape_fields(table.layouts))
        return not (abs(shapes[name] - values.to_numpy(zero_copy_only=False)) > 0.01).any()

    def _notes(self, table: Table, matches: Matches, edit: _Edit) -> list[str]:
        name = edit.name
        if name in SHAPE_COLUMNS and name not in table.columns:
            return [
                f"a filter tests the table's {name} as 'column:{name}', and the picture's own as "
                f"'picture:{name}'"
            ]
        if not is_prose(name) or name == "prompt" or edit.values.type != pa.string():
            return []
        cells = self.listing.columns[name]
        texts = (cells[row] for row in matches.name.tolist())
        filled = sum(one not in (ABSENT, None) and bool(str(one).strip()) for one in texts)
        candidates = len(matches.name) if name in table.columns else table.live
        blank = candidates - filled
        if not blank:
            return []
        return [
            f"the column {name!r} is blank for {counted(blank, 'sample')}. The field "
            f'"column:{name};txt" falls back to the stored prompt.'
        ]
