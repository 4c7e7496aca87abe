"""What all resize policies share, and the weighted choice among several."""

import dataclasses
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from wdsloader.basics.checks import check_bool, check_choice, check_int, check_positive, settle
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.geometry import PILLOW_FILTERS, Geometry, Size

Crop = Literal["center", "top_left", "random"]
FilterName = Literal[
    "nearest",
    "box",
    "bilinear",
    "bicubic",
    "lanczos",
    "bilinear_aliased",
    "lanczos_exact",
    "random",
]

CROPS = get_args(Crop)
# Part of the state's format, through `behaviour`.
_PROBED_SIZES = [
    (height, height * ninths // 9)
    for height in (step << shift for shift in range(10) for step in (8, 10, 12, 15))
    for ninths in (3, 5, 6, 7, 9, 12, 14, 16, 27)
]
_FILLS = frozenset({None, *range(256)})

AnyPicture = TypeVar("AnyPicture")


class OutputSizes(NamedTuple):
    """For many pictures: each output's size, and that of its part which is not padding.

    The content is 0 by 0 where the policy refuses the picture.
    """

    height: np.ndarray
    width: np.ndarray
    content_height: np.ndarray
    content_width: np.ndarray

    @classmethod
    def where(cls, is_taken: np.ndarray, *sides: Any) -> "OutputSizes":
        """From a height and a width, and then those of the content if they are others."""
        height, width, *content = (side * is_taken.astype(np.int64) for side in sides)
        return cls(height, width, *content or (height, width))


class ResizePolicy(ABC):
    """Arithmetic from a picture's size to a `Geometry`. Subclass it and write `geometry`.

    A policy whose `filter` or `crop` attribute is "random" has that part drawn for each sample.
    """

    _apply: ClassVar[Callable[..., Any]]  # The package sets it, since this one knows no pixels.

    def __init_subclass__(cls) -> None:
        if "output_sizes" not in vars(cls):  # Its parent's may not agree with its `geometry`.
            cls.output_sizes = ResizePolicy.output_sizes  # type: ignore[method-assign]

    @abstractmethod
    def geometry(self, height: int, width: int) -> Geometry:
        """How an upright picture of this size is resized. Raises ValueError if it can't be."""

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        """What `geometry` gives for arrays of positive sides.

        A plan may ask for a million, so the built-in policies work on whole arrays.
        """
        found = np.zeros((len(height), 4), np.int64)
        for number, size in enumerate(zip(height.tolist(), width.tolist(), strict=True)):
            try:
                geometry = check_geometry(self.geometry(*size))
            except ValueError:  # It is reported when the sample's turn comes, with its key.
                continue
            found[number] = *geometry.size, *geometry.content
        return OutputSizes(*found.T)

    def draw(self, height: int, width: int, draws: Draws) -> Geometry:
        """The geometry with its random parts drawn. Its `size` must be that of `geometry`."""
        geometry = self.geometry(height, width)
        if getattr(self, "filter", None) == "random":
            filter = PILLOW_FILTERS[draws.below("filter", len(PILLOW_FILTERS))]
            geometry = replace(geometry, filter=filter)
        if getattr(self, "crop", None) == "random":
            y, x = (max(0, r - s) for r, s in zip(geometry.resized, geometry.size, strict=True))
            offset = (draws.below("crop y", y + 1), draws.below("crop x", x + 1))
            geometry = replace(geometry, offset=offset)
        return geometry

    def __call__(
        self, picture: AnyPicture, *, seed: int = 0, layout: str | None = None
    ) -> AnyPicture:
        """Resize a PIL image, an array or a tensor exactly as the loader would, for inference.

        Arrays are (H, W), (H, W, C) or (F, H, W, C); tensors are (H, W), (C, H, W) or (C, F, H, W).
        `layout`, such as "CHW", says otherwise. The result has the input's type, layout and dtype.
        Floats lie in [0, 1], or in [-1, 1] if any is negative.
        """
        return self._apply(picture, Draws(mix(seed)), layout)


@dataclass(frozen=True)
class OneOf(ResizePolicy):
    """Several resolutions in one run: on each pass, a sample draws one policy by weight."""

    policies: Sequence[ResizePolicy]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.policies, list | tuple) or not self.policies:
            raise ValueError(f"OneOf takes a list of policies, not {self.policies!r}")
        policies = tuple(as_policy(policy) for policy in self.policies)
        if any(isinstance(policy, OneOf) for policy in policies):
            raise ValueError("OneOf can't hold another OneOf; list all policies in one")
        weights = self.weights
        if weights is None:
            weights = [1.0] * len(policies)
        if not isinstance(weights, list | tuple) or len(weights) != len(policies):
            raise ValueError(f"weights must be {len(policies)} numbers, not {weights!r}")
        settle(
            self, policies=policies, weights=tuple(check_positive("a weight", w) for w in weights)
        )

    def choose(self, draws: Draws) -> Any:
        """The number of the policy that a sample takes, or an array of them for many samples."""
        bounds = np.cumsum(self.weights or ())
        return np.searchsorted(bounds[:-1] / bounds[-1], draws.uniform("policy"), side="right")

    def geometry(self, height: int, width: int) -> Geometry:
        """That of the first policy."""
        return self.policies[0].geometry(height, width)

    def draw(self, height: int, width: int, draws: Draws) -> Geometry:
        return self.policies[self.choose(draws)].draw(height, width, draws)


@dataclass(frozen=True)
class StoredSize(ResizePolicy):
    """What `resize=None` means."""

    def geometry(self, height: int, width: int) -> Geometry:
        return Geometry((height, width), (0, 0), (height, width), "bicubic")

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        return OutputSizes(height, width, height, width)


@dataclass(frozen=True)
class _Adopted(ResizePolicy):
    """A user's object that has a `geometry` method but is not our subclass."""

    policy: Any

    def geometry(self, height: int, width: int) -> Geometry:
        found = self.policy.geometry(height, width)
        if isinstance(found, Geometry):
            return found
        parts = (tuple(found.resized), tuple(found.offset), tuple(found.size))
        return Geometry(*parts, filter=getattr(found, "filter", "bilinear"))


def as_policy(resize: Any) -> ResizePolicy:
    if resize is None:
        return StoredSize()
    if isinstance(resize, type) or not callable(getattr(resize, "geometry", None)):
        raise TypeError(f"resize must be a policy such as wl.Cover(512, 512), not {resize!r}")
    if isinstance(resize, ResizePolicy):
        return resize
    return _Adopted(resize)


def alternatives(policy: ResizePolicy) -> Sequence[ResizePolicy]:
    if isinstance(policy, OneOf):
        return policy.policies
    return (policy,)


def describe(value: Any) -> str:
    """An option in words that stay the same between processes and releases, for saved states.

    Defaults are left out, so that a new argument doesn't make old states look changed.
    """
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if dataclasses.is_dataclass(value):
        pairs = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value)]
        settings = {name: v for name, v, default in pairs if describe(v) != describe(default)}
    elif hasattr(value, "geometry"):
        settings = dict(sorted(getattr(value, "__dict__", {}).items()))
    elif isinstance(value, str | int | float | None):
        return repr(value)
    else:
        return type(value).__name__
    inside = ", ".join(f"{n}={describe(v)}" for n, v in settings.items() if not n.startswith("_"))
    return f"{type(value).__name__}({inside})"


def behaviour(policy: ResizePolicy) -> str | None:
    """A checksum of what a user's own policy makes of many sizes. None for ours.

    It notices a change wherever the policy keeps its settings, and is blind to its caches.
    """
    own = [
        one
        for one in alternatives(policy)
        if isinstance(one, _Adopted) or not type(one).__module__.startswith("wdsloader.")
    ]
    checksum = 0
    for one, (height, width) in itertools.product(own, _PROBED_SIZES):
        try:
            found = one.geometry(height, width)
            outcome = [*map(int, (*found.resized, *found.offset, *found.size)), found.filter]
        except Exception:  # It may know only the sizes that its data has.
            outcome = []
        checksum = zlib.crc32(repr(outcome).encode(), checksum)
    return f"{checksum:08x}" if own else None


def check_policy(policy: Any, *whole_numbers: str) -> None:
    settle(policy, **{name: check_int(name, getattr(policy, name)) for name in whole_numbers})
    check_choice("filter", policy.filter, get_args(FilterName))
    check_choice("crop", getattr(policy, "crop", "center"), CROPS)


def check_stretch(policy: Any) -> None:
    if check_bool("stretch", policy.stretch) and policy.crop != type(policy).crop:
        raise ValueError(f"with stretch=True nothing is cropped, so drop crop={policy.crop!r}")


def check_geometry(geometry: Any) -> Geometry:
    """What a user's policy returned. Kept out of `Geometry`, which is made for every sample."""
    if not isinstance(geometry, Geometry):
        raise TypeError(f"a resize policy must return a wl.Geometry, not {geometry!r}")
    sides = (*geometry.resized, *geometry.offset, *geometry.size)
    if len(sides) != 6 or not all(isinstance(side, int | np.integer) for side in sides):
        raise TypeError(f"a resize policy must give pairs of whole numbers, not {geometry}")
    if geometry.fill not in _FILLS:
        raise TypeError(
            f"a resize policy's fill must be a level from 0 to 255, not {geometry.fill}"
        )
    return geometry


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise ValueError(f"a picture of {height}x{width} is empty")


def fixed_filter(policy: Any) -> str:
    """The policy's filter, or its class's default if that is still to be drawn."""
    if policy.filter == "random":
        return type(policy).filter
    return policy.filter


def cropped(policy: Any, resized: Size, size: Size, centre: Size | None = None) -> Geometry:
    offset = centre or ((resized[0] - size[0]) // 2, (resized[1] - size[1]) // 2)
    if policy.crop == "top_left":
        offset = (0, 0)
    return Geometry(resized, offset, size, fixed_filter(policy))
