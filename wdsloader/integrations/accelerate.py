"""Hugging Face Accelerate, which keeps its settings in the shared state of two classes."""

import sys
from typing import Any

from wdsloader.integrations.callers import callers, module_of


def refuse_wrapper() -> None:
    """Its wrappers show themselves only by calling `set_epoch` on every rank, before each epoch."""
    frames = callers()
    if frames and module_of(frames[0]) == "accelerate.data_loader":
        raise RuntimeError(
            "accelerator.prepare() on a DataLoader splits batches that are already split by rank, "
            "reads ahead and resets the epoch, so samples would be lost or repeated. Don't prepare "
            "it: iterate wl.Loader(..., device=accelerator.device), and call "
            "accelerator.register_for_checkpointing(loader)."
        )


def refuse_split_model() -> None:
    """For a loader that takes every process for a rank."""
    config = _settings("AcceleratorState").get("parallelism_config")
    sharing = getattr(config, "tp_size", 1) * getattr(config, "cp_size", 1)
    if sharing > 1:
        raise ValueError(
            f"Accelerate splits the model over {sharing} processes, which need the same batch, but "
            f"each would get its own. Pass rank=accelerator.process_index // {sharing}, "
            f"world_size=accelerator.num_processes // {sharing} to the loader"
        )


def accumulation() -> int:
    """The batches in an optimiser step. It is 1 without an `Accelerator`."""
    return _settings("GradientState").get("plugin_kwargs", {}).get("num_steps", 1)


def _settings(name: str) -> dict[str, Any]:
    module = sys.modules.get("accelerate.state")
    return getattr(getattr(module, name, None), "_shared_state", {})
