"""Runs the user's transform on a sample, with randomness that is the sample's own."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from wdsloader.errors import printable
from wdsloader.fields.kind import BatchColumn
from wdsloader.fields.rows import BatchRows
from wdsloader.geometry.draws import Draws

_TAKE_A_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"}
    | {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "_standard_gamma"}
    | {"_sample_dirichlet", "binomial", "log_normal_", "cauchy_", "geometric_"}
)


class _SeededTorch(TorchFunctionMode):
    """Points torch's random functions at a private generator, on this thread alone.

    Seeding the global one would race with the other threads and disturb the training loop's.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            kwargs["generator"] = self._generator
        elif name in ("rand_like", "randn_like") and kwargs.get("generator") is None:
            kwargs.pop("generator", None)  # older releases take none here
            empty = torch.empty_like(*args, **kwargs)
            return (empty.uniform_ if name == "rand_like" else empty.normal_)(
                generator=self._generator
            )
        return func(*args, **kwargs)


class _SampleView(dict[str, Any]):
    """What a transform gets. `aligned` says of each field that shares the frame if it is a mask."""

    aligned: Mapping[str, bool]


@dataclass(frozen=True)
class _Torchvision:
    """Calls a v2 transform once on all aligned fields, so that it draws one set of parameters."""

    transform: Callable[..., Any]

    def __call__(self, sample: Any) -> dict[str, Any]:
        from torchvision import tv_tensors

        wrapped = {}
        for name, is_mask in sample.aligned.items():
            wrapper = tv_tensors.Mask if is_mask else tv_tensors.Video
            wrapped[name] = _time_first_or_back(sample[name], wrapper)
        results = self.transform(wrapped)
        return sample | {name: _time_first_or_back(clips) for name, clips in results.items()}


def _time_first_or_back(clips: Any, wrapper: Callable[[Any], Any] = lambda clip: clip) -> Any:
    """Swap C and F of a clip, or of each of a list."""
    if isinstance(clips, list):
        return [wrapper(clip.transpose(0, 1)) for clip in clips]
    return wrapper(clips.transpose(0, 1))


def as_sample_function(transform: Any) -> Any:
    if transform is None:
        return None
    v2 = sys.modules.get("torchvision.transforms.v2")
    parts = list(transform.modules()) if isinstance(transform, torch.nn.Sequential) else [transform]
    if v2 and any(isinstance(part, v2.Transform) for part in parts):
        return _Torchvision(transform)
    if any(type(part).__module__ == "torchvision.transforms.transforms" for part in parts):
        raise TypeError("transform takes torchvision.transforms.v2, which keeps pictures aligned")
    if not callable(transform):
        raise TypeError(f"transform must be a function of a sample, not {transform!r}")
    return transform


def acts_on_pictures_alone(transform: Any) -> bool:
    return isinstance(as_sample_function(transform), _Torchvision)


def transform_row(rows: BatchRows, columns: Mapping[str, BatchColumn], row: int) -> None:
    """Show the transform a row's values and uint8 pictures, and take back what it returns."""
    reading, own = rows.readings[row], rows.table.rows[row]
    transform = reading.recipe.transform
    assert transform
    facts = {
        "key": own["key"],
        "shard": own["shard"],
        "dataset": reading.dataset,
        "fps": rows.clips.rate(row),
        "seed": Draws(int(own["draws"])).bits("transform") >> 32,
    }
    sample = _SampleView()
    for column in columns.values():
        column.show(row, sample)
    sample.aligned = {
        name: column.field.kind.name == "mask"
        for name, column in columns.items()
        if column.field.kind.is_aligned and name in sample
    }
    sample |= facts
    before = dict(sample)  # Keys that the transform leaves out keep their values.
    try:
        with _SeededTorch(facts["seed"]):
            returned = transform(sample)
        if not isinstance(returned, Mapping):
            raise TypeError(
                f"transform must return the sample's dict, not {type(returned).__name__}"
            )
        result = before | dict(returned)
        for column in columns.values():
            column.take_back(row, result)
    except Exception as error:
        error.add_note(printable(f"in the transform of {rows.table.describe(row)}"))
        raise
    rows.added[row] = {n: v for n, v in result.items() if n not in facts and n not in columns}
