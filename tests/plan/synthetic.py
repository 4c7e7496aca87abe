"""Planners over made-up data sets."""

import zlib
from dataclasses import dataclass, field, fields
from itertools import islice

import numpy as np

from wdsloader.geometry.draws import mix
from wdsloader.plan.costs import cells
from wdsloader.plan.inputs import Cluster, Measure, PlanOptions, PlanSet
from wdsloader.plan.planner import Planner

SHAPES = ((1, 32, 48), (1, 48, 32), (1, 32, 32), (5, 32, 48), (9, 48, 32), (17, 32, 32))
UNUSABLE = (0, 0, 0)


@dataclass(eq=False)
class MadeUp(PlanSet):
    """A hash of its place gives each sample one of `shapes`. Each odd stage halves the height.

    `filter` is "N/M", which selects about one place in N, and others for another M.
    """

    selected: np.ndarray = None
    shapes: tuple = SHAPES
    has_text: bool = False  # of 0 to 2 tokens, as a field with a shape of its own
    removed: frozenset = frozenset()
    content: str = ""  # its name, unless given
    measured: list = field(default_factory=list)
    passed_over: list = field(default_factory=list)

    def __post_init__(self):
        self.rows, self.content = np.array(self.rows, np.int64), self.content or self.name
        self.selected = self.selected_by(self.filter)
        self.words = {"where": self.filter, "repeats": str(self.repeats), **self.words}

    def identity(self, shards):
        return f"{self.content} {zlib.crc32(self.rows[:shards].tobytes())}"

    def selected_by(self, filter):
        flags = np.ones(self.rows.sum(), bool)
        if filter:
            one_in, salt = map(int, filter.split("/"))
            flags = mix(salt, np.arange(len(flags), dtype=np.uint64)) % one_in == 0
            flags[0] = True
        flags[list(self.removed)] = False
        return np.packbits(flags)

    def places(self):
        return np.flatnonzero(np.unpackbits(self.selected)).tolist()

    def shape_of(self, place, stage=0):
        choice = mix(zlib.crc32(self.content.encode()), np.asarray(place, np.uint64)) >> 40
        size = np.array(self.shapes)[choice % len(self.shapes)]
        size[:, 1] //= 1 + stage % 2
        return size

    def measure(self, places, passes, stage):
        self.measured.append(len(places))
        size = self.shape_of(places, stage)
        if not self.has_text:
            return np.column_stack([size, size.prod(axis=1)])
        table = np.ones((len(size), Measure.OWN_SHAPES + 4), np.int64)
        table[:, :3], table[:, Measure.PIXELS] = size, size.prod(axis=1)
        table[:, Measure.CELLS] = cells(*size.T, cell=PlanOptions.token_size)
        table[:, Measure.FORM] = table[:, Measure.OWN_SHAPES] = places % 3
        table[:, Measure.TOKENS] = table[:, Measure.CELLS] + places % 3
        return table

    def name_sample(self, place):
        return f"{self.name}: sample {place}"

    def report_drawn(self, drawn, places, passes, stage):
        self.passed_over += places.tolist()


def datasets(*rows, weights=None, **alike):
    weights = weights or [None] * len(rows)
    return [
        MadeUp(f"set{number}", own, weight=weight, **alike)
        for number, (own, weight) in enumerate(zip(rows, weights, strict=True))
    ]


def planner(data, world=1, accumulate=1, per_node=8, rank=0, **options):
    unsaid = ("stages", "loss_unit")
    words = {name: str(value) for name, value in options.items() if name not in unsaid}
    cluster = Cluster(rank, world, per_node, accumulate)
    return Planner(data, PlanOptions(words=words, **options), cluster)


def keys(*batches):
    """The (data set, place) of the valid rows."""
    return [
        tuple(k) for b in batches for k in np.column_stack([b.dataset, b.place])[b.valid].tolist()
    ]


def every_key(data):
    return [(number, place) for number, one in enumerate(data) for place in one.places()]


def take_steps(plan, count, position=None):
    """The next steps, each as a flat list of batches."""
    steps = islice(plan.steps(position or plan.start(0)), count)
    return [flat(step.batches) for step in steps]


def epoch_steps(plan, position=None):
    steps = []
    for step in plan.steps(position or plan.start(0)):
        steps.append(flat(step.batches))
        if steps[-1][-1].ends_epoch:
            return steps


def flat(steps):
    return [batch for step in steps for batch in step]


def whole(batch):
    """Everything about a batch, in a form that compares."""
    values = (getattr(batch, one.name) for one in fields(batch))
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
