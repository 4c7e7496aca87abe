"""Goes through the samples of a data set, as the tools that only look at it do."""

from collections.abc import Iterator, Sequence

import numpy as np

from shard_tools.cli.conditions import WhereOption, parse_conditions
from shard_tools.cli.console import track
from shard_tools.inspect.usual_fields import present_fields, shape_fields
from wdsloader import DataError, Field
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.member_records import split_variant
from wdsloader.dataset.format.shapes import leading_shapes
from wdsloader.dataset.select.where import Filter, parse_where
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.table import Table
from wdsloader.fields.field import FieldsOption, Slot, parse_fields
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.storage import Storage, parent, redact


def label_of(data: Table) -> str:
    if len(data.urls) > 1:
        return redact(parent(data.urls[0]))
    return redact("".join(data.urls))


def measured_fields(data: Table, fields: FieldsOption | None) -> list[Field]:
    """The one or two fields that a sample's shape is taken from."""
    members = {name: one for name, one in parse_fields(fields).items() if not one.is_column}
    if fields and (lacking := sorted(set(members) - set(present_fields(members, data.layouts)))):
        raise DataError(
            f"{label_of(data)}: no sample has the fields {', '.join(lacking)}. "
            f"The members found are {describe_suffixes(data.layouts)}."
        )
    return shape_fields(data.layouts, fields)


def chosen_samples(
    storage: Storage, data: Table, where: WhereOption, leading: Sequence[Field]
) -> Iterator[tuple[int, Tar, ShardIndex]]:
    """The live samples that meet `where`, by shard and tar, as indexes with the set's columns."""
    chooser = Filter(parse_where(parse_conditions(where)), label_of(data))
    chooser.check(data.columns)
    for shard in track(data.contents(storage), "Reading", len(data.shards)):
        places = data.places([shard.number])
        columns = dict(zip(shard.table.column_names, shard.table.columns, strict=True))
        shapes = None
        if chooser.needs_shapes and len(places):
            shapes = leading_shapes(data.shapes(storage, places), leading)
        kept = np.flatnonzero(chooser.keeps(columns, shapes, ~shard.removed))
        for positions, tar, index, rows in data.indexed(storage, places[kept]):
            own = {name: columns[name].take(kept[positions]) for name in data.columns}
            chosen = index.without_columns().take(rows).with_columns(own)
            if data.variants > 1:
                chosen = _as_first_variant(chosen)
            yield shard.number, tar, chosen


def _as_first_variant(index: ShardIndex) -> ShardIndex:
    """`tgt@0.npy` becomes `tgt.npy`, which is what fields look for."""

    def unmarked(slot: Slot) -> Slot:
        suffix, variant = split_variant(slot.suffix)
        return slot._replace(suffix=suffix) if variant == 0 else slot

    layouts = [tuple(map(unmarked, layout)) for layout in index.layouts]
    return ShardIndex(index.table, layouts, index.tar, index.digest, index.format)
