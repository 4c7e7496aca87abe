"""`stats()`, as loggers take it."""

import pytest

import wdsloader as wl
from wdsloader.runtime import waiting


def test_flat_stats_are_numbers_alone(images):
    loader = wl.Loader(wl.Shards(images[0], name="edits"), batch_size=4)
    assert "loader/wait_share" not in loader.stats(flat=True)
    list(loader)
    flat = loader.stats(flat=True)
    assert {type(value) for value in flat.values()} == {float}
    assert (flat["loader/samples"], flat["loader/mix/edits"]) == (len(images[1]), 1)
    assert 0 < flat["loader/wait_share"] <= 1


def test_the_share_of_waiting_forgets_old_batches(monkeypatch):
    recent, now = waiting.RecentWait(), 0
    monkeypatch.setattr(waiting.time, "perf_counter", lambda: now)
    for wait, share in [(3, 0.75), (1, 0.25)]:
        for _ in range(100):
            now += 4
            recent.add(wait)
        assert recent.share() == pytest.approx(share, abs=0.01)
