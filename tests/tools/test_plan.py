import math

import pytest

import wdsloader as wl
from tests.samples import MIXED_SHAPES, write_set
from tests.tools.running import call, result

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    write_set(folder := tmp_path_factory.mktemp("shards"), shapes=MIXED_SHAPES)
    return folder


def recipe(folder, shards, text):
    (folder / "recipe.yaml").write_text(f"data: {shards}\n{text}\n")
    return folder / "recipe.yaml"


def test_the_summary_is_that_of_the_batches_delivered(shards, tmp_path, capsys):
    config = recipe(tmp_path, shards, "batch_size: 4")
    found = result(capsys, "plan", config, "--ranks=2")
    ranks = [list(wl.Loader.from_config(config, rank=rank, world_size=2)) for rank in range(2)]
    batches = ranks[0] + ranks[1]
    content = sum(int(batch["mask"].sum()) for batch in batches)
    padded = sum(math.prod(b["mask"].shape[2:]) * int(b["valid"].sum()) for b in batches)
    assert (found["steps"], found["samples"], found["fillers"]) == (len(ranks[0]), 21, 3)
    assert found["padding"] == pytest.approx(1 - content / padded)
    assert sorted(s["shape"] for s in found["shapes"] for _ in range(s["batches"])) == sorted(
        [len(batch["mask"]), *batch["mask"].shape[2:]] for batch in batches
    )
    assert result(capsys, "plan", config, "--ranks=2", "--steps=1")["steps"] == 1
    assert f"{found['padding']:.1%}" in call(capsys, "plan", config, "--ranks=2")[1]


@pytest.mark.parametrize(
    "text",
    [
        "batch_size: 2",
        "batch_size: 2\naccumulate: 2",
        "max_tokens: 30",
        "batch_size: 2\nresampled: true",
        "max_tokens: 30\nresampled: true\nbatches_per_epoch: 3\naccumulate: 2",
    ],
)
def test_a_step_holds_what_training_gets_there(text, shards, tmp_path, capsys):
    config = recipe(tmp_path, shards, text)
    accumulate, delivered = 2 if "accumulate" in text else 1, []
    with wl.Loader.from_config(config, rank=1, world_size=3) as loader:
        while len(delivered) < 12 * accumulate:
            for batch in loader:
                delivered.append(list(zip(batch["key"], batch["valid"].tolist(), strict=True)))
                if len(delivered) == 12 * accumulate:
                    break
    for step in range(12):
        found = result(capsys, "plan", config, "--ranks=3", "--rank=1", "--step", step)
        rows = [[(s["key"], s["valid"]) for s in batch["samples"]] for batch in found["batches"]]
        assert rows == delivered[step * accumulate : (step + 1) * accumulate]
    everyone = result(capsys, "plan", config, "--ranks=3", "--step=11")["batches"]
    assert everyone[accumulate : 2 * accumulate] == found["batches"]
    assert delivered[0][0][0] in call(capsys, "plan", config, "--ranks=3", "--step=0")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ranks=0"], "--ranks"),
        (["--rank=1"], "add --step"),
        (["--ranks=2", "--rank=2", "--step=0"], "from 0 to 1"),
        (["--step=-1"], "--step"),
        (["--steps=0"], "--steps"),
    ],
)
def test_bad_flags(arguments, cause, shards, capsys):
    code, _, error = call(capsys, "plan", shards, *arguments)
    assert code == 1
    assert cause in error


def test_a_state_brings_its_cluster(shards, tmp_path, capsys):
    config = recipe(tmp_path, shards, "batch_size: 1")
    cluster = {"world_size": 4, "ranks_per_node": 2, "accumulate": 2}
    planned = list(wl.Loader.from_config(config, rank=3, **cluster).plan())
    state = f"--state={planned[1]['state']}"
    found = result(capsys, "plan", config, state)
    assert [found[name] for name in ("ranks", "ranks_per_node", "accumulate")] == [4, 2, 2]
    assert (found["steps"], found["samples"]) == (2, 13)
    batches = result(capsys, "plan", config, state, "--step=0", "--rank=3")["batches"]
    assert [b["samples"][0]["key"] for b in batches] == [b["key"][0] for b in planned[2:4]]
    assert result(capsys, "plan", config, state, "--ranks=13")["steps"] == 1
