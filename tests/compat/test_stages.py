import itertools
import pickle
import threading

import numpy as np
import pytest
import torch
import webdataset as wds

import wdsloader as wl
from tests.samples import (
    MIXED_SHAPES,
    assert_same_batches,
    clock_clip,
    image_bytes,
    noise,
    npy_bytes,
    triple,
    valid_keys,
    write_set,
    write_tar,
)
from wdsloader.compat import DecodeBatches, DecodeSamples


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return folder, write_set(folder, (9, 3, 11), MIXED_SHAPES)


def stock(folder, **options):
    return wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False, **options)


def raw(key, size=(32, 48), frames=1):
    members = {name.partition(".")[2]: data for name, data in triple(key, size, frames).items()}
    return {"__key__": key, "__url__": "/data/shard.tar", **members}


def broken(key):
    sample = raw(key)
    return sample | {"tgt.png": sample["tgt.png"][:200]}


def assert_as_the_loader(folder, **options):
    expected = list(wl.Loader(folder, shuffle=False, bucket=False, **options))
    found = list(stock(folder).compose(DecodeBatches(bucket=False, **options)))
    for batch in expected:
        del batch["state"], batch["loss_weight"]
    for batch in found + expected:  # Which sample a filler repeats is left open.
        for name, value in batch.items():
            if name != "scales" and not batch["valid"].all():
                batch[name] = value if name == "valid" else value[: int(batch["valid"].sum())]
    assert_same_batches(*(sorted(own, key=lambda batch: batch["key"]) for own in (found, expected)))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 2, "resize": wl.Area(40, 40, 8), "frames": wl.Frames(5, fps=5)},
        {"batch_size": 1, "patches": wl.Patches(layout="qwen2_vl"), "prompt_bytes": 8},
        {"batch_size": 3, "resize": wl.FitPad(40, 64, True), "dtype": "bfloat16", "flip": 1.0},
        {"batch_size": 1, "pad_to": (9, 48, 48), "dtype": torch.uint8},
        {"batch_size": 2, "resize": wl.Template("infinity", "0.06M", 1.0), "frames": wl.Frames(1)},
        {"max_tokens": 60},
    ],
)
def test_the_loaders_batches(mixed, options):
    assert_as_the_loader(mixed[0], **options)


def test_fields_beyond_the_triple(tmp_path):
    members = {}
    for n in range(4):
        members[f"{n}.src.png"] = image_bytes(noise(32, 48, n))
        members[f"{n}.tgt.mp4"] = clock_clip(3 + n)
        members[f"{n}.json"] = f'{{"caption": "é {n}", "score": {n}}}'
        members |= {f"{n}.ref{r}.png": image_bytes(noise(20, 30 + r, r)) for r in range(n)}
        members |= {f"{n}.mask.png": image_bytes(noise(32, 48, 9)[..., 0])} if n % 2 else {}
    write_tar(tmp_path / "a.tar", members)
    fields = {"source": "src", "target": "tgt", "prompt": "json:caption", "score": "json:score"}
    fields |= {"refs": wl.Field("ref*", kind="reference")}
    fields |= {"region": wl.Field("mask", kind="mask", optional=True)}
    assert_as_the_loader(tmp_path, fields=fields, batch_size=2)


def test_latents_and_clips_of_unequal_rate(tmp_path):
    latents = {
        f"{n}.{role}.npy": npy_bytes(np.full((4, n + 1, 3, 5), n, "f4"))
        for n in range(4)
        for role in ("src", "tgt")
    }
    write_tar(tmp_path / "latents/a.tar", latents)
    fields = {"source": "src", "target": "tgt"}
    assert_as_the_loader(tmp_path / "latents", fields=fields, batch_size=2)
    write_tar(
        tmp_path / "clips/a.tar", {"a.src.mp4": clock_clip(9), "a.tgt.mp4": clock_clip(14, 20)}
    )
    fields["target"] = wl.Field("tgt", sync="time")
    assert_as_the_loader(tmp_path / "clips", fields=fields, batch_size=1)


def test_samples_are_rows_of_the_loaders_batches(mixed):
    options = {"resize": wl.Cover(16, 24), "patches": "source"}
    loader = wl.Loader(mixed[0], batch_size=1, shuffle=False, bucket=False, **options)
    for sample, batch in zip(
        stock(mixed[0]).compose(DecodeSamples(**options)), loader, strict=True
    ):
        assert [sample["__key__"], sample["prompt"]] == batch["key"] + batch["prompt"]
        assert torch.equal(sample["target"], batch["target"][0])
        patches = "pixel_values" if "pixel_values" in batch else "pixel_values_videos"
        assert torch.equal(sample[patches], batch[patches])


def test_buckets_pad_only_the_leftovers(mixed):
    folder, keys = mixed
    batches = list(stock(folder).compose(DecodeBatches(batch_size=2)))
    assert sorted(valid_keys(batches)) == keys
    assert [batch["mask"].all().item() for batch in batches] == [True] * 10 + [False] * 2
    assert batches[-1]["valid"].tolist() == [True, False]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("options", [{"batch_size": 3}, {"max_tokens": 100}])
@pytest.mark.parametrize("bound", [{"buffer": 7}, {"prefetch_bytes": 20_000}])
def test_no_sample_waits_longer_than_the_buffer(options, bound):
    samples = [raw(str(n), (16 + n * n % 11 * 4, 32)) for n in range(80)]
    batches, waiting = list(DecodeBatches(**options, **bound)(samples)), list(range(80))
    for batch in batches:
        for key in valid_keys([batch]):
            assert int(key) in waiting[:8]
            waiting.remove(int(key))
        rows, _, _, height, width = batch["source"].shape
        tokens = rows * -(-height // 16) * -(-width // 16)
        assert rows == 3 if "batch_size" in options else tokens <= 100
    assert not waiting
    assert len(batches) < 70


def test_a_batch_has_one_template():
    samples = [raw("a", (32, 32)), raw("b", (32, 64)), raw("c", (40, 40))]
    square, wide = DecodeBatches(resize=wl.Template("infinity", "0.06M"), batch_size=4)(samples)
    assert square["size"].tolist() == [[1, 256, 256]] * 4
    assert square["mask"].flatten(1).all(1).tolist() == [True, True, False, False]
    assert square["scales"][-1] == [1, 16, 16]
    assert wide["valid"].tolist() == [True, False, False, False]
    assert wide["size"][0, 1] < wide["size"][0, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (2, "spawn")])
def test_in_a_resampled_pipeline(mixed, workers, context):
    folder, keys = mixed
    options = {"resize": wl.Cover(96, 96), "dtype": torch.uint8}
    expected = {b["key"][0]: b["source"][0] for b in wl.Loader(folder, batch_size=1, **options)}
    dataset = stock(folder, resampled=True, nodesplitter=wds.split_by_node)
    dataset = dataset.shuffle(10).compose(DecodeBatches(batch_size=3, **options))
    loader = wds.WebLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=context
    )
    batches = list(itertools.islice(loader, 30))
    assert len(set(valid_keys(batches)) & set(keys)) > 8
    for batch in batches:
        assert type(batch) is dict
        assert torch.equal(batch["source"], torch.stack([expected[key] for key in batch["key"]]))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_draws_are_seeded_and_new_on_each_pass(mixed, workers):
    def flips(seed):
        stage = pickle.loads(pickle.dumps(DecodeSamples(flip=0.5, seed=seed)))
        loader = wds.WebLoader(stock(mixed[0]).compose(stage), batch_size=None, num_workers=workers)
        return [[bool(sample["flipped"]) for sample in loader] for _ in range(2)]

    first, second = flips(0)
    assert first != second
    assert flips(0) == [first, second] != flips(1)


def test_bad_samples_are_reported_skips(caplog):
    lacking = {name: data for name, data in raw("lacking").items() if name != "txt"}
    samples = [lacking, raw("a"), broken("cut"), raw("junk") | {"src.jpg": b"<html>"}]
    samples += [broken("cut2"), broken("cut3"), raw("b"), raw("c")]
    batches = list(DecodeBatches(batch_size=2)(samples))
    assert [batch["valid"].tolist() for batch in batches] == [[True, False], [True, True]]
    assert batches[0]["prompt"] == ["edit a", "edit a"]
    assert not batches[0]["mask"][1].any()
    for part in ("lacking: prompt is missing", "junk: source", "cut: target", "cut3: target"):
        assert f"/data/shard.tar: sample {part}" in caplog.text
    assert [sample["key"] for sample in DecodeSamples()(samples)] == ["a", "b", "c"]
    with pytest.raises(wl.DataError, match="sample lacking"):
        list(DecodeSamples(on_error="raise")(samples))
    with pytest.raises(wl.DataError, match="sample cut: target"):
        list(DecodeSamples(on_error="raise")(samples[1:]))
    with pytest.raises(wl.DataError, match="max_errors allows 4"):
        list(DecodeSamples(max_errors=4)(samples))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("count", [3, None])
@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"__key__": "a", "jpg": raw("a")["src.jpg"], "txt": b"x"}, "the sample has jpg, txt"),
        (raw("a") | {"src.jpg": noise(8, 8)}, "source is already decoded"),
        (broken("a"), "sample a: target"),
    ],
)
def test_a_stream_with_nothing_usable_raises(sample, message, count):
    stream = itertools.islice(itertools.repeat(sample), count)
    with pytest.raises(wl.DataError, match=f"none of the stream's first .*{message}"):
        list(DecodeBatches(batch_size=2, max_errors=10**9)(stream))


def test_an_empty_stream_just_ends():
    assert list(DecodeBatches(batch_size=2)([])) == []


@pytest.mark.parametrize("options", [{"max_tokens": 5}, {"batch_size": 2, "pad_to": (1, 32, 32)}])
def test_a_sample_that_no_batch_can_hold_is_an_error(options):
    with pytest.raises(wl.DataError, match=r"shard\.tar: sample big has .* select\(\)"):
        list(DecodeBatches(**options)([raw("small", (16, 16)), raw("big")]))


def test_an_error_upstream_arrives_after_the_batches_before_it():
    def stream():
        yield from (raw("a"), raw("b"))
        raise OSError("the connection broke")

    batches = DecodeBatches(batch_size=2)(stream())
    assert next(batches)["key"] == ["a", "b"]
    with pytest.raises(OSError, match="the connection broke"):
        next(batches)


def test_breaking_off_ends_the_threads():
    before = set(threading.enumerate())
    for _ in DecodeBatches(batch_size=2, threads=3)(itertools.repeat(raw("a"))):
        assert len(set(threading.enumerate()) - before) == 4
        break
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DecodeBatches(), "give batch_size, max_tokens or both"),
        (lambda: DecodeBatches(batch_size=1, shuffle=True), "no option 'shuffle'; it has fields"),
        (lambda: DecodeSamples(batch_size=1), "batch_size is an option of DecodeBatches"),
        (lambda: DecodeSamples(fields={"a": "column:a"}), "a stream has no index"),
        (lambda: DecodeSamples(fields={"refs": "ref*"}), "give it a kind"),
        (lambda: list(DecodeSamples()([(b"", b"")])), "before to_tuple"),
        (lambda: list(DecodeSamples(patches="prompt")([raw("a")])), "patches names 'prompt'"),
    ],
)
def test_misuse(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
