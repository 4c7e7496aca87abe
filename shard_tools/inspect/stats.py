"""Counts and histograms of a data set, from its indexes alone."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shard_tools.cli.conditions import WhereOption
from shard_tools.inspect.chosen_samples import chosen_samples, measured_fields
from shard_tools.inspect.column_summary import ColumnSummary
from shard_tools.inspect.usual_fields import present_fields
from wdsloader import Field
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.shapes import stored_shapes
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.shards import PathOrUrl
from wdsloader.dataset.table import Table
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.fields.member_matching import find_members
from wdsloader.storage import Storage

# Where each bin starts. Common values such as 1:1 and 16:9 lie inside a bin.
_EDGES = {
    "megapixels": (0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8),
    "width_over_height": (0, 0.45, 0.6, 0.7, 0.85, 0.95, 1.05, 1.2, 1.4, 1.65, 2.2),
    "frames": (1, 2, 18, 34, 50, 82, 130, 258, 514, 1026),
    "seconds": (0, 1, 2, 4, 8, 16, 32, 64),
    "prompt_bytes": (0, 1, 16, 32, 64, 128, 256, 512, 1024, 2048),
}
_COMMON_SHAPES = 10
_EXAMPLES = 5


@dataclass
class Stats:
    """A histogram is a list of `{"from", "to", "samples"}`; `to` is left out, and None at the top.

    `unusable` counts samples with a member that could not be indexed. `shapes` has the commonest,
    as frames x height x width. A text column has `values` if it has no more than 50.

    `duplicates` have the same pictures as an earlier sample, and in `identical_pairs` the target is
    the source's file. Both are None without the hash columns that `build` writes. `examples` has a
    few keys for each of these and of the `unlike` pairs.
    """

    shards: int = 0
    samples: int = 0
    bytes: int = 0
    images: int = 0
    clips: int = 0
    seconds: float = 0.0
    unusable: int = 0
    members: dict[str, dict[str, Any]] = field(default_factory=dict)
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    shapes: dict[str, int] = field(default_factory=dict)
    histograms: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    version: int | None = None
    removed: int = 0
    duplicates: int | None = None
    identical_pairs: int | None = None
    unlike_shape: int = 0
    unlike_length: int = 0
    examples: dict[str, list[str]] = field(default_factory=dict)
    quantiles: dict[str, dict[str, float]] = field(default_factory=dict)


def stats(
    data: PathOrUrl | Sequence[PathOrUrl],
    *,
    fields: FieldsOption | None = None,
    where: WhereOption = None,
    index: PathOrUrl | None = None,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Stats:
    """Describe a data set. `fields` says which members are measured, as the loader's does."""
    storage = Storage(storage_options)
    source = open_set(storage, data, version=version, index=index)
    leading = measured_fields(source, fields)
    result = Stats(
        shards=sum(not shard.record.retired for shard in source.shards),
        bytes=sum(shard.record.size for shard in source.shards if not shard.record.retired),
        removed=sum(shard.record.removed for shard in source.shards),
    )
    if len(source.snapshots) == 1 and source.snapshots[0].folder:
        result.version = source.manifest.number
    counts = {name: np.zeros(len(edges), np.int64) for name, edges in _EDGES.items()}
    shapes: Counter[tuple[int, ...]] = Counter()
    columns: dict[str, ColumnSummary] = defaultdict(ColumnSummary)
    digests_by_shard: dict[int, np.ndarray] = {}
    for number, _, part in chosen_samples(storage, source, where, leading):
        result.samples += len(part)
        _count_members(result, part)
        _compare_pairs(result, part, leading)
        for name in part.columns:
            columns[name].add(part.table[name])
        if hashed := _hash_columns(part.table):
            own = _picture_digests(part.table, hashed)
            digests_by_shard[number] = np.append(digests_by_shard.get(number, own[:0]), own)
        measures = {"prompt_bytes": _prompt_lengths(part, fields)}
        if leading:
            measures |= _measure_pictures(result, shapes, stored_shapes(part, leading))
        for name, values in measures.items():
            bins = np.searchsorted(_EDGES[name], values, "right") - 1
            counts[name] += np.bincount(bins, minlength=len(counts[name]))
    _count_duplicates(result, storage, source, digests_by_shard)
    result.members = dict(sorted(result.members.items()))
    result.columns = {name: column.describe() for name, column in columns.items()}
    quantiles = {name: column.quantiles() for name, column in columns.items()}
    result.quantiles = {name: values for name, values in quantiles.items() if values}
    common = sorted(shapes.items(), key=lambda item: (-item[1], item[0]))[:_COMMON_SHAPES]
    result.shapes = {"x".join(map(str, shape)): count for shape, count in common}
    result.histograms = {name: _histogram(_EDGES[name], counts[name]) for name in _EDGES}
    return result


def _measure_pictures(
    result: Stats, shapes: Counter[tuple[int, ...]], found: np.ndarray
) -> dict[str, np.ndarray]:
    """Counts the stored shapes, and gives the values for their histograms."""
    found = found[found["frames"] > 0]
    frames, height, width = (found[n].astype(np.int64) for n in ("frames", "height", "width"))
    shapes.update(zip(frames.tolist(), height.tolist(), width.tolist(), strict=True))
    result.images += int((frames == 1).sum())
    result.clips += int((frames > 1).sum())
    result.seconds += float(found["seconds"].sum(dtype=np.float64))
    return {
        "megapixels": height * width / 1e6,
        "width_over_height": width / height,
        "frames": frames,
        "seconds": found["seconds"][found["seconds"] > 0],
    }


def _count_members(result: Stats, index: ShardIndex) -> None:
    for number, layout in enumerate(index.layouts):
        starts = index.starts[:-1][index.layout_ids == number]
        if not len(starts):
            continue
        if not all(slot.usable for slot in layout):
            result.unusable += len(starts)
        for place, slot in enumerate(layout):
            entry = result.members.setdefault(
                slot.suffix, {"kind": slot.kind, "samples": 0, "bytes": 0}
            )
            entry["samples"] += len(starts)
            entry["bytes"] += int(index.numbers["length"][starts + place].sum())


def _compare_pairs(result: Stats, index: ShardIndex, leading: Sequence[Field]) -> None:
    flagged = {}
    if {"source_hash", "target_hash"}.issubset(index.columns):
        hashes = (index.table[name].cast(pa.string()) for name in ("source_hash", "target_hash"))
        flagged["identical_pairs"] = np.asarray(pc.equal(*hashes).fill_null(False))
    if len(leading) == 2:
        places = np.array([_member_places(index, one) for one in leading])
        one, other = index.numbers[places]
        shortest = np.where(places.min(axis=0) < 0, 0, np.minimum(one["frames"], other["frames"]))
        differs = (one["height"] != other["height"]) | (one["width"] != other["width"])
        flagged["unlike_shape"] = (shortest > 0) & differs
        # Clips are paired by time, so their rates may differ. Latents have only frames.
        apart = abs(one["seconds"] - other["seconds"]) * np.maximum(one["fps"], other["fps"]) > 0.5
        differs = np.where(one["seconds"] > 0, apart, one["frames"] != other["frames"])
        flagged["unlike_length"] = (shortest > 1) & differs
    for name, mask in flagged.items():
        rows = np.flatnonzero(mask).tolist()
        setattr(result, name, (getattr(result, name) or 0) + len(rows))
        if rows:
            examples = result.examples.setdefault(name, [])
            examples += map(index.key, rows[: _EXAMPLES - len(examples)])


def _hash_columns(table: pa.Table) -> list[str]:
    return sorted(name for name in table.column_names if name.endswith("_hash"))


def _count_duplicates(
    result: Stats, storage: Storage, data: Table, digests_by_shard: dict[int, np.ndarray]
) -> None:
    if not digests_by_shard:
        return
    every = np.concatenate(list(digests_by_shard.values()))
    every.sort()
    repeated = every[1:][(every[1:] == every[:-1]) & (every[1:] > 0)]
    result.duplicates = len(repeated)
    if len(repeated):  # The examples are the copies of one sample.
        holders = [number for number, own in digests_by_shard.items() if repeated[0] in own]
        keys = []
        for shard in data.contents(storage, None, holders[:_EXAMPLES]):
            is_copy = _picture_digests(shard.table, _hash_columns(shard.table)) == repeated[0]
            keys += shard.table["key"].filter(is_copy & ~shard.removed).to_pylist()
        result.examples["duplicates"] = keys[:_EXAMPLES]


def _prompt_lengths(index: ShardIndex, fields: FieldsOption | None) -> np.ndarray:
    """Of a text member or a column. A part of a JSON member has no length in the index."""
    prompt = parse_fields(fields).get("prompt") or parse_fields(None)["prompt"]
    if prompt.is_column and prompt.path in index.columns:
        texts = index.table[prompt.path].cast(pa.string()).drop_null()
        return np.asarray(pc.binary_length(texts))
    lengths = [np.empty(0, np.int64)]
    for field_ in present_fields({"prompt": prompt}, index.layouts).values():
        for number, layout in enumerate(index.layouts):
            starts = index.starts[:-1][index.layout_ids == number]
            places = [p for p in find_members(field_, layout) if layout[p].kind == "text"]
            lengths += [index.numbers["length"][starts + place] for place in places[:1]]
    return np.concatenate(lengths)


def _histogram(edges: Sequence[float], counts: np.ndarray) -> list[dict[str, Any]]:
    used = np.flatnonzero(counts).tolist()
    tops = (*edges[1:], None)
    if not used:
        return []
    return [
        {"from": edges[number], "to": tops[number], "samples": int(counts[number])}
        for number in range(used[0], used[-1] + 1)
    ]


def _picture_digests(table: pa.Table, columns: list[str]) -> np.ndarray:
    """64 bits that are equal for samples with the same pictures, and 0 where none is hashed."""
    digests = []
    for values in zip(*(table[name].to_pylist() for name in columns), strict=True):
        text = "".join(f"{n}={value};" for n, value in zip(columns, values, strict=True) if value)
        if text:
            digests.append(hashlib.blake2b(text.encode(), digest_size=8).digest())
        else:
            digests.append(bytes(8))
    return np.frombuffer(b"".join(digests), np.uint64)


def _member_places(index: ShardIndex, field: Field) -> np.ndarray:
    """For each sample, the place of the field's first member in `index.numbers`, or -1."""
    firsts = np.array([(*find_members(field, layout), -1)[0] for layout in index.layouts], int)
    places = firsts[index.layout_ids]
    return np.where(places < 0, -1, index.starts[:-1] + places)
