"""Which spans of files are read together."""

import math
from collections.abc import Iterable
from typing import Any

from wdsloader.storage.records import ByteRange

MAX_GAP_BYTES = 8 * 2**10  # takes in a tar's headers and padding, but no picture
MAX_MERGED_BYTES = 4 * 2**20  # beyond this, separate requests in parallel arrive sooner


def neighbours(
    spans: Iterable[tuple[Any, int, int]], gap: int, most_bytes: float = math.inf
) -> list[range]:
    """Cut a series of (file, start, stop) into runs that one read can serve.

    A span joins the run before it if it is of the same file, starts at most `gap` bytes after that
    run's end, and doesn't make it longer than `most_bytes`. Sort the spans to get the fewest runs.
    """
    firsts, number = [], -1
    run_file, run_start, run_stop = None, 0, 0
    for number, (file, start, stop) in enumerate(spans):
        if file == run_file and run_start <= start <= run_stop + gap:
            if stop <= run_stop:
                continue
            if stop - run_start <= most_bytes:
                run_stop = stop
                continue
        firsts.append(number)
        run_file, run_start, run_stop = file, start, stop
    return list(map(range, firsts, [*firsts[1:], number + 1]))


def requests_for(ranges: Iterable[ByteRange]) -> list[list[ByteRange]]:
    """The distinct ranges in groups that one request can serve, in order of first mention."""
    order = {wanted: place for place, wanted in enumerate(dict.fromkeys(ranges))}
    ranges = sorted(order)
    spans = [((one.url, one.file_size), one.offset, one.offset + one.length) for one in ranges]
    runs = neighbours(spans, MAX_GAP_BYTES, MAX_MERGED_BYTES)
    groups = [ranges[run.start : run.stop] for run in runs]
    return sorted(groups, key=lambda group: min(map(order.__getitem__, group)))


def extent(group: list[ByteRange]) -> range:
    return range(group[0].offset, max(wanted.offset + wanted.length for wanted in group))
