"""torchdata's StatefulDataLoader."""

import copy
import itertools

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import wdsloader as wl
from tests.dataset.changing import ChangingSet
from tests.integrations.launch import FOR_RANKS, after, keys_of, run_ranks, steps
from tests.samples import assert_same_batches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
PRELOAD = [*FOR_RANKS, "torchdata.stateful_dataloader"]
EPOCHS = 2
WORKERS = [(0, False), (2, False), (2, True)]
RESAMPLED = {"resampled": True, "batches_per_epoch": 3}


def make(folder, workers=0, persistent=False, **options):
    options = {"batch_size": 3, "rank": 1, "world_size": 2, "flip": 0.5} | options
    loader = wl.Loader(folder, resize=wl.Area(32, 32), frames=wl.Frames(1), **options)
    wrapped = StatefulDataLoader(
        loader, batch_size=None, num_workers=workers, persistent_workers=persistent
    )
    return loader, wrapped


@pytest.mark.parametrize(
    ("workers", "persistent", "mode"), [(0, False, {}), (2, False, {}), (2, True, RESAMPLED)]
)
def test_resuming_at_every_kind_of_place(data, workers, persistent, mode):
    direct, _ = make(data[0], **mode)
    expected = [batch for _ in range(EPOCHS) for batch in direct]

    loader, wrapped = make(data[0], workers, persistent, **mode)
    seen, saved = [], [(0, 0, copy.deepcopy(wrapped.state_dict()))]
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in wrapped:
            seen.append(batch)
            saved.append((len(seen), epoch, copy.deepcopy(wrapped.state_dict())))
        saved.append((len(seen), epoch + 1, copy.deepcopy(wrapped.state_dict())))
    assert_same_batches(seen, expected[: len(seen)])

    for done, first_epoch, state in saved[: len(expected) // EPOCHS + 3]:
        loader, wrapped = make(data[0], workers, persistent, **mode)
        wrapped.load_state_dict(state)
        rest = []
        for epoch in range(first_epoch, EPOCHS):
            loader.set_epoch(epoch)
            rest += wrapped
        assert_same_batches(rest, expected[done:])


@pytest.mark.parametrize(("workers", "persistent"), WORKERS)
def test_resuming_after_every_batch_in_a_row(data, workers, persistent):
    expected, state = list(make(data[0])[0]), {}
    for batch in expected:
        _, wrapped = make(data[0], workers, persistent)
        wrapped.load_state_dict(state)
        assert_same_batches([next(iter(wrapped))], [batch])
        state = wrapped.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [2, 3])
def test_it_resumes_on_other_ranks_and_goes_on_to_the_next_epoch(data, workers, taken):
    _, wrapped = make(data[0], workers)
    state = list(itertools.islice(wrapped, taken))[-1]["state"]
    _, moved = make(data[0], workers, world_size=3)
    moved.load_state_dict(wrapped.state_dict())
    direct, _ = make(data[0], world_size=3)
    direct.load_state_dict({"state": state})
    assert_same_batches([*moved, *moved], [*direct, *direct])


def test_workers_get_the_samples_that_were_appended_before_a_restart(tmp_path):
    def start():
        loader = wl.Loader(changing.folder, batch_size=4, resampled=True)
        return StatefulDataLoader(loader, batch_size=None, num_workers=2)

    changing = ChangingSet(tmp_path)
    keys, wrapped = changing.append(8), start()
    list(itertools.islice(wrapped, 3))
    state, keys = wrapped.state_dict(), keys + changing.append(8)
    wrapped = start()
    wrapped.load_state_dict(state)
    batches = itertools.islice(wrapped, 300)
    assert any(set(batch["key"]) - set(keys[:8]) for batch in batches)


def test_the_example_resumes_on_two_ranks(data, tmp_path):
    def run(name, save_every, **options):
        flags = "--workers", 2, "--save-every", save_every
        return steps(run_ranks("train_stateful.py", data[0], tmp_path / name, *flags, **options))

    whole = run("whole", 100)
    assert sorted(keys_of(whole)) == sorted(data[1] * 2)
    run("broken", 3, kill_at=5)
    assert next(iter(run("broken", 7, kill_at=6))) == (4, 0)
    assert run("broken", 7) == after(whole, 7)  # from the first epoch's last batch
