"""Checks each of the loader's options by itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from wdsloader.basics.checks import (
    as_list,
    check_bool,
    check_choice,
    check_int,
    check_ints,
    check_names,
    check_number,
    check_positive,
    check_probability,
)
from wdsloader.fields.dropout import as_dropouts
from wdsloader.fields.field import dtype_name, parse_fields
from wdsloader.fields.patches import as_patches
from wdsloader.geometry.frames import check_frames
from wdsloader.geometry.policy import as_policy
from wdsloader.limits import LossLimit
from wdsloader.media.output import ARRAY_DTYPES
from wdsloader.plan.inputs import Leftovers, LossUnit, Mix
from wdsloader.plan.stages import as_stages
from wdsloader.runtime.device import check_device
from wdsloader.runtime.report import OnError
from wdsloader.runtime.transform import as_sample_function

Normalize = tuple[float | Sequence[float], float | Sequence[float]]

_LARGEST_STD = 10  # One above this was meant for levels from 0 to 255.

# Takes an option's name and value. Raises, or gives the value in its usual form.
Check = Callable[[str, Any], Any]


def _accepted_by(parse: Callable[[Any], Any]) -> Check:
    def check(name: str, value: Any) -> Any:
        parse(value)
        return value

    return check


def _one_of(choices: Any) -> Check:
    return partial(check_choice, allowed=get_args(choices))


def _at_least_one(name: str, value: Any) -> float:
    if check_number(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return float(value)


def _distinct_names(name: str, value: Any) -> tuple[str, ...]:
    names = check_names(name, value)
    if len(set(names)) < len(names):
        raise ValueError(f"{name} names a field twice: {list(names)}")
    return names


def _dtype(name: str, value: Any) -> Any:
    if dtype_name(value) not in ARRAY_DTYPES:
        raise ValueError(f"{name} must be one of {', '.join(ARRAY_DTYPES)}, not {value!r}")
    return value


def _mean_and_std(name: str, value: Any) -> Normalize:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{name} must be (mean, std) on the 0..1 scale, not {value!r}")
    mean = _per_channel(f"{name}'s mean", value[0], check_number)
    if not all(0 <= number <= 1 for number in mean):
        raise ValueError(f"{name} is on the 0..1 scale, but its mean is {value[0]!r}")
    std = _per_channel(f"{name}'s std", value[1], check_positive)
    if max(std) > _LARGEST_STD:
        raise ValueError(f"{name} is on the 0..1 scale, but its std is {value[1]!r}: divide by 255")
    return mean, std


def _per_channel(name: str, value: Any, check: Check) -> tuple[float, ...]:
    if hasattr(value, "tolist"):  # arrays and tensors
        value = value.tolist()
    numbers = as_list(value)
    if len(numbers) == 1:
        numbers *= 3
    if len(numbers) != 3:
        raise ValueError(f"{name} must be one number or three, not {value!r}")
    return tuple(check(name, number) for number in numbers)


# An option whose default is None may be None. Those that are absent are checked by what opens them.
CHECKS: dict[str, Check] = {
    "fields": _accepted_by(parse_fields),
    "resize": _accepted_by(as_policy),
    "frames": _accepted_by(check_frames),
    "batch_size": check_int,
    "max_tokens": check_int,
    "token_size": partial(check_ints, form="(t, h, w)"),
    "tokens": _distinct_names,
    "pack": check_bool,
    "attention_tokens": _at_least_one,
    "bucket": check_bool,
    "leftovers": _one_of(Leftovers),
    "pad_to": partial(check_ints, form="(F, H, W)"),
    "shuffle": check_bool,
    "seed": partial(check_int, minimum=-(2**63)),
    "resampled": check_bool,
    "batches_per_epoch": check_int,
    "mix": _one_of(Mix),
    "stages": _accepted_by(as_stages),
    "loss_unit": _one_of(LossUnit),
    "rank": partial(check_int, minimum=0),
    "world_size": check_int,
    "ranks_per_node": check_int,
    "accumulate": check_int,
    "flip": check_probability,
    "prompt_dropout": check_probability,
    "dropout": _accepted_by(as_dropouts),
    "prompt_bytes": check_int,
    "patches": _accepted_by(as_patches),
    "transform": _accepted_by(as_sample_function),
    "dtype": _dtype,
    "normalize": _mean_and_std,
    "jpeg_margin": _at_least_one,
    "threads": check_int,
    "prefetch_bytes": check_int,
    "device": _accepted_by(check_device),
    "on_error": _one_of(OnError),
    "max_errors": _accepted_by(LossLimit.parse),
    "new_mix": check_bool,
}
