"""A folder whose tars are named for their splits, as downloads from a hub often are."""

import os
import re

from wdsloader.dataset.open import Dataset
from wdsloader.dataset.select.held_out import SPLIT, is_held_out
from wdsloader.dataset.select.where import parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.errors import DataError
from wdsloader.storage import file_name


def refuse_mixed_splits(dataset: Dataset, shards: Shards) -> None:
    """A list, a pattern or a filter on the split is the user's own choice of tars."""
    data = shards.data
    if not isinstance(data, str | os.PathLike) or re.search(r"[*{\[]", os.fspath(data)):
        return
    if dataset.holds_out or any(one.column == SPLIT for one in parse_where(shards.where)):
        return
    names = [shard.record.path for shard in dataset.table.shards if not shard.record.retired]
    training = [name for name in names if "train" in name.lower()]
    if not training:
        return
    for name in map(file_name, sorted(set(names).difference(training))):
        if any(map(is_held_out, re.findall("[a-z]+", name.lower()))):
            word = re.findall("(?i)train", training[0])[-1]
            raise DataError(
                f"{dataset.label}: it has {name} beside {file_name(training[0])}, so held-out "
                "samples would be trained on. Name the tars in the folder by a pattern: "
                f"*{word}*.tar for training, or *.tar for all."
            )
