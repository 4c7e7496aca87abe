"""Training, resumes on other ranks, appends, removals, annotations and kills, interleaved."""

import json
import random
from collections import defaultdict
from itertools import chain, repeat

import pytest

import wdsloader as wl
from tests.dataset.changing import GOOD, ChangingSet, killed_after
from tests.integrations.launch import run_command
from tests.paths import ROOT
from tests.samples import valid_keys
from tests.servers import bucket, s3_server  # noqa: F401
from wdsloader.catalog.requests import describe
from wdsloader.plan import queue, quotas, windows

pytestmark = pytest.mark.slow

MODES = {
    "finite": {"batch_size": 2},
    "finite-tokens": {"max_tokens": 8},
    "endless": {"batch_size": 2, "resampled": True},
    "endless-tokens": {"max_tokens": 8, "resampled": True},
    "epochs": {"batch_size": 3, "resampled": True, "batches_per_epoch": 4},
}


class Run:
    """Jobs that follow each other. `passes` has the keys of each pass over each data set."""

    def __init__(self, sets, options, seed):
        self.sets, self.options, self.random = sets, options, random.Random(seed)
        self.state, self.passes = None, defaultdict(list)
        self.chosen = defaultdict(list)  # by data set, what each job's version would choose
        self.during = defaultdict(list)  # by pass, those of the jobs since it began
        self.began_with = {}  # by pass, that of the job that began it

    def change_something(self):
        one, random = self.random.choice(self.sets), self.random
        before, spare = dict(one.scores), sorted(set(one.scores) - set(sorted(one.good())[:6]))
        some = random.sample(spare, min(len(spare), 3))
        changes = [lambda: one.append(random.randint(1, 9), random.choice([0.0, 1.0, 1.0]))]
        changes += [one.index]
        if some:
            changes += [
                lambda: one.remove(some),
                lambda: one.remove(some, purge=True),
                lambda: one.rescore({key: random.random() for key in some}),
            ]
        with killed_after(random.choice([10**6, random.randint(0, 14)])):
            random.choice(changes)()
        stored = one.stored()
        assert stored in (before, one.scores)
        one.scores = stored

    def job(self, steps, changes):
        clusters = [(1, 1), (2, 1), (1, 2), (3, 1), (2, 2)]
        # A connection to the object store takes a while to make, so it gets fewer ranks.
        world, accumulate = self.random.choice(clusters[: 3 if self.sets[0].options else None])
        weights = (2, 1) if self.options.get("resampled") and self.sets[1:] else (None, None)
        data = [
            wl.Shards(one.folder, where=GOOD, weight=weight)
            for one, weight in zip(self.sets, weights, strict=False)
        ]
        options = self.options | {"world_size": world, "accumulate": accumulate, "threads": 1}
        options |= {"storage_options": self.sets[0].options, "on_error": "raise"}
        options |= {"prefetch_bytes": 1}
        loaders = [wl.Loader(data, rank=rank, **options) for rank in range(world)]
        alive = {key for one in self.sets for key in one.good()}
        for number, one in enumerate(self.sets):
            self.chosen[number].append(one.good())
        for number, pass_number in self.began_with:
            self.during[number, pass_number].append(self.chosen[number][-1])
        for loader in loaders if self.state else ():
            loader.load_state_dict({"state": self.state})
        ranks = [self._batches(loader, read=changes > 0) for loader in loaders]
        for _ in range(steps * accumulate):
            if self.random.random() < changes / steps / accumulate:
                self.change_something()
            batches = [next(rank) for rank in ranks]
            (self.state,) = {batch["state"] for batch, _ in batches}
            for batch, planned in batches:
                assert set(valid_keys([batch])) <= alive
                self._record(batch, planned)
        for rank, loader in zip(ranks, loaders, strict=True):
            next(rank)  # This batch is lost with the job.
            loader.close()

    def _batches(self, loader, read):
        """With their planned form, which says what pass each sample is of."""
        planner, position = loader._cursor.planner, loader._cursor.position
        planned = describe(loader._catalog, planner.batches(position), planner.encode)
        batches = chain.from_iterable(repeat(loader)) if read else planned
        return zip(batches, planner.batches(position), strict=True)

    def _record(self, batch, planned):
        places = zip(planned.dataset.tolist(), planned.pass_number.tolist(), strict=True)
        for key, valid, place in zip(batch["key"], batch["valid"], places, strict=True):
            self.passes[place] += [key] if valid else []
            self.began_with.setdefault(place, self.chosen[place[0]][-1])

    def finish(self):
        """Go on without changes, until every pass that met one has ended."""
        begun = {n: max(p for d, p in self.passes if d == n) for n in range(len(self.sets))}
        while any((n, last + 2) not in self.passes for n, last in begun.items()):
            self.job(40, 0)
        for (number, pass_number), keys in self.passes.items():
            assert len(keys) == len(set(keys)), "a sample was repeated"
            if pass_number > begun[number]:
                continue
            # A filter's result counts at once, and an appended sample from the next pass.
            chosen = [self.began_with[number, pass_number], *self.during[number, pass_number]]
            always = set.intersection(*chosen) & self.chosen[number][-1]
            assert always <= set(keys), "a sample was lost"


def interleave(sets, options, seed, jobs):
    run = Run(sets, options, seed)
    for _ in range(jobs):
        run.job(run.random.randint(1, 5), changes=1)
        run.change_something()
    run.job(2, 0)
    run.finish()


@pytest.mark.parametrize(
    ("start", "mode"),
    [
        ("format 1", "finite"), ("format 1", "endless"), ("new", "finite-tokens"),
        ("new", "epochs"), ("mix", "finite"), ("mix", "endless-tokens"),
    ],
)  # fmt: skip
def test_no_sample_is_lost_repeated_or_delivered_after_its_removal(
    tmp_path, monkeypatch, mode, start
):
    monkeypatch.setattr(windows, "SMALLEST_WINDOW", 4)  # so that a pass has several rounds
    monkeypatch.setattr(quotas, "_AMPLE_STEPS", 4)
    monkeypatch.setattr(quotas, "_FEWEST_STEPS", 2)
    monkeypatch.setattr(quotas, "_PIECES_PER_WINDOW", 1)
    monkeypatch.setattr(queue, "_FEWEST_DONE", 1)
    sets = [ChangingSet.of_format_1(tmp_path / "old")] if start != "new" else []
    if start != "format 1":
        sets.append(ChangingSet(tmp_path / "new", "b"))
        for count in (9, 7, 11):
            sets[-1].append(count)
    options = MODES[mode] | {"resize": wl.Area(16, 16, unit=8), "frames": wl.Frames(1)}
    interleave(sets, options, f"{mode} {start}", jobs=7)


def test_on_an_object_store(s3_server, bucket):  # noqa: F811
    remote = ChangingSet(f"{bucket}/set", options=s3_server.options)
    for count in (6, 8):
        remote.append(count)
    interleave([remote], MODES["finite"] | {"batch_size": 4}, 5, jobs=2)
    gone = sorted(remote.scores)[:2]
    with wl.Loader(remote.folder, batch_size=1, storage_options=remote.options) as running:
        remote.remove(gone, purge=True)
        assert sorted(valid_keys(running)) == sorted(remote.scores)


@pytest.mark.slow
def test_under_torchrun(tmp_path, monkeypatch):
    """In each job the set changes after rank 0 has opened it, and before the other ranks do."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # The script imports the tests' helpers.
    data, script = ChangingSet(tmp_path / "set"), ROOT / "tests/dataset/late_ranks.py"
    first = data.append(20) + data.append(20)

    def job(ranks, steps, group):
        run_command(script, data.folder, tmp_path / "log", steps, group, torchrun=ranks)
        logs = [json.loads((tmp_path / f"log{rank}").read_text()) for rank in range(ranks)]
        assert len({log["fingerprint"] for log in logs}) == 1
        return [[key for log in logs for key in log["epochs"][n]] for n in (0, 1)]

    seen, _ = job(2, 4, "before")
    data.remove(removed := sorted(set(first) - set(seen))[:5])
    second_version = set(data.stored())
    rest, following = job(3, 1000, "after")
    assert sorted(seen + rest) == sorted(set(first) - set(removed))
    assert sorted(following) == sorted(second_version)
    assert set(first) - set(removed) < second_version < set(data.stored())
