"""Python's dicts, or a Hugging Face data set, as a stream that is read once."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shard_tools.build.choices import Choices
from shard_tools.build.mapping import RowMapping, single_edits
from shard_tools.build.roles.assignment import Assignment
from shard_tools.build.roles.chooser import choose_roles
from shard_tools.build.roles.guessing import check_lone_picture
from shard_tools.build.roles.profile import Profile
from shard_tools.build.row_draft import RowDraft
from shard_tools.tables.formats import Row, batch_rows

Dicts = Iterable[Mapping[str, Any]]

_KEPT_ROWS = 8


class DictReader:
    """No row can be looked at twice, so the mapping is chosen again when one has new names.

    `first` has the first rows, and those with new names, on which to try advice.
    """

    def __init__(self, samples: Dicts, choices: Choices) -> None:
        self._samples, self._choices = samples, choices
        self.mapping = RowMapping({})
        self.chosen: Assignment | None = None
        self.first: list[Mapping[str, Any]] = []

    def drafts(self) -> Iterator[RowDraft]:
        profile = Profile()
        for row in _rows(self._samples):
            are_new = [profile.add(values) for values in single_edits([row])]
            if any(are_new) or (are_new and len(self.first) < _KEPT_ROWS):
                self.first[2 * _KEPT_ROWS :] = [dict(row.values)]
                self._choose(profile)
            yield from self.mapping.drafts([row])

    def _choose(self, profile: Profile) -> None:
        self.chosen = choose_roles(profile.columns(), self._choices)
        self.mapping = self.chosen.mapping("the samples")
        check_lone_picture(self.chosen, "the samples")


def _rows(samples: Any) -> Iterator[Row]:
    if hasattr(samples, "with_format") and getattr(samples, "format", {}).get("type") != "custom":
        # A Hugging Face data set would decode its pictures, and they would be stored as PNG.
        yield from batch_rows(samples.with_format("arrow").iter(16), "the data set")
        return
    for number, sample in enumerate(samples):
        if isinstance(sample, Mapping) and all(isinstance(name, str) for name in sample):
            # WebDataset adds `__url__` and the like.
            values = {k: v for k, v in sample.items() if k == "__key__" or not k.startswith("__")}
            yield Row(f"sample {number}", values)
        else:
            yield Row(f"sample {number}", {}, f"is not a dict of names: {type(sample).__name__}")
