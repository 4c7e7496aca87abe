"""Changes files on a mounted file system. `Remote` has the same methods for object stores."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from wdsloader.storage import faults
from wdsloader.storage.local import atomic
from wdsloader.storage.urls import local_path


class LocalWriter:
    def put(self, source: bytes | str, url: str, replace: bool, like: str | None) -> None:
        """Write bytes, or the local file with that path."""
        model = like and local_path(like)
        with (
            _writing(url) as path,
            _opened(source) as content,
            atomic.atomic_write(path, replace=replace, like=model) as file,
        ):
            shutil.copyfileobj(content, file)

    def copy(self, source: str, url: str) -> None:
        source = local_path(source)
        with (
            _writing(url) as path,
            open(source, "rb") as content,
            atomic.atomic_write(path, scratch=os.path.dirname(source)) as file,
        ):
            shutil.copyfileobj(content, file, 2**20)
            os.stat(source)  # From here on, whoever deletes the source also finds our copy.

    def delete(self, url: str) -> None:
        with _writing(url) as path, suppress(FileNotFoundError):
            os.unlink(path)

    def creates_exclusively(self, folder: str) -> bool:
        with _writing(folder) as path:
            return atomic.creates_exclusively(path)

    def list_tree(self, folder: str) -> list[str]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise faults.unreadable(error.filename, error)

        walk = os.walk(local_path(folder), onerror=refuse)
        return sorted(os.path.join(parent, name) for parent, _, names in walk for name in names)


def remove_empty_folders(folder: str) -> None:
    for parent, _, _ in os.walk(local_path(folder), topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def _opened(source: bytes | str) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


@contextmanager
def _writing(url: str) -> Iterator[str]:
    """Gives the path. A file that is in the way stays a `FileExistsError`."""
    path = local_path(url)
    try:
        yield path
    except OSError as error:
        if isinstance(error, FileExistsError) and path in (error.filename, error.filename2):
            raise
        if isinstance(error, FileNotFoundError):
            cause = "can't be written: another tool has deleted its work file. Run it again"
            raise faults.fault(url, cause, faults.Absent) from None
        raise faults.fault(url, f"can't be written: {error.strerror}") from None
