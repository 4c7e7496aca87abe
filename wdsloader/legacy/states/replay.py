"""Plans an old state's rounds again, to learn which samples it had delivered."""

from collections.abc import Callable, Sequence

import numpy as np

from wdsloader.legacy.states.drawn import DrawnRound, WaitingSamples
from wdsloader.legacy.states.mixture import OldMixture
from wdsloader.legacy.states.rounds import StretchRound
from wdsloader.legacy.states.saved import Leg, OldState
from wdsloader.plan.batches import Batches
from wdsloader.plan.dealing import rank_order
from wdsloader.plan.samples import Samples, concatenated


def delivered_in_rounds(
    state: OldState, mixture_of: Callable[[int], OldMixture], taken: Sequence[int]
) -> list[Samples]:
    """Since each data set had given `taken` samples. `mixture_of` takes a leg's number."""
    delivered: list[Samples] = []
    waiting = WaitingSamples(None, list(taken))
    for number, leg in enumerate(state.legs):
        is_last = number == len(state.legs) - 1
        micro = state.micro if is_last else 0
        if is_last and not (leg.steps or leg.earlier or micro):
            break
        mixture = mixture_of(number)
        is_drawn = number or mixture.options.apart or state.met_unusable
        if is_drawn or (state.skips_unusable and mixture.draws_unusable()):
            round = DrawnRound(mixture, state, number, waiting).plan()
        else:
            round = StretchRound(mixture, leg, state.start).plan()
        batches = round.batches
        is_taken = _are_taken(batches, leg, micro, state.accumulate)
        delivered += [*round.delivered, _samples_of(batches.take(is_taken))]
        due = _samples_of(batches.take(~is_taken))
        waiting = WaitingSamples(concatenated([due, *round.waiting]), round.taken, len(due.place))
    return delivered


def _are_taken(batches: Batches, leg: Leg, micro: int, accumulate: int) -> np.ndarray:
    slots = leg.dealt_to
    whole = len(batches) if leg.steps < 0 else leg.steps * slots.slots
    is_taken = np.arange(len(batches)) < whole
    if micro:
        home = batches.node[whole : whole + slots.slots] // slots.per_node
        by_rank = rank_order(home, slots, accumulate).reshape(-1, accumulate)
        is_taken[whole + by_rank[:, :micro]] = True
    return is_taken


def _samples_of(batches: Batches) -> Samples:
    return batches.samples.take(batches.real_members())
