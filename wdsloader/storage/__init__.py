"""Bytes from local files, commands and object stores, behind one interface."""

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
