"""Tells whether an encoder still gives a stored result, allowing for rounding and for sampling."""

import math
from collections.abc import Mapping, Sequence

import torch

Tensors = Mapping[str, torch.Tensor]  # one sample's tensors, by name

# Another batch size or GPU changes the last bits in every layer. These are the errors that pass,
# as shares of the values' root mean square. For integers it is the share of them that may differ.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.01}
_TOLERANCE = 0.003
_INTEGER_TOLERANCE = 0.01
# Another decoder or CPU makes pixels that are a level apart. Then at least this much passes.
_TOLERANCE_FOR_OTHER_PIXELS = 0.05
# An encoder that samples may be this much further from a stored result than from its own,
# and so many standard errors more.
_SAMPLING_MARGIN = 1.1
_STANDARD_ERRORS = 8


def difference(
    stored: Tensors,
    repeats: Sequence[Tensors],
    *,
    has_same_pixels: bool,
    may_be_longer: bool = False,
) -> str | None:
    """How the encoder's results for one sample differ from the stored one. None if they don't.

    With several `repeats`, a difference that is no larger than theirs among each other passes.
    The stored one `may_be_longer` if it was padded to the length of rows that are no longer there.
    """
    if stored.keys() != repeats[0].keys():
        return f"it returns {_names(repeats[0])}, and {_names(stored)} is stored"
    least = 0.0 if has_same_pixels else _TOLERANCE_FOR_OTHER_PIXELS
    for name, old in stored.items():
        news = [repeat[name] for repeat in repeats if name in repeat]
        if news[0].dtype != old.dtype:
            return f"{name!r} is {news[0].dtype}, and {old.dtype} is stored"
        if may_be_longer and old.ndim in (1, 2) and old.shape[1:] == news[0].shape[1:]:
            old = old[: len(news[0])]
        alike = [new for new in news if new.shape == old.shape]
        if not alike:
            return f"{name!r} is {tuple(news[0].shape)}, and {tuple(old.shape)} is stored"
        if old.numel() and not _is_rounded(old, alike, least) and not _is_sampled(old, alike):
            return f"{name!r} has other values"
    return None


def _names(result: Tensors) -> str:
    return " and ".join(sorted(result)) or "nothing"


def _errors(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Squared, for each element. Integers are labels, so they are equal or not."""
    if one.is_floating_point():
        return (one.double() - other.double()).square()
    return (one != other).double()


def _is_rounded(old: torch.Tensor, news: Sequence[torch.Tensor], least_tolerance: float) -> bool:
    if old.is_floating_point():
        allowed = max(_tolerance(old), least_tolerance) ** 2 * float(old.double().square().mean())
    else:
        allowed = max(_INTEGER_TOLERANCE, least_tolerance)
    return any(float(_errors(old, new).mean()) <= allowed for new in news)


def _tolerance(values: torch.Tensor) -> float:
    """By the precision that the values have, which a cast to float32 doesn't raise."""
    is_whole = torch.equal(values.round(), values)  # Small whole numbers fit any precision.
    for dtype, tolerance in _TOLERANCES.items():
        fits = not is_whole and torch.equal(values.to(dtype).to(values.dtype), values)
        if fits or values.dtype == dtype:
            return tolerance
    return _TOLERANCE


def _is_sampled(old: torch.Tensor, news: Sequence[torch.Tensor]) -> bool:
    """Whether `old` could be one more draw from the distribution of `news`."""
    if len(news) < 2:
        return False
    among_news = torch.zeros(old.shape, dtype=torch.float64)
    for one, other in zip(news, [*news[1:], news[0]], strict=True):
        among_news += _errors(one, other) / len(news)
    if not among_news.any():
        return False
    from_old = sum(float(_errors(old, new).mean()) for new in news) / len(news)
    # Where a few elements hold most of the noise, the mean is only as steady as so few make it.
    elements = float(among_news.sum().square() / among_news.square().sum())
    margin = _SAMPLING_MARGIN + _STANDARD_ERRORS * math.sqrt(2 / elements)
    return from_old <= margin * float(among_news.mean())
