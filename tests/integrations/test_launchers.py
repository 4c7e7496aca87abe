"""Each launcher's variables, as its source sets them, on nodes of 96 cores."""

import os
from types import SimpleNamespace
from typing import NamedTuple

import psutil
import pytest
import torch

import wdsloader as wl
from tests.samples import valid_keys
from wdsloader.integrations import cores
from wdsloader.integrations.launchers import default_threads, find_ranks

PREFIXES = ("RANK", "WORLD_", "LOCAL_", "GROUP_", "NODE_", "CROSS_", "SLURM_", "OMPI_", "PMI_")


class Place(NamedTuple):
    rank: int
    world: int
    local_rank: int
    local: int
    node: int
    nodes: int


def places(*sizes):
    seats = [(index, size, node) for node, size in enumerate(sizes) for index in range(size)]
    return [Place(rank, len(seats), *seat, len(sizes)) for rank, seat in enumerate(seats)]


def lightning(p):
    return {"WORLD_SIZE": p.world, "LOCAL_RANK": p.local_rank, "NODE_RANK": p.node}


def ray_train(p):
    return lightning(p) | {"RANK": p.rank, "LOCAL_WORLD_SIZE": p.local}


def torchrun(p):
    return ray_train(p) | {"GROUP_RANK": p.node, "GROUP_WORLD_SIZE": p.nodes}


def deepspeed(p):
    nodes = {"CROSS_RANK": p.node, "CROSS_SIZE": p.nodes, "LOCAL_SIZE": p.local}
    return nodes | {"RANK": p.rank, "WORLD_SIZE": p.world, "LOCAL_RANK": p.local_rank}


def open_mpi(p):
    values = {"RANK": p.rank, "SIZE": p.world, "LOCAL_RANK": p.local_rank, "LOCAL_SIZE": p.local}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


def mpich(p):
    return {"PMI_RANK": p.rank, "PMI_SIZE": p.world, "MPI_LOCALNRANKS": p.local}


def sbatch(p):
    job = {"SLURM_NTASKS": p.world, "SLURM_NNODES": p.nodes, "SLURM_CPUS_ON_NODE": 96}
    return job | {"ENVIRONMENT": "BATCH", "SLURM_PROCID": 0}


def step(p, task, tasks, nodes):
    counts = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": nodes}
    return sbatch(p) | counts | {"SLURM_STEP_ID": 0, "SLURM_PROCID": task}


def srun(p):
    return step(p, p.rank, p.world, p.nodes)


def srun_pmi2(p):
    return srun(p) | {"PMI_RANK": p.rank, "PMI_SIZE": p.world, "SLURM_CPUS_PER_TASK": 12}


def srun_with_exports(p):
    return srun(p) | {"RANK": p.rank, "WORLD_SIZE": p.world, "LOCAL_WORLD_SIZE": p.local}


def one_task_a_node(p):
    return step(p, p.node, p.nodes, p.nodes) | {"SLURM_CPUS_PER_TASK": 96}


def srun_torchrun(p):
    return one_task_a_node(p) | torchrun(p)


def srun_deepspeed(p):
    return one_task_a_node(p) | deepspeed(p)


def sbatch_mpirun(p):
    """mpirun forks the first node's ranks, and has srun start a daemon on each other node."""
    slurm = step(p, p.node - 1, p.nodes - 1, p.nodes - 1) if p.node else sbatch(p)
    return slurm | open_mpi(p) | {"SLURM_CPUS_PER_TASK": 12}


def sbatch_ssh(p):
    return ({} if p.node else sbatch(p)) | deepspeed(p)


def mpirun_torchrun(p):
    return open_mpi(Place(p.node, p.nodes, 0, 1, p.node, p.nodes)) | torchrun(p)


COUNT_NODES = [torchrun, srun, srun_pmi2, srun_with_exports, srun_torchrun, srun_deepspeed]
OTHERS = [ray_train, deepspeed, open_mpi, mpich, sbatch_mpirun, sbatch_ssh, mpirun_torchrun]


@pytest.fixture
def enter(monkeypatch, tmp_path):
    """Gives this process those variables, that many cores of the 96, and those cgroup files."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith(PREFIXES)}
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "self")

    def enter(variables, bound=96, files=None):
        monkeypatch.setattr(os, "environ", plain | {k: str(v) for k, v in variables.items()})
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound)), raising=False)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return enter


@pytest.mark.mostly_slow
@pytest.mark.parametrize("sizes", [(8,), (8, 4), (8, 8, 8), (1, 2, 8, 5), (4, 4, 4, 4)], ids=str)
@pytest.mark.parametrize("launcher", COUNT_NODES + OTHERS)
def test_all_ranks_see_one_cluster(enter, launcher, sizes):
    found = set()
    for place in places(*sizes):
        enter(launcher(place))
        rank, world_size, per_node = find_ranks(None, None, None, None)
        assert (rank, world_size) == (place.rank, place.world)
        found.add(per_node)
    assert len(found) == 1
    if launcher in COUNT_NODES:
        assert found == {-(-sum(sizes) // len(sizes))}


@pytest.mark.slow
def test_ray_on_uneven_nodes_delivers_each_sample_once(enter, data):
    seen = []
    for place in places(4, 2):
        enter(ray_train(place))
        seen += valid_keys(wl.Loader(data[0], batch_size=1, threads=1))
    assert sorted(seen) == data[1]


@pytest.mark.slow
@pytest.mark.parametrize("bound", [96, 48, 24, 12])
@pytest.mark.parametrize("launcher", [*COUNT_NODES, *OTHERS, lightning])
def test_each_of_eight_ranks_gets_twelve_threads(enter, launcher, bound):
    for place in places(8) + places(8, 8, 8, 8)[::7]:
        enter(launcher(place), bound)
        assert default_threads() == 12


def test_threads_follow_each_nodes_own_count(enter):
    enter(ray_train(places(8, 4)[-1]))
    assert default_threads() == 24


def test_without_a_count_a_node_has_a_rank_for_each_gpu(enter, monkeypatch):
    enter(lightning(places(4, 4, 4)[0]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert default_threads() == 24


def test_the_users_count_goes_first(enter):
    for variables in ({}, torchrun(places(4)[0]), lightning(places(2, 2)[0])):
        enter(variables)
        assert default_threads(8) == 12


def test_threads_stay_within_a_binding_and_an_allocation(enter):
    place = places(8, 8)[3]
    for variables, bound, expected in [
        ({}, 96, 32),
        ({}, 6, 6),
        (open_mpi(place), 1, 1),
        (srun(place) | {"SLURM_CPUS_PER_TASK": 5}, 96, 5),
        (srun_torchrun(place) | {"SLURM_CPUS_PER_TASK": 48}, 48, 6),
        (sbatch(place) | {"SLURM_CPUS_ON_NODE": 10}, 96, 10),
    ]:
        enter(variables, bound)
        assert default_threads() == expected


V1 = "3:cpuset:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/"
PERIOD = {"cpu/cpu.cfs_period_us": 100000, "cpu/pod/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"self": "0::/", "cpu.max": "max 100000"}, 12),
        ({"self": "0::/", "cpu.max": "3200000 100000"}, 4),
        ({"self": "0::/a/b", "a/cpu.max": "1550000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ({"self": "0::/", "cpuset.cpus.effective": "0-15,48-62,70"}, 4),
        ({"self": V1, "cpu/cpu.cfs_quota_us": -1} | PERIOD, 12),
        ({"self": V1, "cpu/cpu.cfs_quota_us": 3200000} | PERIOD, 4),
        ({"self": V1, "cpu/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_quota_us": 2400000} | PERIOD, 3),
        ({"self": V1, "cpuset/pod/box/cpuset.effective_cpus": "0-39"}, 5),
        ({"self": "0::/", "cpu.max": "50000 100000"}, 1),
    ],
)
def test_a_containers_ranks_share_its_limits(enter, files, expected):
    enter(torchrun(places(8)[0]), 16, files)
    assert default_threads() == expected


@pytest.mark.parametrize(
    ("ancestors", "world_size"),
    [
        ([["bash"], ["slurmstepd"]], 1),  # typed into `srun --pty bash`
        ([["bash", "train.sh"], ["zsh", "-i"], ["slurmstepd"]], 1),
        ([["bash"], ["tmux: server"], ["systemd"]], 1),
        ([["slurmstepd"]], 8),  # started by an srun that was typed into that shell
        ([["bash", "-c", "python train.py"], ["slurmstepd"]], 8),
    ],
)
def test_a_script_in_a_slurm_shell_is_alone(enter, monkeypatch, ancestors, world_size):
    parents = [SimpleNamespace(name=words[0].__str__, cmdline=words.copy) for words in ancestors]
    monkeypatch.setattr(psutil.Process, "parents", lambda _: parents)
    enter(srun(places(8)[0]) | {"SLURM_PTY_PORT": 40000})
    assert find_ranks(None, None, None, None).world_size == world_size


def test_a_variable_that_is_no_number_is_named(enter):
    enter({"RANK": 0, "WORLD_SIZE": "$N"})
    with pytest.raises(ValueError, match="WORLD_SIZE must be a number"):
        find_ranks(None, None, None, None)
