"""Budgets over all fields, short batches, a data set's own options, and the unit of the loss."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import wdsloader as wl
from shard_tools.inspect.plan import summary
from tests.samples import (
    assert_same_batches,
    image_bytes,
    noise,
    npy_bytes,
    triple,
    valid_keys,
    write_set,
    write_tar,
)

NULL = torch.ones(9, 4)
FIELDS = {
    "source": wl.Field("src", optional=True),
    "target": "tgt",
    "refs": "ref*",
    "emb": wl.Field("emb", null=NULL),
}
COMMON = {"fields": FIELDS, "tokens": list(FIELDS), "dropout": [wl.Dropout(0.3, "emb")]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pictures and latents, with references and embeddings of many shapes."""
    pictures, latents = {}, {}
    for n in range(24):
        size = [(32, 48), (48, 32)][n % 2]
        own = {"tgt": size} | ({"src": size} if n % 6 else {})
        own |= {f"ref{i}": (16 + 16 * i, 32) for i in range(n % 3)}
        for name, shape in own.items():
            pictures[f"{n}.{name}.png"] = image_bytes(noise(*shape, n))
            cells = (shape[1] // 8, shape[0] // 8) if name == "src" else np.array(shape) // 8
            latents[f"{n}.{name}.npy"] = npy_bytes(np.ones((4, *cells), np.float32))
        for members in (pictures, latents):
            members[f"{n}.emb.npy"] = npy_bytes(np.ones((2 + n % 2, 4), np.float32))
    folder = tmp_path_factory.mktemp("budgets")
    policy = wl.OneOf([wl.Area(32, 48, upscale=False), wl.Area(48, 64)])
    return {
        "pictures": {"data": write_tar(folder / "a.tar", pictures), "resize": policy},
        "latents": {"data": write_tar(folder / "b.tar", latents), "token_size": (1, 2, 2)},
    }


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    write_set(folder / "images", (13,), prefix="i")
    write_set(folder / "clips", (7,), ((5, 32, 48),), prefix="c")
    return folder / "images", folder / "clips"


def ranks(count, *data, **options):
    return [wl.Loader(*data, rank=rank, world_size=count, **options) for rank in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pictures", "latents"])
@pytest.mark.parametrize("way", [{}, {"bucket": False}, {"pack": True}, {"leftovers": "short"}])
def test_the_budget_holds_over_all_fields_and_the_plan_knows_each_row(data, kind, way):
    seen, shapes, cell = [], set(), data[kind].get("token_size", (4, 16, 16))
    for loader in ranks(2, max_tokens=100, **data[kind] | COMMON | way):
        planned, promised, batches = list(loader.plan()), loader.shapes(), list(loader)
        assert [b["tokens"].tolist() for b in batches] == [b["tokens"].tolist() for b in planned]
        seen += valid_keys(batches)
        for batch in batches:
            if "pack" in way:
                assert batch["cu_seqlens"][-1] <= 100
                shapes.add((len(batch["key"]), int(batch["cu_seqlens"][-1])))
                continue
            batch.setdefault("target_mask", batch["mask"])
            masks = (torch.ones_like(batch[f"{name}_mask"]) for name in list(FIELDS)[:3])
            room = sum(wl.pool_mask(mask, cell).sum() for mask in masks)
            has_refs = batch["refs_mask"].any()
            assert room + batch["emb_mask"].numel() <= 100 + (not has_refs) * len(batch["key"])
            own = [tuple(batch[n].shape[2:]) for n in ("source", "target") if kind == "latents"]
            refs = batch["refs"].shape
            own += [(refs[1], *refs[3:]), tuple(batch["emb"].shape[1:2])]
            shapes.add((len(batch["key"]), *batch["mask"].shape[2:], *own))
            for name in FIELDS if "leftovers" in way else ():
                assert (batch[f"{name}_mask"] == batch[f"{name}_mask"][0]).all()
    assert sorted(map(int, seen)) == list(range(24))
    assert {shape[:4] for shape in shapes} == {shape[:4] for shape in promised}
    if kind == "pictures" or "pack" in way:
        assert sorted(shapes) == promised


def write_arrays(path, **arrays):
    members = {f"{n}.{name}.npy": npy_bytes(one) for n in range(8) for name, one in arrays.items()}
    return write_tar(path, members)


LATENT = np.ones((4, 4, 4), np.float32)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("stored", "null", "length"),
    [
        (np.ones((3, 8), np.float32), torch.ones(1, 20, 8), 20),
        (np.ones((3, 8), np.float32), torch.ones(1, 8), 1),
        (np.ones(3, np.int64), torch.ones(1, 20, dtype=torch.int64), 20),
        (np.ones((3, 2, 8), np.float32), torch.ones(1, 2, 8), 1),
    ],
)
def test_a_null_is_counted_without_its_batch_axis(tmp_path, stored, null, length):
    fields = {"target": "tgt", "emb": wl.Field("emb", kind="array", null=null)}
    options = {"pack": True, "max_tokens": 45, "dropout": [wl.Dropout(0.5, "emb")]}
    data = write_arrays(tmp_path / "a.tar", tgt=LATENT, emb=stored)
    loader = wl.Loader(data, fields=fields, tokens="emb", token_size=(1, 2, 2), **options)
    planned = [batch["tokens"].tolist() for batch in loader.plan()]
    assert planned == [batch["tokens"].tolist() for batch in loader]
    assert {count for counts in planned for count in counts} == {3, length}


@pytest.mark.parametrize("way", [{}, {"pad_to": (1, 6, 6)}])
def test_latents_that_a_data_set_lacks_take_their_room_in_the_budget(tmp_path, way):
    fields = {"source": "src", "target": "tgt", "depth_latent": "depth"}
    edits = write_arrays(tmp_path / "a.tar", src=LATENT, tgt=LATENT, depth=LATENT)
    data = [wl.Shards(edits, fields=fields), wl.Shards(edits, fields={"target": "tgt"})]
    for batch in wl.Loader(data, tokens=list(fields), max_tokens=144, token_size=(1, 1, 1), **way):
        assert sum(batch[f"{name}_mask"].numel() for name in fields) <= 144


def test_a_source_that_stands_for_a_missing_target_takes_its_room_in_the_budget(tmp_path):
    small, large = npy_bytes(LATENT[:, :1, :1]), npy_bytes(LATENT)
    data = write_tar(
        tmp_path / "a.tar", {"0.src.npy": small, "0.tgt.npy": large, "1.src.npy": small}
    )
    fields = {"source": "src", "target": wl.Field("tgt", optional=True)}
    options = {"tokens": list(fields), "token_size": (1, 1, 1), "bucket": False}
    for batch in wl.Loader(data, fields=fields, max_tokens=40, **options):
        assert sum(batch[f"{name}_mask"].numel() for name in fields) <= 40


@pytest.mark.parametrize("way", [{"pack": True}, {"leftovers": "short"}])
def test_a_state_notices_dropout_that_changes_the_leading_shapes(tmp_path, way):
    data = write_arrays(tmp_path / "a.tar", src=LATENT, tgt=LATENT)
    fields = {"source": wl.Field("src", null=torch.ones(4, 2, 2)), "target": "tgt"}
    options = {"fields": fields, "max_tokens": 20, "token_size": (1, 2, 2)} | way
    one, other = (wl.Loader(data, dropout=[wl.Dropout(p, "source")], **options) for p in (0.1, 0.6))
    with pytest.raises(ValueError, match="nulls was"):
        other.load_state_dict(one.state_dict())


def test_rows_of_a_template_are_counted_as_they_are_delivered(sets):
    policy = wl.Template("infinity", "0.06M")
    loader = wl.Loader(sets[0], resize=policy, batch_size=3, tokens=["source", "target"])
    planned = [batch["tokens"].tolist() for batch in loader.plan()]
    assert planned == [batch["tokens"].tolist() for batch in loader]


def test_short_batches_are_never_padded_and_ranks_take_equal_steps(sets):
    runs = [
        (len(loader), list(loader)) for loader in ranks(3, sets, batch_size=4, leftovers="short")
    ]
    assert len({length for promised, run in runs for length in (promised, len(run))}) == 1
    batches = [batch for _, run in runs for batch in run]
    assert len(set(valid_keys(batches))) == len(valid_keys(batches)) == 20
    assert all(batch["mask"].all() for batch in batches if batch["valid"].any())


def test_each_data_set_has_its_own_options(sets):
    data = [
        wl.Shards(sets[0], resize=wl.Cover(16, 16), batch_size=4),
        wl.Shards(sets[1], frames=wl.Frames(3, unit=1), repeats=3),
    ]
    loader = wl.Loader(data, batch_size=2)
    length, batches = len(loader), list(loader)
    assert length == len(batches) == 4 + 11
    shapes = {(*set(batch["dataset"]), *batch["target"].shape) for batch in batches}
    assert shapes == {("images", 4, 3, 1, 16, 16), ("clips", 2, 3, 3, 32, 48)}
    assert {(key[0], n) for key, n in Counter(valid_keys(batches)).items()} == {("i", 1), ("c", 3)}
    with pytest.raises(ValueError, match="in data set 'clips', repeats was 3"):
        wl.Loader(sets, batch_size=2).load_state_dict(loader.state_dict())


def test_area_can_keep_small_pictures_small():
    policy = wl.Area(64, 64, upscale=False)
    assert policy.geometry(40, 50).resized == (40, 50)
    assert policy.geometry(40, 50).size == (32, 48)
    assert policy.geometry(100, 300) == wl.Area(64, 64).geometry(100, 300)


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [{}, {"batches_per_epoch": 5}])
def test_unusable_samples_do_not_fill_a_stream(tmp_path, sets, epochs, caplog):
    members = {}
    for n in range(8):
        members |= triple(f"s{n}", frames=5 if n % 2 else 1)
    data = [wl.Shards(one, weight=1) for one in (write_tar(tmp_path / "a.tar", members), sets[1])]
    options = {"frames": wl.Frames([5]), "batch_size": 2, "resampled": True} | epochs
    loader, planned = wl.Loader(data, max_errors=0.6, **options), []
    for epoch in range(16 if epochs else 1):
        loader.set_epoch(epoch)
        planned += islice(loader.plan(), 80)
    counts = Counter(valid_keys(planned))
    assert counts.total() == 160 and {counts[f"s{n}"] for n in (1, 3, 5, 7)} <= {19, 20, 21}
    assert "passes over such samples" in caplog.text
    with pytest.raises(wl.DataError, match="under the shortest length"):
        list(islice(wl.Loader(data, on_error="raise", **options), 20))


def test_a_stream_with_nothing_usable_is_an_error(sets):
    with pytest.raises(wl.DataError, match=r"no sample of 'images' can be used.*shortest"):
        next(wl.Loader(sets[0], frames=wl.Frames([5]), batch_size=2, resampled=True).plan())


def summed_error(model, batch, unit):
    error = (model(batch["source"].movedim(1, -1)).movedim(-1, 1) - batch["target"]).square()
    error, mask = error.mean(1, keepdim=True), batch["mask"]
    if unit == "token":
        return (wl.pool_mask(error * mask) * wl.pool_mask(mask)).sum(), wl.pool_mask(mask).sum()
    if unit == "sample":
        means = (error * mask).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp(min=1)
        return means.sum(), batch["valid"].sum()
    return (error * mask).sum(), mask.sum()


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["pixel", "token", "sample"])
@pytest.mark.parametrize("resize", [None, wl.FitPad(64, 64)])
def test_the_ranks_mean_gradient_is_that_of_one_process_on_all_samples(sets, unit, resize):
    model = torch.nn.Linear(3, 3)

    def gradient(loss):
        return torch.autograd.grad(loss, model.weight)[0]

    alone = [summed_error(model, b, unit) for b in wl.Loader(sets, resize=resize, batch_size=1)]
    expected = gradient(sum(error for error, _ in alone) / sum(count for _, count in alone))
    loaders = ranks(2, sets, resize=resize, batch_size=3, accumulate=2, loss_unit=unit)
    shares = summary(loaders[0])["loss"]
    batches = [batch for loader in loaders for batch in loader]
    # DDP averages over the ranks, and a step sums its batches.
    total = sum(gradient(summed_error(model, b, unit)[0] * b["loss_weight"]) for b in batches) / 2
    assert torch.allclose(total / (len(batches) / 4), expected, rtol=1e-4, atol=1e-6)
    counts = [int(count) for _, count in alone]
    is_image = [b["key"][0][0] == "i" for b in wl.Loader(sets, resize=resize, batch_size=1).plan()]
    assert shares["images"] == pytest.approx(np.dot(counts, is_image) / sum(counts))


@pytest.mark.slow
def test_workers_give_the_same_batches(sets):
    options = {"batch_size": 3, "leftovers": "short", "mix": "step", "tokens": "target"}
    options["stages"] = [wl.Stage(2, resize=wl.Cover(16, 16), batch_size=2)]
    workers = DataLoader(wl.Loader(sets, **options), batch_size=None, num_workers=2)
    assert_same_batches(workers, wl.Loader(sets, **options))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tokens": ["refs"]}, "tokens names 'refs', but the fields are source, target, prompt"),
        ({"tokens": ["prompt"]}, "of kind text"),
        ({"tokens": ["target"] * 2}, "twice"),
        ({"pack": True}, "give max_tokens"),
        ({"leftovers": "short", "pad_to": (5, 48, 48)}, "pads none"),
        ({"mix": "batch"}, "sample, step"),
        ({"loss_unit": "row"}, "pixel, token, sample"),
        ({"attention_tokens": 0}, "at least 1"),
    ],
)
def test_options_that_cannot_work_are_refused(sets, options, words):
    with pytest.raises(ValueError, match=words):
        wl.Loader(sets, batch_size=2, **options)
