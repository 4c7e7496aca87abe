"""`wl.Field`: which member of a sample becomes which key of a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from wdsloader.basics.checks import check_choice, check_int, check_number, settle
from wdsloader.geometry.pairs import Fit, Sync
from wdsloader.media.masks import MaskMode, MaskReader

KindName = Literal[
    "picture", "mask", "reference", "latent", "latent_reference", "array", "text", "value",
    "bytes", "audio",
]  # fmt: skip

DEFAULT_FIELDS = {"source": "src", "target": "tgt", "prompt": "txt"}

RESERVED_KEYS = frozenset(
    {"mask", "key", "shard", "dataset", "valid", "size", "fps", "loss_weight", "state", "scales"}
    | {"original_size", "resized_size", "crop", "flipped", "image_info", "seed"}
    | {"prompt_bytes", "prompt_length", "field_info"}
)

_COLUMN = "column:"
_DTYPES = (
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool",
)  # fmt: skip


class Slot(NamedTuple):
    """What is known of a member without its sample: enough to match it to a field."""

    suffix: str
    kind: str
    usable: bool


# The members that a sample has, sorted by suffix. A data set has few distinct layouts, so a
# count of each says how many samples suit any choice of fields.
Layout = tuple[Slot, ...]


@dataclass(frozen=True)
class Field:
    """A member to read, for when a plain suffix in `fields` doesn't say enough.

    Args:
        member: A suffix (`src` matches `src.jpg` and `src.mp4`), alternatives (`jpg;png`), a
            pattern (`ref*`), a part of a member (`json:meta.caption`, `safetensors:latent`), a
            column of the index (`column:score`), or a column with a member to fall back on
            (`column:caption;txt`).
        kind: How it is decoded and batched. It follows from the data if left out.
        optional: Keep the samples that lack it, with the field empty and masked.
        resize: A reference's own resize policy.
        dtype: This field's dtype in the batch, in place of the loader's.
        null: What dropout puts in its place: a text, or an array such as the embedding of the
            empty prompt. The default is `""`, or zeros with a false mask.
        mask: How a region mask is read: from its brightness (`grey`, or `inverted` if dark is the
            region), from what is opaque (`alpha`) or clear (`erased`), or as `nonzero` labels.
        sample_rate: For audio, in Hz. The default is 16,000.
        fit: How a picture goes onto a source of another aspect ratio: `stretch`, `crop` (both, to
            their common centre) or `measured` (by the drift that `audit` found). Without it, a
            pair that is over 3% apart is a bad sample.
        sync: How a clip is paired with a source of another length or rate: by `frame` or by
            `time`. Without it, a pair for which that matters is a bad sample.
        channels: 4 keeps a picture's alpha. For audio, 1 or 2.
        weights: The odds of the entries of a list of texts, in its order.
    """

    member: str
    _: KW_ONLY
    kind: KindName | None = None
    optional: bool = False
    resize: Any = None
    dtype: Any = None
    null: Any = None
    mask: MaskMode | None = None
    sample_rate: int | None = None
    fit: Fit | None = None
    sync: Sync | None = None
    channels: int | None = None
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.member, str):
            raise TypeError(f"a field's member is a suffix such as 'src', not {self.member!r}")
        if not self.member.strip(". :"):
            raise ValueError(f"a field's member is a suffix such as 'src', not {self.member!r}")
        if self.kind is not None:
            check_choice("kind", self.kind, get_args(KindName))
        if self.resize is not None and self.kind not in (None, "reference"):
            raise ValueError(f"only a reference has a resize of its own, not a {self.kind}")
        if self.resize is not None and not hasattr(self.resize, "geometry"):
            raise TypeError(f"resize must be a policy such as wl.Area(...), not {self.resize!r}")
        if self.dtype is not None:
            settle(self, dtype=check_choice("dtype", dtype_name(self.dtype), _DTYPES))
        if hasattr(self.null, "detach"):  # A forked worker could not read it from a GPU.
            settle(self, null=self.null.detach().cpu())
        if self.mask is not None:
            check_choice("mask", self.mask, get_args(MaskMode))
        if self.sample_rate is not None:
            settle(self, sample_rate=check_int("sample_rate", self.sample_rate, 1, 768_000))
        if self.fit is not None:
            check_choice("fit", self.fit, get_args(Fit))
        if self.sync is not None:
            check_choice("sync", self.sync, get_args(Sync))
        if self.channels is not None:
            settle(self, channels=check_int("channels", self.channels, 1, 4))
        if self.weights is not None:
            settle(self, weights=_checked_weights(self.weights))

    @cached_property
    def mask_reader(self) -> MaskReader:
        return MaskReader(self.mask or "auto")

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns of the index that it reads, in the order in which they are tried."""
        parts = self.member.split(";")
        return tuple(part.removeprefix(_COLUMN) for part in parts if part.startswith(_COLUMN))

    @cached_property
    def _stored(self) -> tuple[str, str, str]:
        parts = (part for part in self.member.split(";") if not part.startswith(_COLUMN))
        return ";".join(parts).partition(":")

    @property
    def suffixes(self) -> str:
        """The part that names members of the tar. It is empty if only columns are read."""
        return self._stored[0]

    @property
    def path(self) -> str:
        """What follows the colon: a JSON path, a tensor's name or a column's."""
        return self.columns[0] if self.is_column else self._stored[2]

    @property
    def is_column(self) -> bool:
        return bool(self.columns) and not self.suffixes

    @property
    def is_pattern(self) -> bool:
        return "*" in self.suffixes


FieldsOption = Mapping[str, str | Field]


def _checked_weights(weights: Any) -> tuple[float, ...]:
    if not isinstance(weights, list | tuple):
        raise TypeError(f"weights must be a list of numbers, such as [3, 1], not {weights!r}")
    numbers = tuple(check_number("a weight", weight) for weight in weights)
    if not any(numbers) or not all(0 <= number < math.inf for number in numbers):
        raise ValueError(f"weights must be finite, at least 0, and not all 0, not {weights!r}")
    return numbers


def dtype_name(dtype: Any) -> str:
    """Of a torch or NumPy dtype, or of a name."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def parse_fields(fields: FieldsOption | None) -> dict[str, Field]:
    fields = DEFAULT_FIELDS if fields is None else fields
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise TypeError(f"fields maps batch keys to members, like {DEFAULT_FIELDS}, not {fields!r}")
    if not fields:
        raise ValueError(f"fields is empty; the default is {DEFAULT_FIELDS}")
    for name in fields:
        if name in RESERVED_KEYS or (name.endswith("_mask") and name[:-5] in fields):
            raise ValueError(f"{name!r} is a reserved batch key; give the field another name")
    return {name: f if isinstance(f, Field) else Field(f) for name, f in fields.items()}
