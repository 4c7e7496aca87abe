"""Local files that appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

_NO_HARD_LINKS = errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP


@contextmanager
def atomic_write(
    path: str | os.PathLike[str],
    *,
    replace: bool = True,
    durable: bool = True,
    scratch: str | None = None,
) -> Iterator[BinaryIO]:
    """A file that appears as `path` when the block ends without an error. Raises `OSError`.

    Args:
        replace: If false, raise `FileExistsError` where `path` exists by then.
        durable: Whether the bytes reach the disk first, and so survive a power cut.
        scratch: The folder, on the same mount, that holds `.NAME.HEX.part` meanwhile. By default
            it is that of `path`.
    """
    folder, name = os.path.split(os.path.abspath(path))
    partial = os.path.join(scratch or folder, f".{name[:50]}.{uuid.uuid4().hex}.part")
    for needed in {folder, scratch or folder}:
        os.makedirs(needed, exist_ok=True)
    try:
        with open(partial, "xb", buffering=2**16) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        (os.replace if replace else _link)(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)


def _link(partial: str, path: str | os.PathLike[str]) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # Mounts of object stores have no links, but show a new file only once it is closed.
        with open(partial, "rb") as source, open(path, "xb") as target:
            shutil.copyfileobj(source, target)
