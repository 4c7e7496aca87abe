"""Which rank this process is, and how many cores are its share."""

import math
import os
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from wdsloader.integrations.cores import machine_cores, own_cores

_MOST_THREADS = 32  # past this, threads only queue for the interpreter's lock
_USUAL_RANKS_PER_NODE = 8
_STEPS_WITHOUT_TASKS = {"4294967290", "4294967291", "4294967292"}  # interactive, batch and extern
_SHELLS = {"bash", "sh", "dash", "zsh", "fish", "csh", "tcsh", "ksh"}


class Ranks(NamedTuple):
    rank: int
    world_size: int
    ranks_per_node: int


class _Variables(NamedTuple):
    """The names under which a launcher tells a process of its place."""

    rank: str
    world_size: str
    local_size: str


# Innermost first: mpirun may start torchrun, and Slurm may start either.
_TORCH = (
    _Variables("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),  # torchrun, Accelerate and Ray Train
    _Variables("RANK", "WORLD_SIZE", "LOCAL_SIZE"),  # DeepSpeed
)
_MPI = (
    _Variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Variables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


def find_ranks(
    rank: int | None, world_size: int | None, ranks_per_node: int | None, group: Any
) -> Ranks:
    if (rank is None) != (world_size is None):
        raise ValueError("give rank and world_size together, or neither")
    if group is not None and rank is not None:
        raise ValueError("give group, or rank and world_size, not both")
    if rank is None or world_size is None:
        rank, world_size = _launched() if group is None else _in_group(group)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size {world_size}, not {rank}")
    if ranks_per_node is None:
        ranks_per_node = math.ceil(world_size / _nodes())
    return Ranks(rank, world_size, min(world_size, ranks_per_node))


def default_threads(ranks_per_node: int | None = None) -> int:
    """This process's share of its node's cores. `ranks_per_node` is the user's, if they gave it."""
    share = min(machine_cores(), _slurm_cores()) // (ranks_per_node or _neighbours())
    # Ranks that are bound to a socket share it, so a binding is only a ceiling.
    return max(1, min(int(share), len(own_cores()), _MOST_THREADS))


def refuse_unknown_rank() -> None:
    """Raise if a launcher shows that there are several processes, but not which one this is."""
    found = _launched()[1]
    stated = _variable("WORLD_SIZE")
    if is_distributed() or stated == found:
        return
    if stated > 1:
        sign = f"WORLD_SIZE is {stated}, but RANK is not set"
    elif found == 1 and (_variable("RANK") or _variable("LOCAL_RANK")):
        sign = "RANK or LOCAL_RANK is above 0, but WORLD_SIZE is not set"
    else:
        return
    raise RuntimeError(
        f"{sign} and no process group has started, so several processes would take the same "
        "batches. Call torch.distributed.init_process_group before you iterate, or pass rank= and "
        "world_size= to the loader. For a look at the data before that, use loader.take(1)."
    )


def members_of(group: Any) -> list[int] | None:
    """The processes of a ProcessGroup or a 1-D DeviceMesh."""
    if group is None:
        return None
    if hasattr(group, "get_group"):
        group = group.get_group()
    return dist.get_process_group_ranks(group)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched() -> tuple[int, int]:
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    for names in (*_TORCH, *_MPI):
        if names.rank in os.environ and (world_size := _variable(names.world_size)):
            return _variable(names.rank), world_size
    if world_size := _slurm_tasks():
        return _variable("SLURM_PROCID"), world_size
    return 0, 1


def _in_group(group: Any) -> tuple[int, int]:
    if hasattr(group, "get_local_rank"):  # a DeviceMesh
        if group.ndim != 1:
            raise ValueError(
                f'group must be a 1-D mesh, such as mesh["dp"], not a {group.ndim}-D one'
            )
        return group.get_local_rank(), group.size()
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup with this rank, or a DeviceMesh, not {group!r}"
        )
    return dist.get_rank(group), dist.get_world_size(group)


def _nodes() -> int:
    """The count of nodes for the plan. All ranks must find the same, even if it is wrong."""
    local, world_size = _variable("LOCAL_WORLD_SIZE"), _launched()[1]
    if local and (nodes := _variable("GROUP_WORLD_SIZE")):
        return nodes
    if not local or _slurm_tasks() == world_size:
        return _slurm_nodes()
    # Nodes may differ in size. All that their ranks agree on is whether there are several.
    if local >= world_size:
        return 1
    return max(2, math.ceil(world_size / _USUAL_RANKS_PER_NODE))


def _neighbours() -> int:
    """The ranks on this node. It differs between nodes, so it must never decide the plan."""
    world_size = max(_launched()[1], _variable("WORLD_SIZE"))  # Lightning sets no RANK.
    for names in (*_TORCH, *_MPI):
        if _variable(names.world_size) in (0, world_size) and _variable(names.local_size):
            return _variable(names.local_size)
    if world_size == 1 or _slurm_tasks() == world_size or _slurm_nodes() > 1:
        return math.ceil(world_size / _slurm_nodes())
    return min(world_size, torch.cuda.device_count() or _USUAL_RANKS_PER_NODE)


def _started_by_mpi() -> bool:
    """Not by the ranks' variables, since `srun --mpi=pmi2` sets PMI_RANK too."""
    return any(names.local_size in os.environ for names in _MPI)


def _is_slurm_task() -> bool:
    """Whether srun started this process, or its launcher on every node.

    An sbatch script calls itself task 0 of the whole job. mpirun's ranks inherit that on the first
    node, and on the others the variables of a step that has only mpirun's daemons.
    """
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    in_script |= os.environ.get("SLURM_STEP_ID") in _STEPS_WITHOUT_TASKS
    if "SLURM_PROCID" not in os.environ or in_script or _started_by_mpi():
        return False
    # `srun --pty bash` and salloc give task 0 a shell. An srun in that shell passes this on.
    has_terminal = "SLURM_PTY_PORT" in os.environ and _variable("SLURM_PROCID") == 0
    return not has_terminal or _started_by_srun()


def _started_by_srun() -> bool:
    """Whether Slurm's daemon is an ancestor of this process, with no interactive shell between."""
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if ancestor.name() == "slurmstepd":
                return True
            if ancestor.name() in _SHELLS:
                runs_a_script = any(not word.startswith("-") for word in ancestor.cmdline()[1:])
                if not runs_a_script:
                    return False
    return False


def _slurm_tasks() -> int:
    if _is_slurm_task():
        return _variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return 0


def _slurm_nodes() -> int:
    names = "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"
    return (_variable(*names) or 1) if _is_slurm_task() else 1


def _slurm_cores() -> float:
    """The cores that Slurm gave this node's tasks, and so whatever those start."""
    per_task = _variable("SLURM_CPUS_PER_TASK")
    if per_task and (tasks := _slurm_tasks()):
        return per_task * math.ceil(tasks / _slurm_nodes())
    return _variable("SLURM_CPUS_ON_NODE") or math.inf


def _variable(*names: str) -> int:
    """The first of these environment variables that is set, or 0."""
    for name in names:
        value = os.environ.get(name, "").strip()
        if value not in ("", "-1"):  # Scripts write -1 for "not distributed".
            if not value.isdecimal():
                raise ValueError(f"the environment variable {name} must be a number, not {value!r}")
            return int(value)
    return 0
