"""Stores a set of format 1 or 2 in today's, when a tool changes it."""

from dataclasses import replace

from wdsloader.dataset.format.index import FORMAT, NewerFormat
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import create_version
from wdsloader.errors import DataError
from wdsloader.storage import Storage, join


def upgrade(draft: Draft) -> None:
    """Give the set all of today's tables. It gets a version, even if nothing else changes."""
    if draft.base.manifest.format < FORMAT:
        draft.wants_version = True
    draft.add_key_hashes()


def create_first_version(storage: Storage, folder: str, stated: Manifest, *, mend: bool) -> None:
    """From a `manifest.json` of format 1. It stays version 1, so jobs and states notice nothing.

    With `mend`, one that no longer fits its tars is deleted instead.
    """
    try:
        draft = Draft(storage, folder, stated)
    except DataError as error:
        if isinstance(error, NewerFormat) or not mend:
            raise
        storage.delete_file(join(folder, MANIFEST_NAME))
        return
    upgrade(draft)
    if manifest := draft.finish():
        create_version(storage, folder, replace(manifest, note="upgrade"))
