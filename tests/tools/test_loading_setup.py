import numpy as np
import pytest

import wdsloader as wl
from shard_tools import index, remove
from shard_tools.cli.loader_setup import describe, loader_options
from tests.samples import MIXED_SHAPES, image_bytes, noise, npy_bytes, triple, write_set, write_tar
from tests.tools.running import call, result

pytestmark = pytest.mark.slow

PICTURE = image_bytes(noise(32, 48))
MASK = image_bytes(np.tri(32, 48, dtype=np.uint8) * 255)


def options(data=None, config=None, settings=(), **flags):
    return loader_options(data and str(data), config and str(config), None, list(settings), flags)


def test_defaults_bound_a_batch_and_follow_the_data(tmp_path):
    write_set(tmp_path / "images", (3,))
    write_set(tmp_path / "mixed", (3,), MIXED_SHAPES)
    images, mixed = options(tmp_path / "images"), options(tmp_path / "mixed")
    assert (images["batch_size"], mixed["batch_size"]) == (8, 2)
    assert (mixed["resize"], mixed["frames"]) == (wl.Area(512, 512), wl.Frames(17))
    changed = options(tmp_path / "mixed", settings=["resize=null", "max_tokens=1e4"])
    assert (changed["resize"], changed["max_tokens"]) == (None, 10_000)
    assert "batch_size" not in changed


def test_the_command_line_goes_before_the_recipe(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("data: shards\nbatch_size: 3\nseed: 1\nflip: 0.5\n")
    assert options(recipe) == options(config=recipe)
    assert options(recipe)["data"] == str(tmp_path / "shards")
    found = options("other", recipe, ["seed=2", "batch_size=4"], batch_size=5, threads=None)
    assert found == {"data": "other", "batch_size": 5, "seed": 2, "flip": 0.5}


@pytest.mark.parametrize(
    ("members", "fields"),
    [
        ({"a.jpg": PICTURE, "a.txt": "x"}, "target=jpg, prompt=txt"),
        ({"a.src.png": PICTURE, "a.tgt.png": PICTURE}, "source=src, target=tgt"),
        (
            triple("a") | triple("b") | {"b.mask.png": PICTURE, "b.ref0.png": PICTURE},
            "source=src, target=tgt, prompt=txt, region=mask, references=ref*",
        ),
        (
            {f"a.{name}.npy": npy_bytes(np.ones((4, 2, 8, 8), "f4")) for name in ("src", "tgt")},
            "source=src, target=tgt",
        ),
    ],
)
def test_any_usual_set_runs_without_a_recipe(members, fields, tmp_path, capsys):
    tar = write_tar(tmp_path / "a.tar", members)
    assert result(capsys, "plan", tar)["options"]["fields"] == fields
    assert result(capsys, "bench", tar, "--batches=1", "--batch-size=1")["samples"] == 1
    for name in ("p.png", "p.html"):
        assert result(capsys, "preview", tar, "-o", tmp_path / name, "--samples=1")["rows"]


def test_a_description_hides_secrets():
    assert "hunter2" not in str(describe({"data": "https://me:hunter2@example.invalid/a.tar"}))


@pytest.mark.parametrize("command", ["plan", "preview", "bench"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no data was given"),
        (["missing.tar"], "missing.tar"),
        (["missing.yaml"], "missing.yaml: No such file"),
        (["r.yaml"], "r.yaml names no data"),
        (["r.yaml", "--config", "r.yaml"], "give only one"),
        (["shards", "--set", "sed=1"], "Did you mean 'seed'?"),
        (["shards", "--set", "seed"], "equals sign"),
        (["shards", "--set", "resize={"], "--set resize: is not valid YAML"),
        (["shards", "--batch-size", "0"], "batch_size"),
        (["shards", "--field", "source=nope"], "src.jpg"),
        (["shards", "--set", "max_tokens=1"], "sample 000"),
    ],
)
def test_a_mistake_ends_in_one_line(command, arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_set(tmp_path / "shards", (2,))
    (tmp_path / "r.yaml").write_text("batch_size: 2\n")
    code, out, error = call(capsys, command, *arguments)
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert cause in error


def test_indexes_elsewhere_joined_sets_and_excluded_keys(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    keys = write_set(tmp_path / "tars", (3,), [(1, 32, 48)])
    write_tar(tmp_path / "masks/a.tar", {f"{key}.mask.png": MASK for key in keys})
    index("tars", out="indexes", workers=1)
    index("masks", workers=1)
    data = ["--set", "data={data: tars, index: indexes, join: [masks], exclude: ['0001']}"]
    planned = result(capsys, "plan", *data, "--step=0")
    assert "region=mask" in planned["options"]["fields"]
    for rows in (planned["batches"][0]["samples"], result(capsys, "preview", *data)["rows"]):
        assert sorted(row["key"] for row in rows if row["valid"]) == ["0000", "0002"]
    assert result(capsys, "preview", *data, "--key=2")["rows"][0]["key"] == "0002"
    assert result(capsys, "bench", *data, "--batches=3")["samples"]
    assert remove("indexes", ["0"]).removed == 1
    for command in ("stats", "verify"):
        assert result(capsys, command, "tars", "--index=indexes")["samples"] == 2
    assert result(capsys, "plan", "tars", "--config=univideo")["samples"] == 3
