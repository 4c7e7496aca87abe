"""What every input is turned into: a stream of rows, and the mapping that makes samples of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shard_tools.build.mapping import RowMapping
from shard_tools.build.roles.assignment import Assignment
from shard_tools.build.row_draft import Piece, RowDraft
from shard_tools.tables.formats import Row


@dataclass
class Stream:
    """`rows` can be called again. The paths in them start from the folder `base` of `root`.

    Rows that carry their pictures have `pieces`, so that each worker reads its own.
    """

    label: str
    mapping: RowMapping
    rows: Callable[[], Iterable[Row]]
    root: str
    base: str = ""
    from_text: bool = False  # Its numbers are told by their looks.
    pieces: Callable[[], Iterator[Piece]] | None = None
    urls: Sequence[str] = ()  # of its tables
    chosen: Assignment | None = None  # a table's roles
    listed: Mapping[str, str] = field(default_factory=dict)  # held-out splits, by place
    skips_listed: bool = True

    def drafts(self) -> Iterator[RowDraft]:
        for draft in self.mapping.drafts(self.rows()):
            if not (split := self.listed.get(draft.place)):
                yield draft
            elif not self.skips_listed:
                yield draft._replace(columns={**draft.columns, "split": split})
