"""Turns a doubt about the input into a message with what was found and commands to copy."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shard_tools.build.signatures import unsigned
from wdsloader import DataError

_MOST_COMMANDS = 4
_MOST_ROUNDS = 3
_PAIRS = {"fields": "--field", "rename": "--rename"}


class Fix(NamedTuple):
    """One way to go on: `options` of `build` to change, or None to drop; and other `inputs`."""

    purpose: str
    options: Mapping[str, Any] = {}
    inputs: Sequence[str] | None = None


class Unclear(DataError):
    """The input can't be built as asked. `fixes` has the likeliest first."""

    def __init__(self, problem: str, fixes: Sequence[Fix] = (), found: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.problem, self.fixes, self.found = problem, fixes, found

    def __reduce__(self) -> tuple[Any, ...]:
        return Unclear, (self.problem, self.fixes, self.found)


class Advice(DataError):
    """A refusal of several lines, as `suggest` words it."""


class Call(NamedTuple):
    """What the user asked for. `inputs` is None for Python's dicts. `options` has no defaults."""

    inputs: Sequence[str] | None
    out: str
    options: Mapping[str, Any]

    def fixed(self, fix: Fix) -> "Call":
        options = {**self.options, **fix.options}
        kept = {name: value for name, value in options.items() if value not in (None, {}, [])}
        return Call(fix.inputs or self.inputs, self.out, kept)

    def __str__(self) -> str:
        shown = {name: value for name, value in self.options.items() if name != "storage_options"}
        if self.inputs is None:
            keywords = "".join(f", {name}={value!r}" for name, value in shown.items())
            return f"shard_tools.build(samples, {self.out!r}{keywords})"
        flags = (word for name, value in shown.items() for word in _flag(name, value))
        return shlex.join(["wdsloader", "build", *self.inputs, self.out, *flags])


def suggest(call: Call, doubt: Unclear, try_out: Callable[[Call], None]) -> str:
    """`try_out` raises what `build` would, as far as the input's first rows show.

    So a command is offered only if it gets that far, and it has the options for the later doubts.
    """
    commands: dict[str, str] = {}
    for fix in doubt.fixes:
        working = _completed(call.fixed(fix), try_out, _MOST_ROUNDS)
        is_overturned = working and fix.options.get("source") and not working.options["source"]
        if working and not (is_overturned and commands):
            commands.setdefault(str(working), fix.purpose)
        if len(commands) == _MOST_COMMANDS:
            break
    lines = [doubt.problem.rstrip(".").replace("\n", " ") + "."]
    if doubt.found:
        lines += ["Found:", *(f"  {line}" for line in doubt.found)]
    for command, purpose in commands.items():
        lines += [f"{purpose}:", f"  {command}"]
    if commands and "storage_options" in call.options:
        lines.append("Add your storage options, which are not shown.")
    return unsigned("\n".join(lines))


def _completed(call: Call, try_out: Callable[[Call], None], rounds: int) -> Call | None:
    """The call, with the likeliest answer to each further doubt that leads on."""
    try:
        try_out(call)
    except Unclear as further:
        calls = (call.fixed(fix) for fix in further.fixes if rounds > 1)
        return next(filter(None, (_completed(one, try_out, rounds - 1) for one in calls)), None)
    except (ValueError, OSError):
        return None
    return call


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
