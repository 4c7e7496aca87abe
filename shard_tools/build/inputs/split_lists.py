"""Lists such as `val.txt` or `tri_testlist.txt`, which say what a folder's other rows are for."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shard_tools.build.files.unpacking import endings, tidy
from shard_tools.build.inputs.folder.side_tables import may_name
from shard_tools.build.inputs.tables import InputTable
from shard_tools.build.roles.names import without_extension
from shard_tools.build.row_draft import FileName, RowDraft
from shard_tools.build.selectors import is_blank
from shard_tools.tables.formats import names_a_picture


class SplitLists:
    """An entry is a sample's key, or the end of the path of one of its files or their folders.

    A bare list for training also says what is not. `used` has the lists that named a sample.
    """

    def __init__(self, lists: Mapping[str, InputTable], files: Collection[str]) -> None:
        self._lists, self._listed_in = lists, dict[str, str]()  # by entry
        self._bare: set[str] = set()
        self.used: set[str] = set()
        # What two lists name is for training.
        for name, table in sorted(lists.items(), key=lambda pair: pair[1].split == "train"):
            rows = [row.values for row in table.rows() if not row.fault]
            if table.split == "train" and all(len(row) == 1 or "column1" in row for row in rows):
                self._bare.add(name)
            for entry in (tidy(entry) for values in rows for entry in _entries(values)):
                if entry.startswith("/") or entry[1:2] == ":":  # of another machine
                    entry = next((own for own in endings(entry) if own in files), entry)
                self._listed_in[_spelt(without_extension(entry))] = name

    def held_out(self, drafts: Iterator[RowDraft]) -> dict[str, str]:
        """The splits of those rows, by place. If that would be all, they are the set to build."""
        splits = {draft.place: self._split_of(draft) for draft in drafts if not draft.fault}
        unlisted = "held_out" if self._bare & self.used else "train"
        told = {place: split or unlisted for place, split in splits.items()}
        held = {place: split for place, split in told.items() if split != "train"}
        return held if len(held) < len(splits) else {}

    def _split_of(self, draft: RowDraft) -> str | None:
        files = (c for name, c in draft.members.items() if not name.startswith("ref"))
        paths = [without_extension(tidy(c.text)) for c in files if isinstance(c, FileName)]
        paths += [draft.key] if draft.key else []
        while paths:  # The nearest name counts.
            for entry in (_spelt(ending) for path in paths for ending in endings(path)):
                if name := self._listed_in.get(entry):
                    self.used.add(name)
                    return self._lists[name].split
            paths = [folder for path in paths if (folder := path.rpartition("/")[0])]
        return None


def _entries(values: dict[str, Any]) -> list[str]:
    cells = {name: str(cell).strip() for name, cell in values.items() if not is_blank(cell)}
    texts = list(cells.values())
    if len(values) == 1:
        words = [word for text in texts for word in text.split()]
        return [*texts, words[0]] if len(words) == 2 else texts  # A name may go on with its class.
    return [*filter(names_a_picture, texts)] or [t for name, t in cells.items() if may_name(name)]


def _spelt(name: str) -> str:
    """Spreadsheets and JSON's numbers lose the zeros of `0007`."""
    return name.lstrip("0") or "0" if name.isdecimal() else name
