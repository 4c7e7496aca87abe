"""A small dict that a process shares with the processes that it starts."""

import fcntl
import os
import pickle
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

_IN_MEMORY = "/dev/shm"  # where locks work, which they may not on a cluster's TMPDIR


class SharedFile:
    """Lies in a file with no name, which goes with the last process that has it open.

    Forked and spawned children share it. `copy.deepcopy` and `pickle` give an independent one.
    """

    def __init__(self, contents: bytes = b"") -> None:
        folder = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(contents)
            self._own(os.dup(file.fileno()), uuid.uuid4().hex)

    def _own(self, fd: int, name: str) -> None:
        self._fd, self.name = fd, name
        weakref.finalize(self, os.close, fd).atexit = False

    @contextmanager
    def editing(self) -> Iterator[dict[Any, Any]]:
        """The dict, which no other process reads or changes until the block ends."""
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            before = self._read()
            contents = pickle.loads(before) if before else {}
            yield contents
            if (after := pickle.dumps(contents)) != before:
                os.pwrite(self._fd, after, 0)
                os.ftruncate(self._fd, len(after))
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _read(self) -> bytes:
        return os.pread(self._fd, os.fstat(self._fd).st_size, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.editing() as contents:
            return SharedFile, (pickle.dumps(contents),)


def _inherit(handle: Any, name: str) -> SharedFile:
    shared = SharedFile.__new__(SharedFile)
    shared._own(handle.detach(), name)
    return shared


ForkingPickler.register(SharedFile, lambda shared: (_inherit, (DupFd(shared._fd), shared.name)))
