"""`Membership`: a loader's rank, which may come to light only after the loader is made."""

from wdsloader.integrations import accelerate
from wdsloader.integrations.launchers import (
    Ranks,
    find_ranks,
    is_distributed,
    refuse_unknown_rank,
)


class Membership:
    """The user's word holds. Without it a trainer's does, and then the group's or launcher's."""

    def __init__(
        self, rank: int | None, world_size: int | None, ranks_per_node: int | None, group: object
    ) -> None:
        self.ranks = find_ranks(rank, world_size, ranks_per_node, group)
        self._ranks_per_node = ranks_per_node
        self._is_guess = rank is None and group is None
        self._is_given = not self._is_guess
        self._knows_group = is_distributed()

    @property
    def has_new_group(self) -> bool:
        return is_distributed() and not self._knows_group

    @property
    def given_per_node(self) -> int | None:
        """The ranks on this node, if the user gave them."""
        return self._ranks_per_node and self.ranks.ranks_per_node

    def update(self) -> Ranks:
        if self.has_new_group:
            self._knows_group = True
            if self._is_guess:
                self.ranks = find_ranks(None, None, self._ranks_per_node, None)
        return self.ranks

    def follow_trainer(self, rank: int, world_size: int) -> None:
        """It knows which processes share a model, and when one of many works alone."""
        if not self._is_given:
            self._is_guess = False
            self.ranks = find_ranks(rank, world_size, self._ranks_per_node, None)

    def refuse_wrong_guess(self) -> None:
        """Called when an iteration begins, by when all that could tell the rank has started."""
        if self._is_guess:
            accelerate.refuse_split_model()
            if not self._knows_group:
                refuse_unknown_rank()
