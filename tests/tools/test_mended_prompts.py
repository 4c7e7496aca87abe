"""A prompt that `annotate` mended, and a column that only has its name, through the other tools."""

from functools import partial

import pytest

import shard_tools
import wdsloader as wl
from tests.tools.encoders import text_encoder, text_of, vae
from tests.tools.precomputing import PICTURES, TEXT, encoded, rows

pytestmark = pytest.mark.slow
build = partial(shard_tools.build, workers=1)


def delivered(data, name="prompt", **options):
    with wl.Loader(data, batch_size=2, threads=1, **options) as loader:
        found = {row["key"]: row[name] for batch in loader for row in wl.rows(batch)}
    return [found[key] for key in sorted(found)]


def mend(data, **prompts):
    shard_tools.annotate(data, [{"key": k[1:], "prompt": text} for k, text in prompts.items()])


def with_scenes(*scenes):
    """Rows whose column `prompt` is not the instruction."""
    for row, scene in zip(rows(range(len(scenes))), scenes, strict=True):
        yield row | {"edit": row["prompt"], "prompt": scene}


@pytest.mark.parametrize("fields", [{"prompt": "txt"}, TEXT])
def test_the_embedding_of_a_mended_prompt_is_stale(tmp_path, fields):
    build(rows(range(3)), data := tmp_path / "data")
    encoded(data, text := tmp_path / "text", text_encoder, fields=fields)
    mend(data, k01="mended")
    both, read = wl.Shards(data, join=[text]), PICTURES | fields | {"emb": "t5"}
    with pytest.raises(wl.DataError, match="1 changed"):
        delivered(both, fields=read)
    assert encoded(data, text, text_encoder, fields=fields) == ["01"]
    expected = ["edit 0", "mended", "edit 2"]
    assert delivered(both, fields=read) == expected
    assert [text_of(one) for one in delivered(both, "emb", fields=read)] == expected


def test_a_set_that_is_built_from_another_has_its_mended_prompts(tmp_path):
    build(rows(range(3)), data := tmp_path / "data")
    mend(data, k01="mended")
    build(data, part := tmp_path / "part", where="score >= 1")
    assert delivered(part) == ["mended", "edit 2"]
    mend(part, k02="mended too")
    assert delivered(part) == ["mended", "mended too"]


def test_a_prompt_that_changes_in_the_input_wins_over_an_earlier_mend(tmp_path):
    given = list(rows(range(4)))
    build(given, tmp_path)
    mend(tmp_path, k00="mended 0", k01="mended 1", k02="mended 2")
    given[0]["prompt"], given[1]["tgt"] = "edit X", given[3]["src"]
    build(given, tmp_path, overwrite=True)
    assert delivered(tmp_path) == ["edit X", "mended 1", "mended 2", "edit 3"]


def test_another_column_named_prompt_never_becomes_the_prompt(tmp_path):
    data, latents, expected = tmp_path / "data", tmp_path / "latents", ["edit 0", "edit 1"]
    build(with_scenes("barn", "lake"), data, prompt="edit")
    options = {"data": data, "resize": wl.Cover(16, 16), "batch_size": 2}
    assert sorted(wl.Loader.from_config("varedit", **options).take(1)[0]["prompt"]) == expected
    encoded(data, latents, vae, fields=PICTURES)
    assert delivered(latents) == expected
    build(with_scenes("barn", "pond"), data, prompt="edit", overwrite=True)
    assert delivered(data) == expected
    assert encoded(data, latents, vae, fields=PICTURES) == []
    assert delivered(latents) == expected
    assert delivered(latents, fields=PICTURES | {"prompt": "column:prompt"}) == ["barn", "pond"]


def test_a_job_with_fields_of_its_own_resumes_after_the_first_mend(tmp_path):
    build(rows(range(4)), tmp_path)
    options = {"fields": PICTURES | {"prompt": "txt"}, "batch_size": 2}
    first = wl.Loader(tmp_path, **options)
    left = sorted({"00", "01", "02", "03"}.difference(next(iter(first))["key"]))
    mend(tmp_path, **{f"k{key}": "mended" for key in left})
    resumed = wl.Loader(tmp_path, **options)
    resumed.load_state_dict(first.state_dict())
    assert [(sorted(b["key"]), b["prompt"]) for b in resumed] == [(left, ["mended"] * 2)]
