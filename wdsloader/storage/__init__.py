"""Bytes from local files, commands and object stores, behind one interface."""

from wdsloader.storage.faults import FileChanged
from wdsloader.storage.local.atomic import atomic_write
from wdsloader.storage.records import ByteRange, FileInfo, Pending, Scatter
from wdsloader.storage.settings import Transfer, cache_folder
from wdsloader.storage.storage import Storage, can_scatter
from wdsloader.storage.urls import (
    file_name,
    is_remote,
    join,
    parent,
    redact,
    with_suffix_added,
)

__all__ = [
    "ByteRange",
    "FileChanged",
    "FileInfo",
    "Pending",
    "Scatter",
    "Storage",
    "Transfer",
    "atomic_write",
    "cache_folder",
    "can_scatter",
    "file_name",
    "is_remote",
    "join",
    "parent",
    "redact",
    "with_suffix_added",
]
