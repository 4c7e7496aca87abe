"""Bytes from local files, commands and object stores, behind one interface.

storage    `Storage`, that interface, with the `records` that it takes and gives
session    what one process has open for it
local/     files on disks and mounts
remote/    HTTP, S3, GCS, the Hub and other fsspec protocols
cache/     the disk cache, also for `streams`: commands and compressed files
filling    `reads` straight into a batch's memory, with neighbours joined by `merging`
transfer   `wl.Transfer`, whose `retries` hold for mounts and servers alike
urls       paths and URLs as strings
faults     the wording of errors
"""

from wdsloader.storage.cache.location import cache_folder, make_private
from wdsloader.storage.faults import Absent, FileChanged, Refused
from wdsloader.storage.local.atomic import atomic_write
from wdsloader.storage.records import ByteRange, FileInfo, Pending
from wdsloader.storage.storage import Storage
from wdsloader.storage.transfer import Transfer
from wdsloader.storage.urls import file_name, is_remote, join, parent, redact, with_suffix_added

__all__ = [
    "Absent",
    "ByteRange",
    "FileChanged",
    "FileInfo",
    "Pending",
    "Refused",
    "Storage",
    "Transfer",
    "atomic_write",
    "cache_folder",
    "file_name",
    "is_remote",
    "join",
    "make_private",
    "parent",
    "redact",
    "with_suffix_added",
]
