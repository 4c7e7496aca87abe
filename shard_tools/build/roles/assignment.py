"""Which selector has been chosen for which role so far, and what is in doubt."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.choices import Choices
from shard_tools.build.mapping import MEMBER_NAME, ROLES, RowMapping
from shard_tools.build.roles.names import words
from shard_tools.build.roles.presets import Preset
from shard_tools.build.roles.profile import InputColumn

_SHOWN_COLUMNS = 40
_MAIN_ROLES = {
    "source": "source", "target": "target", "step": "target", "chosen": "target",
    "rejected": "source", "prompt": "prompt", "turn": "prompt",
}  # fmt: skip


class Assignment:
    """`selectors` is by role or field, and `free` has the columns that nothing reads yet.

    Once there is a doubt, the selectors are only the likeliest reading: shown, and never built.
    """

    def __init__(self, columns: Sequence[InputColumn], choices: Choices) -> None:
        self.columns, self.free, self.choices = list(columns), list(columns), choices
        self.selectors: dict[str, str] = {}
        self.preset = Preset("", (), {})
        self.conversations = choices.conversations
        self.knows_options = True
        self._doubts: list[str] = []
        self._readings: list[tuple[str, Mapping[str, str]]] = [("If this is what you mean", {})]

    def is_open(self, name: str) -> bool:
        return name not in self.selectors

    def lacks_target(self) -> bool:
        others = (name for name in self.selectors if name.startswith(("chosen", "step")))
        return self.is_open("target") and not any(others)

    def unused_name(self, name: str, number: int | None = None) -> str:
        while not self.is_open(numbered := name if number is None else f"{name}{number}"):
            number = (number or 0) + 1
        return numbered

    def assign(self, name: str, column: InputColumn) -> None:
        self.selectors[name] = column.selector
        self.use_up([column])

    def assign_one(self, name: str, candidates: Sequence[InputColumn]) -> None:
        """Unless it is taken. Several candidates are a doubt."""
        if not (candidates and self.is_open(name)):
            return
        self.assign(name, candidates[0])
        if len(candidates) > 1:
            self.doubt(f"{listed(candidates)} could each be the {name}")
            for other in candidates[1:]:
                self.offer(f"With {other.selector} as the {name}", {name: other.selector})

    def use_up(self, columns: Iterable[InputColumn]) -> None:
        """With the values inside them."""
        taken = {column.selector for column in columns}
        inside = tuple(selector + mark for selector in taken for mark in ".[")
        self.free = [
            column
            for column in self.free
            if column.selector not in taken
            and not (column.is_inner and column.selector.startswith(inside))
        ]

    def spare_pictures(self) -> list[InputColumn]:
        """Those that nothing reads. A path beside the picture itself only says whence it is."""
        best = max((column.form for column in self.columns if column.is_picture), default=0)
        return [column for column in self.free if column.is_picture and column.form >= best]

    def doubt(self, problem: str) -> None:
        self._doubts.append(problem)

    def offer(self, purpose: str, changes: Mapping[str, str]) -> None:
        """Another reading, as the selectors in which it differs."""
        self._readings.append((purpose, changes))

    def mapping(self, label: str) -> RowMapping:
        """Raises `Unclear` if anything is in doubt."""
        if self._doubts:
            fixes = [Fix(purpose, self._options(changes)) for purpose, changes in self._readings]
            raise Unclear(f"{label}: {'; '.join(self._doubts)}", fixes, self.found())
        chosen = {name: selector for name, selector in self.selectors.items() if selector}
        roles = {role: chosen[role] for role in ROLES if role in chosen}
        fields = {name: selector for name, selector in chosen.items() if name not in ROLES}
        if not fields and roles.keys().isdisjoint(("source", "target", "prompt")):
            problem = f"{label}: nothing in it is known as a picture or a prompt"
            raise Unclear(f"{problem}. Name them with --target and --prompt", [], self.found())
        preset, is_whole = self.preset, bool(self.conversations)
        return RowMapping(roles, fields, preset.turns, preset.markup, preset.label, is_whole)

    def roles(self) -> set[str]:
        """Which of source, target and prompt the columns have, or may have."""
        names = (words(name)[0] for name, selector in self.selectors.items() if selector)
        return {_MAIN_ROLES[name] for name in names if name in _MAIN_ROLES}

    def not_copied(self) -> list[str]:
        """The columns that neither a member nor the index takes."""
        left = (column for column in self.free if not column.is_inner)
        return [c.selector for c in left if c.form == 2 or c.fewest or c.looks == "nested"]

    def found(self) -> list[str]:
        return [str(column) for column in self.columns[:_SHOWN_COLUMNS]]

    def _options(self, changes: Mapping[str, str]) -> dict[str, Any]:
        moved = set(changes.values()) - {""}
        selectors = {n: own for n, own in self.selectors.items() if n in ROLES or own not in moved}
        if "target" in changes and self.choices.prompt is None:
            selectors.pop("prompt", None)  # The other target may have another caption.
        blank = {column.selector for column in self.columns if column.looks == "blank"}
        selectors = {name: own for name, own in selectors.items() if own not in blank}
        selectors.update(changes)
        options = {name: selectors.pop(name, None) for name in ROLES}
        return options | {"fields": selectors, "conversations": self.conversations}


def can_name_a_field(name: str) -> bool:
    return bool(MEMBER_NAME.fullmatch(name)) and name not in (*ROLES, "src", "tgt", "txt")


def listed(columns: Iterable[InputColumn]) -> str:
    return " and ".join(column.selector for column in columns)
