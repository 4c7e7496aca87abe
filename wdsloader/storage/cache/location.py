"""Where the disk cache lies."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder named by `WDSLOADER_CACHE`, else the platform's. Its subfolders are private."""
    chosen = os.environ.get("WDSLOADER_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("wdsloader")


def make_private(folder: str | os.PathLike[str]) -> None:
    """Make a folder that only its owner can enter, since it will hold copies of private data."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.stat(folder).st_mode & 0o077:
        os.chmod(folder, 0o700)
