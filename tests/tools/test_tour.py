"""One quick use of each command whose own tests are all slow."""

import json

import pyarrow.parquet as pq
import pytest
from PIL import Image

import shard_tools
from tests.samples import write_set
from tests.tools.running import call


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    write_set(tmp_path / "set", (4, 2), shapes=[(1, 32, 32)])
    shard_tools.index(tmp_path / "set", workers=1)
    (tmp_path / "recipe.yaml").write_text("data: set\nbatch_size: 2\n")
    monkeypatch.chdir(tmp_path)

    def run(line):
        code, output, error = call(capsys, *line.split())
        assert code == 0, error
        return output

    return run


def test_plan(run):
    found = json.loads(run("plan recipe.yaml --ranks 2 --json"))
    assert (found["steps"], found["samples"], found["fillers"]) == (2, 6, 2)


def test_preview(run, tmp_path):
    run("preview recipe.yaml --key 0003 -o page.html")
    assert "edit 0003" in (tmp_path / "page.html").read_text()
    run("preview recipe.yaml -o sheet.png")
    with Image.open("sheet.png") as sheet:
        assert len(sheet.getcolors(2**24)) > 1000


def test_bench(run):
    assert json.loads(run("bench recipe.yaml --batches 3 --json"))["samples"] == 6


def test_split_and_export(run):
    run("split set --fraction 0.5")
    run("export set table.parquet")
    table = pq.read_table("table.parquet").to_pydict()
    assert table["prompt"] == [f"edit {key}" for key in table["key"]]
    assert set(table["split"]) == {"train", "val"}
