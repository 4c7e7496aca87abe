"""The options that workers need to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choices:
    """The options that decide what is made of each row. An empty selector means "there is none"."""

    source: str | None = None
    target: str | None = None
    prompt: str | None = None
    key: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    max_side: int | None = None
    decode: bool = False
    varedit: bool = False
    rename: Mapping[str, str] | None = None
    start: str | None = None
    end: str | None = None
    fps: float | None = None
    where: list[Any] | None = None
    split: str | None = None
    decimal: str | None = None
    conversations: bool | None = None

    def choosing(self, name: str, selector: str) -> dict[str, Any]:
        """The option that gives a role or a field this selector."""
        if name in ("source", "target", "prompt"):
            return {name: selector}
        return {"fields": {**self.fields, name: selector}}

    @property
    def decodes(self) -> bool:
        return bool(self.decode or self.max_side or self.start or self.end or self.fps)
