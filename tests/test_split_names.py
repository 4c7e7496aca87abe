"""Names of tars and folders that say which split they hold."""

import pytest

import wdsloader as wl
from shard_tools.build.splits import split_of
from tests.samples import triple, valid_keys, write_tar


def test_tars_of_two_splits_are_refused_in_capitals_too(tmp_path):
    write_tar(tmp_path / "Train-0.tar", triple("a", (16, 16)))
    write_tar(tmp_path / "Val-0.tar", triple("b", (16, 16)))
    with pytest.raises(wl.DataError, match=r"Val-0\.tar beside Train-0\.tar.* \*Train\*\.tar"):
        wl.Loader(tmp_path, batch_size=1)
    assert valid_keys(wl.Loader(tmp_path / "*Train*.tar", batch_size=1)) == ["a"]


@pytest.mark.parametrize("folder", ["holdout", "held_out", "Held-Out"])
def test_build_takes_a_held_out_folder_for_a_split(folder):
    assert split_of(f"{folder}/src/a.png") == "test"
