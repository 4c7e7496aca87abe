"""Reads the drift that `audit` measured, for the fields that `fit="measured"` lines up."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import DEFAULT_FIELDS, Field
from wdsloader.fields.member_matching import find_members
from wdsloader.fields.pairing import measured_pair, needs_drift
from wdsloader.geometry.pairs import DRIFT_COLUMNS, inverse_drift
from wdsloader.storage import Storage

AUDIT = "audit"  # in a manifest's `info`: the members measured, and the sets compared with


def check_drift(label: str, table: Table, fields: Mapping[str, Field]) -> None:
    if not needs_drift(fields):
        return
    if DRIFT_COLUMNS[0] not in table.columns:
        raise DataError(
            f'{label}: fit="measured" needs the drift of each pair. Run `wdsloader audit` on it.'
        )
    audited, pair = _audited_pair(table), measured_pair(fields)
    if pair and not (_are_same(table, pair, audited) or _are_same(table, pair[::-1], audited)):
        raise DataError(
            f'{label}: fit="measured" can\'t line {pair[1].member!r} up with {pair[0].member!r}, '
            f"since `audit` measured {audited[1].member!r} against {audited[0].member!r}. Use "
            'those members, or fit="crop" or "stretch".'
        )


def read_drift(
    storage: Storage, table: Table, fields: Mapping[str, Field], places: np.ndarray
) -> np.ndarray | None:
    """(places, 4) with NaN for null, if any field is lined up by it."""
    if not needs_drift(fields):
        return None
    drift = np.full((len(places), len(DRIFT_COLUMNS)), np.nan)
    for name, values in table.read_columns(storage, places, DRIFT_COLUMNS).items():
        drift[:, DRIFT_COLUMNS.index(name)] = values.cast(pa.float64()).to_numpy()
    pair = measured_pair(fields)
    if pair and _are_same(table, pair[::-1], _audited_pair(table)):  # to learn to undo the edits
        return inverse_drift(drift)
    return drift


def _audited_pair(table: Table) -> tuple[Field, Field]:
    records = (one.manifest.info[AUDIT] for one in table.sets if AUDIT in one.manifest.info)
    members = next((record["members"] for record in records), DEFAULT_FIELDS)
    return Field(members["source"], kind="picture"), Field(members["target"], kind="picture")


def _are_same(table: Table, pair: tuple[Field, Field], other: tuple[Field, Field]) -> bool:
    """By the members that they find, since `tgt`, `tgt.png` and `tgt;after` may name one."""
    for layout in table.layouts:
        own, theirs = ([find_members(field, layout) for field in two] for two in (pair, other))
        if all(own) and all(theirs) and own == theirs:
            return True
    return False
