"""Shows the Loader's warnings without letting an endless stream repeat them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from shard_tools.cli.console import warn

_MOST_SHOWN = 10


class _FirstFew(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if len(self._seen) <= _MOST_SHOWN and message not in self._seen:
            self._seen.add(message)
            if len(self._seen) <= _MOST_SHOWN:
                warn(message)
            else:
                warn("further warnings are not shown")


def show_few_warnings() -> logging.Handler:
    """Unless a handler is there already, as in a forked worker."""
    logger = logging.getLogger("wdsloader")
    handler = _FirstFew()
    if not any(isinstance(other, _FirstFew) for other in logger.handlers):
        logger.addHandler(handler)
    return handler


@contextmanager
def few_warnings() -> Iterator[None]:
    handler = show_few_warnings()
    try:
        yield
    finally:
        logging.getLogger("wdsloader").removeHandler(handler)
