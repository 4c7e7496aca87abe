"""Makes a new version of a data set. Tools add files, and then create that version's manifest."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from wdsloader.dataset.format.manifest import (
    MANIFEST_NAME,
    DamagedManifest,
    ForeignManifest,
    Manifest,
    read_manifest,
)
from wdsloader.dataset.format.own_folder import OWN_FOLDER
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.garbage import delete_staged_files, delete_unused_files
from wdsloader.dataset.versions.history import create_version, newest_after, publish
from wdsloader.dataset.versions.split_rule import with_rule_applied
from wdsloader.errors import DataError
from wdsloader.legacy.manifests import has_version_file
from wdsloader.legacy.upgrading import create_first_version
from wdsloader.storage import FileChanged, Storage, join, redact

T = TypeVar("T")

_ATTEMPTS = 50
_UNEXPLAINED = 3  # attempts that may miss a file, though no version has followed


class _Overtaken(DataError):
    """Another tool has created the version."""


def commit(storage: Storage, folder: str, note: str, change: Callable[[Draft], None]) -> Manifest:
    """Apply `change` to the newest version, and return the result. No change makes no version.

    If another tool commits first, `change` is called again with that tool's version as its base.
    A folder with no manifest starts empty.
    """
    return until_undisturbed(storage, folder, partial(_try_commit, storage, folder, note, change))


def until_undisturbed(storage: Storage, folder: str, step: Callable[[Manifest], T]) -> T:
    """`step(newest version)`, again if it fails because another tool has come between.

    Such a tool has made a later version, or has replaced or deleted a file that the step needed.
    """
    unexplained = 0
    for attempt in range(_ATTEMPTS):
        base = version_to_change(storage, folder)
        if base.number:
            storage.check_changeable(join(folder, OWN_FOLDER))
        try:
            return step(base)
        except DataError as error:
            newest = newest_after(storage, folder, base)
            if newest is base and not isinstance(error, _Overtaken):
                unexplained += 1
                if not isinstance(error, FileChanged) or unexplained > _UNEXPLAINED:
                    raise
        _forget_tars(storage, folder, base)
        if newest.purges != base.purges:  # What the step has written may hold a purged sample.
            delete_staged_files(storage, folder, newest)
            delete_unused_files(storage, folder, newest)
        time.sleep(random.uniform(0, min(1, 0.02 * attempt)))
    raise DataError(f"{redact(folder)}: other tools keep changing it, so nothing was changed")


def _forget_tars(storage: Storage, folder: str, manifest: Manifest) -> None:
    for record in manifest.shards:
        storage.forget(join(folder, record.path))


def _try_commit(
    storage: Storage, folder: str, note: str, change: Callable[[Draft], None], base: Manifest
) -> Manifest:
    draft = Draft(storage, folder, base)
    change(draft)
    manifest = draft.finish()
    if manifest is None:
        return base
    if draft.follows_split_rule:
        manifest = with_rule_applied(storage, folder, base, manifest)
    manifest.number, manifest.note = base.number + 1, note
    if not create_version(storage, folder, manifest):
        raise _Overtaken
    return manifest


def version_to_change(storage: Storage, folder: str, *, mend: bool = False) -> Manifest:
    """The newest version, of which `manifest.json` is then a copy. Empty if there is no set yet.

    `mend` drops a `manifest.json` that is of no use, for `index` to write a new one.
    """
    stated = _read_stated(storage, folder, mend)
    known = Manifest()
    if stated and has_version_file(stated.format):
        known = stated
    newest = newest_after(storage, folder, known)
    if newest is not known:
        publish(storage, folder, newest)
    elif stated and stated is not known:
        create_first_version(storage, folder, stated, mend=mend)
        return version_to_change(storage, folder)
    return newest


def _read_stated(storage: Storage, folder: str, mend: bool) -> Manifest | None:
    url = join(folder, MANIFEST_NAME)
    try:
        return read_manifest(storage, url)
    except ForeignManifest:
        raise DataError(
            f"{redact(url)}: another program wrote this file. Rename it, and index again."
        ) from None
    except DamagedManifest:
        if not mend:
            raise
        storage.delete_file(url)
        return None
