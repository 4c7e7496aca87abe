"""Goes through the samples of a data set, as the tools that only look at it do."""

from collections.abc import Iterator, Sequence

import numpy as np

from shard_tools.cli.conditions import WhereOption, parse_conditions
from shard_tools.cli.console import track
from shard_tools.inspect.opening import present_fields, shape_fields
from wdsloader import DataError, Field
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.shapes import stored_shapes
from wdsloader.dataset.snapshot import Snapshot
from wdsloader.dataset.where import Filter, parse_where
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.fields.member_matching import describe_suffixes, find_members
from wdsloader.storage import Storage, parent, redact


def column_names(storage: Storage, data: Snapshot) -> list[str]:
    """Before format 2, only the indexes know them."""
    has_tables = all(shard.record.place for shard in data.shards)
    return ["key", *data.columns] if has_tables else list(data.read_columns(storage, [0], None))


def label_of(data: Snapshot) -> str:
    return redact(parent(data.urls[0]) if data.urls[1:] else "".join(data.urls))


def measured_fields(data: Snapshot, fields: FieldsOption | None) -> list[Field]:
    """The one or two fields that a sample's shape is taken from."""
    members = {name: one for name, one in parse_fields(fields).items() if not one.is_column}
    if fields and (lacking := sorted(set(members) - set(present_fields(members, data.layouts)))):
        raise DataError(
            f"{label_of(data)}: no sample has the fields {', '.join(lacking)}. "
            f"The members found are {describe_suffixes(data.layouts)}."
        )
    return shape_fields(data.layouts, fields)


def chosen_samples(
    storage: Storage, data: Snapshot, where: WhereOption, leading: Sequence[Field]
) -> Iterator[tuple[int, ShardIndex]]:
    """Each shard's number, and its index without samples that are removed or fail `where`."""
    chooser = Filter(parse_where(parse_conditions(where)), label_of(data))
    for shard in track(data.contents(storage, with_index=True), "Reading", len(data.shards)):
        if not shard.index:
            continue
        names = shard.table.column_names
        chooser.check(names, names.copy)
        columns = {name: shard.table[name] for name in chooser.columns}
        shapes = stored_shapes(shard.index, leading) if chooser.needs_shapes else None
        keep = chooser.keeps(columns, shapes, ~shard.removed)
        if keep.any():
            yield (
                shard.number,
                shard.index if keep.all() else shard.index.take(np.flatnonzero(keep)),
            )
    chooser.warn(data.columns)


def member_places(index: ShardIndex, field: Field) -> np.ndarray:
    """For each sample, the place of the field's first member in `index.numbers`, or -1."""
    firsts = np.array([(*find_members(field, layout), -1)[0] for layout in index.layouts], int)
    places = firsts[index.layout_ids]
    return np.where(places < 0, -1, index.starts[:-1] + places)
