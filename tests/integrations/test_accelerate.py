"""Hugging Face Accelerate."""

import re
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.integrations.launch import FOR_RANKS, after, keys_of, run_ranks, steps

pytestmark = pytest.mark.slow
PRELOAD = [*FOR_RANKS, "accelerate"]


def test_the_example_resumes_mid_epoch_to_the_same_rates_and_weights(data, tmp_path):
    def run(name, **options):
        command = "train_accelerate.py", data[0], tmp_path / name, "--save-every", 3
        output = run_ranks(*command, **options)
        rates[name] = [float(rate) for rate in re.findall(r"^step \d+ rate (\S+)", output, re.M)]
        return steps(output)

    rates = {}
    whole = run("whole")
    assert rates["whole"] == pytest.approx([0.01 * (8 - step) / 8 for step in range(8)])
    assert list(whole) == [(step, rank) for step in range(1, 9) for rank in range(2)]
    assert sorted(keys_of(whole)) == sorted(data[1] * 2)
    run("broken", kill_at=5)
    assert next(iter(run("broken", kill_at=5))) == (4, 0)
    assert run("broken") == after(whole, 6)
    assert rates["broken"] == rates["whole"][6:]
    weights = [
        load_file(tmp_path / name / "final/model.safetensors") for name in ("whole", "broken")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_prepare_leaves_the_loader_as_it_is(data):
    loader = wl.Loader(data[0], batch_size=2)
    assert Accelerator(cpu=True).prepare(loader) is loader


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dispatch", [None, False])
def test_a_prepared_dataloader_is_refused(data, dispatch, workers):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    wrapped = DataLoader(wl.Loader(data[0], batch_size=2), batch_size=None, num_workers=workers)
    with pytest.raises(RuntimeError, match="register_for_checkpointing"):
        next(iter(Accelerator(cpu=True, dataloader_config=config).prepare(wrapped)))


def test_so_is_one_that_is_split_a_second_time(data):
    wrapped = DataLoader(wl.Loader(data[0], batch_size=2), batch_size=None)
    split = prepare_data_loader(wrapped, num_processes=2, process_index=1, dispatch_batches=False)
    with pytest.raises(RuntimeError, match="already split"):
        next(iter(split))


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_a_loader_that_counts_steps_must_accumulate_as_accelerate_does(data):
    Accelerator(cpu=True, gradient_accumulation_steps=4)
    stages = [wl.Stage(4, batch_size=1)]
    assert next(iter(wl.Loader(data[0], batch_size=2)))
    assert next(iter(wl.Loader(data[0], batch_size=2, stages=stages, accumulate=4)))
    with pytest.raises(ValueError, match="pass accumulate=4 to the loader"):
        iter(wl.Loader(data[0], batch_size=2, stages=stages))


def test_processes_that_share_a_model_must_be_told_their_rank(data):
    # Accelerate takes tensor parallelism only on GPUs.
    Accelerator(cpu=True).state.parallelism_config = SimpleNamespace(tp_size=2, cp_size=1)
    assert next(iter(wl.Loader(data[0], batch_size=2, rank=0, world_size=1)))
    with pytest.raises(ValueError, match=r"rank=accelerator.process_index // 2"):
        iter(wl.Loader(data[0], batch_size=2))
