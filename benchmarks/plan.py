"""The plan's quality, on made-up shapes of images and clips. startup.py measures its cost.

python benchmarks/plan.py quality    padding, idle time and locality, with baselines
python benchmarks/plan.py mixing     how many shards a batch draws on, and what resampling sees
python benchmarks/plan.py packing    budget used, idle time and mixing of packed batches
python benchmarks/plan.py variety    how often the same samples share a batch in a small set
python benchmarks/plan.py states     the size of a state, and the time to make one
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import combinations, islice, pairwise, product
from statistics import NormalDist

import numpy as np

from wdsloader.basics.ragged import run_lengths
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.scale import Area
from wdsloader.plan.costs import cells
from wdsloader.plan.inputs import Cluster, PlanOptions, PlanSet
from wdsloader.plan.planner import Planner
from wdsloader.plan.summary import summarise

IMAGE_SHARE = 0.3
SETS = ((200, 8), (2_000, 8), (2_000, 64), (20_000, 64), (1_000_000, 64), (1_000_000, 1024))
LIMITS = {"batch_size=4": {"batch_size": 4}, "max_tokens=65536": {"max_tokens": 65536}}
# Samples, ranks, rows of a batch, the share that a filter keeps, and whether all have one shape.
STATES = (
    (2_000, 1, 4, 1, False),
    (10**7, 8, 32, 1, True),
    (10**7, 8, 4, 1, False),
    (10**7, 8, 4, 0.7, False),
    (10**7, 8, 4, 0.01, False),
    (10**7, 1024, 4, 1, False),
    (10**7, 1024, 4, 0.7, False),
)


@dataclass(eq=False)
class MadeUp(PlanSet):
    """The untidy mix. Each sample's shape is a hash of its place, so no table need be stored.

    Width over height is exp(normal(0.25, 0.4)), within 0.4 to 2.6. Clips have 9 to 119 frames.
    """

    separate: bool = False  # Each shard holds only images or only clips.
    all_fields: bool = False
    one_shape: bool = False

    def __post_init__(self):
        normal = NormalDist(0.25, 0.4)
        aspects = np.exp([normal.inv_cdf((n + 0.5) / 4096) for n in range(4096)]).clip(0.4, 2.6)
        self.sizes = np.array([Area(480, 832).geometry(720, round(720 * a)).size for a in aspects])
        self.frames = np.array([Frames(81).used(stored) for stored in range(9, 120)])

    def measure(self, places, passes, stage):
        shard, row = np.divmod((places * (not self.one_shape)).astype(np.uint64), int(self.rows[0]))
        shard |= np.uint64(int(self.name) << 32)
        draws = Draws(mix(shard, row))
        image = (Draws(shard) if self.separate else draws).uniform("kind") < IMAGE_SHARE
        table = np.empty((len(shard), 4), np.int64)
        table[:, 0] = np.where(image, 1, self.frames[draws.bits("frames") % len(self.frames)])
        table[:, 1:3] = self.sizes[draws.bits("size") % len(self.sizes)]
        table[:, 3] = table[:, 0] * table[:, 1] * table[:, 2]
        if not self.all_fields:
            return table
        # Source and target, up to 3 references of 1,024 tokens, and a text of 16 to 256.
        own = cells(*table[:, :3].T, cell=PlanOptions.token_size)
        others = (draws.bits("refs") % 4 * 1024 + 16 + draws.bits("text") % 241).astype(np.int64)
        return np.column_stack([table, own, 2 * own + others, np.zeros_like(own)])

    def identity(self, shards):
        return self.name

    def selected_by(self, filter):
        return selection(int(self.rows.sum()), float(filter))

    def name_sample(self, place):
        return str(place)

    def report_drawn(self, drawn, places, passes, stage):
        assert not len(places)


def selection(samples, share):
    if share == 1:
        return np.full(-(-samples // 8), 255, np.uint8)
    return np.packbits(np.random.default_rng(0).random(samples, np.float32) < share)


def made_up(samples, shard_size, number=0, share=1.0, **kind):
    """A filter keeps `share` of the samples."""
    shard_size = min(shard_size, samples)
    rows = np.full(samples // shard_size, shard_size)
    return MadeUp(str(number), rows, selection(samples, share), filter=str(share), **kind)


def planner_of(data, ranks, **options):
    cluster = Cluster(rank=0, world_size=ranks, ranks_per_node=8, accumulate=1)
    return Planner(data, PlanOptions(**options), cluster)


def make_planner(samples, shard_size, ranks, separate=False, **options):
    return planner_of([made_up(samples, shard_size, separate=separate)], ranks, **options)


def unbalanced_idle(planner):
    """Idle time if the same batches were dealt to the ranks in random order."""
    runs = planner.rest_of_epoch(planner.start(0))
    cost = np.concatenate([run.batches.cost(planner.options) for run in runs])
    steps = np.random.default_rng(0).permutation(cost).reshape(-1, planner.cluster.world_size)
    return 1 - steps.mean() / steps.max(axis=1).mean()


def well_mixed_share(planner):
    """The share of full batches that draw on 8 shards or more."""
    shards, shard_size = [], planner.sets[0].rows[0]
    for batches, *_ in planner.rest_of_epoch(planner.start(0)):
        table = batches.contents().place.reshape(len(batches), -1)[batches.real == batches.rows]
        shards.append(1 + (np.diff(np.sort(table // shard_size)) != 0).sum(axis=1))
    return (np.concatenate(shards) >= 8).mean()


def coverage(planner, samples):
    """The share of the samples that as many draws see."""
    drawn, runs = [], planner.runs(planner.start(0))
    while sum(map(len, drawn)) < samples:
        drawn.append(next(runs).batches.contents().place)
    return len(np.unique(np.concatenate(drawn)[:samples])) / samples


def pairs_again(planner, epochs=8):
    """The share of the pairs in an epoch's batches that share a batch in the next epoch too."""
    pairs = []
    for epoch in range(epochs):
        pairs.append(set())
        for batches, *_ in planner.rest_of_epoch(planner.start(epoch)):
            places = batches.samples.place[batches.real_members()]
            for batch in np.split(places, np.cumsum(batches.real)[:-1]):
                pairs[-1].update(combinations(sorted(batch.tolist()), 2))
    return np.mean([len(one & following) / len(one) for one, following in pairwise(pairs)])


def quality(shard_size):
    print("| samples | ranks | limit | padding | unbucketed | idle | unbalanced | read at home |")
    print("| --- " * 8 + "|")
    for (samples, ranks), limit in product(SETS, LIMITS):
        planner = make_planner(samples, shard_size, ranks, **LIMITS[limit])
        ours = summarise(planner)
        plain = summarise(make_planner(samples, shard_size, ranks, bucket=False, **LIMITS[limit]))
        print(
            f"| {samples:,} | {ranks:,} | `{limit}` | {ours.padding:.1%} | {plain.padding:.0%} "
            f"| {ours.idle:.1%} | {unbalanced_idle(planner):.0%} | {ours.home:.0%} |"
        )


def mixing(samples, shard_size):
    print("| ranks | shard size | shards | batches of 32 from 8 shards or more |")
    print("| --- " * 4 + "|")
    for ranks, (size, separate) in product((8, 64), ((1000, False), (1000, True), (10_000, False))):
        share = well_mixed_share(make_planner(samples, size, ranks, separate, batch_size=32))
        print(f"| {ranks} | {size:,} | {'separate' if separate else 'mixed'} | {share:.2%} |")
    print("\n| limit | shards | endless | `batches_per_epoch=100` |")
    print("| --- " * 4 + "|")
    for limit, separate in product(LIMITS, (False, True)):
        options = LIMITS[limit] | {"separate": separate, "resampled": True}
        endless, short = (
            coverage(make_planner(samples, shard_size, 64, batches_per_epoch=n, **options), samples)
            for n in (None, 100)
        )
        print(
            f"| `{limit}` | {'separate' if separate else 'mixed'} | {endless:.1%} | {short:.1%} |"
        )


def packed_planner(samples, ranks):
    """Two data sets, with 90% and 10% of the samples."""
    size = min(samples // 10, 1000)
    data = [
        made_up(samples * tenths // 10, size, number, all_fields=True)
        for number, tenths in enumerate((9, 1))
    ]
    return planner_of(data, ranks, max_tokens=131_072, form="packed")


def first_packed_batch():
    """Seconds, and the process's peak MB on Linux."""
    began = time.perf_counter()
    planner = packed_planner(10**8, 1024)
    next(planner.batches(planner.start(0)))
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 976.6


def kinds_by_step(planner):
    """For each step: its samples, and its images, clips and samples of the small data set."""
    found, slots = [], planner.cluster.world_size
    for batches, *_ in planner.rest_of_epoch(planner.start(0)):
        rows, valid = batches.delivered()
        kinds = valid, rows.size[:, 0] == 1, rows.size[:, 0] > 1, rows.dataset == 1
        found.append([batches.summed(one & valid).reshape(-1, slots).sum(axis=1) for one in kinds])
    return np.concatenate(found, axis=1)


def packing():
    print(
        "| samples, ranks | steps | fewest possible | budget used | idle | images in a step "
        "| small set in a step | longest run without a kind | home node |"
    )
    print("| --- " * 9 + "|")
    for samples, ranks in ((200, 8), (2000, 64), (20_000, 64), (10**6, 1024)):
        planner = packed_planner(samples, ranks)
        found = summarise(planner)
        total, images, clips, small = kinds_by_step(planner)
        ranged = [
            "{:.0%} to {:.0%}".format(*np.percentile(n / total, [5, 95])) for n in (images, small)
        ]
        gaps = [
            run_lengths(n > 0)[int(n[0] > 0) :: 2].max(initial=0) for n in (images, clips, small)
        ]
        print(
            f"| {samples:,}, {ranks:,} | {found.steps} | {found.steps * found.budget:.2f} "
            f"| {found.budget:.1%} | {found.idle:.2%} | {' | '.join(ranged)} | {max(gaps)} "
            f"| {found.home:.0%} |"
        )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(first_packed_batch).result()
    print(f"\n100 million samples on 1,024 ranks start in {seconds:.1f} s and {peak:.0f} MB")


def variety():
    print("| samples | pairs that share a batch again | padding |")
    print("| --- " * 3 + "|")
    for samples in (200, 2000):
        planner = make_planner(samples, 1000, 8, batch_size=4)
        epochs = (planner.rest_of_epoch(planner.start(epoch)) for epoch in range(8))
        padding = np.mean([summarise(planner, runs).padding for runs in epochs])
        print(f"| {samples:,} | {pairs_again(planner):.0%} | {padding:.1%} |")


def states_of_round(planner, position):
    """The sizes of a round's states, the CPU time for one, and the position in its middle."""
    steps = next(planner.runs(position)).steps
    after = [batch.after for batch in islice(planner.batches(position), steps - 1)]
    planner.encode(after[0])
    some = after[:: max(len(after) // 64, 1)]
    began = time.process_time()
    sizes = [len(planner.encode(one)) for one in some]
    return sizes, (time.process_time() - began) / len(sizes), after[len(after) // 2]


def states():
    """In an epoch's second round. A disturbed run has had three other clusters and filters."""
    print("| samples | ranks x rows | data | mean size | largest | time | largest if disturbed |")
    print("| --- " * 7 + "|")
    for samples, ranks, rows, share, one_shape in STATES:
        planner = planner_of(
            [made_up(samples, 1000, 0, share, one_shape=one_shape)], ranks, batch_size=rows
        )
        second = next(planner.runs(planner.start(0))).after
        sizes, seconds, middle = states_of_round(planner, second)
        for more, kept in ((8, 0.5), (16, 0.8), (0, 1.0)):
            state = planner.encode(middle)
            data = made_up(samples, 1000, 0, share * kept, one_shape=one_shape)
            planner = planner_of([data], ranks + more, batch_size=rows)
            disturbed, _, middle = states_of_round(planner, planner.decode(state))
        data = "one shape" if one_shape else "mixed shapes"
        if share < 1:
            data += f", {share:.0%} kept"
        print(
            f"| {samples:,} | {ranks:,} x {rows} | {data} | {np.mean(sizes) / 1000:.1f} KB "
            f"| {max(sizes) / 1000:.1f} KB | {seconds * 1e6:,.0f} µs "
            f"| {max(disturbed) / 1000:.1f} KB |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["quality", "mixing", "packing", "variety", "states"])
    parser.add_argument("--samples", type=int, default=10**6, help="for mixing")
    parser.add_argument("--shard-size", type=int, default=1000, help="in samples")
    given = parser.parse_args()
    if given.part == "quality":
        quality(given.shard_size)
    elif given.part == "mixing":
        mixing(given.samples, given.shard_size)
    else:
        {"packing": packing, "variety": variety, "states": states}[given.part]()
