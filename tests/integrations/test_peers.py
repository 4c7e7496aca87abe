"""Ranks compare their plans and versions by themselves. Here they take turns in one process."""

import itertools

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.dataset.changing import ChangingSet
from tests.samples import drain, valid_keys
from wdsloader.integrations import board


class Job:
    """torchrun's store, and the variables that it gives each process."""

    def __init__(self, monkeypatch):
        self._patch, self.size, self.attempt, store = monkeypatch, 2, 0, dist.HashStore()
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        monkeypatch.setattr(board, "_store", lambda _: store)

    def ranks(self, order=None, restarts=(0, 0, 0, 0)):
        for rank in order or range(self.size):
            variables = {"RANK": rank, "WORLD_SIZE": self.size}
            for name, value in (variables | {"TORCHELASTIC_RESTART_COUNT": restarts[rank]}).items():
                self._patch.setenv(name, str(value))
            self._patch.setattr(board, "_token", lambda _, own=f"{self.attempt} {rank}": own)
            yield rank


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def make(data, **options):
    return wl.Loader(data, **{"batch_size": 2, "resize": wl.Cover(8, 8), "threads": 1} | options)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("option", ["seed", "batch_size", "accumulate"])
def test_both_ranks_learn_of_another_option(job, data, option):
    loaders, errors = [], []
    for rank in job.ranks():
        try:
            loaders.append(make(data[0], **{option: 2 + rank}))
        except RuntimeError as error:
            errors.append(str(error))
    assert len(errors) == 1
    assert "rank 0 holds another plan" in errors[0]
    assert option in errors[0]
    next(job.ranks())
    with pytest.raises(RuntimeError, match=f"rank 1 holds another plan.*{option}"):
        next(iter(loaders[0]))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_were_each_given_their_own_shards_are_refused(job, data, workers):
    shards = sorted(data[0].glob("*.tar"))
    loaders = [make(shards[rank::2]) for rank in job.ranks()]
    for rank in job.ranks():
        with pytest.raises(RuntimeError, match="the loader divides the data itself"):
            drain(DataLoader(loaders[rank], batch_size=None, num_workers=workers))


def test_a_state_that_only_one_rank_loads_is_found_out(job, data):
    loaders = [make(data[0]) for _ in job.ranks()]
    next(job.ranks())
    loaders[0].load_state_dict({"state": next(loaders[0].plan())["state"]})
    list(loaders[0])
    next(job.ranks([1]))
    with pytest.raises(RuntimeError, match="another position"):
        list(loaders[1])


def test_processes_that_take_their_local_rank_for_their_rank_are_refused(job, data):
    job.size = 4
    loaders = [make(data[0], rank=process % 2, world_size=4) for process in job.ranks()]
    with pytest.raises(RuntimeError, match=r"processes \[1, 3\] all take rank 1 of 4"):
        list(loaders[3])


def test_a_loader_of_one_rank_alone_and_a_look_at_a_batch_trip_nothing(job, data):
    seen = []
    for rank in job.ranks([1, 0]):
        if rank == 0:
            list(make(data[0], seed=7))
            list(make(data[0], seed=8, rank=0, world_size=1))
        loader = make(data[0])
        if rank == 0:
            next(iter(loader))
            loader.reset()
        seen += valid_keys(loader)
    assert sorted(seen) == data[1]


@pytest.mark.slow
def test_one_line_may_make_loaders_in_another_order_on_each_rank(job, data):
    sets = [wl.Shards(data[0], where=[("frames", op, 1)]) for op in ("==", ">")]
    loaders = [[make(one) for one in sets[:: 1 - 2 * rank]] for rank in job.ranks()]
    seen = [valid_keys(itertools.chain(*loaders[rank])) for rank in job.ranks()]
    assert sorted(seen[0] + seen[1]) == data[1]


@pytest.mark.slow
@pytest.mark.parametrize("order", [[0, 3, 1, 2], [1, 2, 3, 0]])
def test_groups_of_the_users_own_may_differ(job, data, order):
    job.size, seen = 4, []
    for process in job.ranks(order):
        seen += valid_keys(make(data[0], rank=process % 2, world_size=2, seed=process // 2))
    assert sorted(seen) == sorted(data[1] * 2)


@pytest.mark.slow
def test_a_new_loader_for_each_epoch_trips_nothing_if_a_rank_is_ahead(job, data):
    for _ in job.ranks():
        for epoch in range(2):
            assert list(make(data[0], seed=epoch))


@pytest.mark.slow
@pytest.mark.parametrize("last_order", [[0, 1], [1, 0]])
@pytest.mark.parametrize(
    "attempts",
    [
        [([0, 1], (0, 0)), ([0, 1], (1, 0)), (None, (1, 1))],  # Each node counts its own failures.
        [([0, 1], (0, 0)), (None, (0, 0))],  # A change of members is no failure.
        [([0], (0, 0)), (None, (0, 1))],  # Rank 1 died before it made its loader.
    ],
)
def test_each_attempt_takes_the_version_that_its_first_rank_finds(
    job, tmp_path, attempts, last_order
):
    changing, keys = ChangingSet(tmp_path), []
    keys += changing.append(2)
    for job.attempt, (order, restarts) in enumerate(attempts):
        expected, loaders = sorted(keys), {}
        for rank in job.ranks(order or last_order, restarts):
            loaders[rank] = make(changing.folder)
            keys += changing.append(1) if len(loaders) == 1 else []
    seen = [valid_keys(loaders[rank]) for rank in job.ranks(None, restarts)]
    assert sorted(seen[0] + seen[1]) in (expected, sorted(keys))
    assert order or last_order == [0, 1] or sorted(seen[0] + seen[1]) == expected
