"""What has been delivered of one data set.

A sample's *index* is its number in the order of its pass. Indexes go on through later passes,
each of which begins at a multiple of `PASS`.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from wdsloader.geometry.draws import mix
from wdsloader.plan.spans import Spans

PASS = 2**34  # more than a data set has rows


class Order(NamedTuple):
    """How the passes from `first_pass` on are ordered."""

    first_pass: int
    seed: int | None  # None for the stored order
    shards: int  # Those that were added later wait for a later pass.

    def key(self, pass_number: int) -> int | None:
        if self.seed is None:
            return None
        return int(mix(self.seed, pass_number))


class EarlierFilter(NamedTuple):
    """In this pass, the rows that `filter` selected were delivered up to the index `done`."""

    filter: str
    done: int


@dataclass(frozen=True)
class Progress:
    """A sample has been delivered if `done`, `ahead` or one of the `earlier` filters says so."""

    pass_number: int  # of the first pass that is not finished; its indexes begin at 0
    orders: tuple[Order, ...]  # one, unless the seed or the shards have changed during a pass
    done: int = 0  # Every selected sample before this index has been delivered.
    ahead: Spans = field(default_factory=Spans)  # the indexes of the other delivered ones
    earlier: tuple[EarlierFilter, ...] = ()
    repeated: int = 0  # the passes that a finite epoch has finished

    @property
    def passes_begun(self) -> int:
        """Counted from `pass_number`."""
        return max(-(-self.ahead.stop // PASS), bool(self.done or self.earlier))

    def order_of(self, pass_number: int) -> Order:
        return next(one for one in reversed(self.orders) if one.first_pass <= pass_number)

    def with_delivered(self, indexes: Spans) -> "Progress":
        return replace(self, ahead=self.ahead | indexes)

    def with_order(self, seed: int | None, shards: int) -> "Progress":
        """The passes that have not begun take this order."""
        unbegun = self.pass_number + self.passes_begun
        last = self.orders[-1]
        if (last.seed, last.shards) == (seed, shards):
            return self
        kept = [order for order in self.orders if order.first_pass < unbegun]
        return replace(self, orders=(*kept, Order(unbegun, seed, shards)))._without_old_orders()

    def with_other_filter(self, old: str) -> "Progress":
        """`done` spoke of the `old` filter. The new one has to be gone through from the start."""
        earlier = dict(sorted(self.earlier))  # Of a filter that is listed twice, the furthest.
        earlier[old] = max(self.done, earlier.get(old, 0))
        return replace(self, done=0, earlier=tuple(map(EarlierFilter._make, earlier.items())))

    def after_passes(self, count: int) -> "Progress":
        """With the first passes finished."""
        ahead = self.ahead.lowered(count * PASS)
        later = Progress(self.pass_number + count, self.orders, 0, ahead, (), self.repeated + count)
        return later._without_old_orders()

    def _without_old_orders(self) -> "Progress":
        present = self.order_of(self.pass_number)._replace(first_pass=self.pass_number)
        later = [order for order in self.orders if order.first_pass > self.pass_number]
        return replace(self, orders=(present, *later))
