"""A data loader for image- and video-editing training."""

from typing import TYPE_CHECKING, Any

from wdsloader.basics.lazy import export_lazily
from wdsloader.errors import DataError
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.geometry import Geometry
from wdsloader.geometry.pad import FitPad, SquarePad
from wdsloader.geometry.policy import OneOf, ResizePolicy
from wdsloader.geometry.scale import Area, Cover, SmallestSide, Smart, Stretch
from wdsloader.geometry.template import Template

if TYPE_CHECKING:
    from wdsloader.compat.varedit import WDSEditDataset
    from wdsloader.dataset.shards import Shards
    from wdsloader.fields.dropout import Dropout
    from wdsloader.fields.field import Field
    from wdsloader.fields.kinds.pictures import Clip
    from wdsloader.fields.patches import Patches
    from wdsloader.fields.tensors import pad_clips, pool_mask
    from wdsloader.integrations.check_ranks import check_ranks
    from wdsloader.loader import Loader
    from wdsloader.plan.stages import Stage
    from wdsloader.read import read
    from wdsloader.rows import rows
    from wdsloader.runtime.collate import Batch
    from wdsloader.storage import Transfer
    from wdsloader.tokens import Tokens

__version__ = "0.3.0"

# Imported on first use, so that the shard tools never load torch.
_MODULES = {
    "Batch": "runtime.collate",
    "Clip": "fields.kinds.pictures",
    "Dropout": "fields.dropout",
    "Field": "fields.field",
    "Loader": "loader",
    "Patches": "fields.patches",
    "Shards": "dataset.shards",
    "Stage": "plan.stages",
    "Tokens": "tokens",
    "Transfer": "storage",
    "WDSEditDataset": "compat.varedit",
    "check_ranks": "integrations.check_ranks",
    "pad_clips": "fields.tensors",
    "pool_mask": "fields.tensors",
    "read": "read",
    "rows": "rows",
}

__all__ = [
    "Area",
    "Batch",
    "Clip",
    "Cover",
    "DataError",
    "Dropout",
    "Field",
    "FitPad",
    "Frames",
    "Geometry",
    "Loader",
    "OneOf",
    "Patches",
    "ResizePolicy",
    "Shards",
    "SmallestSide",
    "Smart",
    "SquarePad",
    "Stage",
    "Stretch",
    "Template",
    "Tokens",
    "Transfer",
    "WDSEditDataset",
    "check_ranks",
    "pad_clips",
    "pool_mask",
    "read",
    "rows",
]


def _apply_policy(*arguments: Any) -> Any:
    """Calling a policy resizes a picture. That takes `media`, which `geometry` can't import."""
    from wdsloader.media.resample.standalone import apply_policy

    return apply_policy(*arguments)


ResizePolicy._apply = _apply_policy

export_lazily(__name__, _MODULES)
