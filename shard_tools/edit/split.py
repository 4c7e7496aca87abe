"""Holds samples out for validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shard_tools.edit.changing import change, set_folder
from shard_tools.edit.copied_columns import check_not_a_copy
from wdsloader import DataError, Field
from wdsloader.basics.checks import check_positive
from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.select.fields import is_present
from wdsloader.dataset.select.held_out import SPLIT
from wdsloader.dataset.shards import PathOrUrl
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.split_rule import SOURCE, SplitRule, apply_rule
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.media.members import PICTURE_KINDS
from wdsloader.storage import Storage

_FRACTION = 0.01


@dataclass
class SplitResult:
    """`val` counts the samples marked "val", and `test` those held out under any other name."""

    samples: int = 0
    train: int = 0
    val: int = 0
    test: int = 0
    notes: list[str] = field(default_factory=list)
    version: int = 0


def split(
    data: PathOrUrl,
    *,
    fraction: float | None = None,
    group: str | None = None,
    source: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> SplitResult:
    """Write the column `split`: "val" for about `fraction` of the groups, and else "train".

    The set keeps the rule, and applies it to samples that are added later. An option that is not
    given stays as it was. Samples that were already marked for validation or test never move.

    Args:
        fraction: At first 0.01.
        group: The column whose values form the groups. At first it is the source picture.
        source: The suffix of the source picture, if that is not `src`.
    """
    if fraction is not None and check_positive("--fraction", fraction) >= 1:
        raise ValueError(f"--fraction lies between 0 and 1, such as 0.01 for 1%, not {fraction}")
    given = {"fraction": fraction and float(fraction), "group": group, "source": source}
    storage = Storage(storage_options)
    edit = partial(_split, storage, {name: one for name, one in given.items() if one is not None})
    result, version = change(storage, set_folder(storage, data), "split", edit)
    return replace(result, version=version)


def _split(storage: Storage, given: dict[str, Any], draft: Draft) -> SplitResult:
    table = draft.base
    rule = SplitRule(**{"fraction": _FRACTION, **draft.manifest.split, **given})
    if rule.group == "source_hash":  # It says the same as no group, which also knows near copies.
        rule = rule._replace(group=None)
    _check_grouping(table, rule)
    draft.follows_split_rule = False
    sides, is_out = apply_rule(storage, draft, rule, regroup=True)
    is_live = table.status(storage, table.places()) == LIVE
    live_sides = pa.array(sides[is_live], pa.string())
    check_not_a_copy(storage, draft, np.flatnonzero(is_live), SPLIT, live_sides)
    held_out = int((is_live & is_out).sum())
    val = int((is_live & (sides == "val")).sum())
    result = SplitResult(table.live, table.live - held_out, val, held_out - val)
    if not result.train:
        raise DataError(
            "no sample would be left to train on: all share their group with one that is held "
            "out. Give a smaller --fraction, or a finer --group."
        )
    if not np.any(is_live & is_out):
        result.notes.append("no sample is held out yet: there are too few groups for this fraction")
    return result


def _check_grouping(table: Table, rule: SplitRule) -> None:
    known = [name for name in ("key", *table.columns) if name != SPLIT]
    if rule.group is not None and rule.group not in known:
        raise DataError(
            f"--group names {rule.group!r}, but the columns to group by are {', '.join(known)}"
        )

    def has(suffix: str) -> bool:
        return is_present(Field(suffix, kind="bytes"), table.layouts)

    has_pairs = any(sum(slot.kind in PICTURE_KINDS for slot in one) > 1 for one in table.layouts)
    needs_source = rule.source != SOURCE or (has_pairs and not rule.group and not has("tgt"))
    if needs_source and not has(rule.source):
        raise DataError(
            f"no sample has the source picture {rule.source!r} to group by. The members found are "
            f"{describe_suffixes(table.layouts)}. Name one with --source, or a column with --group."
        )
