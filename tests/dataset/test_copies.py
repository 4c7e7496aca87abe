"""A tar that lies twice in a folder with no manifest."""

import shutil

import pytest

import wdsloader as wl
from tests.samples import triple, valid_keys, write_tar


def keys(data):
    return sorted(valid_keys(wl.Loader(data, batch_size=1).plan()))


def test_a_copy_that_a_folder_or_pattern_finds_is_refused(tmp_path):
    tar = write_tar(tmp_path / "0.tar", triple("a"))
    copy = shutil.copy(tar, tmp_path / "0 (copy).tar")
    for data in (tmp_path, f"{tmp_path}/*.tar"):
        with pytest.raises(wl.DataError, match=r"/0 \(copy\)\.tar is a copy of .*/0\.tar\."):
            keys(data)
    assert keys([tar, copy]) == keys([tar, tar]) == ["a", "a"]


def test_other_samples_under_the_same_keys_are_no_copies(tmp_path):
    for name in "01":
        write_tar(tmp_path / f"{name}.tar", triple("a") | {"a.txt": f"edit {name}"})
    assert keys(tmp_path) == ["a", "a"]
