"""Turns a doubt about the input into a message with what was found and commands to copy.

Each command is tried on the input's first rows. It is offered only if they become samples, and it
has the options for the doubts that come up on the way.
"""

import itertools
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.check.probing import Checker
from shard_tools.build.inputs.input import Input
from shard_tools.build.options import BuildOptions
from shard_tools.build.reading import open_input
from shard_tools.build.row_draft import TIE, Drafts, RowDraft
from shard_tools.build.signatures import unsigned
from shard_tools.build.write.out_folder import OutFolder
from shard_tools.workers.engine import Engine
from wdsloader import DataError
from wdsloader.dataset.shards import absolute
from wdsloader.errors import SampleFault
from wdsloader.storage import Storage

_MOST_COMMANDS = 4
_MOST_ROUNDS = 3
_MOST_HOSTS = 3
_EMBEDDED_ROWS = 16
_OPENED_ROWS = 4  # whose files are read, cut and joined
_PAIRS = {"fields": "--field", "rename": "--rename"}


class Advice(DataError):
    """A refusal of several lines, as `suggest` words it."""


class _Scratch(OutFolder):
    """Trials write nothing but work files, and those in the folder `job`."""

    @property
    def work(self) -> str:
        return self.job


def suggest(asked: BuildOptions, doubt: Unclear) -> str:
    commands: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for purpose, working in _working_fixes(asked, doubt, scratch):
            commands.setdefault(_command(working), purpose)
            if len(commands) == _MOST_COMMANDS:
                break
    lines = [doubt.problem.rstrip(".").replace("\n", " ") + "."]
    if doubt.found:
        lines += ["Found:", *(f"  {line}" for line in doubt.found)]
    for command, purpose in commands.items():
        lines += [f"{purpose}:", f"  {command}"]
    if commands and asked.storage_options:
        lines.append("Add your storage options, which are not shown.")
    return unsigned("\n".join(lines))


def advice_on(place: str, out: str) -> str | None:
    """What `build` would say of this input, if it needs options. It is for the loader's error."""
    asked = BuildOptions(place, out)
    # `build` itself will name the cause of any other error.
    with tempfile.TemporaryDirectory() as scratch, suppress(ValueError, OSError):
        try:
            _try_out(asked, scratch)
        except Unclear as doubt:
            return suggest(asked, doubt)
    return None


def _working_fixes(
    asked: BuildOptions, doubt: Unclear, scratch: str
) -> Iterator[tuple[str, BuildOptions]]:
    """With their purposes. Those whose source had to be given up come last, and say so."""
    unpaired = []
    for fix in doubt.fixes:
        working = _completed(asked, fix, scratch, _MOST_ROUNDS)
        if not working or fix.options.get("target") not in (None, working.target):
            continue
        if fix.options.get("source") and not working.source:
            unpaired.append(working)
        else:
            yield fix.purpose, working
    yield from (("For these targets with no source", working) for working in unpaired)


def _completed(asked: BuildOptions, fix: Fix, scratch: str, rounds: int) -> BuildOptions | None:
    """The options with the fix, and with the likeliest answer to each further doubt."""
    input = asked.samples.first if asked.samples else fix.inputs or asked.input
    options = {name: own for name, own in {**asked.given, **fix.options}.items() if own is not None}
    try:
        asked = BuildOptions(input, asked.out, **options)
        _try_out(asked, scratch)
    except Unclear as further:
        fixes = further.fixes if rounds > 1 else ()
        return next(filter(None, (_completed(asked, f, scratch, rounds - 1) for f in fixes)), None)
    except (ValueError, OSError):
        return None
    return asked


def _try_out(asked: BuildOptions, scratch: str) -> None:
    """Raises what `build` would, as far as the first rows show."""
    with Engine(workers=1) as pool, Storage(asked.storage_options) as storage:
        output = _Scratch(absolute(asked.out), storage, scratch)
        input, _ = open_input(asked, output, pool, trial=True)
        folders = input.files.few_outside()
        if folders and not asked.allow:
            fixes = [Fix("To read the files where the table says", {"allow": folders})]
            problem = f"its paths lead out of its folder, as to {folders[0]}"
            raise Unclear(problem, fixes if len(folders) <= _MOST_HOSTS else [])
        if input.is_tars or not asked.limit.is_default:
            return
        if not (job := next(input.jobs(), None)):
            raise DataError("the input has no rows")
        most = None if isinstance(job.piece, Drafts) else _EMBEDDED_ROWS
        drafts = [d for d in itertools.islice(job.piece.drafts(), most) if d.fault != TIE]
        _check_roles(input, drafts)
        # Nothing that the user has yet to allow is opened.
        if not (folders or any(finder.gave_up for finder in input.files.finders.values())):
            checker = Checker(replace(asked.choices, max_side=None), job.roots, storage)
            opened = [draft for draft in drafts if not draft.fault][:_OPENED_ROWS]
            if 2 * sum(_is_rejected(checker, draft) for draft in opened) > len(opened):
                raise DataError("too many rows would be rejected")


def _check_roles(input: Input, drafts: list[RowDraft]) -> None:
    asked, good = input.asked, [draft for draft in drafts if not draft.fault]
    for role, members in (("source", {"src.*"}), ("prompt", {"txt", "turn0.txt"})):
        if role in input.selectors and role not in asked.optional:
            whole = [draft for draft in good if members & draft.members.keys()]
            is_mixed = whole and len(good) - len(whole) > asked.limit.allowed(len(drafts))
            if is_mixed and role == "source" and not input.is_folder:
                fix = Fix("If that is meant", {"optional": [*asked.optional, role]})
                raise Unclear("some rows have no source", [fix])
            good = whole
    if 3 * len(good) < 2 * len(drafts):
        raise DataError("too many rows would be rejected")


def _is_rejected(checker: Checker, draft: RowDraft) -> bool:
    try:
        checker.check(draft)
    except SampleFault:
        return True
    return False


def _command(asked: BuildOptions) -> str:
    shown = {name: value for name, value in asked.given.items() if name != "storage_options"}
    out = os.fspath(asked.out)
    if asked.samples:
        keywords = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"shard_tools.build(samples, {out!r}{keywords})"
    flags = (word for name, value in shown.items() for word in _flag(name, value))
    return shlex.join(["wdsloader", "build", *asked.paths, out, *flags])


def _flag(name: str, value: Any) -> Iterator[str]:
    flag = "--" + name.replace("_", "-")
    if name in _PAIRS:
        for left, right in value.items():
            yield from (_PAIRS[name], f"{left}={right}")
    elif value is True:
        yield flag
    elif value is False:
        yield f"--no-{name}"
    elif name == "part" and isinstance(value, tuple):
        yield from (flag, "/".join(map(str, value)))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from (flag, _condition(item))
    else:
        yield from (flag, str(value))


def _condition(item: Any) -> str:
    """A filter given as a tuple is written as on the command line."""
    if isinstance(item, list | tuple):
        return f"{item[0]} {item[1]} {item[2]!r}"
    return str(item)
