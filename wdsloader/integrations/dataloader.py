"""torch's DataLoader."""

from torch.utils.data import default_collate

from wdsloader.integrations.callers import callers, module_of


def refuse_batching_twice() -> None:
    """Called by `__iter__`, whose caller is then the DataLoader's fetcher."""
    frames = callers()
    if not frames or module_of(frames[0]) != "torch.utils.data._utils.fetch":
        return
    fetcher = frames[0].f_locals
    if fetcher.get("auto_collation") and fetcher["collate_fn"] is default_collate:
        raise ValueError(
            "the loader gives whole batches, which this DataLoader would stack again: write "
            "DataLoader(loader, batch_size=None)"
        )
