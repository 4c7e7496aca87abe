"""The threads, descriptors and connections that one process holds until `close()`."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from wdsloader.errors import DataError
from wdsloader.storage.cache.folder import DEFAULT_BYTES, Cache
from wdsloader.storage.cache.location import cache_folder
from wdsloader.storage.cache.whole_files import WholeFiles
from wdsloader.storage.local.files import LocalFiles
from wdsloader.storage.records import Seen
from wdsloader.storage.transfer import Transfer

if TYPE_CHECKING:
    from wdsloader.storage.remote.client import Remote

CACHE_FORMAT = "data-v1"


class Session:
    """Making one acquires nothing."""

    def __init__(self, options: Mapping[str, Any], transfer: Transfer, seen: Seen) -> None:
        self.closing = threading.Event()
        bound = transfer.cache_bytes or DEFAULT_BYTES
        cache = Cache(cache_folder() / CACHE_FORMAT, bound, 2 * transfer.timeout, self.closing)
        self.files = LocalFiles(seen.stamps, transfer, self.closing)
        self.whole_files = WholeFiles(
            cache, self.files, self.remote, seen, transfer.timeout, self.closing
        )
        self._remote_parts = options, transfer, seen, cache, self.whole_files
        self._remote: Remote | None = None
        self._lock = threading.RLock()

    def remote(self) -> "Remote":
        from wdsloader.storage.remote.client import Remote

        with self._lock:
            if self._remote is None:
                if self.closing.is_set():
                    raise DataError("The read was cancelled: its storage is closed")
                self._remote = Remote(*self._remote_parts)
            return self._remote

    def close(self) -> None:
        with self._lock:
            self.closing.set()
        if self._remote:
            self._remote.close()
        self.whole_files.close(patience=2.0)
        self.files.close()
