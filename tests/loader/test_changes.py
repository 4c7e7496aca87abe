"""What a resume and the ranks notice."""

import itertools

import pytest
import torch.distributed as dist

import wdsloader as wl
from tests.samples import assert_same_batches


class Square(wl.ResizePolicy):
    def __init__(self, side):
        self._sides, self._seen = {"all": side}, set()

    def geometry(self, height, width):
        self._seen.add((height, width))
        size = (self._sides["all"],) * 2
        return wl.Geometry(size, (0, 0), size)


def test_a_policys_private_settings_count_and_its_caches_do_not(images):
    def make(policy):
        return wl.Loader(images[0], resize=policy, batch_size=2)

    policy = Square(16)
    state = {"state": next(iter(make(policy)))["state"]}
    make(policy).load_state_dict(state)
    make(Square(16)).load_state_dict(state)
    with pytest.raises(ValueError, match="resize"):
        make(Square(32)).load_state_dict(state)


def test_new_mix_can_be_set_for_a_framework_that_loads_the_state(images):
    state = {"state": next(iter(wl.Loader(images[0], batch_size=2)))["state"]}
    loader = wl.Loader(images[0], batch_size=3, new_mix=True)
    loader.load_state_dict(state)
    assert len(next(iter(loader))["key"]) == 3
    with pytest.raises(ValueError, match="batch_size was 2"):
        loader.load_state_dict(state, new_mix=False)


def check(monkeypatch, loaders):
    """Runs `check_ranks` as each of these processes, and returns what each raises."""
    sent, errors = {}, []

    def gather(found, own, group):
        sent[number] = own
        found[:] = [sent.get(other, own) for other in range(len(loaders))]

    monkeypatch.setattr("wdsloader.integrations.check_ranks.is_distributed", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group: len(loaders))
    monkeypatch.setattr(dist, "all_gather_object", gather)
    for number in [*range(len(loaders))] * 2:
        try:
            errors.append(wl.check_ranks(loaders[number]))
        except RuntimeError as error:
            errors.append(str(error))
    return errors[len(loaders) :]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, None),
        ({"seed": 1}, "seed"),
        ({"ranks_per_node": 1}, "ranks_per_node"),
        ({"rank": 0}, "is rank 1"),
        ({"epoch": 1}, "another position"),
    ],
)
def test_every_rank_learns_what_differs(images, monkeypatch, other, message):
    options = {"batch_size": 2, "world_size": 2, "ranks_per_node": 2, "rank": 1} | other
    epoch = options.pop("epoch", 0)
    loaders = [wl.Loader(images[0], batch_size=2, rank=0, world_size=2, ranks_per_node=2)]
    loaders.append(wl.Loader(images[0], **options))
    loaders[1].set_epoch(epoch)
    errors = check(monkeypatch, loaders)
    assert errors == [None, None] if message is None else all(message in e for e in errors)
    assert (loaders[0].fingerprint() == loaders[1].fingerprint()) == (other in ({}, {"rank": 0}))


def test_stats_show_the_threads(images):
    assert wl.Loader(images[0], batch_size=1, threads=5).stats()["threads"] == 5


@pytest.mark.mostly_slow
@pytest.mark.parametrize("resampled", [False, True])
def test_take_gives_the_same_batches_every_time_and_moves_nothing(images, resampled):
    options = {"batch_size": 4, "flip": 0.5, "resampled": resampled}
    expected = list(itertools.islice(wl.Loader(images[0], **options), 6))
    loader, seen = wl.Loader(images[0], **options), []
    for batch in itertools.islice(loader, 6):
        seen.append(batch)
        assert_same_batches(loader.take(2), expected[:2])
    assert_same_batches(seen, expected)
    assert loader.stats()["batches"] == 6
    assert len(loader.take(9)) == (9 if resampled else 6)
