"""Which split a row is in: as its path says, its table's name, or a flag such as `is_train`."""

import functools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from shard_tools.build import cells
from shard_tools.build.roles.names import meaning, words
from shard_tools.build.selectors import is_blank, select
from wdsloader.dataset.select.held_out import SPLIT_WORD, split_called
from wdsloader.errors import SampleFault

BY_PATH = "path"  # `--split path`

_NAME = re.compile(rf"({SPLIT_WORD})[-_ ]?(.*)")
_AFTER_WORD = re.compile(r"(?:set|data|split|list)?[-_ ]?(?:[ab]|\d*)")
_BY_NUMBER = re.compile(rf"(?<![a-z])({SPLIT_WORD})[-_ ]?\d|\d[-_ ]({SPLIT_WORD})\.")
_FLAG_NAME = re.compile(
    rf"((?:is|in|for|use for|used for) ?)?({SPLIT_WORD})"
    r"(?: ?(?:set|split|data|flag|image|img|sample|example))?"
)
ANSWERS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}


@functools.lru_cache(4096)
def split_named(name: str) -> str | None:
    """`train`, `validation` or `test`, for a name such as `training`, `val2017` or `test_masks`."""
    if found := _NAME.fullmatch(name.strip().lower()):
        rest = meaning(found[2])
        if _AFTER_WORD.fullmatch(found[2]) or rest.picture is not None or rest.text:
            return split_called(found[1])
    return None


def splits_in(path: str, *, by_file_name: bool = False) -> list[str]:
    """What the folders on the way say, and then the words in the name of a table or an archive."""
    *parts, name = path.split("/")
    if by_file_name:
        parts += re.findall(r"[A-Za-z]+", name)
    return [split for part in parts if (split := split_named(part))]


def split_of(path: str, *, by_file_name: bool = False) -> str | None:
    splits = splits_in(path, by_file_name=by_file_name)
    return splits[-1] if splits else None


@functools.lru_cache(4096)
def split_of_folder(folder: str) -> str | None:
    return split_of(f"{folder}/")


def are_mixed(splits: Iterable[str | None]) -> bool:
    """What names no split is for training."""
    return len({split or "train" for split in splits}) > 1


def for_training(paths: Sequence[str], *, by_file_name: bool) -> tuple[list[str], set[str]]:
    """The paths without those of held-out splits, unless there are no others; and those splits."""
    parts = [path.rpartition("/") for path in paths]
    homes = {home for home, _, _ in parts}
    folders = {name for home in homes for name in home.lower().split("/")}
    of_homes = {home: split_of_folder(home) or _beside_training(home, folders) for home in homes}
    if by_file_name:
        own = [split_of(name, by_file_name=True) for _, _, name in parts]
    else:  # `test_7.png` or `7_test.png` is held out only if there is a `train_1.png`.
        has_train = any("train" in name for _, _, name in parts)
        found = [_BY_NUMBER.search(name) if has_train else None for _, _, name in parts]
        own = [one and split_called(one[1] or one[2]) for one in found]
        own = own if "train" in own else [None] * len(own)
    splits = [
        split or of_homes[home] or "train" for split, (home, _, _) in zip(own, parts, strict=True)
    ]
    kept = [path for path, split in zip(paths, splits, strict=True) if split == "train"]
    return (kept, set(splits) - {"train"}) if kept else (list(paths), set())


def _beside_training(home: str, folders: Container[str]) -> str | None:
    """What `DIV2K_valid_HR` says if `folders`, which are in lower case, have `div2k_train_hr`."""
    for folder in home.lower().split("/"):
        for word in re.finditer("[a-z]+", folder):
            twin = f"{folder[: word.start()]}train{folder[word.end() :]}"
            if twin in folders and (split := split_called(word[0])):
                return split
    return None


@functools.lru_cache(256)
def flagged_split(selector: str) -> str | None:
    """The split that a flag of this name marks. A bare `eval` is likelier a verdict."""
    found = _FLAG_NAME.fullmatch(" ".join(words(re.split(r"[:.]", selector)[-1])))
    if not found or (not found[1] and found[2].startswith(("eval", "dev"))):
        return None
    return split_called(found[2])


def split_by_flags(values: Mapping[str, Any], flags: Sequence[str]) -> str | None:
    """A row that any flag holds out is held out. A blank flag says no."""
    marked = set()
    for flag in flags:
        cell = cells.plain(select(values, flag))
        if isinstance(cell, str) and split_named(cell):  # as a column `train_split` may
            return cell
        answer = False if is_blank(cell) else ANSWERS.get(str(cell).strip().lower())
        if answer is None:
            raise SampleFault(f"the row's {flag} is neither true nor false: {cell!r:.40}")
        if answer:
            marked.add(flagged_split(flag))
    for split in ("test", "validation", "train"):
        if split in marked:
            return split
    return "test" if "train" in map(flagged_split, flags) else None
