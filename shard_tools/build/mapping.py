"""Which column, or subfolder, is the source, the target, the prompt and so on."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shard_tools.build import presets as layouts
from shard_tools.build.draft import Choices
from shard_tools.build.inputs.expressions import columns_in
from shard_tools.build.presets import LAYOUTS, NAMES, KnownLayout
from shard_tools.tables.formats import plain_name
from wdsloader import DataError
from wdsloader.media.members import PICTURE_EXTENSIONS

FILE_EXTENSIONS = PICTURE_EXTENSIONS | {"npy", "safetensors"}
MEMBER_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}(\.(txt|json))?")

_REFERENCE = re.compile(
    r"(?:ref|reference)(?:_?(?:img|image|path|video))?s?_?(\d*)|control_path_0*([1-9]\d*)"
)
_ROLES = (*NAMES, "start", "end")


class Roles(NamedTuple):
    """The column, selector or template in each role. `fields` maps further members to theirs."""

    single: dict[str, str]
    references: list[str]
    fields: dict[str, str]
    others: list[str]
    selected: frozenset[str] = frozenset()  # the other columns that a selector or a template reads
    layout: KnownLayout | None = None

    def describe(self) -> dict[str, str]:
        references = {"references": ", ".join(self.references)} if self.references else {}
        return self.single | references | self.fields

    def spare(self) -> list[str]:
        """The other columns, without those that stand in for one in a role."""
        used = {name for column in self.single.values() for name in stand_ins(column)}
        return [name for name in self.others if name not in used]


def role_name(column: str) -> str:
    """A WebDataset sample's `src.jpg` is the column `src`."""
    stem, _, extension = plain_name(column).rpartition(".")
    return stem if stem and extension in FILE_EXTENSIONS else plain_name(column)


def words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _alias(column: str) -> str:
    """`source_video_path` is `source_video`, and an imagefolder's `input_file_name` an image."""
    if found := re.fullmatch(r"(?:(.+)_)?file_names?", name := role_name(column)):
        stem = found[1] or "image"
        return stem if stem.endswith(("image", "images", "img", "video")) else f"{stem}_image"
    return re.sub(r"(image|img|video)s?_(path|file)s?$", r"\1", name)


def check_field_names(fields: Iterable[str]) -> None:
    for name in fields:
        if not MEMBER_NAME.fullmatch(name):
            raise ValueError(
                "a --field is named in lower-case letters, digits and underscores, such as depth, "
                f"caption.txt or boxes.json, not {name!r}"
            )
        if option := {"src": "--source", "tgt": "--target", "txt": "--prompt"}.get(name):
            raise ValueError(f"the member {name} is chosen with {option}, not with --field")


def header_names(choices: Choices) -> set[str]:
    """Names of which a header line has at least one."""
    if not choices.target:
        return {*NAMES["target"], "file_name"}
    return {plain_name(name) for name in (choices.target, *columns_in(choices.target))}


def assign_roles(columns: Iterable[str], choices: Choices, usual: Roles | None = None) -> Roles:
    """`usual` are the roles in the table's first rows, which no other column takes over."""
    columns = list(columns)
    by_name = {role_name(column): column for column in columns}
    by_alias = {_alias(column): column for column in columns} | by_name
    selected: set[str] = set()

    def find(name: str) -> str | None:
        if column := name if name in columns else by_name.get(role_name(name)):
            return column
        read = [by_name.get(role_name(column)) for column in columns_in(name)]
        selected.update(filter(None, read))
        return name if all(read) else None

    fields = {name: found for name, column in choices.fields.items() if (found := find(column))}
    asked = {role: name for role in _ROLES if (name := getattr(choices, role, None)) is not None}
    single = {role: found for role, name in asked.items() if name and (found := find(name))}
    # The times of a window stay columns as well.
    taken = {*fields.values(), *(single.get(role) for role in NAMES)}
    open_roles = [role for role in NAMES if role not in asked and role not in choices.fields]
    layout = next((x for x in LAYOUTS if all(name in by_alias for name in x.columns)), None)
    from_layout = {r: name for r, name in layout.roles.items() if r in open_roles} if layout else {}
    # A layout that takes a column apart knows better than that column's name.
    closed = taken | selected | {columns_in(n)[0] for n in from_layout.values() if "[" in n}
    for role in open_roles:
        names = NAMES[role]
        if usual and usual.single.get(role) and role not in from_layout:
            name = role_name(usual.single[role])
            names = (name, *stand_ins(name))
        named = [table.get(name) for table in (by_name, by_alias) for name in names]
        found = next((column for column in named if column and column not in closed), None)
        if found is None and (name := from_layout.get(role, "")):
            found = by_alias.get(name) or find(name)
        if found is not None and found not in taken:
            single[role] = found
            taken.add(found)
    numbered, others = [], []
    for column in (column for column in columns if column not in taken):
        name = role_name(column)
        if column in selected:
            others.append(column)
        elif (number := _reference_number(column)) is not None:
            numbered.append((number, column))
        elif layout and name in layout.references:
            numbered.append((0, column))
        elif MEMBER_NAME.fullmatch(name) and ("." in column or name == "json"):
            fields.setdefault(name, column)
        else:
            others.append(column)
    single = {role: single[role] for role in _ROLES if role in single}
    # A row of JSON may leave a reference out, and the later ones keep their numbers.
    own = {role_name(column) for _, column in numbered}
    absent = [c for c in usual.references if role_name(c) not in own] if usual else []
    numbered += [(_reference_number(column) or 0, column) for column in absent]
    references = [column for _, column in sorted(numbered)]
    return Roles(single, references, fields, others, frozenset(selected), layout)


def _reference_number(column: str) -> int | None:
    found = _REFERENCE.fullmatch(role_name(column)) or _REFERENCE.fullmatch(_alias(column))
    return int(found[1] or found[2] or 0) if found else None


def stand_ins(column: str) -> list[str]:
    return [n for group in layouts.STAND_INS if column in group for n in group if n != column]


def _listing(found: Iterable[str], noun: str) -> str:
    return f"The {noun}s found are: {', '.join(list(found)[:60]) or 'none'}."


def check_asked(
    roles: Roles, choices: Choices, found: Iterable[str], label: str, noun: str
) -> None:
    """Raise unless there is a target, and everything that an option names."""
    listing = _listing(found, noun)
    for role in _ROLES:
        if (name := getattr(choices, role, None)) and role not in roles.single:
            raise DataError(f"{label}: --{role} names {name!r}, which is no {noun}. {listing}")
    for member, name in choices.fields.items():
        if member not in roles.fields:
            raise DataError(f"{label}: --field names {name!r}, which is no {noun}. {listing}")
    if "target" not in roles.single:
        raise DataError(
            f"{label}: no {noun} is known as the target. {listing} "
            "Name them with --source, --target and --prompt."
        )


def check_spare(
    lacking: Iterable[str], spare: Mapping[str, str], target: str, found: Iterable[str],
    label: str, noun: str,
) -> None:  # fmt: skip
    """Raise if one of the `lacking` roles could be played by something that has no role.

    `spare` is as in a `RowDraft`. The hint never names something that would reverse the edit.
    """
    for role in lacking:
        looks = "file" if role == "source" else "prose"
        good = layouts.BEFORE_WORDS if role == "source" else layouts.INSTRUCTION_WORDS
        names = [n for n in spare if spare[n] == looks and not words(n) & layouts.UNDOING_WORDS]
        if not names:
            continue
        best = max(names, key=lambda n: _merit(words(n), good))
        start = f"{label}: no {noun} is known as the {role}"
        none = f'or give --{role} "" if there is none.'
        is_after = bool(words(best) & layouts.AFTER_WORDS)
        is_neutral = _alias(target) in (*layouts.NEUTRAL_TARGETS, "images", "videos")
        if role == "source" and not words(best) & good and (is_after or is_neutral):
            order = f" --source {target} --target {best}" if is_after and is_neutral else ""
            raise DataError(
                f"{start}, but both {target!r} and {best!r} hold pictures. {_listing(found, noun)} "
                f"Say which is which with{order or ' --source and --target'}, {none}"
            )
        # The source's own caption would ask for the edit to be undone.
        is_caption = role == "prompt" and words(best) & layouts.BEFORE_WORDS
        hint = "some have text" if is_caption else f"{best!r} could be it"
        raise DataError(
            f"{start}, but {hint}. {_listing(found, noun)} Name it with --{role}, {none}"
        )


def check_rivals(
    roles: Roles, spare: Mapping[str, str], choices: Choices, label: str, noun: str
) -> None:
    """Raise if a vague name got a role, such as `image`, for which another name speaks more."""
    for role, looks, vague, clear in (
        ("target", "file", (*layouts.NEUTRAL_TARGETS, "images", "videos"), layouts.AFTER_WORDS),
        ("prompt", "prose", ("caption", "text"), {"instruction", "instructions"}),
    ):
        if getattr(choices, role) is None and _alias(taken := roles.single.get(role, "")) in vague:
            for name, found in ((n, words(n)) for n in spare if spare[n] == looks):
                if found & clear and not found & {*layouts.UNDOING_WORDS, "id", "type", "mask"}:
                    raise DataError(
                        f"{label}: the {noun}s {taken!r} and {name!r} could both be the {role}. "
                        f"Say which with --{role}."
                    )


def _merit(name: set[str], good: frozenset[str]) -> tuple[bool, ...]:
    describes_a_side = name & (layouts.BEFORE_WORDS | layouts.AFTER_WORDS) - good
    return "url" not in name, bool(name & good), not describes_a_side
