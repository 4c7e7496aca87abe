"""torch's DataLoader."""

from torch.utils.data import default_collate

from wdsloader.integrations.callers import callers, module_of


def refuse_batching_twice() -> None:
    """Called by `__iter__`, whose caller is then the DataLoader's fetcher."""
    for frame in callers()[:1]:
        if module_of(frame) != "torch.utils.data._utils.fetch":
            return
        if frame.f_locals.get("auto_collation") and frame.f_locals["collate_fn"] is default_collate:
            raise ValueError(
                "the loader gives whole batches, which this DataLoader would stack again: write "
                "DataLoader(loader, batch_size=None)"
            )
