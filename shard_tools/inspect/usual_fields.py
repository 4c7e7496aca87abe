"""Finds the fields that a tool looks at when the user names none."""

from collections import Counter
from collections.abc import Iterable

from wdsloader import Field
from wdsloader.dataset.select.fields import is_present
from wdsloader.fields.field import DEFAULT_FIELDS, FieldsOption, Layout, parse_fields
from wdsloader.fields.member_matching import leading_fields, settle_kind
from wdsloader.media.members import PICTURE_KINDS


def shape_fields(layouts: Iterable[Layout], fields: FieldsOption | None = None) -> list[Field]:
    """What shapes are taken from: `fields`, else src and tgt, else the usual member."""
    layouts = list(layouts)
    present = present_fields(parse_fields(fields or DEFAULT_FIELDS), layouts)
    if not leading_fields(present) and not fields:
        for kinds in (PICTURE_KINDS, ("array",)):
            names = Counter(
                slot.suffix.rpartition(".")[0] or slot.suffix
                for layout in layouts
                for slot in layout
                if slot.kind in kinds
            )
            if names:
                usual = min(names, key=lambda name: (name == "mask", -names[name], name))
                present = present_fields({"target": Field(usual)}, layouts)
                break
    return [present[name] for name in leading_fields(present)]


def present_fields(fields: dict[str, Field], layouts: list[Layout]) -> dict[str, Field]:
    """The fields that some sample has, with their kinds settled."""
    settled = {name: settle_kind(name, field, layouts) for name, field in fields.items()}
    return {name: field for name, field in settled.items() if is_present(field, layouts)}
