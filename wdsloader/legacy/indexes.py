"""Indexes of formats 1 and 2. They have no checksums or dtypes, and format 1 no shapes of arrays.

They store no digest either: it was worked out from the members, as format 1 described them.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_OldSlot = tuple[str, str, bool]  # a member's suffix, its kind, and whether it is usable

_DIGESTED = ("offset", "check", "height", "width", "frames")
_DIGEST_LENGTH = 16
_AUDIO_TAKEN_FOR_PICTURES = frozenset({"m4a", "m4b", "mka", "oga", "ogg", "opus", "weba", "wma"})
_TAKEN_FOR_TEXT = frozenset({"gz", "npz", "ten", "tenbin", "tb", "mp", "msg", "msgpack", "cbor"})


def convert_index(
    table: pa.Table, header: dict[str, Any], member_fields: Sequence[pa.Field]
) -> tuple[pa.Table, dict[str, Any]]:
    """The table with all of today's `member_fields`, and the header with its digest and format."""
    stored = table["members"].chunks or [table["members"].combine_chunks()]
    is_first_format = stored[0].values.type.get_field_index("shape") < 0
    digest = header.get("first_digest") or old_digest(table, header["layouts"], is_first_format)
    members = pa.chunked_array([_with_fields(chunk, member_fields) for chunk in stored])
    table = table.set_column(table.column_names.index("members"), "members", members)
    version = 1 if is_first_format else 2
    return table, header | {"digest": digest, "version": version}


def _with_fields(lists: pa.ListArray, fields: Sequence[pa.Field]) -> pa.ListArray:
    members, arrays = lists.values, []
    for field in fields:
        if members.type.get_field_index(field.name) >= 0:
            arrays.append(members.field(field.name))
        elif field.name == "shape":  # An array's is null, which says that it is not known.
            is_array = members.field("kind").to_numpy(zero_copy_only=False) == "array"
            arrays.append(pa.array([None if one else [] for one in is_array], field.type))
        elif field.name == "packets":
            arrays.append(pa.nulls(len(members), field.type))
        else:
            arrays.append(pa.repeat(pa.scalar(0).cast(field.type), len(members)))
    names = [field.name for field in fields]
    return pa.ListArray.from_arrays(lists.offsets, pa.StructArray.from_arrays(arrays, names))


def is_old_digest(digest: str) -> bool:
    return len(digest) == _DIGEST_LENGTH


def old_digest(
    table: pa.Table, layouts: Sequence[Sequence[Any]], is_first_format: bool = False
) -> str:
    """What formats 1 and 2 called the tar that an index of any format describes."""
    chunks = table["members"].chunks or [table["members"].combine_chunks()]
    numbers = {
        name: np.concatenate([chunk.values.field(name).to_numpy() for chunk in chunks])
        for name in _DIGESTED
    }
    slots = [[(suffix, kind, usable) for suffix, kind, usable in layout] for layout in layouts]
    if not is_first_format:
        slots, numbers = _as_first_indexed(slots, table["layout"].to_numpy(), numbers)
    digest = hashlib.blake2b(json.dumps(slots).encode(), digest_size=_DIGEST_LENGTH // 2)
    for name in _DIGESTED:
        digest.update(numbers[name].astype("<i8").tobytes())
    return digest.hexdigest()


def _as_first_indexed(
    layouts: list[list[_OldSlot]], layout_ids: np.ndarray, numbers: dict[str, np.ndarray]
) -> tuple[list[list[_OldSlot]], dict[str, np.ndarray]]:
    first_layouts = [first_slots(layout) for layout in layouts]
    if first_layouts == [list(enumerate(layout)) for layout in layouts]:
        return layouts, numbers
    kept, has_no_extent, start = [], [], 0
    for number in layout_ids.tolist():
        for position, (_, kind, usable) in first_layouts[number]:
            kept.append(start + position)
            has_no_extent.append(kind == "text" or not usable)
        start += len(layouts[number])
    numbers = {name: values[kept] for name, values in numbers.items()}
    for name in ("height", "width", "frames"):
        numbers[name][has_no_extent] = 0
    distinct = dict.fromkeys(tuple(slot for _, slot in layout) for layout in first_layouts)
    return [list(layout) for layout in distinct], numbers


def first_slots(slots: Sequence[_OldSlot]) -> list[tuple[int, _OldSlot]]:
    """What format 1 recorded of these members, each with its position among them."""
    # A fault of the whole sample, such as a duplicate key, was recorded then as it is now.
    sound = any(usable for _, _, usable in slots)
    spoilt = {suffix.partition(":")[0] for suffix, _, usable in slots if sound and not usable}
    first = []
    for position, (suffix, kind, usable) in enumerate(slots):
        file = suffix.partition(":")[0]
        extension, is_inner = file.rpartition(".")[2], kind == "array" and file != suffix
        if extension == "safetensors" and file in spoilt:  # one odd tensor spoilt the file
            kind, usable = "array", False
        elif extension in _AUDIO_TAKEN_FOR_PICTURES and kind == "binary":
            kind, usable = "image", False
        elif kind == "binary" or (kind != "text" and extension in _TAKEN_FOR_TEXT):
            kind, usable = "text", sound
        else:
            is_inner = False
        if not is_inner:  # the arrays inside such a file were not listed
            first.append((position, (suffix, kind, usable)))
    return first
