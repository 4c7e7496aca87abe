"""All that `build` assumes: the roles that the options give, then a preset, then plain names."""

from collections.abc import Callable
from dataclasses import replace

from shard_tools.build.mapping import MEMBER_NAME, ROLES
from shard_tools.build.roles import presets
from shard_tools.build.roles.assignment import Assignment, can_name_a_field
from shard_tools.build.roles.names import RELATIVE_ROLES, sides, words
from shard_tools.build.roles.profile import InputColumn, resolve_among
from shard_tools.build.splits import ANSWERS, BY_PATH, flagged_split, split_named
from shard_tools.tables.formats import plain_name

# For an option's role and selector: the selector to use, and the columns that it reads.
Resolve = Callable[[str, str], tuple[str, list[InputColumn]] | None]

_PROMPT_RANKS = ("instruction", "prompt", "caption")


def take_options(chosen: Assignment, resolve: Resolve) -> None:
    asked = {role: getattr(chosen.choices, role) for role in ROLES} | dict(chosen.choices.fields)
    for name, selector in asked.items():
        if selector is None:
            continue
        if not selector or (name, selector) == ("split", BY_PATH):
            chosen.selectors[name] = selector
        elif found := resolve(name, selector):
            chosen.selectors[name], read = found
            chosen.use_up(column for column in read if not _only_lends(column, name, found[0]))
        else:
            chosen.knows_options = False
            flag = f"--{name}" if name in ROLES else f"--field {name}"
            chosen.doubt(f"{flag} names {selector!r}, which is not in it")


def _only_lends(column: InputColumn, role: str, selector: str) -> bool:
    """`--source 'before/{image}'` borrows that column's names, and leaves it its own side."""
    side = "target" if column.meaning.picture == "" else column.meaning.picture
    return side in ("source", "target") and side != role and f"{{{column.selector}" in selector


def take_preset(chosen: Assignment) -> None:
    entries = {plain_name(c.name): c.most for c in chosen.columns if not c.is_inner}
    for preset in presets.PRESETS:
        if not entries.keys() >= set(preset.columns):
            continue
        if any(entries[name] not in counts for name, counts in preset.entries.items()):
            continue
        wanted = {name: selector for name, selector in preset.roles.items() if chosen.is_open(name)}
        found = {name: resolve_among(chosen.free, selector) for name, selector in wanted.items()}
        fitting = {name: own for name, own in found.items() if own and _suits(name, *own)}
        is_changed = any(chosen.selectors.get(n, own) != own for n, own in preset.roles.items())
        if len(fitting) < len(found) or (preset.label and is_changed):
            continue
        chosen.preset = preset
        for name, (selector, read) in fitting.items():
            chosen.selectors[name] = selector
            chosen.use_up(read)
        if preset.otherwise and preset.otherwise.keys() <= wanted.keys():
            role = next(iter(preset.otherwise))
            chosen.doubt(f"{wanted[role]} is the {role} in {preset.name}, but not in all sets")
            chosen.offer(f"With {preset.otherwise[role]} as the {role}", preset.otherwise)
        return


def _suits(role: str, selector: str, read: list[InputColumn]) -> bool:
    return selector != read[0].selector or read[0].may_be(role)


def name_pictures(chosen: Assignment) -> None:
    sources, references = _named(chosen, "source"), []
    given = chosen.selectors.get("source")
    if given != "" and _is_series(sources, taken=bool(given)):
        chosen.assign_one("source", sources[:1])
        references = [column for column in sources if column in chosen.free]
    chosen.assign_one("source", sources)
    for role in ("target", "mask", "rejected", "chosen"):
        chosen.assign_one(role, _named(chosen, role))
    for column in _named(chosen, "step"):
        number = column.meaning.number
        chosen.assign_one("step" if number is None else f"step{number}", [column])
    _name_plain_picture(chosen)
    references += _named(chosen, "ref")
    # To some trainers, a lone `reference` is the source. In some sets it is the target.
    lacks_side = chosen.is_open("source") or chosen.lacks_target()
    if not (lacks_side and len(references) == 1 and _is_just_reference(references[0])):
        for column in references:
            chosen.assign(chosen.unused_name("ref", 0), column)


def _is_series(columns: list[InputColumn], *, taken: bool) -> bool:
    """`control_1` and `control_2` count. `LR2` and `LR4`, or `input_256` and `input_512`, don't."""
    is_one_name = len({column.meaning.core for column in columns}) == 1
    return is_one_name and 0 < (columns[-1].meaning.number or 0) <= len(columns) + taken


def _is_just_reference(column: InputColumn) -> bool:
    """Unlike `ref0`, a list of references, or a trainer's own name for them."""
    is_one = column.meaning.number is None and not column.fewest and "{n}" not in column.selector
    return is_one and column.is_picture and column.meaning.core in ("ref", "reference")


def _name_plain_picture(chosen: Assignment) -> None:
    """A lone `image` is the side that has no name. So are a map's keys, if they name pictures."""
    pictures = [column for column in chosen.columns if column.is_picture]
    plain = _named(chosen, "")
    if len(pictures) == 1 and pictures[0].name in presets.KEY_NAMES and not plain:
        plain = chosen.spare_pictures() if chosen.lacks_target() else []
    if len(plain) != 1:
        return
    if chosen.lacks_target():
        chosen.assign("target", plain[0])
    elif chosen.is_open("source") and plain[0] in chosen.spare_pictures():
        chosen.assign("source", plain[0])


def _named(chosen: Assignment, role: str) -> list[InputColumn]:
    """The free columns for a picture's role. Those never filled together are joined."""
    found = [c for c in chosen.free if c.meaning.picture == role and c.may_be(role)]
    found = [column for column in found if not column.is_inner] or _named_relatively(chosen, role)
    filled = [column for column in found if column.looks != "blank"] or found
    best = max(((column.is_picture, column.form) for column in filled), default=None)
    kept = [column for column in filled if (column.is_picture, column.form) == best]
    kept += [column for column in found if column not in kept and column.meaning.number]
    joined: list[InputColumn] = []
    for column in sorted(kept, key=lambda column: column.meaning.number or 0):
        if joined and _stands_in(joined[-1], column):
            first = joined.pop()
            chosen.use_up([first, column])
            both = f"{first.selector}|{column.selector}"
            column = replace(first, selector=both, filled_in=first.filled_in | column.filled_in)
            chosen.free.append(column)
        joined.append(column)
    return joined


def _stands_in(first: InputColumn, second: InputColumn) -> bool:
    """In musubi's tables a row has `image_path` or `video_path`, `control_path` or `..._0`."""
    if not (first.filled_in and second.filled_in) or first.meaning.number or second.meaning.number:
        return False
    return first.filled_in.isdisjoint(second.filled_in)


def _named_relatively(chosen: Assignment, role: str) -> list[InputColumn]:
    """`raw` counts beside `edited`. Beside a `video`, `first` and `last` are only its frames."""
    pictures = [column for column in chosen.columns if column.is_picture and not column.is_inner]
    told = {c.meaning.picture or RELATIVE_ROLES.get(c.meaning.core) for c in pictures}
    if not chosen.is_open(role) or presets.OPPOSITES.get(role, "") not in told:
        return []
    free = [column for column in pictures if column in chosen.free]
    if any(column.meaning.picture == "" and column.looks == "video" for column in free):
        return []
    return [column for column in free if RELATIVE_ROLES.get(column.meaning.core) == role]


def name_other_members(chosen: Assignment) -> None:
    """Python's arrays, names like `boxes.json`, a clip's sound and the turns' texts."""
    sounds = [column for column in chosen.free if column.looks == "sound" and column.form]
    has_steps = any(name.startswith("step") for name in chosen.selectors)
    for column in (column for column in chosen.free if not column.is_inner):
        name, number = plain_name(column.name), column.meaning.number
        stem = name.partition(".")[0]
        if has_steps and column.meaning.text == "turn" and column.looks in ("prose", "word"):
            chosen.assign_one("turn" if number is None else f"turn{number}.txt", [column])
        elif [column] == sounds:
            chosen.assign_one("audio", [column])
        elif name == "json" or (name.endswith((".txt", ".json")) and MEMBER_NAME.fullmatch(name)):
            chosen.assign_one(name, [column])
        elif column.form == 2 and (column.looks == "array" or stem != name):
            chosen.assign_one(stem, [column] if can_name_a_field(stem) else [])


def prompt_candidates(chosen: Assignment) -> list[InputColumn]:
    """The free texts, with the likeliest first. The source's own caption asks for no edit."""
    if not chosen.is_open("prompt") or any(name.startswith("turn") for name in chosen.selectors):
        return []

    def order(column: InputColumn) -> tuple[bool, bool, int]:
        length = sum(map(len, column.examples)) // max(1, len(column.examples))
        is_named_so = not presets.TEXT_WORDS.isdisjoint(words(column.name))
        return "source" in sides(column.name), not is_named_so, -length

    return sorted((c for c in chosen.free if c.may_be("prompt") and not c.undoes), key=order)


def name_prompt(chosen: Assignment) -> None:
    texts = prompt_candidates(chosen)
    known = [c for c in chosen.free if c in texts and c.meaning.text in _PROMPT_RANKS]
    known = [column for column in known if not column.is_inner]
    known = [column for column in known if column.looks != "blank"] or known
    known = [c for c in known if c.meaning.core != "edit" or c.looks in ("prose", "text")]
    known.sort(key=lambda c: (_PROMPT_RANKS.index(c.meaning.text or ""), "prompt" in c.name))
    if not known:
        return
    best, is_edit = known[0], bool(chosen.selectors.get("source"))
    others = [column for column in known[1:] if column.examples != best.examples]
    unknown = [column for column in texts if column not in known and column.is_wordy]
    varied = [c for c in (others if is_edit else others + unknown) if not c.is_constant]
    if best.is_constant and varied:  # such as the question that was put to a captioner
        chosen.doubt(f"{best.selector} is the same in every row that was looked at")
        chosen.assign_one("prompt", [best, *varied] if is_edit else [*varied, best])
        return
    # Beside a prompt, a caption is only a column, unless the prompts are a few templates.
    are_templates = not is_edit and 4 * len(set(best.examples)) <= len(best.examples)
    if best.meaning.text != "caption" and not are_templates:
        others = [column for column in others if column.meaning.text != "caption"]
    clearer = []
    if not best.asks_for_edits and (is_edit or best.meaning.text == "caption"):
        clearer = [c for c in unknown if c.asks_for_edits or "target" in sides(c.name)]
    chosen.assign_one("prompt", [*clearer, best, *others])


def name_key_and_split(chosen: Assignment) -> None:
    for column in (column for column in chosen.free if not column.is_inner):
        if plain_name(column.name) in presets.KEY_NAMES:
            chosen.selectors.setdefault("key", column.selector)
    splits = [*filter(_names_splits, chosen.columns)][:1]
    splits = splits or [*filter(_is_split_flag, chosen.columns)]
    if splits and chosen.is_open("split"):
        chosen.selectors["split"] = selector = "|".join(column.selector for column in splits)
        if "valid" in words(selector):  # In other tables, it marks the sound rows.
            chosen.doubt(f"{selector} may mark the validation rows")
            chosen.offer("To train on all rows", {"split": ""})
        elif _numbers_splits(splits[0]):
            chosen.doubt(
                f"{selector} has numbers, and nothing says which is for training. A loader would "
                'take every row, unless you give it a filter such as where=[("split", "==", 0)]'
            )


def _names_splits(column: InputColumn) -> bool:
    """By its name, or by its cells. `dev` alone is likelier a model."""
    cells = {cell.strip().lower() for cell in column.examples}
    if plain_name(column.name) == "split" or _numbers_splits(column):
        return True
    is_told = plain_name(column.name) in presets.SPLIT_NAMES or cells != {"dev"}
    return column.looks == "word" and is_told and all(map(split_named, cells))


def _numbers_splits(column: InputColumn) -> bool:
    return column.looks == "number" and plain_name(column.name) in presets.NUMBERED_SPLIT_NAMES


def _is_split_flag(column: InputColumn) -> bool:
    split = flagged_split(column.selector)
    answers = [ANSWERS.get(example.strip().lower()) for example in column.examples]
    if not split or None in answers:
        return False
    if "valid" in words(column.selector):  # Where all say yes, it says that they are sound.
        return not all(answers)
    return bool(answers) or split != "train"
