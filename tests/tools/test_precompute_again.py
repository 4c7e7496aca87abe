"""`precompute` again, after its data or its recipe has changed."""

import re
import shutil
import sys

import pytest
import torch

import shard_tools
import wdsloader as wl
from shard_tools.precompute.batches import encode_chunks
from shard_tools.precompute.precompute import precompute
from shard_tools.precompute.unpadding import unpadded
from tests.samples import triple, valid_keys, write_set, write_tar
from tests.servers import s3_server  # noqa: F401
from tests.tools.encoders import by_key, pooled, text_encoder, text_of, vae
from tests.tools.precomputing import PICTURES, TEXT, encoded, rows
from tests.tools.running import call, result

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_joined", [False, True])
def test_naming_some_tars_of_a_set_keeps_the_others_results(data, out, tmp_path, is_joined):
    if is_joined:
        encoded(data, tmp_path / "text", text_encoder, fields=TEXT)
    join = [tmp_path / "text"] if is_joined else None
    for number, tar in enumerate(sorted(data.glob("*.tar"), reverse=True), 1):
        assert len(encoded(wl.Shards(tar, join=join), out)) == 4
        assert len(by_key(out)) == 4 * number
    assert encoded(wl.Shards(data, join=join), out) == []
    stored = by_key(out, target="tgt", score="column:score")
    assert [one["score"] for _, one in sorted(stored.items())] == list(range(12))


def test_naming_fewer_plain_tars_is_refused_and_deleting_one_is_followed(tmp_path, out):
    write_set(data := tmp_path / "data", (2, 3))
    encoded(data, out)
    with pytest.raises(wl.DataError, match="other data"):
        encoded(data / "shard-000.tar", out)
    (data / "shard-000.tar").unlink()
    assert precompute(data, out, vae).samples == 3


def test_tars_that_look_alike_are_all_kept(tmp_path, out):
    for name in "ab":
        write_tar(tmp_path / name / "0.tar", triple("0"))
    assert precompute(tmp_path / "*/0.tar", out, vae).samples == 2


def test_with_no_change_nothing_is_encoded_and_no_version_made(data, out):
    encoded(data, out)
    done = precompute(data, out, vae, batch_size=7, threads=1, shuffle=False)
    assert (done.encoded, done.version) == (0, 1)


def test_an_append_and_a_removal_cost_only_the_new_samples(data, out):
    encoded(data, out, flip=0.5)
    shard_tools.build(rows([20, 21]), data, append=True, workers=1)
    shard_tools.remove(data, ["01", "04", "05", "06", "07"], purge=True)
    assert encoded(data, out, flip=0.5) == ["20", "21"]
    stored = by_key(out, target="tgt", score="column:score")
    assert {key: one["score"] for key, one in stored.items()} == {k: int(k) for k in by_key(data)}


def test_the_results_of_a_deleted_tar_are_encoded_again(data, out):
    encoded(data, out)
    min(out.glob("*.tar")).unlink()
    shard_tools.index(out, workers=1)
    assert len(encoded(data, out)) == 4
    assert len(by_key(out)) == 12


def test_a_tar_may_be_added_to_a_plain_folder(tmp_path, out):
    write_set(data := tmp_path / "data", (3,))
    encoded(data, out)
    write_tar(data / "a.tar", triple("new"))
    assert encoded(data, out) == ["new"]
    shard_tools.index(data, workers=1)
    assert encoded(data, out) == []
    assert len(by_key(wl.Shards(data, join=[out]), latent="tgt.safetensors")) == 4


def test_a_recaption_redoes_only_those_embeddings(data, tmp_path):
    latents, text = tmp_path / "latents", tmp_path / "text"
    encoded(data, latents, fields=PICTURES)
    encoded(data, text, text_encoder, fields={"prompt": "txt"})
    tars = {path: path.stat().st_mtime_ns for path in latents.glob("*.tar")}
    for caption in ("first", "second", "first"):
        shard_tools.annotate(data, [{"key": k, "caption": caption} for k in ("02", "09")])
        assert encoded(data, latents, fields=PICTURES) == []
        assert encoded(data, text, text_encoder, fields=TEXT) == ["02", "09"]
        both = by_key(wl.Shards(latents, join=[text]), target="tgt", emb="t5", **TEXT)
        assert len(both) == 12
        assert both["09"]["prompt"] == caption
        assert all(text_of(one["emb"]) == one["prompt"] for one in both.values())
    assert tars == {path: path.stat().st_mtime_ns for path in latents.glob("*.tar")}


def test_a_loader_refuses_what_is_out_of_date_and_nothing_else(data, tmp_path):
    latents, text = tmp_path / "latents", tmp_path / "text"

    def refusal(*places, **fields):
        try:
            wl.Loader(wl.Shards(places[0], join=places[1:]), fields=PICTURES | fields, batch_size=1)
        except wl.DataError as error:
            assert "Run `precompute`" in str(error)
            return str(error)
        return ""

    def update():
        return encoded(data, latents, fields=PICTURES), encoded(
            data, text, text_encoder, fields=TEXT
        )

    update()
    shard_tools.annotate(data, [{"key": "02", "caption": "new"}])
    assert refusal(latents) == ""
    assert "1 got another 'caption'" in refusal(latents, **TEXT)
    assert "1 changed" in refusal(latents, text)
    assert "1 changed" in refusal(data, text)
    assert update() == ([], ["02"])
    shard_tools.split(data, fraction=0.3)
    assert "got another 'split'" in refusal(latents)
    assert refusal(data, text) == ""
    assert update() == ([], [])

    changed = list(rows(range(1, 12)))
    changed[0]["tgt"], changed[2]["prompt"] = changed[5]["src"], "mended"
    shard_tools.build(changed, data, overwrite=True, workers=1)
    assert "1 changed and 1 left the set" in refusal(latents)
    assert "1 got another prompt" in refusal(latents, prompt="txt")
    assert update() == (["01"], ["03"])
    assert by_key(latents)["03"]["prompt"] == "mended"
    assert by_key(latents)["01"]["target"].equal(by_key(latents)["06"]["source"])
    assert refusal(latents, text, **TEXT) == ""

    shard_tools.build(rows([20]), data, append=True, workers=1)
    shard_tools.index(data, checksums=True, workers=1)
    assert refusal(latents, text, **TEXT) == ""
    shutil.rmtree(data)
    assert refusal(latents, text, **TEXT) == ""


def test_a_takedown_needs_no_new_call_but_a_deletion_from_the_input_does(data, out):
    encoded(data, out)
    shard_tools.remove(data, ["03"])
    assert len(wl.Loader(out, batch_size=1)) == 11
    shard_tools.build(rows(range(11)), data, overwrite=True, workers=1)
    with pytest.raises(wl.DataError, match="1 left the set"):
        wl.Loader(out, batch_size=1)


def test_a_caption_is_not_delivered_beside_the_embedding_of_another(data, out):
    encoded(data, out, text_encoder, fields={"prompt": "txt"})
    shard_tools.annotate(data, [{"key": "02", "caption": "new"}])
    with pytest.raises(wl.DataError, match="its embeddings are of 'txt'"):
        wl.Loader(wl.Shards(data, join=[out]), fields=TEXT | {"emb": "t5"}, batch_size=1)


def test_a_replaced_loose_tar_is_noticed(tmp_path, out):
    write_tar(tar := tmp_path / "data/0.tar", triple("a"))
    write_tar(tmp_path / "data/1.tar", triple("b"))
    encoded(tar.parent, out)
    write_tar(tar, triple("a", seed=1))
    with pytest.raises(wl.DataError, match="1 changed"):
        wl.Loader(out, batch_size=1)
    assert encoded(tar.parent, out) == ["a"]
    assert len(wl.Loader(out, batch_size=1)) == 2


def test_a_recaption_loses_no_sample_of_a_resumed_epoch(data, out):
    def update():
        precompute(data, out, lambda b: vae(b) | text_encoder(b), fields=PICTURES | TEXT)
        return wl.Loader(out, fields=PICTURES | TEXT | {"emb": "t5"}, batch_size=2)

    first = next(iter(update()))
    shard_tools.annotate(data, [{"key": f"{n:02d}", "caption": "newer"} for n in range(12)])
    resumed = update()
    resumed.load_state_dict({"state": first["state"]})
    rest = list(resumed)
    assert sorted(valid_keys([first, *rest])) == [f"{n:02d}" for n in range(12)]
    assert {text_of(row) for batch in rest for row in batch["emb"]} == {"newer"}


def test_an_older_version_of_the_data_does_not_replace_newer_results(data, out, tmp_path):
    shard_tools.annotate(data, [{"key": "02", "caption": "new"}])
    encoded(data, out, text_encoder, fields=TEXT)
    with pytest.raises(wl.DataError, match="results of version 2"):
        encoded(wl.Shards(data, version=1), out, text_encoder, fields=TEXT)
    encoded(wl.Shards(data, version=1), tmp_path / "old", text_encoder, fields=TEXT)
    assert len(wl.Loader(tmp_path / "old", fields={"emb": "t5"}, batch_size=1)) == 12


def test_filters_and_a_resume_work_across_the_join(data, tmp_path):
    encoded(data, tmp_path / "latents", fields=PICTURES)
    encoded(data, tmp_path / "text", text_encoder, fields=TEXT)
    both = wl.Shards(tmp_path / "latents", join=[tmp_path / "text"], where=[("score", ">=", 4)])
    options = {"fields": PICTURES | {"emb": "t5"}, "batch_size": 2}
    batches = list(wl.Loader(both, **options))
    assert sorted(valid_keys(batches)) == [f"{n:02d}" for n in range(4, 12)]
    resumed = wl.Loader(both, **options)
    resumed.load_state_dict({"state": batches[1]["state"]})
    assert valid_keys(resumed) == valid_keys(batches[2:])


def test_another_filter_adds_its_samples_and_keeps_the_others(data, out):
    assert encoded(wl.Shards(data, where=[("score", "<", 3)], exclude=["01"]), out) == ["00", "02"]
    assert encoded(wl.Shards(data, where=[("score", ">", 10)]), out) == ["11"]
    assert sorted(by_key(out)) == ["00", "02", "11"]


def test_a_sample_that_was_removed_from_the_results_stays_removed(data, out):
    encoded(data, out)
    shard_tools.remove(out, ["05"])
    assert encoded(data, out) == []
    assert "05" not in by_key(out)


def test_results_can_be_the_input_of_another_pass(data, tmp_path):
    encoded(data, tmp_path / "a")
    encoded(tmp_path / "a", tmp_path / "b", lambda batch: {"half": batch["target"] / 2})
    for one in by_key(wl.Shards(data, join=[tmp_path / "b"]), target="tgt", half="half").values():
        levels = pooled(one["target"].pixels[None])[0]
        assert torch.allclose(one["half"], levels / 255 - 0.5, atol=1e-6)


def test_a_pass_over_a_join_follows_a_change_in_either_set(data, tmp_path):
    latents, text, out = (tmp_path / name for name in ("latents", "text", "out"))

    def update():
        encoded(data, latents, fields=PICTURES)
        encoded(data, text, text_encoder, fields=TEXT)
        both = wl.Shards(latents, join=[text])
        return encoded(both, out, lambda batch: {"copy": batch["emb"]}, fields={"emb": "t5"})

    assert len(update()) == 12
    shard_tools.annotate(data, [{"key": "06", "caption": "new"}])
    assert update() == ["06"]
    assert text_of(by_key(out, emb="copy")["06"]["emb"]) == "new"


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"resize": wl.Cover(8, 8)}, "resize"),
        ({"frames": wl.Frames(5)}, "frames"),
        ({"dtype": torch.bfloat16}, "dtype"),
        ({"normalize": (0.4, 0.2)}, "normalize"),
        ({"fields": {"source": "tgt", "target": "src", "prompt": "txt"}}, "fields"),
        ({"transform": dict}, "transform"),
        ({"encoder": "another VAE"}, "encoder"),
    ],
)
def test_a_changed_recipe_is_refused(data, out, finished, change, name):
    encoded(data, out, rank=0, world_size=1 if finished else 2)
    with pytest.raises(wl.DataError, match=f"another recipe: .*{name}.* was .*, and is now"):
        precompute(data, out, vae, **change)


def scaled(factor=1.0, noise=0.0, seed=None, dtype=torch.float32):
    def fn(batch):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        pixels = batch["target"]
        drawn = pixels * factor + noise * torch.randn(pixels.shape, generator=generator)
        return {"tgt": drawn.to(dtype)}

    return fn


def padded(batch):
    return {"t5": torch.nn.utils.rnn.pad_sequence(text_encoder(batch)["t5"], batch_first=True)}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (scaled(), scaled(1.0001)),
        (scaled(dtype=torch.bfloat16), scaled(1.01, dtype=torch.bfloat16)),
        (scaled(noise=0.3), scaled(noise=0.3)),
        (scaled(noise=0.3, seed=0), scaled(noise=0.3, seed=0)),
        (padded, padded),
    ],
    ids=["rounding", "bfloat16", "sampling", "seeded", "padded"],
)
def test_the_same_encoder_passes(data, out, first, second):
    precompute(data, out, first, batch_size=4)
    shard_tools.remove(data, ["00", "05", "10", "11"])
    shard_tools.build(rows([20]), data, append=True, workers=1)
    assert precompute(data, out, second, batch_size=3).encoded == 1


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (scaled(), scaled(1.01), "other values"),
        (scaled(noise=0.1), scaled(1.3, noise=0.1), "other values"),
        (scaled(), scaled(dtype=torch.float16), "float16"),
        (scaled(), vae, "it returns src and tgt"),
        (text_encoder, lambda b: {"t5": [t + 1 for t in text_encoder(b)["t5"]]}, "other values"),
    ],
    ids=["weights", "sampling", "dtype", "names", "whole numbers"],
)
def test_another_encoder_is_refused_even_before_the_set_is_whole(
    data, out, ranks, first, second, cause
):
    precompute(data, out, first, rank=0, world_size=ranks)
    with pytest.raises(wl.DataError, match=f"another encoder.*{cause}"):
        precompute(data, out, second, rank=ranks - 1, world_size=ranks)


def test_pixels_that_are_a_level_apart_are_no_other_encoder(data, out, monkeypatch):
    def as_another_decoder(value, fields, rows):
        value["target"] += 2 / 255
        return unpadded(value, fields, rows)

    precompute(data, out, scaled())
    monkeypatch.setattr(sys.modules[encode_chunks.__module__], "unpadded", as_another_decoder)
    assert precompute(data, out, scaled()).encoded == 0
    with pytest.raises(wl.DataError, match="another encoder"):
        precompute(data, out, scaled(1.2))


def test_a_rebuilt_set_is_refused_even_if_its_files_have_the_same_sizes(data, out):
    encoded(data, out)
    louder = (row | {"prompt": row["prompt"].upper()} for row in rows(range(12)))
    shutil.rmtree(data)
    shard_tools.build(louder, data, shard_samples=4, workers=1, shuffle=False)
    with pytest.raises(wl.DataError, match="another build"):
        wl.Loader(out, batch_size=1)
    with pytest.raises(wl.DataError, match="another build"):
        precompute(data, out, vae)
    for first, second in ((data, out), (out, data)):
        with pytest.raises(wl.DataError, match="another build"):
            wl.Loader(
                wl.Shards(first, join=[second]), fields={"t": "tgt.safetensors"}, batch_size=1
            )


def test_preview_shows_the_pictures_that_latents_came_from(data, tmp_path, capsys):
    def page(*extra):
        result(capsys, "preview", moved / "out", "--out", tmp_path / "page.html", *extra)
        return (tmp_path / "page.html").read_text()

    encoded(data, tmp_path / "out")
    (moved := tmp_path / "moved").mkdir()
    for name in ("data", "out"):
        (tmp_path / name).rename(moved / name)
    assert page().count("original target") >= 12
    pictures = [re.findall(r"base64,[^\"]+", page("--key", key))[0] for key in ("03", "04", "03")]
    assert pictures[0] == pictures[2] != pictures[1]
    shutil.rmtree(moved / "data")
    shard_tools.build(rows(range(3, 15)), moved / "data", workers=1)
    code, _, error = call(capsys, "preview", moved / "out", "--out", tmp_path / "page.html")
    assert code == 1
    assert "another build" in error


def test_the_results_may_go_to_an_object_store(data, s3_server):  # noqa: F811
    s3_server.client().create_bucket(Bucket="latents")
    options = {"storage_options": s3_server.options}
    for rank in range(2):
        assert len(encoded(data, "s3://latents/a", rank=rank, world_size=2, **options)) == 6
    assert len(list(wl.read("s3://latents/a", **options))) == 12


def test_results_find_their_origin_through_any_link(data, tmp_path):
    (real := tmp_path / "far/away/latents").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(real)
    encoded(data, link)
    shard_tools.build(rows(range(11)), data, overwrite=True, workers=1)
    for place in (link, real):
        with pytest.raises(wl.DataError, match="1 left the set"):
            wl.Loader(place, batch_size=1)


def test_results_of_two_copies_that_have_grown_apart_are_not_joined(data, out, tmp_path):
    shutil.copytree(data, copy := tmp_path / "copy")
    for folder, row in zip((data, copy), rows([20, 21]), strict=True):
        shard_tools.build([row | {"key": "new"}], folder, append=True, workers=1)
    encoded(data, out, fields=PICTURES)
    encoded(copy, text := tmp_path / "text", text_encoder, fields=TEXT)
    with pytest.raises(wl.DataError, match="1 changed"):
        wl.Loader(wl.Shards(out, join=[text]), fields=PICTURES | {"emb": "t5"}, batch_size=1)


def test_a_copied_column_is_changed_only_where_precompute_wont_undo_it(data, out):
    shard_tools.split(data, fraction=0.3)
    encoded(data, out)
    with pytest.raises(wl.DataError, match="'score' is a copy"):
        shard_tools.annotate(out, [{"key": "01", "score": 99}])
    with pytest.raises(wl.DataError, match="'split' is a copy"):
        shard_tools.split(out, fraction=0.7)
    shard_tools.annotate(out, [{"key": "01", "score": 1, "own": 7}])  # Its score stays the same.

    mended = list(rows(range(12)))
    mended[1]["tgt"] = mended[2]["tgt"]
    shard_tools.build(mended, data, overwrite=True, workers=1)
    assert encoded(data, out) == ["01"]
    assert list(by_key(wl.Shards(out, where=[("own", "==", 7)]))) == ["01"]

    shutil.rmtree(data)
    shard_tools.annotate(out, [{"key": "01", "score": 99}])
    assert list(by_key(wl.Shards(out, where=[("score", "==", 99)]))) == ["01"]
