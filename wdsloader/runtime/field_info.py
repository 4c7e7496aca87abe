"""What a batch says of its own fields, so that `wl.rows` can take it apart.

It is JSON in one string, which every framework passes on untouched.
"""

import json
from collections.abc import Mapping
from typing import Any

from wdsloader.fields.kind import BatchField
from wdsloader.fields.kinds.pictures import Pixels
from wdsloader.fields.recipe import Recipe


def field_info(fields: Mapping[str, BatchField], recipe: Recipe) -> str:
    return json.dumps({name: _of_field(field, recipe) for name, field in fields.items()})


def _of_field(field: BatchField, recipe: Recipe) -> dict[str, Any]:
    info: dict[str, Any] = {"kind": field.kind.name, "many": field.many}
    if isinstance(field.kind, Pixels):
        colours = field.kind.pixel_format(field.spec, recipe.format)
        alpha = colours.of_alpha
        info["mean"], info["std"] = [*colours.mean, alpha.mean[0]], [*colours.std, alpha.std[0]]
        info["moves"] = field.kind.is_aligned and not field.still
    return info
