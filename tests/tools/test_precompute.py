"""What `precompute` gives its function, and what it stores."""

import json
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

import wdsloader as wl
from shard_tools.precompute import parts
from shard_tools.precompute.precompute import precompute
from tests.paths import ROOT
from tests.samples import MIXED_SHAPES, clip_bytes, image_bytes, noise, triple, write_set, write_tar
from tests.tools.encoders import Spy, by_key, pooled, text_encoder, text_of, vae
from tests.tools.running import call, result


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_set(folder := tmp_path_factory.mktemp("data"), shapes=MIXED_SHAPES)
    return folder


@pytest.mark.slow
def test_the_results_are_those_of_the_loaders_own_batches(data, out):
    recipe = {"resize": wl.Cover(24, 24, crop="random"), "frames": wl.Frames(5), "flip": 0.5}
    done = precompute(data, out, spy := Spy(), batch_size=4, seed=3, **recipe)
    assert (done.encoded, done.samples, done.missing, done.rejects) == (21, 21, 0, [])
    assert max(len(batch["key"]) for batch in spy.batches) == 4
    stored = by_key(out)
    for batch in wl.Loader(data, batch_size=1, seed=3, **recipe):
        sample = stored.pop(batch["key"][0])
        assert torch.equal(sample["target"], pooled(batch["target"])[0])
        assert sample["prompt"] == batch["prompt"][0]
    assert not stored
    assert sum(int(batch["valid"].sum()) for batch in wl.Loader(out, batch_size=4)) == 21


@pytest.mark.parametrize("resize", [None, wl.FitPad(64, 64)], ids=str)
@pytest.mark.slow
def test_fn_never_sees_padding_in_any_field(tmp_path, out, resize):
    white, members = lambda *size: np.full((*size, 3), 255, np.uint8), {}
    for n in range(12):
        frames, size = 1 + 4 * (n % 3), (32, 48) if n % 2 else (48, 32)
        picture = clip_bytes([white(*size)] * frames) if frames > 1 else image_bytes(white(*size))
        members[f"{n}.tgt.{'mp4' if frames > 1 else 'png'}"] = picture
        members[f"{n}.src.png"] = image_bytes(white(*size))
        for slot in range(n % 4):
            members[f"{n}.ref{slot}.png"] = image_bytes(white(16 + 8 * slot, 40))
        if n % 4 == 1:
            members[f"{n}.style.png"] = image_bytes(white(8 + n, 8))
        members[f"{n}.ids.safetensors"] = safetensors.torch.save({"ids": torch.ones(1 + n % 5)})
    write_tar(tmp_path / "data/0.tar", members)
    style = wl.Field("style", kind="reference", optional=True)
    fields = {"source": "src", "target": "tgt", "refs": "ref*", "style": style, "ids": "ids"}

    def fn(batch):
        assert batch["valid"].all()
        assert all(value.all() for name, value in batch.items() if name.endswith("mask"))
        assert batch["source"].shape[2] == 1
        refs = [ref for row in batch["refs"] for ref in row]
        for pixels in (batch["source"], batch["target"], batch["style"], batch["ids"], *refs):
            assert pixels is None or pixels.min() > 0.9
        return {"tgt": batch["target"], "ref": batch["refs"], "style": batch["style"]}

    assert precompute(
        tmp_path / "data", out, fn, fields=fields, resize=resize, batch_size=3
    ).encoded
    stored = by_key(out, target="tgt", refs="ref*", style=wl.Field("style", optional=True))
    assert {key: len(one["refs"]) for key, one in stored.items()} == {
        str(n): n % 4 for n in range(12)
    }
    assert {key for key, one in stored.items() if one["style"] is not None} == {"1", "5", "9"}
    if not resize:
        assert [ref.shape[-2] for ref in stored["3"]["refs"]] == [16, 24, 32]


def test_a_sample_that_does_not_decode_leaves_no_gap(tmp_path, out, caplog):
    members = {name: data for n in range(5) for name, data in triple(n, (64, 64), seed=n).items()}
    members["2.tgt.png"] = members["2.tgt.png"][:300]
    write_tar(tmp_path / "data/0.tar", members)
    done = precompute(tmp_path / "data", out, spy := Spy(), batch_size=4)
    assert [batch["key"] for batch in spy.batches] == [["0", "1", "3"], ["4"]]
    assert done.samples == 4
    assert "sample 2: target" in caplog.text


@pytest.mark.slow
def test_text_alone_reads_no_picture(data, out, monkeypatch):
    monkeypatch.setattr("wdsloader.fields.cpu_decoder.CpuDecoder.bind_still", None)
    precompute(data, out, text_encoder, fields={"prompt": "txt"}, batch_size=8)
    for sample in by_key(out, prompt="txt", emb="t5").values():
        assert text_of(sample["emb"]) == sample["prompt"]


@pytest.mark.slow
def test_references_alone_and_patches_keep_their_rows(tmp_path, out):
    members = {f"{n}.ref{k}.png": image_bytes(noise(56, 56, n)) for n in range(3) for k in range(2)}
    write_tar(tmp_path / "data/0.tar", members)
    spy = Spy(lambda batch: {"ref": batch["refs"]})
    precompute(tmp_path / "data", out, spy, fields={"refs": "ref*"}, patches="refs", batch_size=3)
    assert spy.batches[0]["image_grid_row"].tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [{"0.txt": "x"}, {}], ids=["txt", "no txt"])
def test_a_sample_without_references_stays_in_a_join_with_theirs(tmp_path, out, prompt):
    picture = image_bytes(noise(16, 16))
    members = {"0.tgt.png": picture} | prompt | {"1.tgt.png": picture, "1.ref0.png": picture}
    data = write_tar(tmp_path / "data/0.tar", members)
    done = precompute(data, out, lambda batch: {"ref": batch["refs"]}, fields={"refs": "ref*"})
    assert not done.rejects
    both = by_key(wl.Shards(data, join=[out]), target="tgt", refs="ref*")
    assert {key: len(one["refs"]) for key, one in both.items()} == {"0": 0, "1": 1}


def test_a_batch_axis_that_was_left_on_is_refused_at_once(data, out):
    with pytest.raises(ValueError, match=r"\(1, 4, 2, 2\) for one sample's 'tgt'"):
        precompute(data, out, lambda batch: {"tgt": [torch.ones(1, 4, 2, 2)]}, fields={"p": "txt"})


@pytest.mark.slow
def test_max_tokens_gives_small_samples_more_rows(data, out):
    precompute(data, out, spy := Spy(), max_tokens=12)
    rows = {(batch["target"].shape[2], len(batch["key"])) for batch in spy.batches}
    assert {count for frames, count in rows if frames > 1} == {1}
    assert (1, 2) in rows


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.bool])
@pytest.mark.slow
def test_the_files_are_safetensors_of_the_dtype_given(data, out, dtype):
    values = torch.arange(12).reshape(3, 4).T.to(dtype)

    def fn(batch):
        return {"x": values.expand(len(batch["key"]), -1, -1), "fps": batch["fps"].numpy()}

    precompute(data, out, fn, batch_size=2)
    raw = {name: wl.Field(f"{name}.safetensors", kind="bytes") for name in ("x", "fps")}
    sample = by_key(out, x=raw["x"], rate=raw["fps"])["0001"]
    (found,) = safetensors.torch.load(sample["x"]).values()
    assert found.dtype == dtype
    assert torch.equal(found, values)
    assert safetensors.torch.load(sample["rate"])["fps"].item() == 10


@pytest.mark.slow
def test_an_encoder_may_reuse_its_memory_and_needs_no_no_grad(data, out):
    buffer, weight = torch.zeros(1, 1), torch.ones(1, requires_grad=True)

    def fn(batch):
        assert not (weight * 2).requires_grad
        return {"n": buffer.fill_(int(batch["key"][0]))}

    precompute(data, out, fn)
    assert all(one["n"].item() == int(key) for key, one in by_key(out, n="n").items())


def spoilt(batch):
    found = vae(batch)
    for row, key in enumerate(batch["key"]):
        found["tgt"][row, 0, 0, 0, 0] += {"0003": torch.nan, "0011": -torch.inf}.get(key, 0)
    return found


@pytest.mark.slow
def test_results_that_are_not_finite_are_reported_and_left_out(data, out, caplog):
    done = precompute(data, out, spoilt, batch_size=4)
    assert [(one["key"], one["field"]) for one in done.rejects] == [
        ("0003", "tgt"),
        ("0011", "tgt"),
    ]
    assert "sample 0003: tgt holds NaN or infinity" in caplog.text
    assert len(by_key(out)) == done.samples == 19
    lines = (out / "rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["key"] for line in lines] == ["0003", "0011"]
    again = precompute(data, out, spoilt)
    assert (again.rejects, again.version) == (done.rejects, 1)
    mended = [precompute(data, out, vae, rank=rank, world_size=2) for rank in range(2)]
    assert (sum(one.encoded for one in mended), mended[1].samples, mended[1].rejects) == (2, 21, [])
    assert not (out / "rejects.jsonl").read_text()


@pytest.mark.parametrize("strict", [{"on_error": "raise"}, {"max_errors": 1}], ids=str)
@pytest.mark.slow
def test_they_can_stop_the_run(data, out, strict):
    with pytest.raises(wl.DataError, match="NaN or infinity"):
        precompute(data, out, spoilt, **strict)
    assert precompute(data, out, vae).samples == len(by_key(out)) >= 20


@pytest.mark.slow
def test_the_limit_on_loss_holds_for_all_ranks_together(data, out):
    def fn(batch):
        return {"tgt": batch["target"] / (int(batch["key"][0]) % 3 > 0)}

    precompute(data, out, fn, rank=0, world_size=2)
    with pytest.raises(wl.DataError, match="7 of its 21 samples were left out"):
        precompute(data, out, fn, rank=1, world_size=2)
    assert not (out / "manifest.json").exists()
    done = precompute(data, out, fn, max_errors=0.4)
    assert (done.encoded, done.samples) == (0, 14)


@pytest.mark.slow
def test_an_encoder_that_fails_on_everything_leaves_nothing_behind(data, out):
    with pytest.raises(wl.DataError, match=r"6 of its 21 samples were left out.*NaN"):
        precompute(data, out, lambda batch: {"tgt": batch["target"] * torch.nan})
    assert precompute(data, out, vae).samples == 21


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.zeros(1), "must return a dict"),
        ({"tgt": torch.zeros(3, 2)}, r"\(3, 2\) for 'tgt', but the batch has 1 rows"),
        ({"tgt": torch.tensor(1.0)}, "but the batch has 1 rows"),
        ({"a.b": torch.zeros(1)}, "can't name a member"),
        ({"tgt": ["text"]}, "holds a str"),
        ({"tgt": torch.zeros(1, dtype=torch.complex64)}, "can't read"),
        ({"ref": [[torch.zeros(1)]], "ref0": torch.zeros(1)}, "twice"),
    ],
)
def test_a_wrong_result_is_explained(data, out, returned, message):
    with pytest.raises((TypeError, ValueError), match=message):
        precompute(data, out, lambda _: returned)
    assert not [t for t in threading.enumerate() if t.name.startswith("wdsloader-write")]


@pytest.mark.slow
def test_writing_overlaps_with_encoding_and_falls_only_a_little_behind(data, out, monkeypatch):
    spy, add, lags, went_on = Spy(), parts.PartWriter.add, [], threading.Event()

    def slow_add(self, *args):
        assert went_on.wait(30)
        lags.append(len(spy.keys) - len(lags))
        add(self, *args)

    def fn(batch):
        if len(spy.keys) == 2:
            went_on.set()
        return spy(batch)

    monkeypatch.setattr(parts.PartWriter, "add", slow_add)
    precompute(data, out, fn)
    assert 2 <= max(lags) <= 3


@pytest.mark.slow
def test_what_only_training_needs_is_not_baked_in(data, out):
    precompute(data, out, spy := Spy(), prompt_dropout=1.0, resampled=True, pad_to=(9, 64, 64))
    assert all(batch["prompt"][0] for batch in spy.batches)
    assert len(spy.keys) == 21


@pytest.mark.slow
def test_a_data_sets_own_options_count_and_packing_does_not(data, out):
    own = wl.Shards(data, resize=wl.Cover(16, 16), frames=wl.Frames(1), batch_size=5, repeats=2)
    precompute(own, out, spy := Spy(), pack=True, max_tokens=64, tokens=["source", "target"])
    assert spy.batches[0]["target"].shape == (5, 3, 1, 16, 16)
    assert len(spy.keys) == 21


def test_misuse_is_refused(data, out):
    with pytest.raises(TypeError, match="batchsize"):
        precompute(data, out, vae, batchsize=2)
    with pytest.raises(ValueError, match="one data set"):
        precompute([data, data], out, vae)
    with pytest.raises(wl.DataError, match="did not make"):
        precompute(data, data, vae)


@pytest.mark.slow
def test_repeated_keys_are_all_kept(tmp_path, out):
    write_tar(tmp_path / "data/0.tar", [*triple("a").items(), *triple("a", seed=1).items()])
    precompute(tmp_path / "data", out, vae, batch_size=2)
    first, second = wl.read(out)
    assert not torch.equal(first["target"], second["target"])


@pytest.mark.slow
def test_the_command(data, out, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    (recipe := tmp_path / "recipe.yaml").write_text(f"data: {data}\nbatch_size: 2\n")
    command = "precompute", recipe, out, "--fn", "tests.tools.encoders:vae"
    done = result(capsys, *command, "--set", "rank=0", "--set", "world_size=2")
    assert done["encoded"] + done["missing"] == 21 > done["missing"] > 0
    code, said, _ = call(capsys, *command)
    assert code == 0
    assert "has 21 samples in version 1" in said
    for name, cause in [("tests.tools.encoders:vea", "has no vea"), ("e.py:f", "MODULE:NAME")]:
        code, _, error = call(capsys, *command[:-1], name)
        assert code == 1
        assert cause in error
    assert call(capsys, "verify", out, "--decode")[0] == 0
