"""Dynamic resolution: each picture covers the template nearest to its aspect ratio."""

import functools
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import resources
from typing import Any, Literal, NamedTuple

import numpy as np

from wdsloader.basics.checks import check_choice, check_ints, check_positive, settle
from wdsloader.geometry.geometry import Geometry, Size
from wdsloader.geometry.policy import (
    Crop,
    FilterName,
    OutputSizes,
    ResizePolicy,
    check_policy,
    check_size,
    check_stretch,
    cropped,
)
from wdsloader.geometry.scale import Cover, covering, rounded_down

_PIN_TOLERANCE = 0.03
_FRAMES_PER_STEP = 4  # the time stride of Infinity's VAE


class _AspectEntry(NamedTuple):
    aspect: float  # a label for height / width; the size only comes near it
    size: Size
    scales: Sequence[Sequence[int]] = ()


@functools.cache
def _families() -> dict[str, dict[str, list[dict[str, Any]]]]:
    return json.loads(resources.files(__package__).joinpath("templates.json").read_bytes())


@dataclass(frozen=True)
class Template(ResizePolicy):
    """`Template("infinity", "0.25M")`, or `Template([(512, 512), (384, 672)])` for your own sizes.

    `aspect`, as height / width, pins one template for all pictures. `nearest` says by which ratio
    a template is chosen, from sides that are rounded down to multiples of `stored_unit`. With
    `stretch`, a picture is stretched to its template, and not cropped.
    """

    family: str | Sequence[Size]
    size: str | None = None
    aspect: float | None = None
    _: KW_ONLY
    filter: FilterName = "lanczos"
    crop: Crop = "center"
    stretch: bool = False
    nearest: Literal["h/w", "w/h"] = "h/w"
    stored_unit: int = 1

    def __post_init__(self) -> None:
        check_policy(self, "stored_unit")
        check_stretch(self)
        check_choice("nearest", self.nearest, ("h/w", "w/h"))
        if isinstance(self.family, str):
            sizes = _families()[check_choice("family", self.family, _families())]
            if isinstance(self.size, int):
                settle(self, size=str(self.size))
            check_choice(f"the size of a {self.family} template", self.size, sizes)
        elif isinstance(self.family, list | tuple) and self.family and self.size is None:
            settle(self, family=tuple(check_ints("a size", size, "(H, W)") for size in self.family))
        else:
            raise ValueError(
                f"Template takes a family and a size, or a list of (H, W), not {self.family!r} "
                f"and {self.size!r}"
            )
        if self.aspect is not None:
            settle(self, aspect=check_positive("aspect", self.aspect))
            if abs(self._entries[self._choose(1, 1)].aspect / self.aspect - 1) > _PIN_TOLERANCE:
                labels = ", ".join(
                    f"{a:g}" for a in sorted(entry.aspect for entry in self._entries)
                )
                raise ValueError(f"aspect must be near one of {labels}, not {self.aspect}")

    @functools.cached_property
    def _entries(self) -> list[_AspectEntry]:
        if not isinstance(self.family, str):
            return [_AspectEntry(height / width, (height, width)) for height, width in self.family]
        stored = _families()[self.family][self.size or ""]
        return [_AspectEntry(e["aspect"], tuple(e["size"]), e.get("scales", ())) for e in stored]

    @functools.cached_property
    def _ratios(self) -> list[float]:
        if self.nearest == "h/w":
            return [entry.aspect for entry in self._entries]
        return [entry.size[1] / entry.size[0] for entry in self._entries]

    def _ratio(self, height: Any, width: Any) -> Any:
        height, width = (
            rounded_down(height, self.stored_unit),
            rounded_down(width, self.stored_unit),
        )
        if self.aspect:
            height, width = self.aspect, 1
        if self.nearest == "h/w":
            return height / width
        return width / height

    def _choose(self, height: int, width: int) -> int:
        """The earlier wins a tie."""
        ratio = self._ratio(height, width)
        distances = [abs(ratio - own) for own in self._ratios]
        return distances.index(min(distances))

    def geometry(self, height: int, width: int) -> Geometry:
        check_size(height, width)
        size = self._entries[self._choose(height, width)].size
        if self.stretch:
            return cropped(self, size, size)
        return cropped(self, covering(height, width, size), size)

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        ratio, chosen, least = self._ratio(height, width), np.zeros(len(height), np.int64), np.inf
        for number, own in enumerate(self._ratios):
            distance = abs(ratio - own)
            np.copyto(chosen, number, where=distance < least)
            least = np.minimum(distance, least)
        h, w = np.array([entry.size for entry in self._entries], np.int64).T[:, chosen]
        return OutputSizes(h, w, h, w)

    def scales(self, height: int, width: int, frames: int = 1) -> list[list[int]] | None:
        """The [t, h, w] schedule of the template with this output size, if its family has one."""
        steps = frames // _FRAMES_PER_STEP + 1
        for entry in self._entries:
            if entry.size == (height, width) and entry.scales:
                return [[min(t, steps), h, w] for t, h, w in entry.scales]
        return None


def has_scales(policy: ResizePolicy) -> bool:
    return isinstance(policy, Template) and bool(policy._entries[0].scales)


def pinned_to(policy: ResizePolicy, size: Size) -> ResizePolicy:
    """The policy for a leftover sample that joins a batch of another template."""
    if not isinstance(policy, Template):
        return policy
    return Cover(*size, filter=policy.filter, crop=policy.crop)
