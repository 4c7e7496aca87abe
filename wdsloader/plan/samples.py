"""Many samples as arrays."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from wdsloader.errors import DataError
from wdsloader.plan.costs import cells, tokens
from wdsloader.plan.inputs import Measure, PlanOptions, PlanSet


class Samples(NamedTuple):
    """`size` has the shapes that `costs` describes. `Measure` explains what follows it."""

    dataset: np.ndarray
    index: np.ndarray  # type: ignore[assignment]  # in the data set's order
    place: np.ndarray
    size: np.ndarray
    pixels: np.ndarray
    cells: np.ndarray
    tokens: np.ndarray
    form: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Samples":
        return Samples(*(column[which] for column in self))


def concatenated(parts: Sequence[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    return Samples(*map(np.concatenate, zip(*parts, strict=True)))


def measured(
    number: int, index: np.ndarray, place: np.ndarray, table: np.ndarray, options: PlanOptions
) -> Samples:
    """Samples of one data set, with their `table`."""
    size = np.empty((len(table), 3 + max(table.shape[1] - Measure.OWN_SHAPES, 0)), np.int32)
    size[:, :3], size[:, 3:] = table[:, :3], table[:, Measure.OWN_SHAPES :]
    if table.shape[1] > Measure.CELLS:
        own_cells = table[:, Measure.CELLS].astype(np.int32)
        own_tokens = table[:, Measure.TOKENS].astype(np.int32)
        form = table[:, Measure.FORM].copy()
    else:
        own_cells = own_tokens = cells(*table[:, :3].T, cell=options.token_size).astype(np.int32)
        form = np.zeros(len(table), np.int8)
    dataset = np.full(len(table), number, np.int32)
    pixels = table[:, Measure.PIXELS].copy()
    return Samples(dataset, index, place, size, pixels, own_cells, own_tokens, form)


def lend_shape(samples: Samples) -> None:
    """Give the samples that the resize refuses another's shape, so that they pad nothing."""
    refused = samples.pixels == 0
    if refused.any():
        lender = refused.argmin()
        for column in (samples.size, samples.tokens, samples.form):
            column[refused] = column[lender]
        samples.size[:, :3] = np.maximum(samples.size[:, :3], 1)


def check_fit(samples: Samples, data: PlanSet, options: PlanOptions) -> None:
    """Raises DataError for a sample that no batch can hold."""

    def refuse(at: np.intp, problem: str) -> NoReturn:
        size = tuple(samples.size[at, :3].tolist())
        name = data.name_sample(int(samples.place[at]))
        raise DataError(f"{name} has (frames, height, width) {size}, which {problem}")

    is_usable = samples.pixels > 0
    remedy = "or make samples smaller with resize= or frames=, or leave it out with where="
    if options.pad_to:
        too_large = is_usable & (samples.size[:, :3] > options.pad_to).any(axis=1)
        if too_large.any():
            problem = f"does not fit pad_to={options.pad_to}. Raise pad_to, {remedy}"
            refuse(too_large.argmax(), problem)
    if options.max_tokens is None:
        return
    lengths = samples.tokens if options.pack else tokens(samples.size, options)
    too_long = is_usable & (lengths > options.max_tokens)
    if too_long.any():
        amount = f"{lengths[too_long.argmax()]} tokens"
        if options.tokens:
            amount += f" in {', '.join(options.tokens)}"
        if options.pad_to:
            amount += f" when padded to pad_to={options.pad_to}"
            remedy = "or lower pad_to"
        problem = f"is {amount}, over max_tokens={options.max_tokens}. Raise max_tokens, {remedy}"
        refuse(too_long.argmax(), problem)
