"""Plain torch: torchrun, DDP, torch.distributed.checkpoint and a DeviceMesh."""

import collections
import multiprocessing
import re
import runpy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.integrations.launch import (
    EXAMPLES,
    FOR_RANKS,
    after,
    keys_of,
    run_command,
    run_ranks,
    steps,
)

PRELOAD = FOR_RANKS


def final_state(checkpoints):
    dcp_to_torch_save(checkpoints / "final", checkpoints / "final.pt")
    return torch.load(checkpoints / "final.pt")


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return steps(run_ranks("train_ddp.py", data[0], folder)), final_state(folder)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "script", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"common", "packed_model"})
)
def test_each_example_imports_and_gives_its_command(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(f"{EXAMPLES}/{script}.py", run_name="__main__")
    assert f"examples/{script}.py DATA" in capsys.readouterr().out


@pytest.mark.slow
def test_torchrun_gives_disjoint_samples_in_equal_steps(damaged):
    folder, keys = damaged
    output = run_command("validate.py", folder, torchrun=2)
    taken = steps(output)
    assert collections.Counter(rank for _, rank in taken) == {0: 7, 1: 7}
    assert sorted(keys_of(taken)) == keys
    assert sorted(re.findall(r"skipped .*(bad\d)", output)) == ["bad0", "bad1", "bad2"]

    result = re.compile(rf"mean error (\S+) over {len(keys)} samples")
    alone = result.search(run_ranks("validate.py", folder, ranks=1))
    assert float(result.search(output)[1]) == pytest.approx(float(alone[1]), rel=1e-5)


@pytest.mark.slow
def test_each_epoch_has_each_sample_once_in_a_new_order(data, unbroken):
    seen, keys = keys_of(unbroken[0]), data[1]
    assert list(unbroken[0]) == [(step, rank) for step in range(1, 15) for rank in range(2)]
    assert sorted(seen[: len(keys)]) == sorted(seen[len(keys) :]) == keys
    assert seen[: len(keys)] != seen[len(keys) :]


@pytest.mark.slow
def test_a_killed_rank_and_a_restart_reach_the_same_weights(data, unbroken, tmp_path):
    command = "train_ddp.py", data[0], tmp_path, "--save-every", 3
    run_ranks(*command, kill_at=6)
    run_ranks(*command, kill_at=8)  # Step 11, in the second epoch.
    (tmp_path / "step-000000012").mkdir()  # As if it had died while saving.
    assert steps(run_ranks(*command)) == after(unbroken[0], 9)
    found, expected = final_state(tmp_path), unbroken[1]
    assert found["loader"] == expected["loader"]
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)


@pytest.mark.slow
def test_resuming_on_three_ranks_delivers_the_rest_once(data, tmp_path):
    command = "train_ddp.py", data[0], tmp_path, "--save-every", 2, "--epochs", 1
    first = steps(run_ranks(*command, kill_at=3))
    first = {place: keys for place, keys in first.items() if place[0] <= 2}
    rest = steps(run_ranks(*command, ranks=3))
    assert list(rest) == [(step, rank) for step in range(3, 7) for rank in range(3)]
    assert sorted(keys_of(first) + keys_of(rest)) == data[1]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 6), reason="its FSDP needs a GPU")
def test_a_2x2_mesh_trains_and_resumes_as_two_plain_ranks_do(data, unbroken, tmp_path):
    command = "train_mesh.py", data[0], tmp_path, "--save-every", 3
    run_ranks(*command, ranks=4, kill_at=5)
    assert steps(run_ranks(*command, ranks=4)) == {
        (step, 2 * rank + peer): keys
        for (step, rank), keys in after(unbroken[0], 3).items()
        for peer in range(2)
    }
    found, expected = final_state(tmp_path)["model"], unbroken[1]["model"]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "accumulate", "unit"),
    [(2, 1, "pixel"), (2, 3, "pixel"), (3, 2, "pixel"), (2, 3, "token"), (2, 3, "sample")],
)
def test_loss_weight_gives_the_gradient_of_a_single_process(damaged, ranks, accumulate, unit):
    flags = "--accumulate", accumulate, "--loss-unit", unit
    output = run_ranks("check_gradient.py", damaged[0], *flags, ranks=ranks)
    taken = steps(output)
    assert sorted(keys_of(taken)) == damaged[1]
    assert len(taken) * accumulate * 2 > len(damaged[1]) + 3  # so there were planned fillers too
    assert float(re.search(r"largest difference (\S+)", output)[1]) < 1e-5


def _two_epochs_of_workers(rank, loader, results):
    dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    wrapped = DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context="fork")
    results.put((rank, [batch["key"] for _ in range(2) for batch in wrapped]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_loader_handed_to_spawned_ranks_becomes_each_ones_own(data, method):
    loader, context = wl.Loader(data[0], batch_size=2), multiprocessing.get_context(method)
    start, results = loader.state_dict(), context.SimpleQueue()
    torch.multiprocessing.start_processes(
        _two_epochs_of_workers, (loader, results), nprocs=2, start_method=method
    )
    for rank, keys in (results.get() for _ in range(2)):
        expected = wl.Loader(data[0], batch_size=2, rank=rank, world_size=2)
        assert keys == [batch["key"] for _ in range(2) for batch in expected]
    assert loader.state_dict() == start
