"""What the good rows had in them, which settles the index's columns and shows idle options."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from shard_tools.build.check.probing import Checked
from shard_tools.build.row_draft import RowDraft
from shard_tools.tables.column_kinds import ColumnType, column_types, kind_of


@dataclass
class RowTally:
    """`kinds` are those of each column's values. `counts` is of members, by name and by kind."""

    kinds: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    identity: set[str] = field(default_factory=set)  # the `_path` and `_hash` columns
    counts: Counter[str] = field(default_factory=Counter)
    decimal: str | None = None  # as in `column_types`

    def add(
        self,
        draft: RowDraft,
        members: list[Checked],
        columns: Mapping[str, Any],
        identity: Iterable[str],
        from_text: bool,
    ) -> None:
        for name, value in columns.items():
            kinds = self.kinds[name]
            if "text" not in kinds:  # Then it is text, whatever else it has.
                kinds.add(kind_of(value, from_text and name != "original_key"))
        self.identity.update(identity)
        counts = self.counts
        for name, member in zip(draft.members, members, strict=True):
            counts[f"member {name}"] += 1
            counts[member.kind] += 1
        counts["empty prompts"] += draft.members.get("txt") == b""
        counts["several members"] += len(members) > 1

    def update(self, other: Self) -> None:
        for name, found in other.kinds.items():
            self.kinds[name] |= found
        self.identity |= other.identity
        self.counts.update(other.counts)

    def to_json(self) -> list[Any]:
        kinds = {name: sorted(found) for name, found in self.kinds.items()}
        return [kinds, sorted(self.identity), self.counts]

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        kinds, identity, counts = stored
        return cls({n: set(found) for n, found in kinds.items()}, set(identity), Counter(counts))

    def columns(self) -> dict[str, ColumnType]:
        """The input's own columns."""
        return column_types(self.kinds, self.decimal)
