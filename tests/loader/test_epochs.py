"""Epochs, ranks and resuming, on real shards. tests/plan holds the same to many more cases."""

import contextlib
import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import wdsloader as wl
from tests.samples import assert_same_batches, valid_keys, write_set

RANDOM = {
    "resize": wl.Area(32, 32, unit=4, crop="random", filter="random"),
    "frames": wl.Frames(5, pick="random_start"),
    "flip": 0.5,
    "prompt_dropout": 0.3,
}
BATCHING = [{"batch_size": 3}, {"max_tokens": 24}]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("batching", BATCHING)
@pytest.mark.parametrize(
    ("world_size", "accumulate"),
    [(2, 2), *(pytest.param(ranks, 1, marks=pytest.mark.slow) for ranks in (1, 5, 32))],
)
def test_ranks_share_each_sample_once_in_equal_steps(mixed, batching, world_size, accumulate):
    folder, keys = mixed
    options = {"world_size": world_size, "accumulate": accumulate, **batching, **RANDOM}
    loaders = [wl.Loader(folder, rank=rank, **options) for rank in range(world_size)]
    length, plans = len(loaders[0]), [list(loader.plan()) for loader in loaders]
    epochs = [list(loader) for loader in loaders]
    assert {len(epoch) for epoch in epochs} == {length}
    assert length % accumulate == 0
    assert sorted(valid_keys(itertools.chain(*epochs))) == keys
    assert len({tuple(batch["state"] for batch in epoch) for epoch in epochs}) == 1
    for epoch, plan in zip(epochs, plans, strict=True):
        assert all(batch["valid"].all() for batch in epoch[:-accumulate])
        assert_same_batches([{name: b[name] for name in plan[0]} for b in epoch], plan)
    weighted = sum(float(b["mask"].sum()) * b["loss_weight"] for b in itertools.chain(*epochs))
    assert weighted / world_size == pytest.approx(length / accumulate)


def test_stored_order(mixed):
    folder, keys = mixed
    assert valid_keys(wl.Loader(folder, batch_size=4, shuffle=False, bucket=False)) == keys


@pytest.mark.slow
def test_threads_and_prefetch_change_nothing_but_the_seed_does(mixed):
    def run(**options):
        return list(wl.Loader(mixed[0], batch_size=3, **RANDOM, **options))

    assert_same_batches(run(threads=7), run(threads=1, prefetch_bytes=1))
    assert valid_keys(run(seed=1)) != valid_keys(run())


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [*BATCHING, {"batch_size": 2, "resampled": True, "batches_per_epoch": 7}]
)
def test_resuming_at_any_step_gives_the_same_batches(mixed, mode):
    whole = wl.Loader(mixed[0], **mode, **RANDOM)
    batches = [*whole, *whole]
    for step, batch in enumerate(batches[:-1], 1):
        resumed = wl.Loader(mixed[0], **mode, **RANDOM)
        resumed.load_state_dict({"state": batch["state"]})
        rest = list(resumed)
        assert_same_batches(rest, batches[step : step + len(rest)])
        assert resumed.state_dict() == {"state": rest[-1]["state"]}


def test_resuming_on_other_world_sizes_delivers_the_rest_once(mixed):
    folder, keys = mixed
    seen, state = [], None
    for world_size, steps in [(2, 2), (3, 1), (1, 3), (4, None)]:
        for rank in range(world_size):
            loader = wl.Loader(folder, batch_size=1, rank=rank, world_size=world_size)
            if state:
                loader.load_state_dict(state)
            seen += valid_keys(itertools.islice(loader, steps))
        state = loader.state_dict()
    assert sorted(seen) == keys


def test_the_position_moves_only_with_batches_that_are_handed_over(images):
    loader = wl.Loader(images[0], batch_size=1)
    first, second = list(loader), list(loader)
    assert valid_keys(first) != valid_keys(second)
    loader.set_epoch(0)
    stream = iter(loader)
    assert_same_batches([next(stream), next(stream)], first[:2])
    loader.set_epoch(0)
    assert loader.state_dict() == {"state": first[1]["state"]}
    assert_same_batches([next(iter(loader)), next(stream)], first[2:4])
    loader.reset()
    assert_same_batches(stream, first)
    assert loader.epoch == 1
    assert_same_batches(loader, second)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("saved_at", "first_epoch"), [(2, 0), (4, 1), (5, 1), (5, 0), (6, 1)])
def test_the_usual_loop_trains_no_epoch_twice_after_a_resume(
    images, workers, saved_at, first_epoch
):
    options = {"batch_size": -(-len(images[1]) // 3)}  # three batches an epoch
    whole = wl.Loader(images[0], **options)
    batches = [*whole, *whole, *whole]
    loader, rest = wl.Loader(images[0], **options), []
    loader.load_state_dict({"state": batches[saved_at]["state"]})
    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        rest += torch.utils.data.DataLoader(loader, batch_size=None, num_workers=workers)
    assert_same_batches(rest, batches[saved_at + 1 :])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("saved_at", [1, 2])
def test_so_does_one_that_loads_the_state_after_set_epoch(images, workers, saved_at):
    options = {"batch_size": -(-len(images[1]) // 3)}
    whole = wl.Loader(images[0], **options)
    batches = [*whole, *whole]
    loader, rest = wl.Loader(images[0], **options), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        if epoch == 0:
            loader.load_state_dict({"state": batches[saved_at]["state"]})
        rest += torch.utils.data.DataLoader(loader, batch_size=None, num_workers=workers)
    assert_same_batches(rest, batches[saved_at + 1 :])


def test_reset_runs_a_finished_epoch_again_after_a_resume(images):
    loader = wl.Loader(images[0], batch_size=4)
    first = list(loader)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    loader.reset()
    assert_same_batches(loader, first)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_goes_on_by_itself(images, clone):
    loader = wl.Loader(images[0], batch_size=4)
    stream = iter(loader)
    next(stream)
    assert_same_batches(list(clone(loader)), stream)


def test_a_state_names_what_changed_and_survives_a_move(tmp_path):
    write_set(tmp_path / "a")
    loader = wl.Loader(tmp_path / "a", batch_size=2)
    state = {"state": next(iter(loader))["state"]}
    expected = valid_keys(loader)
    (tmp_path / "a").rename(tmp_path / "b")
    moved = wl.Loader(tmp_path / "b", batch_size=2, threads=1, dtype=torch.uint8)
    moved.load_state_dict(state)
    assert valid_keys(moved) == expected
    for change in ({"seed": 1}, {"resize": wl.Cover(8, 8)}, {"batch_size": 3}):
        with pytest.raises(ValueError, match=next(iter(change))):
            wl.Loader(tmp_path / "b", **{"batch_size": 2, **change}).load_state_dict(state)
    write_set(tmp_path / "b", prefix="other")
    changed = wl.Loader(tmp_path / "b", batch_size=2)
    with pytest.raises(ValueError, match="data"):
        changed.load_state_dict(state)
    changed.load_state_dict(state, new_mix=True)
    assert len(valid_keys(changed)) == 21


@pytest.mark.slow
def test_weighted_mixing(images, mixed):
    sets = [wl.Shards(images[0], name="a", weight=3), wl.Shards(mixed[0], name="b", weight=1)]
    loader = wl.Loader(
        sets, resize=wl.Cover(8, 8), frames=wl.Frames(1), batch_size=8, resampled=True
    )
    names = [name for batch in itertools.islice(loader.plan(), 1000) for name in batch["dataset"]]
    assert names.count("a") / len(names) == pytest.approx(0.75, abs=0.01)
    list(itertools.islice(loader, 5))
    assert loader.stats()["mix"]["a"] == names[:40].count("a") / 40
    with pytest.raises(TypeError, match="endless"):
        len(loader)
    with pytest.raises(ValueError, match="resampled=True"):
        wl.Loader(sets, batch_size=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
        {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "1", "GROUP_WORLD_SIZE": "2"},
        {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_NNODES": "2"},
        {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_NNODES": "2"}
        | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"},
    ],
)
def test_ranks_come_from_the_launcher(images, monkeypatch, variables):
    expected = list(wl.Loader(images[0], batch_size=2, rank=3, world_size=4, ranks_per_node=2))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_same_batches(wl.Loader(images[0], batch_size=2), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"},  # sbatch with no srun
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4000"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "4294967290"},  # salloc
        {"RANK": "-1", "LOCAL_RANK": "-1"},
    ],
)
def test_a_script_that_runs_alone_gets_all_the_data(images, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert sorted(valid_keys(wl.Loader(images[0], batch_size=2))) == images[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "NODE_RANK": "0"},
        {"WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
        {"LOCAL_RANK": "1"},
    ],
)
def test_a_process_that_cant_tell_its_rank_waits_for_the_group(images, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = wl.Loader(images[0], batch_size=2)
    with pytest.raises(RuntimeError, match="several processes would take the same batches"):
        iter(loader)
    assert loader.take(1)
    expected = list(wl.Loader(images[0], batch_size=2, rank=1, world_size=2, ranks_per_node=2))
    monkeypatch.delenv("SLURM_PROCID", raising=False)
    with process_group(1, 2):
        assert_same_batches(loader, expected)


@contextlib.contextmanager
def process_group(rank, world_size):
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_a_step_begun_before_the_process_group_starts_again_in_it(images):
    options = {"batch_size": 2, "accumulate": 2}
    loader = wl.Loader(images[0], **options)
    next(iter(loader))
    with process_group(1, 2):
        assert_same_batches(loader, wl.Loader(images[0], rank=1, world_size=2, **options))


def test_a_state_from_the_middle_of_a_step_waits_for_the_process_group(images):
    options = {"batch_size": 2, "accumulate": 2}
    first, *rest = wl.Loader(images[0], rank=1, world_size=2, **options)
    loader = wl.Loader(images[0], **options)
    loader.load_state_dict({"state": first["state"]})
    with process_group(1, 2):
        assert_same_batches(loader, rest)


def test_a_state_ignores_where_source_and_target_are_listed(images):
    state = wl.Loader(images[0], batch_size=2).state_dict()
    fields = {"prompt": "txt", "target": "tgt", "source": "src"}
    assert wl.Loader(images[0], batch_size=2, fields=fields).state_dict() == state
