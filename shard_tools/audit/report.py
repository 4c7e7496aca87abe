"""What an audit found, in figures and in plain words."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shard_tools.cli.console import counted
from wdsloader.dataset.table import Table
from wdsloader.storage import Storage

VISIBLE_DRIFT, LARGE_DRIFT = 2, 8  # pixels at 1024
VISIBLE_TINT = 5  # levels of 255

_TYPES = {
    **dict.fromkeys(("drift", "edited_share", "tint"), pa.float64()),
    **dict.fromkeys(("mirrored", "overlap"), pa.bool_()),
    **dict.fromkeys(("source_group", "split"), pa.string()),
}


@dataclass
class AuditResult:
    """`measured` counts the work of this call. The other counts are of the whole set."""

    samples: int = 0
    measured: int = 0
    pairs: int = 0
    drift_known: int = 0
    drifted: int = 0
    drifted_far: int = 0
    unedited: int = 0
    tinted: int = 0
    mirrored: int = 0
    source_groups: int = 0
    groups_on_both_sides: int = 0  # of the column `split`
    overlap: int = 0
    not_compared: int = 0
    faults: list[str] = field(default_factory=list)
    report: list[str] = field(default_factory=list)
    version: int | None = None
    page: str | None = None


def audited_columns(storage: Storage, table: Table) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """The live places, some at a time, with the columns that a report needs."""
    for places in table.live_places(storage):
        columns = {
            name: table.stored_column(storage, places, name).cast(type)
            for name, type in _TYPES.items()
        }
        yield places, pa.table(columns)


def summarise(
    storage: Storage, table: Table, results: pa.Table, target: str, compared_with: Mapping[str, str]
) -> AuditResult:
    counts, sides = Counter[str](), []
    for _, columns in audited_columns(storage, table):
        drift, share = columns["drift"], columns["edited_share"]
        conditions = {
            "pairs": share.is_valid(),
            "drift_known": drift.is_valid(),
            "drifted": pc.greater(drift, VISIBLE_DRIFT),
            "drifted_far": pc.greater(drift, LARGE_DRIFT),
            "unedited": pc.equal(share, 0),
            "tinted": pc.greater(columns["tint"], VISIBLE_TINT),
            "mirrored": columns["mirrored"],
            "overlap": columns["overlap"],
        }
        if compared_with:
            conditions["not_compared"] = columns["overlap"].is_null()
        counts.update({name: pc.sum(holds).as_py() or 0 for name, holds in conditions.items()})
        sides.append(
            columns.select(["source_group", "split"]).filter(columns["source_group"].is_valid())
        )
    result = AuditResult(samples=table.live, **counts)  # type: ignore[arg-type]
    if sides:
        groups = (
            pa.concat_tables(sides)
            .group_by("source_group")
            .aggregate([("split", "count_distinct")])
        )
        result.source_groups = len(groups)
        result.groups_on_both_sides = int((np.asarray(groups["split_count_distinct"]) > 1).sum())
    bad = results.filter(results["fault"].is_valid())
    keys = table.keys(storage, np.asarray(bad["place"]))
    result.faults = [
        f"sample {key}: {fault}" for key, fault in zip(keys, bad["fault"], strict=True)
    ]
    result.report = [
        *_of_pairs(result, target),
        *_of_copies(result, ", ".join(compared_with.values())),
    ]
    return result


def _of_pairs(found: AuditResult, target: str) -> Iterator[str]:
    if found.faults:
        yield f"Bad files: {counted(len(found.faults), 'sample')} could not be measured."
    if not found.pairs:
        yield "No sample has both a source and a target, so only copies were looked for."
        return
    if found.drifted:
        yield (
            f"Drift: {found.drifted:,} of {counted(found.pairs, 'target')} lie over "
            f"{VISIBLE_DRIFT} pixels off their source at 1024, and {found.drifted_far:,} over "
            f'{LARGE_DRIFT}. Line them up with wl.Field("{target}", fit="measured") as the field '
            f'target, or keep only the aligned ones with where=[("drift", "<=", {VISIBLE_DRIFT})].'
        )
    else:
        yield f"Drift: no target was found to lie over {VISIBLE_DRIFT} pixels off its source."
    if unknown := found.pairs - found.drift_known - found.mirrored:
        yield (
            f"Unknown drift: {counted(unknown, 'pair')}, too plain or too different to tell. "
            'Leave them out with where=[("drift", "is null", False)].'
        )
    if found.unedited:
        yield (
            f"No edit: {counted(found.unedited, 'pair')}. "
            'Leave them out with where=[("edited_share", ">", 0)].'
        )
    if found.tinted:
        yield (
            f"Tint: {counted(found.tinted, 'target')} changed by over {VISIBLE_TINT} levels "
            f'outside the edit. Keep the faithful ones with where=[("tint", "<=", {VISIBLE_TINT})].'
        )
    if found.mirrored:
        yield (
            f"Mirrored: {counted(found.mirrored, 'target')}. If the prompts don't ask for that, "
            'leave them out with where=[("mirrored", "!=", True)].'
        )


def _of_copies(found: AuditResult, compared_with: str) -> Iterator[str]:
    yield (
        f"Sources: {counted(found.source_groups, 'distinct picture')}, counting resized and "
        "re-encoded copies as one. `wdsloader split` keeps the edits of each on one side."
    )
    if found.groups_on_both_sides:
        yield (
            f"Leak: the column `split` has {counted(found.groups_on_both_sides, 'source')} on more "
            "than one side. Run `wdsloader split` again."
        )
    if compared_with:
        yield (
            f"Overlap with {compared_with}: {counted(found.overlap, 'sample')}. "
            'Leave them out with where=[("overlap", "==", False)].'
        )
    if found.not_compared:
        yield (
            f"Not compared yet: {counted(found.not_compared, 'sample')}. Run audit with one "
            f"--against for each of {compared_with}."
        )
