"""Has a data set's samples measured, leaving out those that an earlier run has done."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shard_tools.audit import tasks
from shard_tools.audit.perceptual_hash import PERCEPTUAL_HASH
from shard_tools.audit.tasks import RESULTS, MeasuringTask, PairFields
from shard_tools.cli.console import track
from shard_tools.inspect.usual_fields import present_fields, shape_fields
from shard_tools.workers.engine import Engine
from wdsloader import DataError
from wdsloader.dataset.format.columns import PAIR_HASHES
from wdsloader.dataset.format.own_folder import OWN_FOLDER
from wdsloader.dataset.table import Table
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.storage import Storage, join

RUN_LENGTH = 16  # Neighbouring samples stay in one task, and in one `--part`.
_TASKS, _LARGEST_TASK = 2000, 512


def pair_fields(table: Table, label: str, fields: FieldsOption | None = None) -> PairFields:
    """`src` and `tgt`, or those in `fields`. In a set with neither, its picture is the target."""
    given = parse_fields(fields) if fields else {}
    if unknown := sorted(given.keys() - set(PairFields._fields)):
        raise ValueError(f"audit compares the fields source and target, not {unknown[0]!r}")
    wanted = parse_fields({"source": "src", "target": "tgt"}) | given
    present = present_fields(wanted, table.layouts)
    if not present and not given and (usual := shape_fields(table.layouts)):
        wanted["target"] = present["target"] = usual[0]
    are_pictures = present and all(field.kind == "picture" for field in present.values())
    if not are_pictures or given.keys() - present.keys():
        raise DataError(
            f"{label}: audit found no pictures to compare. The members are "
            f"{describe_suffixes(table.layouts)}. Name two with --field source=SUFFIX --field "
            "target=SUFFIX or, for latents, audit the set that they were made from."
        )
    return PairFields.of(wanted["source"].member, wanted["target"].member)


def work_folder(folder: str, table: Table, fields: PairFields) -> str:
    what = repr([table.lineage, *(field.member for field in fields)])
    return join(folder, f"{OWN_FOLDER}/audit/{xxhash.xxh3_64_hexdigest(what.encode())}")


def unmeasured(storage: Storage, table: Table) -> np.ndarray:
    """A commit that replaces a sample's pictures empties what was measured from them."""
    found = [np.zeros(0, np.int64)]
    for places in table.live_places(storage):
        known = table.stored_column(storage, places, PAIR_HASHES)
        found.append(places[np.asarray(known.is_null())])
    return np.concatenate(found)


def still_valid(storage: Storage, table: Table, results: pa.Table) -> pa.Table:
    """One row for each place, in order, of those whose members are still the measured ones."""
    results = results.filter(np.asarray(results["place"]) < table.rows)
    revisions = table.revisions(storage, np.asarray(results["place"]))
    results = results.filter(revisions == np.asarray(results["revision"]))
    return results.take(np.unique(np.asarray(results["place"]), return_index=True)[1])


def as_pair_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """(samples, 2) of `PERCEPTUAL_HASH`, with zeros for a null."""
    size = 2 * PERCEPTUAL_HASH.itemsize
    filled = column.cast(pa.binary(size)).fill_null(bytes(size)).combine_chunks()
    values = filled.buffers()[1] or b""
    return np.frombuffer(values, PERCEPTUAL_HASH, 2 * len(filled), filled.offset * size).reshape(
        -1, 2
    )


@dataclass
class Workers:
    storage: Storage
    storage_options: Mapping[str, Any] | None
    engine: Engine

    def measure(
        self, table: Table, places: np.ndarray, fields: PairFields, folder: str | None
    ) -> pa.Table:
        """A table of `RESULTS`, which are also kept in `folder`."""
        size = int(np.clip(len(places) // _TASKS, RUN_LENGTH, _LARGEST_TASK))
        stretches = np.array_split(places, len(places) // 2**16 + 1)
        pairs = itertools.chain.from_iterable(
            tasks.stored_pairs(self.storage, table, some, fields) for some in stretches
        )
        shares = iter(lambda: list(itertools.islice(pairs, size)), [])
        done = self.engine.map(
            tasks.run, (MeasuringTask(one, self.storage_options, folder) for one in shares)
        )
        shown = track(done, "Measuring", -(-len(places) // size))
        return pa.concat_tables([RESULTS.empty_table(), *shown])

    def hashes(self, table: Table, label: str, fields: PairFields) -> np.ndarray:
        """Of the sources and targets of a set that is only compared with. It is not changed."""
        results = self.measure(table, unmeasured(self.storage, table), fields, None)
        failed = results.filter(results["fault"].is_valid())
        if len(failed):
            (key,) = table.keys(self.storage, np.asarray(failed["place"][:1]))
            raise DataError(
                f"{label}: sample {key}: {failed['fault'][0]}. Its copies could not be found, so "
                "mend or remove it first."
            )
        columns = [results[PAIR_HASHES]]
        for places in table.live_places(self.storage):
            columns += table.read_columns(self.storage, places, [PAIR_HASHES]).values()
        return np.concatenate([as_pair_hashes(column).ravel() for column in columns])
