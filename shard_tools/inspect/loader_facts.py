"""What the tools ask of a Loader. This imports torch."""

from typing import Any

from wdsloader.fields.kinds.pictures import Pixels
from wdsloader.loader import Loader, inspect_plan
from wdsloader.media.output import PixelFormat


def field_formats(loader: Loader) -> dict[str, PixelFormat | None]:
    """Each field of the batches, with the form of its pixels if it has any."""
    _, catalog, _ = inspect_plan(loader)
    formats: dict[str, PixelFormat | None] = dict.fromkeys(catalog.fields)
    for name, field in catalog.fields.items():
        if isinstance(field.kind, Pixels):
            formats[name] = field.kind.pixel_format(field.spec, catalog.recipe.format)
    return formats


def run_facts(loader: Loader) -> dict[str, Any]:
    planner, _, _ = inspect_plan(loader)
    options, cluster = planner.options, planner.cluster
    return {
        "rank": cluster.rank,
        "ranks": cluster.world_size,
        "ranks_per_node": cluster.ranks_per_node,
        "accumulate": cluster.accumulate,
        "endless": options.is_endless,
        "data_samples": sum(data.size for data in planner.sets),
    }
