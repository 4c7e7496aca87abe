"""Hugging Face Accelerate."""

from wdsloader.integrations.callers import callers, module_of


def refuse_wrapper() -> None:
    """Its wrappers show themselves only by calling `set_epoch`, on every rank, before each pass."""
    if [module_of(frame) for frame in callers()[:1]] == ["accelerate.data_loader"]:
        raise RuntimeError(
            "accelerator.prepare() on a DataLoader splits batches that are already split by rank, "
            "reads ahead and resets the epoch, so samples would be lost or repeated. Don't prepare "
            "it: iterate wl.Loader(..., device=accelerator.device), and call "
            "accelerator.register_for_checkpointing(loader)."
        )
