"""`audit`: measures a data set's pairs, and writes what it finds as columns of a new version."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shard_tools.audit import measuring, tasks
from shard_tools.audit.copies import are_present, overlaps, source_groups
from shard_tools.audit.measuring import Workers, as_pair_hashes, pair_fields
from shard_tools.audit.page import write_page
from shard_tools.audit.perceptual_hash import PERCEPTUAL_HASH
from shard_tools.audit.report import AuditResult, summarise
from shard_tools.audit.tasks import MEASURES, PairFields
from shard_tools.cli.console import counted
from shard_tools.edit.changing import change, set_folder
from shard_tools.inspect.usual_fields import present_fields
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError
from wdsloader.dataset.format.column_types import values_differ
from wdsloader.dataset.format.columns import PAIR_HASHES
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.select.drift import AUDIT
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.draft import Draft
from wdsloader.fields.field import FieldsOption
from wdsloader.storage import Storage, file_name, redact


@dataclass
class _Others:
    """The sets that were given to `against`."""

    names: dict[str, str]  # by lineage
    hashes: list[np.ndarray]


def audit(
    data: PathOrUrl,
    *,
    against: PathOrUrl | Sequence[PathOrUrl] | None = None,
    fields: FieldsOption | None = None,
    page: str | os.PathLike[str] | None = None,
    part: str | tuple[int, int] | None = None,
    merge: bool = False,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
) -> AuditResult:
    """Measure each pair's drift, edit and tint, and find copies. Nothing is dropped or corrected.

    Only new and changed samples are measured, and a call that was killed goes on where it was.
    `against` marks the samples that share a picture with other sets, and `page` is an HTML file
    for the worst pairs. With `part`, the results wait for a call with `merge`.
    """
    share, storage = Part.parse(part, merge), Storage(storage_options)
    if part is not None and (against or page):
        raise ValueError("--against and --page belong to the call with --merge, not to a --part")
    with storage, Engine(engine, workers) as pool:
        folder = set_folder(storage, data)
        runner = Workers(storage, storage_options, pool)
        storage.check_changeable(folder)
        table = open_set(storage, folder)
        pair = _fields_of(table, redact(folder), fields)
        others = _read_others(runner, table, against, pair)
        work = measuring.work_folder(folder, table, pair)

        files = tasks.result_files(storage, work)
        earlier = measuring.still_valid(storage, table, tasks.read_results(storage, files))
        places = np.setdiff1d(measuring.unmeasured(storage, table), np.asarray(earlier["place"]))
        if merge and len(places):
            raise DataError(
                f"{redact(folder)}: {counted(len(places), 'sample')} are not measured yet. Run "
                "the parts that have not finished, or audit without --merge."
            )
        places = places[places // measuring.RUN_LENGTH % share.of == share.number]
        results = pa.concat_tables([earlier, runner.measure(table, places, pair, work)])
        if part is not None:
            return AuditResult(samples=table.live, measured=len(places))

        _, version = change(
            storage, folder, "audit", lambda draft: _write(storage, draft, results, pair, others)
        )
        for url in tasks.result_files(storage, work):
            storage.delete_file(url)
        table = open_set(storage, folder, version=version)
        compared_with = table.manifest.info[AUDIT]["against"]
        result = summarise(storage, table, results, pair.target.member, compared_with)
        result.measured, result.version = len(places), version
        if page is not None:
            write_page(storage, table, pair, redact(folder), result.report, page)
            result.page = os.fspath(page)
        return result


def _fields_of(table: Table, label: str, fields: FieldsOption | None) -> PairFields:
    """Later audits keep the members of the first, since one set of columns describes one pair."""
    if AUDIT not in table.manifest.info:
        return pair_fields(table, label, fields)
    recorded = table.manifest.info[AUDIT]["members"]
    if fields and (given := _members(pair_fields(table, label, fields))) != recorded:
        raise ValueError(f"{label} was audited with the fields {recorded}, not {given}")
    return PairFields.of(**recorded)


def _members(pair: PairFields) -> dict[str, str]:
    return {"source": pair.source.member, "target": pair.target.member}


def _read_others(
    runner: Workers, own: Table, against: PathOrUrl | Sequence[PathOrUrl] | None, pair: PairFields
) -> _Others:
    others = _Others({}, [])
    if isinstance(against, str | os.PathLike):
        against = [against]
    for place in against or ():
        table = open_set(runner.storage, place)
        label = redact(absolute(place))
        if table.urls == own.urls:
            raise ValueError(f"--against names the set itself: {label}")
        fields = pair
        if not present_fields(pair._asdict(), table.layouts):
            fields = _fields_of(table, label, None)
        others.names[table.lineage] = file_name(label)
        others.hashes.append(runner.hashes(table, label, fields))
    return others


def _write(
    storage: Storage, draft: Draft, results: pa.Table, pair: PairFields, others: _Others
) -> None:
    table = draft.base
    results = measuring.still_valid(storage, table, results.filter(results["fault"].is_null()))
    measured = np.asarray(results["place"])
    if len(measured):
        draft.set_columns(measured, {name: results[name] for name in MEASURES.names})
    compared = table.manifest.info.get(AUDIT, {}).get("against", {})
    draft.manifest.info[AUDIT] = {"members": _members(pair), "against": compared | others.names}
    if not (len(measured) or others.names):
        return
    hashes = _stored_hashes(storage, table)
    hashes[measured] = as_pair_hashes(results[PAIR_HASHES])
    places = np.flatnonzero(are_present(hashes).any(axis=1))
    hashes = hashes[places]
    if len(measured):
        _update(storage, draft, places, "source_group", source_groups(hashes))
    if others.names:
        found = overlaps(hashes, np.concatenate(others.hashes))
        # A mark stays. And a sample is clear only once it was compared with every set so far.
        before = table.stored_column(storage, places, "overlap").cast(pa.bool_())
        marked = found | np.asarray(before.fill_null(False))
        is_known = marked | np.asarray(before.is_valid()) | (compared.keys() <= others.names.keys())
        _update(storage, draft, places, "overlap", pa.array(marked, mask=~is_known))


def _stored_hashes(storage: Storage, table: Table) -> np.ndarray:
    hashes = np.zeros((table.rows, 2), PERCEPTUAL_HASH)
    for places in table.grouped_places():
        hashes[places] = as_pair_hashes(
            table.stored_column(storage, places, PAIR_HASHES).cast(pa.binary())
        )
    return hashes


def _update(
    storage: Storage, draft: Draft, places: np.ndarray, name: str, values: pa.Array
) -> None:
    """Only the values that differ, so that an audit which finds nothing new writes nothing."""
    before = draft.base.stored_column(storage, places, name).cast(values.type)
    differs = values_differ(before, pa.chunked_array([values])) & np.asarray(values.is_valid())
    if differs.any():
        draft.set_columns(places[differs], {name: values.filter(pa.array(differs))})
