"""Lists the versions of a data set, and deletes old ones."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from wdsloader.basics.checks import check_int
from wdsloader.dataset.resolve.paths import folder_of
from wdsloader.dataset.shards import PathOrUrl
from wdsloader.dataset.versions.clean import clean_versions
from wdsloader.dataset.versions.history import ListedVersion, list_versions
from wdsloader.storage import Storage

_DAYS = 90  # longer than most jobs


@dataclass
class VersionsResult:
    """`versions` can be opened, oldest first. The rest says what a clean-up has deleted."""

    versions: list[dict[str, Any]] = field(default_factory=list)
    deleted: list[int] = field(default_factory=list)
    deleted_files: int = 0
    deleted_bytes: int = 0


def versions(
    data: PathOrUrl,
    *,
    clean: bool = False,
    keep: int | None = None,
    days: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> VersionsResult:
    """List a data set's versions, after deleting old ones if `clean` is set.

    A version stays if it is among the newest `keep`, or was the newest at some time in the last
    `days`. With neither given, `days` is 90.
    """
    if not clean and (keep, days) != (None, None):
        raise ValueError("--keep and --days say what a clean-up leaves: add --clean")
    if days is None:
        days = _DAYS if keep is None else 0
    keep = 1 if keep is None else check_int("--keep", keep)
    if not days >= 0:
        raise ValueError(f"--days must be 0 or more, not {days}")
    storage, folder = Storage(storage_options), folder_of(data)
    result = VersionsResult()
    if clean:
        list_versions(storage, folder)  # which refuses a folder that is no data set
        cleaned = clean_versions(storage, folder, partial(_oldest_kept, keep, days))
        result = VersionsResult([], cleaned.versions, *cleaned.deleted)
    for one in list_versions(storage, folder):
        made = one.time and datetime.fromtimestamp(one.time, UTC).isoformat(timespec="seconds")
        result.versions.append(one._asdict() | {"time": made})
    return result


def _oldest_kept(keep: int, days: float, found: Sequence[ListedVersion]) -> int:
    since = time.time() - days * 86_400
    recent = [
        one.number
        for one, successor in itertools.pairwise(found)
        if days and (successor.time is None or successor.time >= since)
    ]
    return min([found[-keep:][0].number, *recent])
