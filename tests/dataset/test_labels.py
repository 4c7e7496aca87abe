"""Texts in `where` that no row has."""

import re

import pyarrow as pa
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import valid_keys, write_tar
from wdsloader.dataset.select import labels
from wdsloader.dataset.versions.commit import commit
from wdsloader.storage import Storage

COLUMNS = {
    "task": ["add", "remove", "style_transfer", None],
    "kind": ["v1", "horse", "typical", "groupA"],
    "split": ["train", "train", "train", "validation"],
    "spelt": ["remove", "remove", "remove", "Remove"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    write_tar(folder / "a.tar", {f"sample{name}.txt": "edit" for name in "abcd"})
    shard_tools.index(folder, workers=1)
    columns = {name: pa.array(values) for name, values in COLUMNS.items()}
    commit(Storage(), str(folder), "test", lambda draft: draft.set_columns([0, 1, 2, 3], columns))
    return folder


def count(folder, *where):
    loader = wl.Loader(wl.Shards(folder, where=list(where)), fields={"prompt": "txt"}, batch_size=1)
    return len(valid_keys(loader.plan()))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("column", "op", "given", "meant"),
    [
        ("task", "!=", "Remove", "remove"),
        ("task", "==", " remove", "remove"),
        ("column:task", "!=", "remov", "remove"),
        ("task", "not in", ["style transfer"], ["style_transfer"]),
        ("task", "!=", "style_tranzfer", "style_transfer"),
        ("task", "in", ["add", "remvoe"], ["add", "remove"]),
        ("split", "!=", "val", "validation"),
    ],
)
def test_a_slip_is_refused_with_the_line_to_write(folder, column, op, given, meant):
    with pytest.raises(wl.DataError, match=re.escape(f"Write {(column, op, meant)!r}")):
        count(folder, (column, op, given))
    assert 0 < count(folder, (column, op, meant)) < 4


def test_other_absent_texts_are_no_slips(folder):
    others = ["v2", "v11", "house", "atypical", "groupB", "group", ""]
    assert count(folder, ("kind", "not in", others), ("split", "!=", "test")) == 4
    assert count(folder, ("key", "not in", ["SampleA", "sampela"])) == 3
    assert count(folder, ("task", "in", ["remove", "Remove"])) == 1


def test_a_rare_text_that_the_sampled_rows_lack_is_no_slip(folder, monkeypatch):
    monkeypatch.setattr(labels, "_SAMPLED_ROWS", 1)
    assert count(folder, ("spelt", "==", "Remove"), ("split", "!=", "test")) == 1
    assert count(folder, ("spelt", "==", "remove")) == 3
