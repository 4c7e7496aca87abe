"""The extents of every member, which is all that the plan needs to know of a sample."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.basics.ragged import run_starts
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.member_records import MemberRecords, most_members
from wdsloader.fields.field import Field, Layout
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.member_matching import leading_fields
from wdsloader.fields.pairing import Pairing, aligned_fields, pair_samples
from wdsloader.media.members import PICTURE_KINDS

# One member. `first_axis` is an array's, or -1 if its index did not record it.
EXTENT = np.dtype(
    [
        ("height", "<i4"), ("width", "<i4"), ("frames", "<i4"), ("first_axis", "<i4"),
        ("fps", "<f8"), ("seconds", "<f8"),
    ]
)  # fmt: skip
# One sample, by its leading fields.
SHAPE = np.dtype([("height", "<u2"), ("width", "<u2"), ("frames", "<u4"), ("seconds", "<f4")])
_HEAD = struct.Struct("<III")  # of a block: its distinct samples, its unpacked size and its CRC-32
_EVEN_RATIOS = 1.01  # well inside what a pair may differ by, also if both are this far from a third


def extents_of(index: ShardIndex) -> MemberRecords:
    extents = np.empty(len(index.numbers), EXTENT)
    for name in ("height", "width", "frames", "fps", "seconds"):
        extents[name] = index.numbers[name]
    extents["first_axis"] = np.minimum(index.first_axes(), 2**31 - 1)
    samples = np.arange(len(index))
    return MemberRecords(index.layouts, samples, index.layout_ids, index.starts[:-1], extents)


def sample_shapes(
    fields: Mapping[str, Field], members: MemberRecords, drift: np.ndarray | None = None
) -> tuple[np.ndarray, Pairing | None]:
    """A `SHAPE` for each distinct sample, and how its pictures pair if it has any.

    `drift` has a row for each distinct sample.
    """
    shapes, pairing = np.zeros(len(members.starts), SHAPE), None
    if aligned := aligned_fields(fields):
        pictures = {name: _pictures(members, fields[name]) for name in aligned}
        pairing = pair_samples(fields, pictures, drift)
        for name in SHAPE.names or ():
            shapes[name] = getattr(pairing, name)
    elif leading := [fields[name] for name in leading_fields(fields)]:
        first, second = (members.of_field(field)[:, 0] for field in (leading[0], leading[-1]))
        for name, values in kind_of(leading[0]).sample_shapes(first, second).items():
            shapes[name] = values
    return shapes, pairing


def _pictures(members: MemberRecords, field: Field) -> np.ndarray:
    found = members.of_field(field, most_members(field, members.layouts))
    if field.kind == "mask":
        found[found["first_axis"] != 0] = 0  # An array takes whatever size its picture has.
    return found


def leading_shapes(members: MemberRecords, leading: Sequence[Field]) -> np.ndarray:
    """A `SHAPE` for each sample, from its one or two leading fields alone."""
    fields = dict(zip(("source", "target"), leading, strict=False))
    return sample_shapes(fields, members)[0].take(members.which)


def stored_shapes(index: ShardIndex, leading: Sequence[Field]) -> np.ndarray:
    """A `SHAPE` for every sample of a tar."""
    return leading_shapes(extents_of(index), leading)


class ShapesBlock(NamedTuple):
    """A shard's part of a shapes file: a head, then layouts, samples and extents in zstd."""

    data: bytes
    layout_counts: dict[Layout, int]  # in the order in which the block numbers them
    uneven: set[str]  # as in a `Segment`


def pack_block(members: MemberRecords) -> ShapesBlock:
    """The same rows give the same block, however they were put together."""
    which = np.empty(len(members.which), "<u4")
    own_ids, starts = members.layout_ids[members.which], members.starts[members.which]
    layout_ids: list[int] = []
    counts: dict[Layout, int] = {}
    extents, uneven = [], set[str]()
    for number in dict.fromkeys(own_ids.tolist()):
        layout = members.layouts[number]
        rows = np.flatnonzero(own_ids == number)
        distinct, found = _distinct_extents(members.records, starts[rows], len(layout))
        which[rows] = len(layout_ids) + found
        layout_ids += [len(counts)] * len(distinct)
        counts[layout] = len(rows)
        extents.append(distinct.tobytes())
        uneven |= _uneven(layout, distinct)
    body = b"".join([np.array(layout_ids, "<u4").tobytes(), which.tobytes(), *extents])
    head = _HEAD.pack(len(layout_ids), len(body), zlib.crc32(body))
    return ShapesBlock(head + pa.Codec("zstd").compress(body, asbytes=True), counts, uneven)


def _distinct_extents(
    records: np.ndarray, starts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    if not width:
        return np.zeros((1, 0), EXTENT), np.zeros(len(starts), np.int64)
    extents = records.take(starts[:, None] + np.arange(width))
    whole = extents.view(f"V{width * EXTENT.itemsize}")[:, 0]
    distinct, found = np.unique(whole, return_inverse=True)
    return distinct.view(EXTENT).reshape(-1, width), found


def _uneven(layout: Layout, extents: np.ndarray) -> set[str]:
    slots = [n for n, slot in enumerate(layout) if slot.kind in PICTURE_KINDS and slot.usable]
    if len(slots) < 2:
        return set()
    pictures = extents[:, slots]
    last = pictures[:, -1:]
    ratios = pictures["width"] * (last["height"] / last["width"]) / pictures["height"]
    differs = (ratios > _EVEN_RATIOS) | (ratios < 1 / _EVEN_RATIOS)
    differs |= (pictures["frames"] != last["frames"]) | (pictures["seconds"] != last["seconds"])
    return {layout[slots[n]].suffix for n in np.flatnonzero(differs.any(axis=0)).tolist()}


def same_block(one: bytes | memoryview, other: bytes | memoryview) -> bool:
    """Whether two blocks say the same, whichever release of zstd packed them."""
    return bytes(one[: _HEAD.size]) == bytes(other[: _HEAD.size])


def unpack_blocks(
    blocks: Sequence[bytes | memoryview],
    layout_counts: Sequence[Sequence[Sequence[int]]],
    layouts: Sequence[Layout],
) -> MemberRecords:
    """Shards' blocks end to end. Raises ValueError unless they fit the shards' layout counts."""
    try:
        return _unpack(blocks, layout_counts, layouts)
    except (IndexError, OSError, struct.error) as error:
        raise ValueError(error) from None


def _unpack(
    blocks: Sequence[bytes | memoryview],
    layout_counts: Sequence[Sequence[Sequence[int]]],
    layouts: Sequence[Layout],
) -> MemberRecords:
    widths = np.array([len(layout) for layout in layouts], np.int64)
    largest = 8 + EXTENT.itemsize * int(widths.max(initial=0))
    codec = pa.Codec("zstd")
    sizes = []
    numbers = []
    ids, which, extents = [], [], []
    for block, counts in zip(blocks, layout_counts, strict=True):
        samples = sum([count for _, count in counts])
        distinct, size, check = _HEAD.unpack_from(block)
        if distinct > samples or size > samples * largest:
            raise ValueError("a block is too large")
        body = memoryview(codec.decompress(block[_HEAD.size :], size, asbytes=True))
        if zlib.crc32(body) != check:
            raise ValueError("a block's checksum is wrong")
        ids.append(body[: 4 * distinct])
        which.append(body[4 * distinct : 4 * (distinct + samples)])
        extents.append(body[4 * (distinct + samples) :])
        sizes.append((distinct, samples, len(counts)))
        numbers += [number for number, _ in counts]
    all_distinct, all_samples, own_layouts = np.array(sizes, np.int64).reshape(-1, 3).T
    own_ids = np.frombuffer(b"".join(ids), "<u4") + np.repeat(run_starts(own_layouts), all_distinct)
    layout_ids = np.array(numbers, np.int64)[own_ids]
    members = np.frombuffer(b"".join(extents), EXTENT)
    lengths = widths[layout_ids]
    if len(members) != lengths.sum():
        raise ValueError("a block does not fit its shard's layouts")
    firsts = np.repeat(run_starts(all_distinct), all_samples)
    every = np.frombuffer(b"".join(which), "<u4") + firsts
    return MemberRecords(layouts, every, layout_ids, run_starts(lengths), members)
