"""Tables that tell their splits by flags."""

import pytest

from shard_tools import build
from tests.tools.making import columns, picture, write_files
from wdsloader import DataError


def splits(tmp_path, header, cells, **options):
    lines = [f"target,{header}", *(f"{n}.jpg,{own}" for n, own in enumerate(cells))]
    pictures = {f"{n}.jpg": picture([n]) for n in range(len(cells))}
    write_files(tmp_path / "in", pictures | {"t.csv": "\n".join(lines)})
    build(tmp_path / "in/t.csv", tmp_path / "out", workers=1, **options)
    return [own.get("split") for _, own in sorted(columns(tmp_path / "out").items())]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("is_train", ["True", "False"], ["train", "test"]),
        ("is_training_image", ["0", "1"], ["test", "train"]),
        ("isTest", ["", "yes"], ["train", "test"]),
        ("is_val,is_test", ["0,0", "1,0", "0,1"], ["train", "validation", "test"]),
        ("is_train,split", ["1,val", "0,train"], ["val", "train"]),
        ("test,is_valid", ["0.3,true", "0.9,true"], [None, None]),
    ],
)
def test_flags_mark_the_rows(tmp_path, header, cells, expected):
    assert splits(tmp_path, header, cells) == expected


@pytest.mark.parametrize(
    ("split", "expected"), [("is_valid", ["train", "validation"]), ("", [None, None])]
)
def test_is_valid_reads_two_ways(tmp_path, split, expected):
    with pytest.raises(DataError, match=r"(?s)may mark the validation rows.*is_valid.*all rows"):
        splits(tmp_path, "is_valid", ["false", "true"])
    assert splits(tmp_path, "is_valid", ["false", "true"], split=split) == expected
