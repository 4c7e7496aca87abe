import copy
import itertools
from types import SimpleNamespace

import pytest

from wdsloader.compat import passes


@pytest.fixture
def begin(monkeypatch):
    """Begins a pass as a worker would, on its copy of the counter."""

    def as_worker(counter, number, seed):
        info = SimpleNamespace(id=number, num_workers=3, seed=seed + number)
        monkeypatch.setattr(passes, "get_worker_info", lambda: info)
        return counter.begin()

    return as_worker


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(10, 16), [7] * 6], ids=["fresh seeds", "reseeded"])
def test_new_workers_agree_in_any_order(begin, seeds):
    counter, orders = passes.PassCounter(), itertools.permutations(range(3))
    for number, (seed, order) in enumerate(zip(seeds, orders, strict=True)):
        assert [begin(copy.copy(counter), worker, seed) for worker in order] == [number] * 3


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_worker_that_was_ended_before_it_began(begin, order):
    counter = passes.PassCounter()
    assert begin(copy.copy(counter), 0, seed=10) == 0
    assert [begin(copy.copy(counter), worker, 20) for worker in order] == [1] * 3


def test_a_persistent_worker_may_run_ahead(begin):
    counter = passes.PassCounter()
    quick, slow = copy.copy(counter), copy.copy(counter)
    assert [begin(quick, 0, 10) for _ in range(3)] == [0, 1, 2]
    assert [begin(slow, 1, 10) for _ in range(3)] == [0, 1, 2]
