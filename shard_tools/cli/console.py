"""What every command prints: results on stdout; errors, warnings and progress on stderr."""

import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from wdsloader import errors

T = TypeVar("T")

# What the library's own escaping lets through: line breaks, and bytes that are not UTF-8.
_UNFIT = re.compile(r"[\n\u2028\u2029\ud800-\udfff]")


def printable(text: object) -> str:
    """One line, in which names from the data can't move the cursor or change colours."""
    return _UNFIT.sub(lambda found: ascii(found[0])[1:-1], errors.printable(text))


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def warn(message: object) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def fail(message: object) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    raise SystemExit(1)


def with_one_line_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad data (`DataError` is a `ValueError`), bad options and a missing extra end in one line."""

    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> None:
        try:
            command(*args, **options)
        except BrokenPipeError:
            raise
        except OSError as error:
            fail(f"{error.filename}: {error.strerror}" if error.filename else error)
        except (ValueError, TypeError, ImportError) as error:
            fail(" ".join(line.strip() for line in str(error).split("\n")))

    return run


def print_json(result: Any) -> None:
    """Print plain data or a dataclass."""
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        result = dataclasses.asdict(result)
    print(json.dumps(result, indent=2, default=str))


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, with a progress bar if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    # Without its refresh thread, which could hold a lock while a worker is forked.
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        shown = bar.get_time()
        for item in items:
            yield item
            bar.advance(task)
            if bar.get_time() - shown > 0.1:
                bar.refresh()
                shown = bar.get_time()


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def in_bytes(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} bytes"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:,.1f} TB"
