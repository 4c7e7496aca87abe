"""Puts each sample on the training or the validation side, by a hash."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from shard_tools.cli.console import counted, track
from shard_tools.edit.changing import change, set_folder
from wdsloader import DataError
from wdsloader.checks import check_positive
from wdsloader.dataset.shards import Place
from wdsloader.dataset.versions.commit import Draft
from wdsloader.storage import Storage

_COLUMN = "split"


@dataclass
class SplitResult:
    samples: int = 0
    train: int = 0
    val: int = 0
    notes: list[str] = field(default_factory=list)
    version: int = 0


def split(
    data: Place,
    *,
    fraction: float = 0.01,
    group: str = "key",
    storage_options: Mapping[str, Any] | None = None,
) -> SplitResult:
    """Write the column `split`: "val" for about `fraction` of the groups, and else "train".

    The side follows from the value in the column `group` alone. So a group stays together, also
    across data sets and appended samples, and a larger fraction only adds groups to "val".
    """
    if check_positive("--fraction", fraction) >= 1:
        raise ValueError(f"--fraction lies between 0 and 1, such as 0.01 for 1%, not {fraction}")
    storage = Storage(storage_options)
    edit = partial(_split, storage, fraction, group)
    result, version = change(storage, set_folder(storage, data), "split", edit)
    return replace(result, version=version)


def _split(storage: Storage, fraction: float, group: str, draft: Draft) -> SplitResult:
    data, result = draft.base, SplitResult()
    if group == _COLUMN or group not in ("key", *data.columns):
        known = ", ".join(name for name in ("key", *data.columns) if name != _COLUMN)
        raise DataError(f"--group names {group!r}, but the columns to group by are {known}")
    ungrouped = moved = 0
    wanted = [group, *[_COLUMN] * (_COLUMN in data.columns)]
    for shard in track(data.contents(storage, wanted), "Splitting", len(data.shards)):
        table, sides = shard.table.to_pydict(), []
        for row, (key, value) in enumerate(zip(table["key"], table[group], strict=True)):
            is_blank = value in (None, "") or value != value
            sides.append("val" if _place(key if is_blank else value) < fraction else "train")
            if not shard.removed[row]:
                result.samples += 1
                result.val += sides[-1] == "val"
                ungrouped += is_blank
                moved += _COLUMN in table and table[_COLUMN][row] not in (None, sides[-1])
        draft.set_columns(data.places([shard.number]), {_COLUMN: pa.array(sides, pa.string())})
    result.train = result.samples - result.val
    if ungrouped:
        result.notes.append(f"{counted(ungrouped, 'sample')} had no {group}, and went by their key")
    if moved:
        result.notes.append(f"{counted(moved, 'sample')} had another split before")
    if not (result.train and result.val):
        result.notes.append("one side has no sample: there are too few groups for this fraction")
    return result


def _place(value: Any) -> float:
    """From 0 to 1. It must never change, or validation samples would move into training."""
    if isinstance(value, float) and value.is_integer():  # An append may widen the column's type.
        value = int(value)
    return int.from_bytes(hashlib.sha256(str(value).encode()).digest()[:6], "big") / 2**48
