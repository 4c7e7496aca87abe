import itertools
import weakref

import numpy as np
import pytest

import wdsloader as wl
from tests.samples import write_set
from wdsloader.fields.tensors import to_tensor
from wdsloader.runtime.buffers import Block, BufferPool

MIB = 2**20


def lease(pool, size):
    return pool.lease((size,), np.dtype(np.uint8))


@pytest.fixture
def blocks(monkeypatch):
    """Tracks the blocks that exist, and the most bytes that they ever held together."""
    alive, allocate = weakref.WeakSet(), Block._allocate

    def tracked(block):
        alive.add(block)
        alive.peak = max(getattr(alive, "peak", 0), sum(other.size for other in alive))
        return allocate(block)

    monkeypatch.setattr(Block, "_allocate", tracked)
    return alive


def test_a_block_returns_only_with_its_last_view(blocks):
    pool = BufferPool(8 * MIB)
    view = to_tensor(lease(pool, MIB))[5:].numpy()[::2]
    lease(pool, MIB)
    assert len(blocks) == 2
    del view
    both = lease(pool, MIB), lease(pool, MIB)
    assert len(blocks) == 2
    assert not np.shares_memory(*both)


def test_idle_blocks_give_way_to_the_budget(blocks):
    pool = BufferPool(20 * MIB)
    for size in range(1, 17):
        lease(pool, size * MIB)
    assert blocks.peak <= 20 * MIB


def test_a_loader_stays_within_its_budget(tmp_path, blocks):
    write_set(tmp_path)
    options = {"resize": wl.Cover(256, 256), "batch_size": 4, "resampled": True, "threads": 16}
    for _ in itertools.islice(wl.Loader(tmp_path, prefetch_bytes=28 * MIB, **options), 40):
        pass
    assert 12 * MIB < blocks.peak <= 28 * MIB
