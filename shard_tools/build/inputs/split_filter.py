"""Keeps the files of held-out splits out of an input, unless `--split` takes all."""

from collections.abc import Sequence

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.splits import BY_PATH, are_mixed, for_training, split_of
from wdsloader.storage import parent


class SplitFilter:
    """What is found in a folder is left out, with one of the `notes`. What is named is refused."""

    def __init__(self, option: str | None) -> None:
        self._option = option
        self.notes: list[str] = []

    def training(
        self, names: Sequence[str], *, by_file_name: bool = False, say: bool = True
    ) -> list[str]:
        if self._option in (BY_PATH, ""):
            return list(names)
        kept, held_out = for_training(names, by_file_name=by_file_name)
        for split in sorted(held_out) if say else ():
            self.notes.append(f"the {split} split is left out; name its files to build a set of it")
        return kept

    def check_one(self, urls: list[str]) -> None:
        common = len(common_folder(urls)) if urls else 0
        splits = {url: split_of(url[common:], by_file_name=True) for url in urls}
        if self._option is None and are_mixed(splits.values()):
            training = [url for url, split in splits.items() if split in (None, "train")]
            fixes = [Fix("To take the training split", {}, training)] if training else []
            fixes.append(Fix("To take all, with a column `split`", {"split": BY_PATH}))
            names = " and ".join(sorted({split or "train" for split in splits.values()}))
            raise Unclear(f"the input mixes the splits {names}", fixes)


def common_folder(urls: list[str]) -> str:
    folder = parent(urls[0])
    while urls[1:] and folder != parent(folder):
        if all(url.startswith(f"{folder}/") for url in urls):
            break
        folder = parent(folder)
    return folder
