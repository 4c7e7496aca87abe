"""Local files that appear whole or not at all, on disks and on mounts of object stores."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

_UNSUPPORTED = errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP
_ACL = "system.posix_acl_access"


@contextmanager
def atomic_write(
    path: str | os.PathLike[str],
    *,
    replace: bool = True,
    durable: bool = True,
    scratch: str | None = None,
    like: str | None = None,
) -> Iterator[BinaryIO]:
    """A file that appears as `path` when the block ends without an error. Raises `OSError`.

    Args:
        replace: If false, raise `FileExistsError` where `path` exists by then.
        durable: Whether the bytes reach the disk first, and so survive a power cut.
        scratch: The folder, on the same mount, that holds `.NAME.HEX.part` meanwhile. By default
            it is that of `path`.
        like: The file whose permissions it takes. By default it is the one that it replaces.
    """
    folder, name = os.path.split(os.path.abspath(path))
    partial = _partial_path(scratch or folder, name)
    os.makedirs(folder, exist_ok=True)
    try:
        with open(partial, "xb", buffering=2**16) as file:
            _take_permissions(file.fileno(), like or path)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if replace:
            _rename(partial, path)
        else:
            _link(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)


def has_hard_links(folder: str) -> bool:
    """Disks and file servers have them, and mounts of object stores don't."""
    first, second = _partial_path(folder, "probe"), _partial_path(folder, "probe")
    try:
        open(first, "xb").close()
        os.link(first, second)
    except FileNotFoundError:  # A purge has taken it for a killed tool's file.
        return has_hard_links(folder)
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not os.path.exists(first):
            raise
        return False
    finally:
        for path in (first, second):
            with suppress(OSError):
                os.unlink(path)
    return True


def creates_exclusively(folder: str) -> bool:
    """Whether only one of several machines can create a file in `folder`."""
    # Of the mounts without links, gcsfuse alone leaves that decision to the store.
    return has_hard_links(folder) or _mount_type(folder).endswith("gcsfuse")


def _mount_type(folder: str) -> str:
    import psutil

    path = os.path.join(os.path.realpath(folder), "")
    types = {os.path.join(one.mountpoint, ""): one.fstype for one in psutil.disk_partitions(True)}
    return types.get(max(filter(path.startswith, types), key=len, default=""), "")


def _partial_path(folder: str, name: str) -> str:
    os.makedirs(folder, exist_ok=True)
    return os.path.join(folder, f".{name[:50]}.{uuid.uuid4().hex}.part")


def _take_permissions(descriptor: int, model: str | os.PathLike[str]) -> None:
    try:
        wanted = os.stat(model)
    except (FileNotFoundError, NotADirectoryError):
        return
    given, mode = os.fstat(descriptor), stat.S_IMODE(wanted.st_mode)
    if given.st_gid != wanted.st_gid:
        try:
            os.fchown(descriptor, -1, wanted.st_gid)
        except PermissionError:  # The group's rights must not pass to ours.
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(given.st_mode) != mode:
        os.fchmod(descriptor, mode)
    with suppress(OSError, AttributeError):  # Few files have an ACL, and macOS lacks these calls.
        os.setxattr(descriptor, _ACL, os.getxattr(model, _ACL))
    if given.st_uid != wanted.st_uid:
        with suppress(PermissionError):  # Only root may give a file away.
            os.fchown(descriptor, wanted.st_uid, -1)


def _rename(partial: str, path: str | os.PathLike[str]) -> None:
    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # Mountpoint for S3 has no rename, but shows a file only once it is closed.
        with open(partial, "rb") as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target)


def _link(partial: str, path: str | os.PathLike[str]) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _create_by_copying(partial, path)


def _create_by_copying(partial: str, path: str | os.PathLike[str]) -> None:
    """For mounts of object stores, which store a file when it is closed, even by a kill.

    So an empty file is what an interrupted call left, and is written over. If its writer still
    lives, gcsfuse lets the first of the two close it.
    """
    is_abandoned = os.path.exists(path) and not os.path.getsize(path)
    try:
        with open(partial, "rb") as source, open(path, "r+b" if is_abandoned else "xb") as target:
            if os.fstat(target.fileno()).st_size:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
            shutil.copyfileobj(source, target, 2**28)  # in one call, which a kill seldom cuts
    except OSError as error:
        if error.errno != errno.ESTALE:  # which is how gcsfuse tells the loser of a race
            raise
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
