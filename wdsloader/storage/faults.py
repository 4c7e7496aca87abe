"""The wording of storage errors, the same on every back end."""

from wdsloader.errors import DataError
from wdsloader.storage.records import ByteRange
from wdsloader.storage.urls import redact


class FileChanged(DataError):
    """A file is gone, or is not the one that was indexed or first seen."""


class Absent(FileChanged):
    """There is no such file."""


class Refused(DataError):
    """The server answers, but won't give the file. Many say so of a file that does not exist."""


def fault(url: str, predicate: str, kind: type[DataError] = DataError) -> DataError:
    return kind(f"{redact(url)} {predicate}")


def missing(url: str) -> DataError:
    return fault(url, "does not exist", Absent)


def unreadable(url: str, error: OSError) -> DataError:
    if isinstance(error, FileNotFoundError):
        return missing(url)
    return fault(url, f"can't be read: {error.strerror}")


def closed(url: str) -> DataError:
    return fault(url, "was not read: the read was cancelled")


def replaced(url: str) -> DataError:
    return fault(url, "has changed during the run: index it again, then restart", FileChanged)


def too_large(url: str, limit: int) -> DataError:
    return fault(url, f"is larger than the limit of {limit:,} bytes")


def ends_early(wanted: ByteRange) -> DataError:
    return fault(
        wanted.url,
        f"is truncated: it ends before byte {wanted.offset + wanted.length:,}",
        FileChanged,
    )


def check_size(url: str, size: int, expected: int) -> None:
    if size != expected:
        state = "is truncated, or has changed" if size < expected else "has changed"
        raise fault(
            url,
            f"{state} since it was indexed: it has {size:,} bytes, not {expected:,}. "
            "Restore it, or run `wdsloader index` again",
            FileChanged,
        )
