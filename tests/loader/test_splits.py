"""Tars that are named for their splits."""

import pytest

import shard_tools
import wdsloader as wl
from tests.samples import triple, valid_keys, write_tar


def keys(data):
    return sorted(valid_keys(wl.Loader(data, batch_size=1).plan()))


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_folder_with_training_and_validation_tars_needs_a_pattern(tmp_path, is_indexed):
    write_tar(tmp_path / "edits-train-000.tar", triple("a"))
    write_tar(tmp_path / "edits-validation-000.tar", triple("b"))
    if is_indexed:
        shard_tools.index(tmp_path, workers=1)
    with pytest.raises(wl.DataError, match=r"validation-000.tar beside.*\*train\*\.tar"):
        keys(tmp_path)
    assert keys(f"{tmp_path}/*train*.tar") == ["a"]
    assert keys(f"{tmp_path}/*.tar") == ["a", "b"]


@pytest.mark.parametrize("names", [("val-0", "val-1"), ("train-0", "latest-0"), ("test", "other")])
def test_other_folders_need_none(tmp_path, names):
    for name, key in zip(names, "ab", strict=True):
        write_tar(tmp_path / f"{name}.tar", triple(key))
    assert keys(tmp_path) == ["a", "b"]
