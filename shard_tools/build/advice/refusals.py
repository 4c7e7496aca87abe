"""What stops a build whose roles are clear: a role left unused, an idle option, a loss."""

import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.advice.unused import Unused
from shard_tools.build.check.survey import Rejects, Survey
from shard_tools.build.files.archives import is_archive_name
from shard_tools.build.files.listing import Listing, is_hidden
from shard_tools.build.inputs.input import Input
from shard_tools.build.roles.names import (
    PICTURES,
    TABLE_EXTENSIONS,
    extension_of,
    file_kind,
    meaning,
    sides,
    without_extension,
)
from shard_tools.build.splits import split_named
from shard_tools.tables.column_kinds import TwoReadings
from wdsloader import DataError
from wdsloader.storage import file_name, redact

_LOOKED_AT = 100_000  # files beside a table of prompts
_SHARED = 0.1  # of a table's rows, past which it repeats another


def check_nothing_lacks(input: Input, unused: Sequence[Unused], has: Collection[str]) -> None:
    """Raise if the samples have no source, or no prompt, and something unused looks like it."""
    if set(has) <= {"prompt", "key", "split"} and input.choices.target is None:
        _check_prompts_alone(input)
    if "target" not in has:
        return
    visible = [item for item in unused if not all(map(is_hidden, item.names))]
    if "source" not in has and input.choices.source is None:
        _check_no_other_side(input, visible)
    if "prompt" not in has and input.choices.prompt is None:
        for item in (item for item in visible if _looks_like_prompts(item, input)):
            problem = f"no sample has a prompt, and this was not used: {item}"
            if any(map(_is_unread_table, item.names)):
                problem += ". Save it as UTF-8 CSV, TSV, JSON, JSONL or Parquet"
            fixes = [
                *_ways_to_use(input, "prompt", item),
                Fix("For a set with no prompt", {"prompt": ""}),
            ]
            raise Unclear(problem, fixes)


def _check_no_other_side(input: Input, unused: Sequence[Unused]) -> None:
    """Beside unused targets, a column that is just called `image` has the sources."""
    is_assumed = (
        meaning(input.selectors.get("target", "")).picture == "" and not input.choices.target
    )
    for role in ("source", "target") if is_assumed else ("source",):
        for item in (item for item in unused if _side_of(item) == {role}):
            fixes = [
                *_ways_to_use(input, role, item),
                Fix("For a set with no source", {"source": ""}),
            ]
            raise Unclear(f"no sample has a source, and this was not used: {item}", fixes)


def _check_prompts_alone(input: Input) -> None:
    """A table of prompts whose cells are the names of pictures beside it is not all there is."""
    for stream in (stream for stream in input.streams if stream.urls):
        rows = itertools.islice(stream.rows(), 16)
        cells = {str(cell) for row in rows for pair in row.values.items() for cell in pair}
        names = Listing(input.output.storage, stream.root, input.output.folder).walk()
        for name in itertools.islice(names, _LOOKED_AT):
            stem = without_extension(name)
            if file_kind(name) in PICTURES and {stem, posixpath.basename(stem)} & cells:
                raise Unclear(
                    f"{stream.label} names no file, but its rows seem to describe {name}",
                    [
                        Fix("To pair them by their names", {}, [stream.root]),
                        Fix("For the prompts alone", {"target": ""}),
                    ],
                )


def _side_of(item: Unused) -> set[str]:
    pictures = [n for n in item.names if file_kind(n) in PICTURES or is_archive_name(n)]
    is_plenty = pictures and (item.total != 1 or is_archive_name(pictures[0]))
    found = sides(item.names[0] if item.total else posixpath.basename(item.place))
    return found & {"source", "target"} if is_plenty else set()


def _looks_like_prompts(item: Unused, input: Input) -> bool:
    """Beside a table, other tables and a stray note are usual."""
    name = file_name(item.place)
    if not item.total and (split_named(name) or not (input.is_folder or meaning(name).text)):
        return False
    captions = sum(file_kind(name) == "text" for name in item.names)
    tables = [name for name in item.names if extension_of(name) in TABLE_EXTENSIONS]
    if input.is_folder:
        return bool(captions or tables) or any(map(_is_unread_table, item.names))
    is_named_so = any(meaning(name.rpartition(".")[0]).text for name in tables)
    return captions > 1 or is_named_so or (input.is_tars and bool(tables))


def _is_unread_table(name: str) -> bool:
    """Such as `pairs.xlsx`, `prompts.yaml` and `a.prompt`."""
    stem, _, extension = posixpath.basename(name).lower().rpartition(".")
    if file_kind(name) or extension in TABLE_EXTENSIONS or is_archive_name(name):
        return False
    is_named_so = extension != "py" and (meaning(stem).text or meaning(extension).text)
    return extension in ("xlsx", "xls", "ods") or bool(is_named_so)


def _ways_to_use(input: Input, role: str, item: Unused) -> Iterator[Fix]:
    """Templates that lead from each row's target to the unused file of its name."""
    for name in item.names[:3]:
        if input.is_tars and item.total and extension_of(name) in TABLE_EXTENSIONS:
            yield Fix("If that is the input", {}, [posixpath.join(item.place, name)])
    target = input.selectors.get("target", "")
    if not re.fullmatch(r"[^{}|]+", target):
        return
    folder = posixpath.relpath(item.place, redact(input.streams[0].root))
    extension = extension_of(item.names[0])
    templates = [
        f"{folder}/{{{target}.name}}",
        f"{folder}/{{{target}.stem}}.{extension}",
        f"{{{target}.parent}}/{{{target}.stem}}.{extension}",
    ]
    own = "source" if role == "target" else "target"
    for template in templates[:0:-1] if role == "prompt" else templates[:2]:
        yield Fix(f"If each {role} is there, under its {own}'s name", {role: template, own: target})


def check_options_fit(input: Input) -> None:
    """Raise for an option that this kind of input has no use for."""
    choices, idle = input.choices, {}
    if choices.where and not input.is_tars:
        raise DataError(
            "--where takes a part of an existing set. Build the whole input first, or give "
            "`where` to the loader."
        )
    has_paths = input.names_files or input.samples or any(s.pieces for s in input.streams)
    if input.asked.root and (not has_paths or input.is_folder):
        idle["root"] = "the input has no table of paths"
    if choices.rename and input.is_folder:
        idle["rename"] = "the input has no table of paths"
    if input.asked.allow and not has_paths:
        idle["allow"] = "the input names no files"
    if choices.decimal is not None and not any(stream.from_text for stream in input.streams):
        idle["decimal"] = "the input has no table of text"
    _refuse_idle(idle)


def check_survey(input: Input, survey: Survey, rejects: Rejects) -> None:
    """Raise for what only the rows themselves show."""
    _check_not_repeated(input, survey)
    _check_loss(input, len(survey.entries), rejects)
    _check_options_worked(input, survey)
    try:
        survey.tally.columns()
    except TwoReadings as error:
        purposes = {".": "If 1.250 is a fraction", ",": "If 1,250 is a fraction", "": "For text"}
        fixes = [Fix(purpose, {"decimal": mark}) for mark, purpose in purposes.items()]
        raise Unclear(str(error), fixes) from None


def _check_not_repeated(input: Input, survey: Survey) -> None:
    labels = list(dict.fromkeys(survey.labels))
    if len(labels) < 2:
        return
    numbers = {label: number for number, label in enumerate(labels)}
    tables = np.array([numbers[label] for label in survey.labels])[survey.entries["piece"]]
    _, firsts, places = np.unique(survey.entries["twin"], return_index=True, return_inverse=True)
    earlier, sizes = tables[firsts[places]], np.bincount(tables)
    again = earlier != tables
    for pair, count in Counter(zip(earlier[again], tables[again], strict=True)).items():
        if count > _SHARED * sizes[list(pair)].min():
            both = [labels[number] for number in pair]
            urls = {stream.label: stream.urls for stream in input.streams}
            raise Unclear(
                f"the tables {' and '.join(both)} repeat each other in {count:,} rows",
                [Fix(f"To take only {file_name(label)}", {}, urls[label]) for label in both],
            )


def _check_loss(input: Input, good: int, rejects: Rejects) -> None:
    bad, limit, optional = rejects.causes.total(), input.asked.limit, input.asked.optional
    if not (good or bad):
        raise DataError("nothing was written: the input has no rows")
    if good and bad <= limit.allowed(good + bad):
        return
    how_many = f"{bad:,} of {good + bad:,} rows were" if good else "every row was"
    problem = (
        f"nothing was written: {how_many} rejected (listed in {rejects.save_refused()}). "
        f"The first: {rejects.examples[0]}"
    )
    if good:
        problem += f". --max-rejects allows {limit.allowed(good + bad):,}"
    cause, count = rejects.causes.most_common(1)[0]
    fixes = []
    if count == bad and cause.endswith(("outside the root", "not a local file")) and input.outside:
        allow = [*input.asked.allow, *few_folders(input.outside)]
        fixes.append(Fix("To read the files where the table says", {"allow": allow}))
    if good:
        fixes.append(Fix("To build the rest", {"max_rejects": bad}))
    for role in ("source", "prompt"):
        if lacking := rejects.causes[f"the sample has no {role}"]:
            options = {"optional": [*optional, role], "max_rejects": bad - lacking or None}
            keep = Fix(f"If those rows are meant to have no {role}", options)
            fixes.insert(0 if role == "source" else len(fixes), keep)
    found = [f"{count:,} times: {cause}" for cause, count in rejects.causes.most_common(5)]
    raise Unclear(problem, fixes, found + input.notes[:3])


def few_folders(folders: Collection[str]) -> list[str]:
    """One for the local folders, and one for each host."""
    hosts = {"/".join(url.split("/")[:3]) for url in folders if "://" in url}
    local = [folder for folder in folders if "://" not in folder]
    return sorted(hosts) + ([os.path.commonpath(local)] if local else [])


def _check_options_worked(input: Input, survey: Survey) -> None:
    choices, optional = input.choices, input.asked.optional
    counts, idle = survey.tally.counts, {}
    members = [name.removeprefix("member ") for name in counts if name.startswith("member ")]
    asked = {"src": choices.source, "tgt": choices.target, "txt": choices.prompt}
    for member, selector in (asked | dict(choices.fields)).items():
        start = "ref" if re.fullmatch(r"ref\d*", member) else member.removesuffix("*")
        is_kept_whole = choices.conversations and member in ("tgt", "txt")
        if selector and not is_kept_whole and not any(name.startswith(start) for name in members):
            raise DataError(f"no row has anything at {selector}. Mend that, or leave it out.")
    has_pictures = counts["image"] or counts["video"]
    if choices.fps and not counts["joined"]:
        idle["fps"] = "the input has no folders of frames"
    if (choices.start or choices.end) and not counts["cut"]:
        idle |= dict.fromkeys(("start", "end"), "no row has a clip and a time")
    if choices.varedit and not counts["image"]:
        idle["varedit"] = "the input has no stills"
    if choices.conversations and not any(name.startswith("step1") for name in members):
        idle["conversations"] = "no row has several turns"
    if not has_pictures:
        idle |= dict.fromkeys(("max_side", "decode"), "the input has no pictures")
    if unused := input.renaming.unused():
        idle["rename"] = f"no path starts with {unused[0]!r}"
    idle = {name: cause for name, cause in idle.items() if getattr(choices, name)}
    if lacking := [role for role in optional if not survey.entries[role].any()]:
        idle["optional"] = f"no row has a {lacking[0]}"
    kept = {old: new for old, new in (choices.rename or {}).items() if old not in unused}
    _refuse_idle(idle, rename=kept, optional=[role for role in optional if role not in lacking])


def _refuse_idle(causes: dict[str, str], **kept: object) -> None:
    if causes:
        each = (f"--{name.replace('_', '-')} has no effect: {why}" for name, why in causes.items())
        raise Unclear("; ".join(each), [Fix("Without that", {n: kept.get(n) for n in causes})])
