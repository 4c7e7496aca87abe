"""Reading a data set's indexes and finding its usual fields, as several tools do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from wdsloader import DataError, Field, limits
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import Layout, ShardIndex
from wdsloader.fields.field import DEFAULT_FIELDS, FieldsOption, parse_fields
from wdsloader.fields.member_matching import find_members, leading_fields, settle_kind
from wdsloader.media.members import PICTURE_KINDS
from wdsloader.storage import Storage, redact

_READ_TOGETHER = 16


def stored_indexes(storage: Storage, shards: Sequence[str]) -> Iterator[ShardIndex]:
    """The index beside each shard, in order, whether it is stale or not."""
    for start in range(0, len(shards), _READ_TOGETHER):
        urls = [index_url(shard) for shard in shards[start : start + _READ_TOGETHER]]
        for url, data in zip(urls, storage.read_files(urls, limits.MAX_INDEX_BYTES), strict=True):
            if data is None:
                raise DataError(f"{redact(url)}: the index is missing. Run `wdsloader index`.")
            yield ShardIndex.from_bytes(data, redact(url))


def shape_fields(layouts: Iterable[Layout], fields: FieldsOption | None = None) -> list[Field]:
    """What shapes are taken from: `fields`, else src and tgt, else the usual member."""
    layouts = list(layouts)
    present = present_fields(parse_fields(fields or DEFAULT_FIELDS), layouts)
    if not leading_fields(present) and not fields:
        for kinds in (PICTURE_KINDS, ("array",)):
            names = Counter(
                slot.suffix.rpartition(".")[0] or slot.suffix
                for layout in layouts
                for slot in layout
                if slot.kind in kinds
            )
            if names:
                usual = min(names, key=lambda name: (name == "mask", -names[name], name))
                present = present_fields({"target": Field(usual)}, layouts)
                break
    return [present[name] for name in leading_fields(present)]


def present_fields(fields: dict[str, Field], layouts: list[Layout]) -> dict[str, Field]:
    """The fields that some sample has, with their kinds settled."""
    settled = {name: settle_kind(name, field, layouts) for name, field in fields.items()}
    return {
        name: field
        for name, field in settled.items()
        if any(find_members(field, layout) for layout in layouts)
    }


def member_faults(index: ShardIndex) -> Iterator[tuple[str, str, str]]:
    """The key, suffix and cause of each member that could not be indexed."""
    faulty = [not all(slot.usable for slot in layout) for layout in index.layouts]
    for row, layout in enumerate(index.layout_ids.tolist() if any(faulty) else ()):
        for member in index.members(row) if faulty[layout] else ():
            if member.fault:
                yield index.key(row), member.suffix, member.fault
