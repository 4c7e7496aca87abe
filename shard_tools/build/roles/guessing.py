"""Doubts every column that is left over and could be a role, and offers the ways to read it.

Nothing here decides what is built: a guess only shapes the commands that the user chooses from.
"""

import posixpath

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.roles import presets
from shard_tools.build.roles.assignment import Assignment, can_name_a_field, listed
from shard_tools.build.roles.names import leanings, words
from shard_tools.build.roles.naming import prompt_candidates
from shard_tools.build.roles.profile import InputColumn

_WINDOW = {"start": presets.START_WORDS, "end": presets.END_WORDS}


def guess_pictures(chosen: Assignment) -> None:
    choices, spare = chosen.choices, sorted(chosen.spare_pictures(), key=_side)
    if not any(column.is_picture for column in chosen.columns):
        spare = [column for column in chosen.free if column.looks in ("path", "url")]
    guessed = False
    if spare and chosen.lacks_target() and not (choices.fields and choices.source):
        _guess(chosen, "target", last := spare.pop())
        guessed = True
        if not (last.is_picture and last.form):
            neither = {"source": chosen.selectors.get("source", ""), "target": ""}
            chosen.offer("For a set with no target", neither)
    _guess_lists(chosen)
    # A map's keys may repeat a column.
    spare = [c for c in spare if c.is_picture and c.name not in presets.KEY_NAMES]
    lacks_source = bool(spare) and chosen.is_open("source")
    if lacks_source:
        _guess(chosen, "source", spare.pop(0))
    if (guessed or lacks_source) and not (choices.source or choices.target):
        _offer_swap(chosen)
    if guessed and lacks_source:
        _offer_as_rivals(chosen)
    if lacks_source:
        chosen.offer("For a set with no source", {"source": ""})
    if spare and choices.source is None and choices.target is None:
        _guess_fields(chosen, spare)


def _side(column: InputColumn) -> tuple[int, bool]:
    """Likely sources first, and likely targets last."""
    folders = [posixpath.dirname(example) for example in column.examples[:1]]
    hints = leanings(column.name) or leanings(*folders or [""])
    return ("target" in hints) - ("source" in hints), column.looks == "video"


def _guess(chosen: Assignment, role: str, column: InputColumn) -> None:
    chosen.assign(role, column)
    chosen.doubt(f"no name says whether {column.selector} is the {role}")
    if column.meaning.picture == "ref":
        chosen.offer("If it is a reference", {role: "", "ref0": column.selector})


def _offer_swap(chosen: Assignment) -> None:
    source, target = chosen.selectors.get("source"), chosen.selectors.get("target")
    if source and target:
        swapped = {"source": target, "target": source}
        if "target" in leanings(source) - leanings(target):
            swapped, likelier = {"source": source, "target": target}, swapped
            chosen.selectors |= likelier
        chosen.offer(f"With {swapped['source']} as the source", swapped)


def _offer_as_rivals(chosen: Assignment) -> None:
    """What a verdict's values mean differs from set to set, so it stays a column."""
    verdicts = [c for c in chosen.free if presets.VERDICT_WORDS.intersection(words(c.name))]
    if verdicts:
        both = {"first": chosen.selectors["source"], "second": chosen.selectors["target"]}
        purpose = f"To keep both as fields, if {verdicts[0].selector} says which is preferred"
        chosen.offer(purpose, {"source": "", "target": "", **both})


def _guess_fields(chosen: Assignment, spare: list[InputColumn]) -> None:
    chosen.doubt(f"no name says what {listed(spare)} is for")
    names = []
    for column in spare:
        name = "ref0" if column.meaning.picture == "ref" else "_".join(words(column.meaning.core))
        names.append(chosen.unused_name(name if can_name_a_field(name) else "extra"))
        chosen.assign(names[-1], column)
    chosen.offer("To leave that out", dict.fromkeys(names, ""))


def _guess_lists(chosen: Assignment) -> None:
    """The target's column has lists. With as many texts, or one fewer, they are turns."""
    target = chosen.selectors.get("target")
    column = next((column for column in chosen.columns if column.selector == target), None)
    if not column or chosen.choices.target or "target" in chosen.preset.roles:
        return
    texts = [c.most for c in chosen.free if c.most > 1 and c.is_wordy]
    if column.most in texts or column.most - 1 in texts:
        if column.most not in texts and chosen.is_open("source"):
            chosen.selectors |= {"source": f"{target}[0]", "target": f"{target}[1:]"}
        if not chosen.conversations:
            chosen.doubt(f"{target} may be the turns of a conversation")
            chosen.conversations = True
    elif column.fewest > 1 and not chosen.conversations:
        chosen.doubt(f"{target} holds several pictures in each row")
        chosen.selectors["target"] = f"{target}[-1]"
        chosen.selectors.setdefault("source", f"{target}[:-1]")


def guess_prompt(chosen: Assignment) -> None:
    texts = [column for column in prompt_candidates(chosen) if column.is_wordy]
    if texts:
        _guess(chosen, "prompt", texts[0])
        for other in texts[1:2]:
            chosen.offer(f"With {other.selector} as the prompt", {"prompt": other.selector})
        chosen.offer("For a set with no prompt", {"prompt": ""})


def guess_window(chosen: Assignment) -> None:
    has_clips = any(column.looks == "video" for column in chosen.columns)
    given = {role: chosen.selectors[role] for role in _WINDOW if not chosen.is_open(role)}
    if not has_clips or "" in given.values():
        return

    def named(wanted: frozenset[str]) -> list[InputColumn]:
        """Those in seconds, which the options can read, come first."""
        own = (column for column in chosen.free if wanted.intersection(words(column.name)))
        return sorted(own, key=_is_in_other_units)

    found: dict[str, InputColumn] = {}
    for role, wanted in _WINDOW.items():
        for column in (c for c in named(wanted) if c.looks == "number" and role not in given):
            found.setdefault(role, column)
    selectors = {role: column.selector for role, column in found.items()}
    if len(given | selectors) < len(_WINDOW):
        spans = [c for c in named(presets.SPAN_WORDS) if c.fewest or c.looks == "nested"]
        found = dict.fromkeys(_WINDOW, spans[0]) if spans and not given else {}
        selectors = {role: f"{found[role].selector}[{n}]" for n, role in enumerate(found)}
    if not found:
        return
    names = " and ".join(dict.fromkeys(column.selector for column in found.values()))
    chosen.doubt(f"{names} may be a window to cut out of each clip")
    without = dict.fromkeys(found, "")
    chosen.selectors |= without if any(map(_is_in_other_units, found.values())) else selectors
    chosen.offer("Not to cut there", without)


def _is_in_other_units(column: InputColumn) -> bool:
    return not presets.NO_SECONDS_WORDS.isdisjoint(words(column.name))


def check_lone_picture(chosen: Assignment, label: str) -> None:
    """An edit's instruction beside one `image` is likelier about a source than a target."""
    target, prompt = (chosen.selectors.get(role, "") for role in ("target", "prompt"))
    is_assumed = chosen.choices.target is None and chosen.is_open("source")
    is_plain = any(c.selector == target and c.meaning.picture == "" for c in chosen.columns)
    is_edit = any(c.selector == prompt and c.asks_for_edits for c in chosen.columns)
    if is_assumed and is_plain and is_edit:
        fixes = [
            Fix("If it is the source", {"source": target, "target": ""}),
            Fix("If it is the target", {"target": target}),
        ]
        problem = f"{label}: {prompt} asks for an edit, so {target} may be the source"
        raise Unclear(problem, fixes, chosen.found())
