"""A loader that counts optimiser steps must count them as its trainer does."""

from wdsloader.plan.planner import Planner


def check_accumulation(planner: Planner, trainer: str, batches: int) -> None:
    options, own = planner.options, planner.cluster.accumulate
    counts_steps = own > 1 or options.stages or options.mix == "step"
    if counts_steps and own != batches:
        raise ValueError(
            f"an optimiser step takes {batches} batches in {trainer} and {own} in the loader, so "
            f"stages, mix and loss_weight would be wrong: pass accumulate={batches} to the loader"
        )
