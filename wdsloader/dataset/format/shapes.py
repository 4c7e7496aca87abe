"""The extents of every member, which is all that the plan needs to know of a sample."""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.index import Layout, ShardIndex
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import find_members
from wdsloader.fields.pairing import leading_shapes
from wdsloader.plan.ordering import run_starts

# One member. `first_axis` is an array's, or -1 if an index of format 1 did not record it.
EXTENT = np.dtype(
    [
        ("height", "<i4"), ("width", "<i4"), ("frames", "<i4"), ("first_axis", "<i4"),
        ("fps", "<f8"), ("seconds", "<f8"),
    ]
)  # fmt: skip
# One sample, by its leading fields. It is also a record of the shapes file of format 1.
SHAPE = np.dtype(
    [("height", "<u2"), ("width", "<u2"), ("frames", "<u4"), ("seconds", "<f4"), ("layout", "<u4")]
)
_HEAD = struct.Struct("<III")  # of a block: its variants, and its unpacked size and CRC-32


class Shapes(NamedTuple):
    """The members of many samples. Samples that are alike share a variant, to save work."""

    layouts: Sequence[Layout]
    variants: np.ndarray  # for each sample, its variant
    layout_ids: np.ndarray  # for each variant
    starts: np.ndarray  # for each variant, where its members begin in `extents`
    extents: np.ndarray

    @classmethod
    def of_index(cls, index: ShardIndex) -> "Shapes":
        extents = np.empty(len(index.numbers), EXTENT)
        for name in ("height", "width", "frames", "fps", "seconds"):
            extents[name] = index.numbers[name]
        extents["first_axis"] = np.minimum(index.first_axes(), 2**31 - 1)
        samples = np.arange(len(index))
        return cls(index.layouts, samples, index.layout_ids, index.starts[:-1], extents)

    def take(self, samples: np.ndarray) -> "Shapes":
        variants = self.variants[samples]
        if len(variants) >= len(self.starts):
            return self._replace(variants=variants)
        own = self.layout_ids[variants], self.starts[variants]
        return Shapes(self.layouts, np.arange(len(variants)), *own, self.extents)

    def members(self, field: Field, count: int = 1) -> np.ndarray:
        """(variants, count) extents of the field's first members; zeros where it has fewer."""
        places = np.full((len(self.layouts), count), -1)
        for number in np.flatnonzero(np.bincount(self.layout_ids)).tolist():
            found = find_members(field, self.layouts[number])[:count]
            places[number, : len(found)] = found
        places = places.take(self.layout_ids, axis=0)
        # As plain numbers, which NumPy moves much faster than records.
        plain = self.extents.view(np.int64).reshape(-1, EXTENT.itemsize // 8)
        members = plain.take(self.starts[:, None] + places, axis=0, mode="clip")
        members[places < 0] = 0
        return members.view(EXTENT)[..., 0]

    def leading(self, fields: Sequence[Field]) -> np.ndarray:
        """A `SHAPE` for each sample, from its one or two leading fields."""
        shapes = np.zeros(len(self.starts), SHAPE)
        if fields and len(shapes):
            first, second = (self.members(field)[:, 0] for field in (fields[0], fields[-1]))
            for name, values in leading_shapes(fields, first, second).items():
                shapes[name] = values
        shapes["layout"] = self.layout_ids
        return shapes.take(self.variants)


def stored_shapes(index: ShardIndex, leading: Sequence[Field]) -> np.ndarray:
    """A `SHAPE` for every sample of a shard."""
    return Shapes.of_index(index).leading(leading)


def pack_block(index: ShardIndex) -> bytes:
    """A shard's part of a shapes file: a head, then layouts, variants and extents in zstd."""
    shapes = Shapes.of_index(index)
    variants, extents = np.empty(len(index), "<u4"), []
    layout_ids: list[int] = []
    for number, layout in enumerate(index.layouts):
        rows = np.flatnonzero(index.layout_ids == number)
        members = shapes.extents.take(shapes.starts[rows, None] + np.arange(len(layout)))
        whole = members.view(f"V{len(layout) * EXTENT.itemsize}")[:, 0]
        distinct, which = np.unique(whole, return_inverse=True)
        variants[rows] = len(layout_ids) + which
        layout_ids += [number] * len(distinct)
        extents.append(distinct.tobytes())
    body = b"".join([np.array(layout_ids, "<u4").tobytes(), variants.tobytes(), *extents])
    head = _HEAD.pack(len(layout_ids), len(body), zlib.crc32(body))
    return head + pa.Codec("zstd").compress(body, asbytes=True)


def same_block(one: bytes | memoryview, other: bytes | memoryview) -> bool:
    """Whether two blocks say the same, whichever release of zstd packed them."""
    return bytes(one[: _HEAD.size]) == bytes(other[: _HEAD.size])


def unpack_blocks(
    blocks: Sequence[bytes | memoryview],
    layout_counts: Sequence[Sequence[Sequence[int]]],
    layouts: Sequence[Layout],
) -> Shapes:
    """Shards' blocks end to end. Raises ValueError unless they fit the shards' layout counts."""
    widths = np.array([len(layout) for layout in layouts], np.int64)
    largest = 8 + EXTENT.itemsize * int(widths.max(initial=0))
    codec, sizes, numbers = pa.Codec("zstd"), [], []
    ids, variants, extents = [], [], []
    for block, counts in zip(blocks, layout_counts, strict=True):
        samples = sum([count for _, count in counts])
        distinct, size, check = _HEAD.unpack_from(block)
        if distinct > samples or size > samples * largest:
            raise ValueError("a block is too large")
        body = memoryview(codec.decompress(block[_HEAD.size :], size, asbytes=True))
        if zlib.crc32(body) != check:
            raise ValueError("a block's checksum is wrong")
        ids.append(body[: 4 * distinct])
        variants.append(body[4 * distinct : 4 * (distinct + samples)])
        extents.append(body[4 * (distinct + samples) :])
        sizes.append((distinct, samples, len(counts)))
        numbers += [number for number, _ in counts]
    all_distinct, all_samples, own_layouts = np.array(sizes, np.int64).reshape(-1, 3).T
    own_ids = np.frombuffer(b"".join(ids), "<u4") + np.repeat(run_starts(own_layouts), all_distinct)
    layout_ids = np.array(numbers, np.int64)[own_ids]
    members, lengths = np.frombuffer(b"".join(extents), EXTENT), widths[layout_ids]
    if len(members) != lengths.sum():
        raise ValueError("a block does not fit its shard's layouts")
    every = np.frombuffer(b"".join(variants), "<u4") + np.repeat(
        run_starts(all_distinct), all_samples
    )
    return Shapes(layouts, every, layout_ids, run_starts(lengths), members)
