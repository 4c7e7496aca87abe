"""Every pair of tools at once, switched and killed at their writes, renames and deletions.

A race begins with one tool, stops it before one of its steps, and lets another run. The two then
take turns at random. The stops are spread over all steps of each tool. For more races, set
WDSLOADER_RACES to a number for each ordered pair, or to `all` for every step, and
WDSLOADER_RACE_SEED for other ones.
"""

import itertools
import os
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest

import shard_tools
import wdsloader as wl
from tests.tools import race_track as track
from tests.tools.racing import Runner, files_holding, stepping
from wdsloader.dataset.takedown import purge
from wdsloader.dataset.versions import commit, history

pytestmark = pytest.mark.slow

RACES = os.environ.get("WDSLOADER_RACES", "1")
SEED = os.environ.get("WDSLOADER_RACE_SEED", "0")
SETS = ("data", "latents")


class Start(NamedTuple):
    """The folder that each race copies, and for each set a job that has taken one batch."""

    root: Path
    keys: dict[int, str]
    checkpoints: dict[str, tuple[dict, set[int], set[int]]]  # state, delivered, still to come


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    root = tmp_path_factory.mktemp("start")
    track.lay_out(root)
    checkpoints = {}
    for name in SETS:
        with track.open_job(root, name) as job:
            batches = iter(job)
            delivered = set(samples_in([next(batches)]))
            state = job.state_dict()
            checkpoints[name] = state, delivered, set(samples_in(batches))
    keys = {track.number_in(one["prompt"]): one["key"] for one in wl.read(root / "data")}
    return Start(root, keys, checkpoints)


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Killed tools leave files there.


def samples_in(batches):
    """Each sample's edition, by its number."""
    rows = [row for batch in batches for row in wl.rows(batch)]
    found = dict(track.sample_of(row["prompt"], row["target"], row.get("text")) for row in rows)
    assert len(found) == len(rows), "a job gets a sample twice"
    return found


class Race:
    def __init__(self, start, root, names, seed):
        self.start, self.root, self.draw = start, root, random.Random(seed)
        for name in SETS:
            shutil.copytree(start.root / name, root / name)
        self.tools = [track.make_tool(n, root, side, self.draw) for side, n in enumerate(names)]
        self.runners = [Runner(tool.run) for tool in self.tools]

    def run(self, stop, is_killed):
        first, second = self.runners
        first.advance(stop)
        if is_killed:
            first.kill()
        elif self.draw.random() < 0.5:
            second.advance(self.draw.randrange(30))
            self.take_turns()
        second.advance()
        if is_killed and second.has_succeeded:
            self.check_purged(self.tools[1])
        self.check_meanwhile()
        first.advance()
        self.run_again_what_failed()
        self.check_end()

    def take_turns(self):
        first, second = self.runners
        while not (first.is_over or second.is_over):
            runner = self.draw.choice(self.runners)
            runner.advance(self.draw.choice([1, 1, 2, 3, 8]))
            if self.draw.random() < 0.02:
                runner.kill()

    def run_again_what_failed(self):
        """A tool may fail only if its work files go: by a purge, or by the very same call."""
        for tool, runner, other in zip(self.tools, self.runners, self.tools[::-1], strict=True):
            if runner.has_succeeded:
                continue
            may_lose_work = other.purges or tool.name == other.name == "precompute"
            has_lost_work = isinstance(runner.error, wl.DataError) and "work file" in str(
                runner.error
            )
            if not (runner.is_killed or (may_lose_work and has_lost_work)):
                raise runner.error
            tool.run()

    def outcomes(self, required):
        """What the set may hold if the `required` tools have had their effect, in any order."""
        found = []
        for count in range(len(self.tools) + 1):
            for order in itertools.permutations(self.tools, count):
                if all(tool in order for tool in required):
                    model = track.START
                    for tool in order:
                        model = tool.effect(model)
                    found.append(model.live)
        return found

    def stored(self):
        """The editions of the set's samples. A key never passes to another sample."""
        samples = list(wl.read(self.root / "data", fields={"prompt": "txt", "target": "tgt"}))
        keys = {track.number_in(one["prompt"]): one["key"] for one in samples}
        assert len(set(keys.values())) == len(samples), "a sample is doubled"
        for number, key in self.start.keys.items():
            assert keys.get(number) == key or (number not in keys and key not in keys.values())
        return dict(track.sample_of(one["prompt"], one["target"].pixels) for one in samples)

    def check_meanwhile(self):
        """One tool may be stopped or dead. Jobs resume all the same."""
        done = [t for t, r in zip(self.tools, self.runners, strict=True) if r.has_succeeded]
        live = self.stored()
        assert live in self.outcomes(done), "a sample is lost or brought back"
        self.check_resumed("data", live)
        try:
            self.check_resumed("latents", live)
        except wl.DataError as error:
            if "Run `precompute`" not in str(error) or not self.may_outdate_latents(done):
                raise

    def may_outdate_latents(self, done):
        """A takedown that has ended must have reached them by itself."""
        names = {tool.name for tool in self.tools}
        unfinished = {tool.name for tool in self.tools if tool not in done}
        return bool(names & {"overwrite", "split"} or unfinished & {"remove", "purge"})

    def check_resumed(self, name, live):
        state, delivered, rest = self.start.checkpoints[name]
        with track.open_job(self.root, name) as job:
            job.load_state_dict(state)
            found = samples_in(job)
        assert found.items() <= live.items(), "a job gets a stale or removed sample"
        assert not delivered & found.keys(), "a job gets a sample twice"
        lost = (rest & live.keys()) - found.keys()
        assert not lost or lost <= self.held_out(), "a job loses a sample"

    def columns(self):
        shard_tools.export(self.root / "data", table := self.root / "table.parquet")
        rows = pq.read_table(table, use_threads=False).to_pylist()
        return {track.number_in(row["prompt"]): row for row in rows}

    def held_out(self):
        return {number for number, row in self.columns().items() if row.get("split") == "val"}

    def check_purged(self, tool):
        traces = [trace for number in tool.purges for trace in track.traces_of(number)]
        for name in SETS if traces else ():
            assert not files_holding(self.root / name, *traces), "purged bytes are left"

    def check_end(self):
        live = self.stored()
        assert live in self.outcomes(self.tools), "a sample is lost or brought back"
        columns = self.columns()
        for tool in self.tools:
            self.check_purged(tool)
            due = live.keys() if tool.name == "split" else live.keys() & track.START.live.keys()
            if tool.column and not self.may_lose_column(tool):
                assert all(columns[number][tool.column] is not None for number in due)
        track.precompute(self.root)
        latents = wl.read(self.root / "latents", fields=track.LATENT_FIELDS)
        found = [track.sample_of(one["prompt"], one["target"], one["text"]) for one in latents]
        assert sorted(found) == sorted(live.items()), "the latents are not those of the set"
        self.check_resumed("latents", live)
        for name in SETS:
            assert shard_tools.verify(self.root / name, workers=1).faults == []

    def may_lose_column(self, tool):
        """What `audit` measured of a picture goes when that is replaced."""
        return tool.name == "audit" and "overwrite" in [one.name for one in self.tools]


@cache
def steps_of(name, start_root):
    with tempfile.TemporaryDirectory() as folder, stepping():
        root = Path(folder)
        for one in SETS:
            shutil.copytree(start_root / one, root / one)
        (runner := Runner(track.make_tool(name, root, 0, random.Random(0)).run)).advance()
    assert runner.has_succeeded, runner.error
    return runner.steps


def stops(first, second, steps):
    """Where `first` stops, and whether it dies there. Its partners share out its steps."""
    every = list(itertools.product(range(steps), (False, True)))
    if RACES == "all":
        return every
    random.Random(SEED + first).shuffle(every)
    count = int(RACES)
    return [every[(list(track.TOOLS).index(second) * count + n) % len(every)] for n in range(count)]


def race(start, folder, names, stop, is_killed):
    label = f"{'-'.join(names)}-{stop}-{'killed' if is_killed else 'stopped'}-seed{SEED}"
    one = Race(start, folder / label, names, label)
    try:
        with stepping():
            one.run(stop, is_killed)
    except BaseException as error:
        error.add_note(f"in the race {label}")
        raise
    finally:
        for runner in one.runners:
            runner.kill()
    shutil.rmtree(one.root)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(track.TOOLS, repeat=2)))
def test_two_tools_at_once(first, second, start, tmp_path):
    for stop, is_killed in stops(first, second, steps_of(first, start.root)):
        race(start, tmp_path, (first, second), stop, is_killed)


def _overwrite_version(storage, folder, manifest):
    storage.write_file(history.version_url(folder, manifest.number), manifest.to_bytes())
    history.publish(storage, folder, manifest)
    return True


@pytest.mark.parametrize(
    ("module", "name", "fault", "names", "is_killed", "message"),
    [
        (commit, "create_version", _overwrite_version, ("annotate", "remove"), False, "back"),
        (purge, "delete_work_files", lambda *_: None, ("append", "purge"), True, "bytes are left"),
    ],
)
def test_a_planted_fault_is_found(
    module, name, fault, names, is_killed, message, start, tmp_path, monkeypatch
):
    steps = steps_of(names[0], start.root)
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(AssertionError, match=message):
        for stop in range(steps // 2, steps):
            race(start, tmp_path, names, stop, is_killed)
