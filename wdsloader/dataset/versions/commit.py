"""Makes a new version of a data set. Tools add files, and then create that version's manifest."""

import random
import time
from collections.abc import Callable
from dataclasses import replace

from wdsloader.dataset.format.index import NewerFormat
from wdsloader.dataset.format.manifest import (
    MANIFEST_NAME,
    DamagedManifest,
    ForeignManifest,
    Manifest,
    read_manifest,
)
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import newest_after, publish, version_url
from wdsloader.errors import DataError
from wdsloader.storage import Storage, join, redact

_ATTEMPTS = 50


def commit(storage: Storage, folder: str, note: str, change: Callable[[Draft], None]) -> Manifest:
    """Apply `change` to the newest version, and return the result. No change makes no version.

    If another tool commits first, `change` is called again with that tool's version as its base.
    A folder with no manifest starts empty.
    """
    for attempt in range(_ATTEMPTS):
        base = upgraded(storage, folder)
        if base.number:
            storage.check_changeable(join(folder, "_wdsloader"))
        draft = Draft(storage, folder, base)
        change(draft)
        manifest = draft.finish()
        if manifest is None:
            return base
        manifest.number, manifest.note = base.number + 1, note
        if create_version(storage, folder, manifest):
            return manifest
        time.sleep(random.uniform(0, min(1, 0.02 * attempt)))
    raise DataError(f"{redact(folder)}: other tools keep changing it, so nothing was changed")


def create_version(storage: Storage, folder: str, manifest: Manifest) -> bool:
    created = storage.create_file(version_url(folder, manifest.number), manifest.to_bytes())
    if created:
        publish(storage, folder, manifest)
    return created


def upgraded(storage: Storage, folder: str, *, mend: bool = False) -> Manifest:
    """The newest version, or an empty manifest. A set that has no versions yet gets its first.

    `mend` drops a `manifest.json` that is damaged, or that has no versions and is stale.
    """
    url = join(folder, MANIFEST_NAME)
    try:
        stated = read_manifest(storage, url)
    except ForeignManifest:
        raise DataError(
            f"{redact(url)}: another program wrote this file. Rename it, and index again."
        ) from None
    except DamagedManifest:
        if not mend:
            raise
        storage.delete_file(url)
        stated = None
    known = stated if stated and stated.format > 1 else Manifest()
    newest = newest_after(storage, folder, known)
    if newest is not known:
        publish(storage, folder, newest)
    elif stated and stated.format == 1:
        try:
            draft = Draft(storage, folder, stated)
        except DataError as error:
            if isinstance(error, NewerFormat) or not mend:
                raise
            storage.delete_file(url)
            return Manifest()
        draft.upgrade()
        if manifest := draft.finish():  # It stays version 1, so jobs and states notice nothing.
            create_version(storage, folder, replace(manifest, note="upgrade"))
        return upgraded(storage, folder)
    return newest
