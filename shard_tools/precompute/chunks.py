"""Some samples of one shard on their way into a part: what is stored beside their results."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from shard_tools.precompute.origin import Origin, drawn_member
from shard_tools.precompute.parts import SampleResult
from shard_tools.precompute.results import Encoded, as_safetensors
from wdsloader.dataset.computed.provenance import GEOMETRY
from wdsloader.dataset.computed.stamps import STAMP_COLUMNS, TEXT_KINDS
from wdsloader.dataset.format.member_records import split_variant
from wdsloader.dataset.stored_members import members_of, read_files
from wdsloader.dataset.table import Table
from wdsloader.errors import Skip
from wdsloader.storage import redact

# For encoding a stored sample just as it was: the batch that it was in, and where it stood in the
# data, from which its draws follow.
BATCH, DRAWN_AT = "wds:batch", "wds:drawn_at"
PIXELS = "wds:pixels"  # for telling whether the encoder was then given the very same numbers
_LARGEST_CHUNK = 4096  # samples times variants


def chunks_of(origin: Origin, places: np.ndarray) -> Iterator[np.ndarray]:
    shards = origin.table.locate(places)[0]
    length = max(1, _LARGEST_CHUNK // origin.variants)
    for of_shard in np.split(places, np.flatnonzero(np.diff(shards)) + 1):
        for start in range(0, len(of_shard), length):
            yield of_shard[start : start + length]


def drawn_at(origin: Origin, places: np.ndarray) -> np.ndarray:
    shards, rows = origin.table.locate(places)
    return (shards << 32 | rows).astype(np.uint64)


class SampleChunk:
    """Samples are named by their positions in `places`."""

    def __init__(self, origin: Origin, places: np.ndarray) -> None:
        self._origin, self.places, self.work = origin, places, origin.work_ids[places]
        storage, table, inputs = origin.storage, origin.table, origin.inputs
        self._keys = table.keys(storage, places)
        samples = members_of(storage, table, places)
        self._stamps = inputs.stamps(places, samples)
        self._drawn_at = drawn_at(origin, places)
        copied = [None, *(n for n, field in origin.fields.items() if field.kind in TEXT_KINDS)]
        texts = ({s: own[s] for s in inputs.suffixes(own, copied)} for own in samples)
        self._texts = list(read_files(storage, texts))
        self._variants: dict[int, dict[int, Encoded | Skip]] = defaultdict(dict)

    def add(self, position: int, variant: int, outcome: Encoded | Skip) -> bool:
        """Says whether the sample has all of its variants now."""
        self._variants[position][variant] = outcome
        return len(self._variants[position]) == self._origin.variants

    def result(self, position: int) -> SampleResult:
        """A sample is stored with all of its variants, or not at all."""
        outcomes = [outcome for _, outcome in sorted(self._variants.pop(position).items())]
        variants = [outcome for outcome in outcomes if isinstance(outcome, Encoded)]
        skips = [outcome for outcome in outcomes if isinstance(outcome, Skip)]
        if skip := next(iter(skips), None) or self._fault(position, variants):
            return SampleResult(int(self.work[position]), self._keys[position], {}, {}, skip)
        members = self._texts[position]
        if "prompt" in self._origin.drawn_texts:
            members = {s: data for s, data in members.items() if split_variant(s)[0] != "txt"}
        for number, variant in enumerate(variants):
            members |= {self._marked(s, number): data for s, data in self._files(variant).items()}
        columns = {
            BATCH: pa.scalar(variants[0].batch, pa.uint64()),
            PIXELS: pa.scalar(variants[0].pixels, pa.uint64()),
            DRAWN_AT: pa.scalar(self._drawn_at[position]),
        }
        if self._origin.dataset.leading:
            columns[GEOMETRY] = pa.scalar(b"".join(variant.geometry for variant in variants))
        return self._stamped(position, members, columns)

    def copies(self, results: Table, places: np.ndarray) -> Iterator[SampleResult]:
        """The stored results at `places`, with the prompt that each sample has now."""
        storage = self._origin.storage
        for position, old in enumerate(read_files(storage, members_of(storage, results, places))):
            if "prompt" not in self._origin.drawn_texts:
                old = {s: data for s, data in old.items() if split_variant(s)[0] != "txt"}
                old |= self._texts[position]
            yield self._stamped(position, old, {})

    def _stamped(
        self, position: int, members: Mapping[str, bytes], columns: Mapping[str, pa.Scalar]
    ) -> SampleResult:
        stamp = self._stamps[position]
        own = {column: pa.scalar(stamp[part]) for part, column in STAMP_COLUMNS.items()}
        return SampleResult(
            int(self.work[position]), self._keys[position], members, {**own, **columns}
        )

    def _files(self, variant: Encoded) -> dict[str, bytes]:
        files = {f"{n}.safetensors": as_safetensors(n, t) for n, t in variant.tensors.items()}
        for name, text in variant.texts.items():
            field = self._origin.fields[name]  # It must find the text where it finds the others.
            value = {field.path: text} if field.path and not field.is_column else text
            files[f"{drawn_member(name)}.json"] = json.dumps(value).encode()
        if "prompt" in variant.texts:
            files["txt"] = variant.texts["prompt"].encode(errors="replace")
        return files

    def _marked(self, suffix: str, variant: int) -> str:
        if self._origin.variants == 1:
            return suffix
        stem, _, extension = suffix.rpartition(".")
        return f"{stem}@{variant}.{extension}"

    def _fault(self, position: int, variants: list[Encoded]) -> Skip | None:
        table = self._origin.table
        shard = redact(table.urls[table.locate(self.places[[position]])[0][0]])
        for variant in variants:
            if uneven := variant.tensors.keys() ^ variants[0].tensors.keys():
                name = min(uneven)
                return Skip(shard, self._keys[position], name, "is in only some of the variants")
            for name, tensor in variant.tensors.items():
                if not tensor.isfinite().all():
                    return Skip(shard, self._keys[position], name, "holds NaN or infinity")
        return None
