"""A field whose column is null is a loss that the tables show."""

import pyarrow as pa
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import write_tar
from wdsloader.dataset.format import table_files
from wdsloader.dataset.select.nulls import NullFields
from wdsloader.dataset.versions.commit import commit
from wdsloader.storage import Storage


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first 8 of 40 samples have a score and a caption, and the last 10 a `txt`."""
    folder = tmp_path_factory.mktemp("set")
    write_tar(folder / "a.tar", {f"{n}.{'txt' if n >= 30 else 'json'}": "1" for n in range(40)})
    shard_tools.index(folder, workers=1)
    columns = {
        "score": pa.array([0.5] * 8 + [None] * 32),
        "caption": pa.array(["new"] * 8 + [None] * 32),
        "full": pa.array(range(40)),
    }
    places = list(range(40))
    commit(Storage(), str(folder), "test", lambda draft: draft.set_columns(places, columns))
    return folder


def values(data, field, **options):
    loader = wl.Loader(data, fields={"s": field}, batch_size=1, threads=1, **options)
    return [batch["s"][0] for batch in loader]


@pytest.mark.parametrize(("field", "lost"), [("column:score", 32), ("column:caption;txt", 22)])
def test_nulls_are_held_to_the_limit_at_once_and_left_out(folder, field, lost):
    with pytest.raises(wl.DataError, match=f"{lost} of the 40 .*has no value.*max_errors={lost} "):
        wl.Loader(folder, fields={"s": field}, batch_size=1)
    assert len(values(folder, field, max_errors=lost)) == 40 - lost


def test_nulls_that_are_allowed_for_are_no_loss(folder):
    assert len(values(folder, wl.Field("column:score", optional=True))) == 40
    assert len(values(folder, "column:score;column:full")) == 40
    scored = wl.Shards(folder, where=[("score", "is null", False)])
    assert values(scored, "column:score") == [0.5] * 8


@pytest.mark.parametrize("read_whole", [0, 2**19])
def test_a_column_with_no_null_is_not_searched(folder, monkeypatch, read_whole):
    monkeypatch.setattr(table_files, "_READ_WHOLE", read_whole)
    monkeypatch.delattr(NullFields, "find")
    assert len(wl.Loader(folder, fields={"s": "column:full"}, batch_size=1)) == 40
