"""`wl.check_ranks`: proves through torch.distributed that all ranks hold one plan."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from wdsloader.integrations.launchers import is_distributed
from wdsloader.plan.planner import Planner

_CLUSTER_SHAPE = ("world_size", "ranks_per_node", "accumulate")


class RanksDiffer(RuntimeError):
    @classmethod
    def by(cls, rank: int, causes: Sequence[str]) -> "RanksDiffer":
        cause = "; ".join(causes) or (
            "it stands at another position, or opened another version of the data"
        )
        return cls(
            f"rank {rank} holds another plan than this one, so samples would be lost and "
            f"repeated: {cause}. Give every rank the same data, options and seed, and load the "
            "same state on all: the loader divides the data itself. For a loader that is one "
            "rank's alone, pass rank=0, world_size=1, and for a look at a batch use loader.take(1)."
        )


def cluster_shape(planner: Planner) -> list[int]:
    return [getattr(planner.cluster, name) for name in _CLUSTER_SHAPE]


def name_differences(planner: Planner, shape: Sequence[int], state: str) -> list[str]:
    """How another rank's cluster and state differ from this planner's, but for the position."""
    sides = zip(_CLUSTER_SHAPE, shape, cluster_shape(planner), strict=True)
    causes = [
        f"{name} is {there} there and {here} here" for name, there, here in sides if there != here
    ]
    return causes or planner.differences(state)


def check_ranks(loader: Any, group: Any = None) -> None:
    """Raise on every rank unless all stand at one place of one plan, and divide all of it.

    Call it on every rank of `group`, which defaults to all of them, after any `load_state_dict`.
    It is one all-gather. Without a process group, the loader must be the only rank.
    """
    if isinstance(loader, DataLoader):
        loader = loader.dataset
    if hasattr(group, "get_group"):  # a DeviceMesh
        group = group.get_group()
    planner, fingerprint = loader._cursor.planner, loader.fingerprint()
    own = (
        fingerprint,
        cluster_shape(planner),
        planner.encode(planner.start(0)),
        planner.cluster.rank,
    )
    gathered = [own]
    if is_distributed():
        gathered *= dist.get_world_size(group)
        dist.all_gather_object(gathered, own, group)
    for other_fingerprint, shape, state, rank in gathered:
        if other_fingerprint != fingerprint:
            raise RanksDiffer.by(rank, name_differences(planner, shape, state))
    world_size = planner.cluster.world_size
    if absent := sorted(set(range(world_size)) - {rank for *_, rank in gathered}):
        raise RuntimeError(
            f"the plan is for {world_size} ranks, but none of the {len(gathered)} processes "
            f"that were asked is rank {absent[0]}, so its samples would be lost"
        )
