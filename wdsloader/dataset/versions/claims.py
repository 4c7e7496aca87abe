"""A tool claims the name of a tar before it writes one, with a file that names the owner.

The owner is one of the two below, or else the count of purges that the writer has seen.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from wdsloader.dataset.format.own_folder import CLAIMS
from wdsloader.legacy.manifests import is_old_claim
from wdsloader.storage import Refused, Storage, join

PART_OWNER = "precompute"  # of the claim on a part
RETIRED = "retired"  # the claim on a tar that a clean-up is about to take out of the set


def claim(storage: Storage, folder: str, path: str, owner: str) -> bool:
    """Reserve a tar's name before writing it. False if another `owner` has done so.

    Readers and `index` leave a claimed tar alone unless the manifest lists it.
    """
    return storage.create_file(claim_url(folder, path), owner.encode())


def claim_url(folder: str, path: str) -> str:
    return join(folder, f"{CLAIMS}/{hashlib.sha256(path.encode()).hexdigest()[:32]}")


def read_claims(storage: Storage, folder: str, paths: list[str]) -> dict[str, str | None]:
    """The owner of each tar's name, or None."""
    claims = storage.read_files([claim_url(folder, path) for path in paths], 2**16)
    owners = (None if data is None else data.decode(errors="replace") for data in claims)
    return dict(zip(paths, owners, strict=True))


def unclaimed(storage: Storage, folder: str, paths: list[str]) -> list[str]:
    with suppress(Refused):  # as for a version
        return [
            path for path, owner in read_claims(storage, folder, paths).items() if owner is None
        ]
    return paths


def is_void(owner: str, purges: int) -> bool:
    """Whether a purge has begun since this claim, so that its tar will never be listed."""
    if owner in (RETIRED, PART_OWNER):
        return False
    return is_old_claim(owner) or int(owner) < purges


def release_claims(storage: Storage, folder: str, paths: Iterable[str]) -> None:
    """Of tars that are gone, or a user's later tar of that name would be taken for ours."""
    for path in paths:
        storage.delete_file(claim_url(folder, path))
