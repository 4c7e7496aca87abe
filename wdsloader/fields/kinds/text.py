"""The kinds that come as Python values: text, and anything from JSON or the index's columns."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field, KindName
from wdsloader.fields.kind import BatchField, Candidates, Kind, Rows
from wdsloader.fields.sample_plan import OpenSample
from wdsloader.limits import MAX_TEXT_BYTES
from wdsloader.media.text import clean_text, decode_json, decode_text


class Value(Kind):
    name: ClassVar[KindName] = "value"
    member_kinds: ClassVar[tuple[str, ...]] = ("json",)
    settings = ("null",)
    largest_member = MAX_TEXT_BYTES

    def claims(self, found: Candidates) -> bool:
        is_value = (found.has("json") or found.field.is_column) and not found.has("text")
        return is_value and found.name != "prompt"

    def decode(self, name: str, sample: OpenSample) -> Any:
        """The first of the field's columns and members that is neither null nor blank."""
        field, value = sample.field(name), None
        for found in _alternatives(name, field, sample):
            value = value if found is None else found
            if value is not None and not (isinstance(value, str) and not value.strip()):
                break
        if value is None and not field.optional:
            raise SampleFault(f"is missing: {field.member!r} has no value")
        return value


class Text(Value):
    name = "text"
    member_kinds = ("text", "json")
    takes_several = True

    def claims(self, found: Candidates) -> bool:
        return True

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        if not isinstance(field.spec.null, str | None):
            raise TypeError(f"the field {field.name} is text, so its null must be a str")

    def decode(self, name: str, sample: OpenSample) -> str | None:
        value = super().decode(name, sample)
        if isinstance(value, list) and value:
            value = _one_of(value, f"{name} entry", sample)
        elif value is None:
            return None
        if not isinstance(value, str):
            raise SampleFault(f"is not text: it holds {value!r:.80}")
        return clean_text(value)

    def blank(self, field: Field, value: Any) -> Any:
        return field.null or (value and "")

    def collate(self, field: BatchField, rows: Rows) -> dict[str, Any]:
        return {field.name: ["" if text is None else text for text in rows.values(field.name)]}


def _alternatives(name: str, field: Field, sample: OpenSample) -> Iterator[Any]:
    stored = sample.plan.columns
    columns = [stored.get(column) for column in field.columns]
    if field.member.startswith("column:"):
        yield from columns
    if members := sample.members(name):
        member = _one_of(members, name, sample)
        if member.kind == "json":
            yield _follow(decode_json(sample.data.of(member), member.suffix), field.path)
        else:
            yield decode_text(sample.data.of(member), member.suffix)
    yield from columns


def _one_of(choices: Sequence[Any], name: str, sample: OpenSample) -> Any:
    draws = sample.plan.draws
    return choices[draws.below(name, len(choices)) if draws and len(choices) > 1 else 0]


def _follow(value: Any, path: str) -> Any:
    """`a.b.0` walks objects and lists; a key that has dots of its own comes first."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for step in path.split(".") if path else ():
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
