"""What `precompute` and `index` store beside format 2's shards: results, and packet tables."""

import shutil

import pytest
import torch

import shard_tools
import wdsloader as wl
from tests.paths import ROOT
from tests.tools.encoders import pooled, text_encoder, text_of
from tests.tools.racing import files_holding

FROZEN = ROOT / "tests/data/formats/v2/derived"
RECIPE = {"fields": {"target": "tgt"}, "frames": wl.Frames(5), "dtype": "uint8"}


def encode(batch):
    return {"z": batch["target"].float().mean((3, 4), keepdim=True)}


def test_stored_results_join_their_data_and_are_not_encoded_again(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    both = wl.Shards(tmp_path / "clips", join=[tmp_path / "latents"])
    fields = {"target": "tgt", "latent": "z"}
    (batch,) = wl.Loader(both, fields=fields, batch_size=1, dtype="uint8")
    assert batch["latent"].equal(encode(batch)["z"][:, :, :5])
    result = shard_tools.precompute(tmp_path / "clips", tmp_path / "latents", encode, **RECIPE)
    assert (result.encoded, result.samples) == (0, 1)


def test_a_stored_packet_table_finds_its_frames():
    loader = wl.Loader(
        FROZEN / "clips", batch_size=1, **RECIPE | {"frames": wl.Frames(5, pick="uniform")}
    )
    (batch,), (whole,) = loader, wl.read(FROZEN / "clips", fields=RECIPE["fields"])
    assert batch["target"][0].equal(whole["target"].pixels[:, torch.arange(0, 241, 60)])
    assert 0 < loader.stats()["bytes_read"] < next(FROZEN.glob("clips/*.tar")).stat().st_size / 2
    assert batch["fps"].item() == pytest.approx(10 / 60)


@pytest.fixture
def rebuilt(tmp_path):
    """Six live samples with latents and embeddings. One embedding has been computed twice."""
    return shutil.copytree(FROZEN.parent / "rebuilt", tmp_path / "sets")


@pytest.mark.slow
def test_results_without_stamps_are_kept_until_their_inputs_change(rebuilt):
    data, text, caption = rebuilt / "shards", rebuilt / "text", {"prompt": "column:caption;txt"}

    def texts():
        both = wl.Shards(rebuilt / "latents", join=[text])
        batches = wl.Loader(both, fields={"target": "tgt", "emb": "t5"}, batch_size=1)
        return {batch["key"][0][-1]: text_of(batch["emb"]) for batch in batches}

    captions = {name: f"caption {name}" for name in "01567"} | {"2": "second"}
    assert texts() == captions
    shard_tools.annotate(data, [{"key": "000000005", "caption": "third"}])
    with pytest.raises(wl.DataError, match="1 changed"):
        texts()
    assert shard_tools.precompute(data, text, text_encoder, fields=caption).encoded == 1
    assert texts() == captions | {"5": "third"}
    recipe = {"fields": {"target": "tgt"}, "flip": 0.5}
    with pytest.raises(wl.DataError, match="another encoder"):
        shard_tools.precompute(
            data, rebuilt / "latents", lambda b: {"tgt": 2 * pooled(b["target"])}, **recipe
        )
    for _ in range(2):
        done = shard_tools.precompute(
            data, rebuilt / "latents", lambda b: {"tgt": pooled(b["target"])}, **recipe
        )
        assert (done.encoded, done.samples, done.version) == (0, 6, 2)


@pytest.mark.slow
def test_embeddings_of_an_unknown_caption_are_computed_again(rebuilt):
    text, prompt = rebuilt / "list-text", {"prompt": "json:prompts"}
    assert len(wl.Loader(text, fields={"emb": "t5"}, batch_size=1)) == 2
    with pytest.raises(wl.DataError, match="one text of each list"):
        wl.Loader(text, fields=prompt | {"emb": "t5"}, batch_size=1)
    assert shard_tools.precompute(rebuilt / "lists", text, text_encoder, fields=prompt).encoded == 2
    for batch in wl.Loader(text, fields=prompt | {"emb": "t5"}, batch_size=1):
        assert [text_of(batch["emb"])] == batch["prompt"]


@pytest.mark.slow
def test_a_purge_reaches_old_results_beside_the_set_and_tells_of_others(rebuilt, tmp_path):
    def keys(folder):
        return sorted(one["key"] for one in wl.read(folder, fields={"prompt": "txt"}))

    data, elsewhere = rebuilt / "shards", (rebuilt / "text").rename(tmp_path / "text")
    copy = shutil.copytree(data, rebuilt / "copy")
    assert shard_tools.remove(copy, ["000000001"], purge=True).computed == []

    result = shard_tools.remove(data, ["000000005"], purge=True)
    assert result.computed == [str(rebuilt / "latents")]
    assert keys(rebuilt / "latents") == keys(data)
    assert files_holding(rebuilt / "latents", "000000005") == []

    assert "Call `precompute` once" in result.notes[0]
    assert "000000005" in keys(elsewhere)
    shard_tools.precompute(data, elsewhere, text_encoder, fields={"prompt": "column:caption;txt"})
    assert keys(elsewhere) == keys(data)
    assert files_holding(elsewhere, "000000005") == []


@pytest.mark.slow
def test_a_purge_through_a_link_reaches_old_results_beside_the_folder(rebuilt, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(rebuilt / "shards")
    result = shard_tools.remove(link, ["000000005"], purge=True)
    assert sorted(result.computed) == [str(rebuilt / "latents"), str(rebuilt / "text")]
    assert files_holding(rebuilt, "000000005") == []


@pytest.mark.slow
def test_a_purge_reaches_old_results_inside_the_set(rebuilt):
    data = rebuilt / "shards"
    inside = (rebuilt / "latents").rename(data / "latents")
    for manifest in inside.rglob("*.json"):
        manifest.write_text(manifest.read_text().replace('"../shards"', '".."'))
    assert files_holding(inside, "000000005")
    assert str(inside) in shard_tools.remove(data, ["000000005"], purge=True).computed
    assert files_holding(data, "000000005") == []
