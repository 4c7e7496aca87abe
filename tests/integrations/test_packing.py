"""The example that trains on packed batches."""

import runpy

import pytest
import torch

import wdsloader as wl
from tests.integrations.launch import FOR_RANKS, keys_of, run_ranks, steps
from tests.paths import ROOT
from tests.samples import MIXED_SHAPES, triple, write_set, write_tar

pytestmark = pytest.mark.slow
PRELOAD = FOR_RANKS


def test_the_gradient_equals_that_of_the_same_samples_one_by_one(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/packed_model.py"))
    write_set(tmp_path, (6,), MIXED_SHAPES)
    write_tar(tmp_path / "bad.tar", triple("bad") | {"bad.txt": b"\xff"})
    torch.manual_seed(0)
    model = example["Transformer"]().double()

    def gradient(batches):
        model.zero_grad()
        for batch in batches:
            batch |= {name: [row.double() for row in batch[name]] for name in example["FIELDS"]}
            example["summed_error"](model, batch).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    packed = list(wl.Loader(tmp_path, pack=True, max_tokens=1000, token_size=(1, 8, 8)))
    alone = list(wl.Loader(tmp_path, batch_size=1))
    assert len(packed) < len(alone) == 7
    torch.testing.assert_close(gradient(packed), gradient(alone))


def test_two_ranks_train_on_each_sample_once(data):
    assert sorted(keys_of(steps(run_ranks("train_packed.py", data[0])))) == sorted(data[1])
