"""Which ranges share a request."""

from collections.abc import Iterable

from wdsloader.storage.records import ByteRange

MAX_GAP_BYTES = 8 * 2**10  # takes in a tar's headers and padding, but no picture
MAX_MERGED_BYTES = 4 * 2**20  # beyond this, separate requests in parallel arrive sooner


def neighbours(ranges: Iterable[ByteRange]) -> list[list[ByteRange]]:
    """The distinct ranges in groups of near neighbours, the groups in order of first mention."""
    order = {wanted: place for place, wanted in enumerate(dict.fromkeys(ranges))}
    groups: list[list[ByteRange]] = []
    end = 0
    for wanted in sorted(order):
        first = groups[-1][0] if groups else None
        stop = wanted.offset + wanted.length
        if (
            first
            and (wanted.url, wanted.file_size) == (first.url, first.file_size)
            and wanted.offset <= end + MAX_GAP_BYTES
            and (stop <= end or stop - first.offset <= MAX_MERGED_BYTES)
        ):
            groups[-1].append(wanted)
            end = max(end, stop)
        else:
            groups.append([wanted])
            end = stop
    return sorted(groups, key=lambda group: min(map(order.__getitem__, group)))


def extent(group: list[ByteRange]) -> range:
    return range(group[0].offset, max(wanted.offset + wanted.length for wanted in group))
