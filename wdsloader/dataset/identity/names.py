"""How a name in a user's list fits a stored value, or the tombstone that a purge left of it.

A name fits a value if they have a *form* in common. Tombstones store hashes of these forms, so the
forms must never change.
"""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from wdsloader.dataset.format.hashes import name_hash

# A spreadsheet drops a number's leading zeros, and pandas may add ".0".
SAVED_NUMBER = re.compile(r"0*(\d+?)(?:\.0+)?", re.ASCII)
_ABSOLUTE = re.compile(r"/|\w:/|\w+://")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}\b")
_PROSE = re.compile("prompt|caption|instruction|text|description", re.IGNORECASE)


def names_a_picture(column: str) -> bool:
    """Whether it is named like the columns in which `build` says where a picture came from."""
    return column.endswith(("_hash", "_path"))


def hash_column(column: str) -> str:
    """`source_hash` for `source_path`."""
    return f"{column.rpartition('_')[0]}_hash"


def is_prose(column: str) -> bool:
    return bool(_PROSE.search(column.rpartition("_")[2]))


def forms_of_value(column: str, value: Any) -> list[str]:
    """The exact form comes first."""
    text = _spelt(column, value)
    forms = [f"={text}"]
    if column.endswith("_path"):
        forms += [f"/{text}", *(f"~{ending}" for ending in _endings(text))]
    elif number := SAVED_NUMBER.fullmatch(text):
        forms.append(f"~{number[1]}")
    return forms


def forms_of_name(column: str, name: str) -> list[str]:
    """The exact form comes first.

    Besides, a number fits whatever its leading zeros, the end of a path fits a whole one, and an
    absolute path fits the relative one that it ends with.
    """
    text = _spelt(column, name)
    if not column.endswith("_path"):
        return forms_of_value(column, text)
    forms = [f"={text}", f"~{text}"]
    if _ABSOLUTE.match(text):
        forms += [f"/{ending}" for ending in _endings(text)]
    return forms


def form_hash(column: str, form: str) -> int:
    return name_hash(f"{column}\0{form}")


def picture_of(column: str, row: Mapping[str, Any]) -> int:
    """A hash of the picture that a row's value stands for, or 0 if it is no picture."""
    if not names_a_picture(column):
        return 0
    if digest := row.get(hash_column(column)):
        return name_hash(_spelt("_hash", digest))
    return name_hash(_spelt(column, row[column]))


def _spelt(column: str, value: Any) -> str:
    text = unicodedata.normalize("NFC", str(value).strip())  # macOS lists é as two characters.
    if column.endswith("_hash") and (digest := _SHA256.match(text)):
        return digest[0].lower()  # sha256sum writes the file's name after it.
    if column.endswith("_path"):
        return text.replace("\\", "/").removeprefix("./")
    return text


def _endings(path: str) -> list[str]:
    return [path[slash.end() :] for slash in re.finditer("/", path)]
