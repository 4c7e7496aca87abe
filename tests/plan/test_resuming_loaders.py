"""Through the public `Loader`: whatever changes at a resume, no sample is lost or repeated."""

import random
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import shard_tools
import wdsloader as wl
from tests.samples import clip_bytes, noise, valid_keys
from wdsloader.plan import queue
from wdsloader.plan.progress import Progress
from wdsloader.plan.spans import Spans

SIZES = {"a": 40, "b": 23, "c": 9}
SIDES = [(32, 48), (48, 32), (32, 32)]
FILTERS = [None, None, [("score", "<", 7)], [("score", ">=", 4)], [("score", "in", [0, 5])]]
FIELDS = {"target": "tgt"}

pytestmark = pytest.mark.slow


def rows(name, numbers):
    """Those of "c" are clips."""
    for number in numbers:
        pixels = noise(*SIDES[number % 3], number)
        target = clip_bytes([pixels] * (5 + number % 5)) if name == "c" else Image.fromarray(pixels)
        yield {"key": f"{name}{number}", "tgt": target, "score": number * 5 % 11}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumes")
    for name, size in SIZES.items():
        shard_tools.build(rows(name, range(size)), folder / name, shard_samples=6, workers=1)
    return folder


@pytest.fixture(params=["each sample is marked", "a count stands for most"])
def both_kinds_of_state(request, monkeypatch):
    """A state has the second form only once thousands of rows are done."""
    if request.param == "a count stands for most":
        monkeypatch.setattr(queue, "_FEWEST_DONE", 1)


def random_options(rng):
    size, budget = {"batch_size": rng.choice([1, 2, 3])}, {"max_tokens": rng.choice([30, 50])}
    forms = [size, size, budget, size | budget, budget | {"pack": True}]
    forms += [size | {"leftovers": "short"}, size | {"pad_to": (9, 48, 48)}]
    options = dict(rng.choice(forms))
    policies = [None, wl.Area(32, 32), wl.Cover(16, 16), wl.Template([(32, 48), (48, 32)])]
    options["resize"] = rng.choice(policies)
    options["bucket"] = isinstance(options["resize"], wl.Template) or rng.random() < 0.8
    options["frames"] = rng.choice([None, wl.Frames(5), wl.Frames(1)])
    options["shuffle"], options["seed"] = rng.random() < 0.8, rng.randrange(3)
    options["mix"] = rng.choice(["sample", "sample", "step"])
    options["tokens"] = rng.choice([None, ["target"]])
    options["loss_unit"] = rng.choice(["pixel", "token", "sample"])
    options["on_error"] = rng.choice(["skip", "raise"])
    options["stages"] = rng.choice([None, [], [wl.Stage(rng.randrange(1, 9), batch_size=4)]])
    options["world_size"], options["accumulate"] = rng.choice([1, 2, 3]), rng.choice([1, 1, 2])
    options["ranks_per_node"] = rng.choice([1, options["world_size"]])
    return options


class Run:
    """A job that is stopped and resumed. `seen` counts what all its ranks were given."""

    def __init__(self, case, folder, **fixed):
        self.rng, self.folder, self.fixed = random.Random(case), folder, fixed
        self.seen, self.state = Counter(), None

    def loader(self, data, **options):
        loader = wl.Loader(data, fields=FIELDS, threads=1, **self.fixed | options)
        if self.state:
            loader.load_state_dict(self.state, new_mix=True)
        return loader

    def some_names(self):
        return self.rng.sample(list(SIZES), self.rng.choice([1, 2, 3, 3]))

    def go_on(self, data, **options):
        """Every rank takes a few batches under random options, and never an epoch's last."""
        options, count = random_options(self.rng) | options, self.rng.choice([1, 1, 2, 3])
        ranks = [self.loader(data, rank=rank, **options) for rank in range(options["world_size"])]
        plans = [list(islice(loader.plan(), count + 1)) for loader in ranks]
        if len(plans[0]) <= count or (ranks[0].epoch and not self.fixed):
            return
        with self.rng.choice(ranks) as loader:  # One rank decodes, and the others only plan.
            batches = list(islice(loader, count))
            assert valid_keys(batches) == valid_keys(plans[ranks.index(loader)][:count])
            self.state = self.rng.choice([loader.state_dict(), {"state": batches[-1]["state"]}])
        assert {plan[count - 1]["state"] for plan in plans} == {self.state["state"]}
        for plan in plans:
            self.seen.update(valid_keys(plan[:count]))

    def finish_epoch(self):
        loader = self.loader([self.folder / name for name in SIZES], batch_size=64)
        self.seen.update(valid_keys(loader.plan()))


def keys_of(*names):
    return [f"{name}{number}" for name in names for number in range(SIZES[name])]


def check_once(seen, keys):
    assert not set(keys) - set(seen), "a sample was lost"
    assert set(seen.values()) == {1}, "a sample was repeated"


def check_an_epoch(case, folder):
    run = Run(case, folder)
    for _ in range(6):
        names = run.some_names()
        run.go_on([wl.Shards(folder / name, where=run.rng.choice(FILTERS)) for name in names])
    run.finish_epoch()
    check_once(run.seen, keys_of(*SIZES))


def check_a_stream(case, folder):
    run = Run(case, folder, resampled=True)
    for _ in range(6):
        names = run.some_names()
        weights = [1, *(run.rng.choice([0, 0.3, 2]) for _ in names[1:])]
        data = [wl.Shards(folder / n, weight=w) for n, w in zip(names, weights, strict=True)]
        run.go_on(data, batches_per_epoch=run.rng.choice([None, 4, 50]))
    # Unbucketed on one rank, what each pass still owes comes before any later pass.
    for name, size in SIZES.items():
        before = [key for key in run.seen.elements() if key[0] == name]
        rest = run.loader(folder / name, batch_size=400, bucket=False).plan()
        keys = before + valid_keys(islice(rest, 2))
        for passes in (400 // size, 400 // size + 1):
            counts = Counter(keys[: passes * size])
            assert counts == dict.fromkeys(keys_of(name), passes), "a sample was lost or repeated"


@pytest.mark.usefixtures("both_kinds_of_state")
@pytest.mark.parametrize("case", range(4))
def test_an_epoch_has_each_sample_once_whatever_changes(case, folder):
    check_an_epoch(case, folder)


@pytest.mark.parametrize("case", range(4))
def test_each_pass_of_a_stream_has_each_sample_once_whatever_changes(case, folder):
    check_a_stream(case, folder)


@pytest.mark.parametrize("check", [check_an_epoch, check_a_stream])
def test_a_planted_loss_of_one_sample_is_found(check, folder, monkeypatch):
    mark = Progress.with_delivered

    def mark_one_more(progress, indexes):
        """When a data set's first samples are marked, so is one that was not delivered."""
        if indexes and progress.pass_number == 0 and not progress.ahead:
            indexes |= Spans.of(np.flatnonzero(~indexes.holds(np.arange(99)))[:1])
        return mark(progress, indexes)

    monkeypatch.setattr(Progress, "with_delivered", mark_one_more)
    with pytest.raises(AssertionError, match="a sample was lost"):
        check(0, folder)


@pytest.mark.usefixtures("both_kinds_of_state")
@pytest.mark.parametrize("case", range(3))
def test_an_epoch_has_each_sample_once_while_tools_change_the_data(case, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    run, live, size = Run(case, tmp_path), keys_of("a"), SIZES["a"]
    for tool in run.rng.sample(["remove", "purge", "annotate", "append", "annotate"], 5):
        where = run.rng.choice(FILTERS)
        run.go_on([wl.Shards(tmp_path / "a", where=where), tmp_path / "b"])
        if tool == "annotate":
            scores = [{"key": key, "score": run.rng.randrange(11)} for key in live]
            shard_tools.annotate(tmp_path / "a", scores)
        elif tool == "append":
            shard_tools.build(rows("a", range(size, size + 3)), tmp_path / "a", append=True)
        else:
            removed = live.pop(run.rng.randrange(len(live)))
            shard_tools.remove(tmp_path / "a", [removed], purge=tool == "purge")
            run.seen[removed] = 1  # So it must not come from here on.
    run.finish_epoch()
    check_once(run.seen, [*live, *keys_of("b", "c")])
