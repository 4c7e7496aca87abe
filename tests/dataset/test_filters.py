"""Nulls, dates and names that could mean two things."""

from datetime import UTC, date, datetime, timedelta, timezone

import pyarrow as pa
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import valid_keys, write_set
from wdsloader.dataset.versions.commit import commit
from wdsloader.storage import Storage

NOONS = [datetime(2024, month, 1, 12) for month in (1, 2, 10)]
COLUMNS = {
    "banned": pa.array([True, None, None]),
    "flagged": pa.array([1, 0, None]),
    "height": pa.array([1, 2, 3]),
    "caption": pa.array(["new", None, None]),
    "day": pa.array([moment.date() for moment in NOONS]),
    "time": pa.array(NOONS, pa.timestamp("ms")),
    "zoned": pa.array([moment.replace(tzinfo=UTC) for moment in NOONS]),
    "text": pa.array([moment.isoformat() for moment in NOONS]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_set(folder := tmp_path_factory.mktemp("set"), (3,))
    shard_tools.index(folder, workers=1)
    commit(Storage(), str(folder), "test", lambda draft: draft.set_columns([0, 1, 2], COLUMNS))
    return folder


def rows(folder, *where):
    loader = wl.Loader(wl.Shards(folder, where=list(where)), batch_size=1)
    return sorted(map(int, valid_keys(loader.plan())))


def test_a_null_differs_from_every_value_and_is_no_flag(folder):
    for unflagged in [("!=", True), ("==", False), ("not in", [True]), ("is null", True)]:
        assert rows(folder, ("banned", *unflagged)) == [1, 2]
    assert rows(folder, ("banned", "!=", False)) == rows(folder, ("banned", "==", True)) == [0]
    assert rows(folder, ("caption", "!=", "new")) == [1, 2]
    assert rows(folder, ("caption", ">", "a")) == [0]
    with pytest.raises(ValueError, match="'is null', True"):
        rows(folder, ("banned", "==", None))


def test_flags_may_be_0_and_1(folder):
    assert rows(folder, ("flagged", "!=", True)) == rows(folder, ("flagged", "==", False)) == [1, 2]
    assert rows(folder, ("banned", "!=", 1)) == rows(folder, ("banned", "==", 0)) == [1, 2]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("column", ["day", "time", "zoned", "text"])
def test_dates_compare_as_dates(folder, column):
    assert rows(folder, (column, "<=", date(2024, 2, 1))) == [0, 1]
    assert rows(folder, (column, "in", [date(2024, 10, 1)])) == [2]
    assert rows(folder, (column, ">", datetime(2024, 2, 1, 13))) == [2]
    if column != "text":
        assert rows(folder, (column, "==", "2024-02-01")) == [1]
        with pytest.raises(wl.DataError, match="can't compare"):
            rows(folder, (column, "<", "1/2/2024"))
    if column != "day":
        in_tokyo = datetime(2024, 2, 1, 21, tzinfo=timezone(timedelta(hours=9)))
        assert rows(folder, (column, "==", in_tokyo)) == [1]


def test_a_bare_height_is_refused_where_its_two_meanings_differ(folder):
    assert rows(folder, ("column:height", ">", 2)) == [2]
    assert rows(folder, ("picture:height", ">", 40)) == [1]
    assert rows(folder, ("height", ">", 0)) == [0, 1, 2]
    with pytest.raises(wl.DataError, match="'column:height' or 'picture:height'"):
        rows(folder, ("height", ">", 40))


def test_a_caption_falls_back_to_the_stored_prompt(folder):
    for column, first in [("caption", "new"), ("absent", "edit 0000")]:
        found = wl.read(folder, fields={"prompt": f"column:{column};txt"})
        assert [sample["prompt"] for sample in found] == [first, "edit 0001", "edit 0002"]
