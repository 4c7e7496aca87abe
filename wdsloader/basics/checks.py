"""Checks on options, with messages that give the bad value and what is allowed."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from wdsloader.errors import DataError


class Problems:
    """Gathers all that is wrong, so that the user mends it in one go and not one run at a time."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self._errors: list[Exception] = []
        self.extend(messages)

    def extend(self, messages: Iterable[str]) -> None:
        self._errors += map(ValueError, messages)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Keep the refusal that the block raises, and go on after the block."""
        try:
            yield
        except (TypeError, ValueError) as error:
            self._errors += getattr(error, "parts", [error])  # so that lists don't nest

    def refuse(self) -> None:
        """Raise, if anything is wrong."""
        messages = list(dict.fromkeys(map(str, self._errors)))
        if len(messages) == 1:
            raise self._errors[0]
        if messages:
            error = self._type()("\n- ".join([f"{len(messages)} things are wrong:", *messages]))
            vars(error)["parts"] = self._errors
            raise error

    def _type(self) -> type[Exception]:
        if all(isinstance(error, TypeError) for error in self._errors):
            return TypeError
        if any(isinstance(error, DataError) for error in self._errors):
            return DataError
        return ValueError


def as_list(value: Any) -> list[Any]:
    """For an option that takes one value, or a list of them."""
    return list(value) if isinstance(value, list | tuple) else [value]


def check_int(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {value}")
    return int(value)


def check_ints(name: str, value: Any, form: str) -> Any:
    """A tuple of positive integers, as many as `form`, such as "(H, W)", names."""
    if not isinstance(value, list | tuple) or len(value) != form.count(",") + 1:
        raise ValueError(f"{name} must be {form}, not {value!r}")
    return tuple(check_int(f"each number of {name}", item) for item in value)


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if not 0 < check_number(name, value) < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}")
    return float(value)


def check_probability(name: str, value: Any) -> float:
    if not 0 <= check_number(name, value) <= 1:
        raise ValueError(f"{name} is a probability, from 0 to 1, not {value}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def check_choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def check_names(name: str, value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise TypeError(f"{name} takes a field's name or a list of them, not {value!r}")
    return tuple(names)


def check_keywords(taker: str, names: Iterable[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            raise TypeError(f"{taker}: {unknown('option', name, allowed)}")


def unknown(what: str, name: str, allowed: Collection[str]) -> str:
    """The message for a name that may be misspelt."""
    by_lower_case = {known.lower(): known for known in allowed}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    guess = f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
    return f"unknown {what} {name!r:.80}.{guess} Allowed: {', '.join(allowed)}"


def settle(options: Any, **values: Any) -> None:
    """Store checked values on a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(options, name, value)
