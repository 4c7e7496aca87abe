"""What the tools that make a new version of a data set share."""

from collections.abc import Callable
from typing import TypeVar

from wdsloader import DataError
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.resolve.paths import folder_of, located_by, unlisted_tars
from wdsloader.dataset.shards import PathOrUrl
from wdsloader.dataset.versions.commit import commit
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import read_newest
from wdsloader.storage import Storage, redact

T = TypeVar("T")


def set_folder(storage: Storage, data: PathOrUrl) -> str:
    """The folder of a data set whose manifest lists all its tars, so that a change misses none."""
    folder = folder_of(data)
    if not storage.is_folder(folder):
        raise DataError(f"{redact(folder)}: not a folder. Give the folder of the whole data set.")
    if (manifest := read_newest(storage, folder)) is None:
        raise DataError(
            f"{redact(folder)}: it has no {MANIFEST_NAME}. Run `wdsloader index` first."
        )
    listed = located_by(redact(folder), folder, manifest)
    if unlisted := unlisted_tars(storage, listed, storage.list_folder(folder)):
        raise DataError(
            f"{redact(folder)}: its manifest lacks {unlisted[0]}. Run `wdsloader index` first."
        )
    return folder


def change(storage: Storage, folder: str, note: str, edit: Callable[[Draft], T]) -> tuple[T, int]:
    """What `edit` returned, and the version that has its changes. It is rerun after a lost race."""
    results: list[T] = []
    manifest = commit(storage, folder, note, lambda draft: results.append(edit(draft)))
    return results[-1], manifest.number
