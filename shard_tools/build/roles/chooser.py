"""Chooses the mapping for a stream's columns: by the options, then a preset, then by names.

What is left over and could be a role is a doubt. The choice is then still completed, as a guess
that `suggest` shows and that is never built.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.mapping import MEMBER_NAME, ROLES, RowMapping
from shard_tools.build.roles import presets
from shard_tools.build.roles.names import RELATIVE_ROLES, leanings, words
from shard_tools.build.roles.profile import (
    InputColumn,
    asks_for_edits,
    is_just_reference,
    is_split_flag,
    is_wordy,
    may_be,
    names_splits,
    prompt_order,
    resolve_among,
    side_order,
    stands_in,
    suits,
    undoes,
)
from shard_tools.build.row_draft import Choices
from shard_tools.build.splits import BY_PATH
from shard_tools.tables.formats import plain_name

# For an option's role and selector: the selector to use, and the columns that it reads.
Resolve = Callable[[str, str], tuple[str, list[InputColumn]] | None]

_SHOWN_COLUMNS = 40
_MAIN_ROLES = {
    "source": "source", "target": "target", "step": "target", "chosen": "target",
    "rejected": "source", "prompt": "prompt", "turn": "prompt",
}  # fmt: skip
_PROMPT_RANKS = ("instruction", "prompt", "caption")


class RoleChooser:
    """`selectors` is by role or field, and `free` has the columns that nothing reads yet.

    `resolve` is for options that are no column's name. `caption_for` gives the target's caption.
    """

    def __init__(
        self,
        columns: Sequence[InputColumn],
        choices: Choices,
        resolve: Resolve | None = None,
        caption_for: Callable[[str], list[InputColumn]] = lambda _: [],
    ) -> None:
        self._columns, self._choices = list(columns), choices
        self._resolve = resolve or (lambda _, selector: resolve_among(columns, selector))
        self.free = list(columns)
        self.selectors: dict[str, str] = {}
        self.knows_options = True
        self._doubts: list[str] = []
        self._others: list[tuple[str, dict[str, str]]] = []  # further readings, as changes
        self._preset = presets.Preset("", (), {})
        self._conversations = choices.conversations
        self._take_options()
        self._take_preset()
        self._name_pictures()
        self._name_other_members()
        self._guess_pictures()
        captions = caption_for(self.selectors.get("target", ""))
        self._columns += captions
        self.free += [one for one in captions if one.selector not in self.selectors.values()]
        self._name_prompt()
        self._name_columns()
        self._doubt_window()

    def mapping(self, label: str) -> RowMapping:
        """Raises `Unclear` if anything is in doubt."""
        chosen = {name: selector for name, selector in self.selectors.items() if selector}
        fields = {name: selector for name, selector in chosen.items() if name not in ROLES}
        if not (fields or chosen.keys() & ROLES[:3] or self._doubts):
            problem = f"{label}: nothing in it is known as a picture or a prompt"
            raise Unclear(f"{problem}. Name them with --target and --prompt", [], self._found())
        if self._doubts:
            readings = [("If this is what you mean", {}), *self._others]
            fixes = [Fix(purpose, self._options(changes)) for purpose, changes in readings]
            raise Unclear(f"{label}: {'; '.join(self._doubts)}", fixes, self._found())
        roles = {role: chosen[role] for role in ROLES if role in chosen}
        whole, preset = bool(self._choices.conversations), self._preset
        return RowMapping(roles, fields, preset.turns, preset.markup, preset.label, whole)

    def check_target(self, label: str) -> None:
        """An edit's instruction beside one `image` is likelier about a source than a target."""
        target, prompt = (self.selectors.get(role, "") for role in ("target", "prompt"))
        is_assumed = self._choices.target is None and self._is_open("source")
        is_plain = any(c.selector == target and c.meaning.picture == "" for c in self._columns)
        is_edit = any(c.selector == prompt and asks_for_edits(c) for c in self._columns)
        if is_assumed and is_plain and is_edit:
            fixes = [
                Fix("If it is the source", {"source": target, "target": ""}),
                Fix("If it is the target", {"target": target}),
            ]
            problem = f"{label}: {prompt} asks for an edit, so {target} may be the source"
            raise Unclear(problem, fixes, self._found())

    def roles(self) -> set[str]:
        """Which of source, target and prompt the columns have, or may have."""
        names = (words(name)[0] for name, selector in self.selectors.items() if selector)
        return {_MAIN_ROLES[name] for name in names if name in _MAIN_ROLES}

    def has_files(self) -> bool:
        """Whether the columns name or hold pictures, those of --target if that is given."""
        if self._choices.target:
            return self._resolve("target", self._choices.target) is not None
        is_told = (
            c.form and c.looks in ("path", "array", "bytes")
            for c in self._columns
            if c.meaning.picture is not None
        )
        return any(is_told) or any(c.is_picture and c.form for c in self._columns)

    def not_copied(self) -> list[str]:
        """The columns that neither a member nor the index takes."""
        left = (column for column in self.free if not column.is_inner)
        return [c.selector for c in left if c.form == 2 or c.fewest or c.looks == "nested"]

    def _found(self) -> list[str]:
        return [str(column) for column in self._columns[:_SHOWN_COLUMNS]]

    def _options(self, changes: dict[str, Any]) -> dict[str, Any]:
        moved = set(changes.values()) - {""}
        selectors = {n: own for n, own in self.selectors.items() if n in ROLES or own not in moved}
        if "target" in changes and self._choices.prompt is None:
            selectors.pop("prompt", None)  # The other target may have another caption.
        blank = {column.selector for column in self._columns if column.looks == "blank"}
        selectors = {name: own for name, own in selectors.items() if own not in blank} | changes
        options = {name: selectors.pop(name, None) for name in ROLES}
        return options | {"fields": selectors, "conversations": self._conversations}

    def _is_open(self, name: str) -> bool:
        return name not in self.selectors

    def _assign(self, name: str, *columns: InputColumn) -> None:
        self.selectors[name] = "|".join(column.selector for column in columns)
        self._drop(columns)

    def _drop(self, columns: Iterable[InputColumn]) -> None:
        taken = {column.selector for column in columns}
        inside = tuple(selector + mark for selector in taken for mark in ".[")
        self.free = [
            column
            for column in self.free
            if column.selector not in taken
            and not (column.is_inner and column.selector.startswith(inside))
        ]

    def _take_options(self) -> None:
        asked = {role: getattr(self._choices, role) for role in ROLES} | dict(self._choices.fields)
        for name, selector in asked.items():
            if selector is None:
                continue
            if not selector or (name, selector) == ("split", BY_PATH):
                self.selectors[name] = selector
            elif found := self._resolve(name, selector):
                self.selectors[name] = found[0]
                # `--source 'before/{image}'` leaves the column free to be the target.
                is_derived = name != "target" and "{" in selector
                self._drop(c for c in found[1] if not (is_derived and _may_lead(c, found[0])))
            else:
                self.knows_options = False
                flag = f"--{name}" if name in ROLES else f"--field {name}"
                self._doubts.append(f"{flag} names {selector!r}, which is not in it")

    def _take_preset(self) -> None:
        names = {plain_name(column.name) for column in self._columns if not column.is_inner}
        for preset in (preset for preset in presets.PRESETS if names.issuperset(preset.columns)):
            wanted = {n: selector for n, selector in preset.roles.items() if self._is_open(n)}
            found = {n: resolve_among(self.free, selector) for n, selector in wanted.items()}
            fitting = {n: own for n, own in found.items() if own and suits(n, *own)}
            is_changed = any(self.selectors.get(n, s) != s for n, s in preset.roles.items())
            if len(fitting) < len(found) or (preset.label and is_changed):
                continue
            self._preset = preset
            for name, (selector, read) in fitting.items():
                self.selectors[name] = selector
                self._drop(read)
            if preset.is_doubtful and len(wanted) == len(preset.roles):
                source, target = self.selectors["source"], self.selectors["target"]
                self._doubts.append(f"{source} is the source in {preset.name}, but not in all sets")
                swapped = {"source": target, "target": source}
                self._others.append(("For the other way round", swapped))
            return

    def _named(self, role: str) -> list[InputColumn]:
        """The free columns for a picture's role. Those never filled together are joined."""
        found = [c for c in self.free if c.meaning.picture == role and may_be(role, c)]
        found = [column for column in found if not column.is_inner] or self._named_relatively(role)
        filled = [column for column in found if column.looks != "blank"] or found
        best = max(((column.is_picture, column.form) for column in filled), default=None)
        kept = [column for column in filled if (column.is_picture, column.form) == best]
        kept += [column for column in found if column not in kept and column.meaning.number]
        joined: list[InputColumn] = []
        for column in sorted(kept, key=lambda column: column.meaning.number or 0):
            if joined and stands_in(joined[-1], column):
                first = joined.pop()
                self._drop([first, column])
                both = f"{first.selector}|{column.selector}"
                column = replace(first, selector=both, filled_in=first.filled_in | column.filled_in)
                self.free.append(column)
            joined.append(column)
        return joined

    def _named_relatively(self, role: str) -> list[InputColumn]:
        pictures = [column for column in self._columns if column.is_picture and not column.is_inner]
        told = {c.meaning.picture or RELATIVE_ROLES.get(c.meaning.core) for c in pictures}
        if not self._is_open(role) or presets.OPPOSITES.get(role, "") not in told - {None}:
            return []
        free = (column for column in pictures if column in self.free)
        return [column for column in free if RELATIVE_ROLES.get(column.meaning.core) == role]

    def _assign_one(self, role: str, found: list[InputColumn]) -> None:
        if not (found and self._is_open(role)):
            return
        self._assign(role, found[0])
        if len(found) > 1:
            self._doubts.append(f"{_listed(found)} could each be the {role}")
            self._others += [
                (f"With {c.selector} as the {role}", {role: c.selector}) for c in found
            ]

    def _name_pictures(self) -> None:
        sources, references = self._named("source"), []
        is_series = len({c.meaning.core for c in sources}) == 1 and sources[-1].meaning.number
        if is_series and self.selectors.get("source") != "":
            self._assign_one("source", sources[:1])
            references = [column for column in sources if column in self.free]
        self._assign_one("source", sources)
        targets = self._named("target") if self._is_open("target") else []
        for role in ("target", "mask", "rejected", "chosen"):
            self._assign_one(role, self._named(role))
        for column in targets[:1]:
            self._doubt_lists(column)
        for column in self._named("step"):
            number = column.meaning.number
            self._assign_one("step" if number is None else f"step{number}", [column])
        if len(plain := self._named("")) == 1:
            if self._lacks_target():
                self._assign("target", *plain)
                self._doubt_lists(plain[0])
            elif self._is_open("source") and plain[0].is_picture and plain[0] in self._spare():
                self._assign("source", *plain)
        references += self._named("ref")
        # To some trainers, a lone `reference` is the source. In some sets it is the target.
        lacks_side = self._is_open("source") or self._lacks_target()
        if not (lacks_side and len(references) == 1 and is_just_reference(references[0])):
            for column in references:
                self._assign(self._unused_name("ref", 0), column)

    def _lacks_target(self) -> bool:
        others = (name for name in self.selectors if name.startswith(("chosen", "step")))
        return self._is_open("target") and not any(others)

    def _doubt_lists(self, column: InputColumn) -> None:
        """The target's column has lists. With as many texts, or one fewer, they are turns."""
        texts = [c.most for c in self.free if c.most > 1 and is_wordy(c)]
        if column.most in texts or column.most - 1 in texts:
            if column.most not in texts and self._is_open("source"):
                self.selectors["source"] = f"{column.selector}[0]"
                self.selectors["target"] = f"{column.selector}[1:]"
            if not self._conversations:
                self._doubts.append(f"{column.selector} may be the turns of a conversation")
                self._conversations = True
        elif column.fewest > 1 and not self._conversations:
            self._doubts.append(f"{column.selector} holds several pictures in each row")
            self.selectors["target"] = f"{column.selector}[-1]"
            self.selectors.setdefault("source", f"{column.selector}[:-1]")

    def _unused_name(self, name: str, number: int | None = None) -> str:
        while not self._is_open(numbered := name if number is None else f"{name}{number}"):
            number = (number or 0) + 1
        return numbered

    def _name_other_members(self) -> None:
        """Python's arrays, names like `boxes.json`, a clip's sound and the turns' texts."""
        sounds = [column for column in self.free if column.looks == "sound" and column.form]
        for column in (column for column in self.free if not column.is_inner):
            name = plain_name(column.name)
            stem = name.partition(".")[0]
            if column.meaning.text == "turn" and column.looks in ("prose", "word"):
                number = column.meaning.number
                if any(name.startswith("step") for name in self.selectors):
                    self._assign_one("turn" if number is None else f"turn{number}.txt", [column])
            elif [column] == sounds:
                self._assign_one("audio", [column])
            elif name == "json" or (
                name.endswith((".txt", ".json")) and MEMBER_NAME.fullmatch(name)
            ):
                self._assign_one(name, [column])
            elif column.form == 2 and (column.looks == "array" or stem != name) and _is_free(stem):
                self._assign_one(stem, [column])

    def _spare(self) -> list[InputColumn]:
        """Pictures that nothing reads. A path beside the picture itself only says whence it is."""
        pictures = [column for column in self._columns if column.is_picture]
        best = max((column.form for column in pictures), default=0)
        spare = [c for c in self.free if c.is_picture and c.form >= best]
        if not self._lacks_target():  # A map's keys may be the targets, or else repeat a column.
            return [column for column in spare if column.name not in presets.KEY_NAMES]
        return spare if pictures else [c for c in self.free if c.looks in ("path", "url")]

    def _guess_pictures(self) -> None:
        """Leaves the likeliest reading in `selectors`, and the others in `_others`."""
        spare = sorted(self._spare(), key=side_order)
        if spare and self._lacks_target() and not (self._choices.fields and self._choices.source):
            self._assign("target", last := spare.pop())
            is_alone = [last] == [column for column in self._columns if column.is_picture]
            if not (is_alone and last.name in presets.KEY_NAMES):
                self._doubts.append(f"no name says that {last.selector} is the target")
            self._offer_as_reference("target", last)
            if not (last.is_picture and last.form):
                neither = {"source": self.selectors.get("source", ""), "target": ""}
                self._others.append(("For a set with no target", neither))
            self._doubt_lists(last)
        spare = [column for column in spare if column.is_picture]
        if spare and self._is_open("source"):
            source, target = spare.pop(0), self.selectors.get("target", "")
            self._assign("source", source)
            self._doubts.append(f"no name says whether {source.selector} is the source")
            self._offer_as_reference("source", source)
            self._others.append(("For a set with no source", {"source": ""}))
            if target and not self._choices.target:
                swapped = {"source": target, "target": source.selector}
                if "target" in leanings(source.name) - leanings(target):
                    self.selectors |= swapped
                else:
                    self._others.insert(-1, ("For the other way round", swapped))
        if spare and self._choices.source is None and self._choices.target is None:
            self._doubts.append(f"no name says what {_listed(spare)} is for")
            names = [self._unused_name(_field_name(column)) for column in spare]
            self.selectors |= {n: column.selector for n, column in zip(names, spare, strict=True)}
            self._others.append(("To leave that out", dict.fromkeys(names, "")))

    def _offer_as_reference(self, role: str, column: InputColumn) -> None:
        if column.meaning.picture == "ref":
            self._others.append(("If it is a reference", {role: "", "ref0": column.selector}))

    def _name_prompt(self) -> None:
        if not self._is_open("prompt") or any(n.startswith("turn") for n in self.selectors):
            return
        texts = [c for c in self.free if may_be("prompt", c) and not undoes(c)]
        known = [c for c in texts if c.meaning.text in _PROMPT_RANKS and not c.is_inner]
        known = [c for c in known if c.looks != "blank"] or known
        known = [c for c in known if c.meaning.core != "edit" or c.looks in ("prose", "text")]
        known.sort(key=lambda c: (_PROMPT_RANKS.index(c.meaning.text or ""), "prompt" in c.name))
        unknown = sorted((c for c in texts if c not in known and is_wordy(c)), key=prompt_order)
        if known:
            self._assign_one("prompt", self._with_rivals(known, unknown))
        elif unknown:
            self._assign("prompt", unknown[0])
            self._doubts.append(f"no name says whether {unknown[0].selector} is the prompt")
            self._others += [
                (f"With {c.selector} as the prompt", {"prompt": c.selector}) for c in unknown[1:2]
            ]
            self._others.append(("For a set with no prompt", {"prompt": ""}))

    def _with_rivals(self, known: list[InputColumn], unknown: list[InputColumn]) -> list[Any]:
        """The best named text, and those that have as good a claim, with the likeliest first."""
        best, is_edit = known[0], bool(self.selectors.get("source"))
        others = [column for column in known[1:] if column.examples != best.examples]
        if best.is_constant:  # such as the question that was put to a captioner
            varied = [c for c in (others if is_edit else others + unknown) if not c.is_constant]
            if varied:
                self._doubts.append(f"{best.selector} is the same in every row that was looked at")
                return [best, *varied] if is_edit else [*varied, best]
        if best.meaning.text == "caption":
            instructions = [c for c in unknown if "instruction" in words(c.name)]
            return [*instructions, best, *others]
        # Beside a prompt, a caption is only a column, unless the prompts are a few templates.
        are_templates = not is_edit and 4 * len(set(best.examples)) <= len(best.examples)
        return [best, *(c for c in others if are_templates or c.meaning.text != "caption")]

    def _name_columns(self) -> None:
        for column in (column for column in self._columns if not column.is_inner):
            if plain_name(column.name) in presets.KEY_NAMES and column in self.free:
                self.selectors.setdefault("key", column.selector)
        own = [column for column in self._columns if not column.is_inner]
        splits = [*filter(names_splits, own)][:1] or [*filter(is_split_flag, own)]
        if splits and self._is_open("split"):
            self.selectors["split"] = selector = "|".join(column.selector for column in splits)
            if "valid" in words(selector):  # In other tables, it marks the sound rows.
                self._doubts.append(f"{selector} may mark the validation rows")
                self._others.append(("To train on all rows", {"split": ""}))

    def _doubt_window(self) -> None:
        has_clips = any(column.looks == "video" for column in self._columns)
        if not (has_clips and self._is_open("start") and self._is_open("end")):
            return
        numbers = {plain_name(c.name): c.selector for c in self.free if c.looks == "number"}
        for start, end in (*presets.WINDOW_NAMES, *presets.OTHER_WINDOW_NAMES):
            if start in numbers and end in numbers:
                self._doubts.append(f"{start} and {end} may be a window to cut out of each clip")
                self.selectors["start"] = ""
                if (start, end) in presets.WINDOW_NAMES:
                    self.selectors |= {"start": numbers[start], "end": numbers[end]}
                    self._others.append(("To keep whole clips", {"start": "", "end": ""}))
                return


def _may_lead(column: InputColumn, template: str) -> bool:
    return column.meaning.picture in ("", "target") and f"{{{column.selector}" in template


def _field_name(column: InputColumn) -> str:
    name = "ref0" if column.meaning.picture == "ref" else "_".join(words(column.meaning.core))
    return name if _is_free(name) else "extra"


def _is_free(name: str) -> bool:
    return bool(MEMBER_NAME.fullmatch(name)) and name not in (*ROLES, "src", "tgt", "txt")


def _listed(columns: Iterable[InputColumn]) -> str:
    return " and ".join(column.selector for column in columns)
