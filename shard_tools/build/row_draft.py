"""What the mapping makes of a row: its members by name, of which no file is opened yet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class FilePart(NamedTuple):
    """Bytes that lie in a local file."""

    path: str
    offset: int
    length: int


class FileName(NamedTuple):
    """A path as the input gives it, which is not yet trusted.

    If it had to be searched for, `copies` has every place where it was found: a path from the
    root, or the bytes of an archive's member. A folder of frames has `frames` in their place.
    """

    text: str
    copies: tuple[str | FilePart, ...] = ()
    frames: tuple["FileName", ...] = ()

    @property
    def places(self) -> tuple[str | FilePart, ...]:
        return self.copies or (self.text,)


Content = bytes | FileName | FilePart
Window = tuple[float, float]  # seconds


class RowDraft(NamedTuple):
    """One sample to be. A member named like `src.*` gets the extension of its content.

    `paths` has the original names of the members that are not given by a `FileName`. A row with a
    `fault` is rejected.
    """

    place: str
    key: str | None = None
    members: Mapping[str, Content] = {}
    columns: Mapping[str, Any] = {}
    fault: str | None = None
    paths: Mapping[str, str] = {}
    window: Window | None = None


# The fault of a preference pair with no winner. It is left out, and is not counted as lost.
TIE = "neither picture is preferred"


class Piece(Protocol):
    """One task's share of the input. Its `repr` says all that its drafts depend on."""

    def drafts(self) -> Iterator[RowDraft]: ...


@dataclass
class Drafts:
    """A piece that has been read already."""

    items: list[RowDraft]

    def drafts(self) -> Iterator[RowDraft]:
        return iter(self.items)
