"""A state as text: `wds3:<head>:<counters>:<taken>:<CRC-32>`.

The head is the same all through a round. `taken` has a bit for each sample of the round, which is
set once that sample has been delivered. Both are compressed with zstd, and in Base64.
"""

import functools
import json
import re
import zlib
from base64 import b64decode, b64encode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.plan.inputs import StepSlots
from wdsloader.plan.position import LossMean, SavedSet
from wdsloader.plan.progress import EarlierFilter, Order, Progress
from wdsloader.plan.spans import Spans

FORMAT = 3
_FORM = re.compile(r"(?P<checked>wds(?P<format>\d{1,9}):(?P<content>.*)):(?P<crc>[0-9a-f]{8})")
_ZSTD = pa.Codec("zstd")
_END_OF_JSON = b"\0"
_MOST_UNPACKED = 2**31  # bytes


class Head(NamedTuple):
    """What all states of a round have in common."""

    # The run's options, to say what has changed
    words: dict[str, str]
    stages: int  # a checksum of those that have begun
    loss_unit: str
    accumulate: int

    # The round's `RoundStart`, which explains these
    slots: StepSlots
    sets: list[SavedSet]  # each with what it had delivered before the round
    absent: list[SavedSet]
    step: int
    micro: int
    dealt: int
    mean: LossMean

    # From the round's `Schedule`, once it has begun
    indexes: list[Spans] = []  # noqa: RUF012 - the round's samples, by data set
    round_steps: int = 0
    round_dealt: int = 0
    round_mean: LossMean = LossMean()


class Counters(NamedTuple):
    """As in a `Position`."""

    epoch: int
    step: int
    micro: int
    first_step: int
    elapsed: int


class Saved(NamedTuple):
    """A state that has been read."""

    head: Head
    counters: Counters
    taken: np.ndarray  # for each of the head's `indexes`, end to end


def write_head(head: Head) -> tuple[str, int]:
    """The start of a state, and its CRC. JSON is followed by the edges of all its `Spans`."""
    gaps: list[np.ndarray] = [np.zeros(0, np.int64)]

    def plain(value: Spans | Progress) -> Any:
        """In the JSON, a `Spans` is only the count of its edges."""
        if isinstance(value, Progress):
            return vars(value)
        gaps.append(np.diff(value.edges, prepend=0))
        return len(value.edges)

    text = json.dumps(head._asdict(), default=plain, separators=(",", ":"))
    # Gaps are small numbers, so their low bytes and their high bytes compress best apart.
    planes = np.concatenate(gaps).astype("<i8").view(np.uint8).reshape(-1, 8).T
    data = text.encode() + _END_OF_JSON + planes.tobytes()
    start = f"wds{FORMAT}:{_packed(data)}"
    return start, zlib.crc32(start.encode())


def write_state(head: tuple[str, int], counters: tuple[int, ...], taken: np.ndarray) -> str:
    """`head` is from `write_head`, which need be called only once a round."""
    start, crc_of_start = head
    numbers = ",".join(map(str, counters))
    rest = f":{numbers}:{_packed_bits(np.packbits(taken).tobytes())}"
    crc = zlib.crc32(rest.encode(), crc_of_start)
    return f"{start}{rest}:{crc:08x}"


@functools.lru_cache(64)
def _packed_bits(bits: bytes) -> str:
    """Every batch has a state, and these repeat."""
    return _packed(bits)


def _packed(data: Any) -> str:
    compressed = _ZSTD.compress(data, asbytes=True)
    return f"{len(data)},{b64encode(compressed).decode()}"


def _unpacked(text: str) -> bytes:
    size, compressed = text.split(",")
    if int(size) > _MOST_UNPACKED:
        raise ValueError("it is too large")
    return bytes(_ZSTD.decompress(b64decode(compressed), int(size), asbytes=True))


def malformed(text: object) -> ValueError:
    return ValueError(
        f"the state is malformed: {text!r:.80}. Pass, unchanged, what state_dict() or "
        "batch['state'] gave"
    )


class Envelope(NamedTuple):
    """What states of every format have in common."""

    format: int
    content: str


def open_state(text: str) -> Envelope:
    """Raises unless the state is whole, and of a format that this release knows."""
    parts = None
    if isinstance(text, str) and text.isascii():
        parts = _FORM.fullmatch(text)
    if parts is None:
        raise malformed(text)
    format = int(parts["format"])
    if format > FORMAT:
        raise ValueError(
            f"the state has format version {format}, from a newer wdsloader; this one reads "
            f"up to version {FORMAT}. Upgrade wdsloader"
        )
    if zlib.crc32(parts["checked"].encode()) != int(parts["crc"], 16):
        raise malformed(text)
    return Envelope(format, parts["content"])


def read_state(text: str) -> Saved:
    """Of today's format."""
    content = open_state(text).content
    try:
        packed_head, counters, packed_taken = content.split(":")
        head = _read_head(_unpacked(packed_head))
        count = sum(map(len, head.indexes))
        taken = np.unpackbits(np.frombuffer(_unpacked(packed_taken), np.uint8), count=count)
        return Saved(head, Counters(*map(int, counters.split(","))), taken.view(bool))
    except (ValueError, TypeError, LookupError, OSError) as error:
        raise malformed(text) from error


def _read_head(data: bytes) -> Head:
    text, _, planes = data.partition(_END_OF_JSON)
    gaps = np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view("<i8")[:, 0]
    used = 0

    def next_spans(edges: int) -> Spans:
        nonlocal used
        used += edges
        return Spans(np.cumsum(gaps[used - edges : used]))

    def saved_set(items: list[Any]) -> SavedSet:
        *facts, progress = items
        progress["orders"] = tuple(map(Order._make, progress["orders"]))
        progress["earlier"] = tuple(map(EarlierFilter._make, progress["earlier"]))
        progress["ahead"] = next_spans(progress["ahead"])
        return SavedSet._make([*facts, Progress(**progress)])

    # In the order in which `write_head` met the spans.
    head = Head(**json.loads(text))
    return head._replace(
        sets=list(map(saved_set, head.sets)),  # type: ignore[arg-type]
        absent=list(map(saved_set, head.absent)),  # type: ignore[arg-type]
        indexes=list(map(next_spans, head.indexes)),  # type: ignore[arg-type]
        slots=StepSlots(*head.slots),
        mean=LossMean(*head.mean),
        round_mean=LossMean(*head.round_mean),
    )
