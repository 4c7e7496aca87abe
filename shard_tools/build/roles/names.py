"""What a name says: which role a column has, which kind a file is, which split a path is in."""

import functools
import re
from typing import NamedTuple

from shard_tools.build.roles.presets import (
    FILLER_WORDS,
    HINT_NAMES,
    MEDIUM_WORDS,
    PICTURE_NAMES,
    RELATIVE_NAMES,
    TEXT_NAMES,
)
from wdsloader.media.members import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

FRAMES = "frames"  # the extension by which a folder of frames is listed as one clip
TABLE_EXTENSIONS = ("parquet", "arrow", "jsonl", "ndjson", "csv", "tsv", "json")
SPREADSHEET_EXTENSIONS = ("xlsx", "xls", "ods")  # tables that are not read
PICTURES = ("image", "video")
FILE_KINDS = {
    **dict.fromkeys(IMAGE_EXTENSIONS, "image"),
    **dict.fromkeys((*VIDEO_EXTENSIONS, FRAMES), "video"),
    **dict.fromkeys(("npy", "npz", "safetensors"), "array"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aiff"), "sound"),
    **dict.fromkeys(("txt", "caption"), "text"),
    "json": "json",
}

_PICTURE_ROLES = {name: role for role, names in PICTURE_NAMES.items() for name in names}
RELATIVE_ROLES = {name: role for role, names in RELATIVE_NAMES.items() for name in names}
_HINTS = RELATIVE_ROLES | {name: role for role, names in HINT_NAMES.items() for name in names}
_TEXT_ROLES = {name: role for role, names in TEXT_NAMES.items() for name in names}
_KNOWN_WORDS = {*FILLER_WORDS, *_PICTURE_ROLES, *_TEXT_ROLES}


class Meaning(NamedTuple):
    """The role of a picture of this name, and of a text. `picture` is "" for a name like `image`,
    which says that it is a picture but not which. `core` is the name without its filler words."""

    picture: str | None
    text: str | None
    core: str
    number: int | None


def words(name: str) -> list[str]:
    """`sourceImages_2` as source, image and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    found = re.findall(r"mp4|[^\W\d_]+|\d+", spaced)
    return [
        word[:-1] if word.endswith("s") and word[:-1] in _KNOWN_WORDS else word for word in found
    ]


@functools.lru_cache(4096)
def meaning(name: str) -> Meaning:
    own = words(name)
    number = next((int(word) for word in own if word.isdecimal()), None)
    told = [word for word in own if word not in FILLER_WORDS and not word.isdecimal()]
    if len(told) > 1 and file_kind(name):  # the extension of `src.npy`
        told.pop()
    core = " ".join(told)
    if not core and not MEDIUM_WORDS.isdisjoint(own):
        return Meaning("", None, core, number)
    picture = "mask" if told[-1:] == ["mask"] else _PICTURE_ROLES.get(core)
    return Meaning(picture, _TEXT_ROLES.get(core), core, number)


def sides(name: str) -> set[str]:
    """The roles that any word of a longer name hints at, such as `source` for `my_inputs/v2`."""
    hints = (word for word in words(name) if word not in ("in", "out", "edit", "org"))
    return {_PICTURE_ROLES[word] for word in hints if word in _PICTURE_ROLES}


@functools.lru_cache(4096)
def leanings(name: str) -> set[str]:
    """As `sides`, with the weaker hints such as that of `hazy_2`. They assign no role."""
    return sides(name) | {_HINTS[word] for word in words(name) if word in _HINTS}


def extension_of(path: str) -> str:
    if "://" in path:
        path = path.partition("?")[0]
    start, dot, extension = path.rpartition(".")
    if not dot or "/" in extension or start[-1:] in ("", "/"):
        return ""
    return extension.lower()


def without_extension(path: str) -> str:
    return path.rpartition(".")[0] if extension_of(path) in FILE_KINDS else path


def bare_stem(path: str) -> str:
    """`a` for `captions/a.png.txt`."""
    return without_extension(without_extension(path.rpartition("/")[2]))


def file_kind(path: str) -> str | None:
    return FILE_KINDS.get(extension_of(path))
