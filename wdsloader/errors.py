"""The errors that bad data raises, and the log that tells of it."""

import logging
import re
from typing import NamedTuple

# C0 and C1 controls but for the line feed, and the marks that reverse the direction of text.
_CONTROL = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Text in which names from the data can't move a terminal's cursor or change its colours."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


class DataError(ValueError):
    """Bad data. The message names the file and, where they apply, the key and the field."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(arg) if isinstance(arg, str) else arg for arg in args))


class SampleFault(Exception):
    """Why one sample can't be used. The code that knows the shard and key skips it or raises.

    The message is a predicate of the member, such as "is truncated". Details follow a colon, so
    that the part before it can be counted as a cause.
    """


class Skip(NamedTuple):
    """A sample that can't be used."""

    shard: str
    key: str
    field: str
    cause: str

    def __str__(self) -> str:
        key = self.key.replace("\n", r"\n")
        return f"{self.shard}: sample {key}: {self.field} {self.cause}"


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logger = logging.getLogger("wdsloader")
logger.addFilter(_make_printable)
