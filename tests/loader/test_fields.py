"""Samples that are more, or less, than source, target and prompt."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save as save_tensors

import wdsloader as wl
from tests.samples import (
    assert_same_batches,
    clock_clip,
    image_bytes,
    noise,
    npy_bytes,
    triple,
    write_tar,
)

TRIPLE = {"source": "src", "target": "tgt", "prompt": "txt"}


def one_batch(tmp_path, members, rows, **options):
    tar = write_tar(tmp_path / "a.tar", members)
    (batch,) = wl.Loader(tar, batch_size=rows, shuffle=False, bucket=False, **options)
    return batch


def with_regions(count):
    """Pictures that are white exactly where their region masks are."""
    members = {}
    for n in range(count):
        region = np.zeros((32, 64), np.uint8)
        region[4:20, 20 + n : 34 + n] = 255
        white = image_bytes(np.stack([region] * 3, 2))
        double = image_bytes(region.repeat(2, 0).repeat(2, 1))
        members |= {
            f"{n}.src.png": white,
            f"{n}.tgt.png": white,
            f"{n}.mask.png": double,
            f"{n}.txt": "x",
        }
    return members


def test_a_region_mask_has_one_channel_and_shares_crop_and_flip(tmp_path):
    options = {"resize": wl.Cover(32, 32, crop="random"), "flip": 0.5}
    batch = one_batch(tmp_path, with_regions(8), 8, fields=TRIPLE | {"region": "mask"}, **options)
    assert batch["region"].unique().tolist() == [0, 1]
    assert torch.equal(batch["region"] > 0, batch["source"][:, :1] > 0)


def test_references_vary_in_number_and_size(tmp_path):
    references = {"1.ref2.png": (16, 32), "1.ref10.png": (32, 16), "2.ref0.png": (8, 8)}
    members = triple("0") | triple("1") | triple("2")
    members |= {name: image_bytes(noise(*size)) for name, size in references.items()}
    fields = TRIPLE | {"refs": wl.Field("ref*", resize=wl.Area(16, 32, unit=2))}
    batch = one_batch(tmp_path, members, 3, fields=fields, dtype=torch.uint8)
    assert batch["refs"].shape == (3, 2, 3, 1, 32, 32)
    assert batch["refs_mask"].sum((2, 3, 4, 5)).tolist() == [[0, 0], [512, 512], [22 * 22, 0]]
    assert np.array_equal(batch["refs"][1, 0, :, 0, :16].permute(1, 2, 0), noise(16, 32))
    assert not batch["refs"].masked_fill(batch["refs_mask"], 0).any()


def test_optional_fields_are_empty_and_masked_where_absent(tmp_path):
    members = triple("0") | {"1.tgt.png": image_bytes(noise(16, 16))}
    fields = {name: wl.Field(suffix, optional=name != "target") for name, suffix in TRIPLE.items()}
    batch = one_batch(tmp_path, members, 2, fields=fields)
    assert batch["prompt"] == ["edit 0", ""]
    assert batch["size"].tolist() == [[1, 32, 48], [1, 16, 16]]
    assert batch["source_mask"].flatten(1).any(1).tolist() == [True, False]
    assert not batch["source"][1].any()


def test_data_sets_with_other_fields_mix(tmp_path):
    edits = write_tar(tmp_path / "edits.tar", triple("0"))
    videos = write_tar(
        tmp_path / "videos.tar", {"1.mp4": clock_clip(5), "1.json": '{"caption": "a clock"}'}
    )
    t2v = wl.Shards(videos, name="t2v", fields={"target": "mp4;webm", "prompt": "json:caption"})
    (batch,) = wl.Loader(
        [wl.Shards(edits, name="edit"), t2v], batch_size=2, shuffle=False, bucket=False
    )
    assert (batch["dataset"], batch["prompt"]) == (["edit", "t2v"], ["edit 0", "a clock"])
    assert batch["target"].shape == (2, 3, 5, 32, 48)
    assert batch["source_mask"].flatten(1).any(1).tolist() == [True, False]


def test_json_values_and_a_choice_of_prompts(tmp_path):
    meta = json.dumps({"prompts": ["a", "b", "c"], "scores": {"clip": 0.5}})
    members = {
        f"{n}.{s}": v
        for n in range(30)
        for s, v in (("png", image_bytes(noise(8, 8))), ("json", meta))
    }
    fields = {
        "target": "png",
        "prompt": "json:prompts",
        "score": "json:scores.clip",
        "meta": "json",
    }
    batch = one_batch(tmp_path, members, 30, fields=fields)
    assert set(batch["prompt"]) == {"a", "b", "c"}
    assert batch["score"] == [0.5] * 30
    assert batch["meta"][0] == json.loads(meta)


def test_latents_and_embeddings_are_bucketed_and_padded(tmp_path):
    members, stored = {}, {}
    for n, shape in enumerate([(4, 3, 6, 8), (4, 8, 6), (4, 3, 6, 8), (4, 8, 6)]):
        latent, text = torch.randn(shape), torch.randn(2 + n, 5).bfloat16()
        stored[str(n)] = latent if len(shape) == 4 else latent[:, None], text
        members[f"{n}.src.npy"] = npy_bytes(np.asfortranarray(latent.numpy().astype(">f4")))
        members[f"{n}.safetensors"] = save_tensors({"z": latent, "T5": text})
    fields = {"source": "src", "target": "safetensors:z", "prompt": "safetensors:T5"}
    loader = wl.Loader(write_tar(tmp_path / "a.tar", members), fields=fields, batch_size=2)
    assert loader.shapes() == [(2, 1, 8, 6), (2, 3, 6, 8)]
    for batch in loader:
        assert batch["mask"].all()
        assert batch["mask"].shape == batch["target_mask"].shape
        for row, key in enumerate(batch["key"]):
            latent, text = stored[key]
            assert torch.equal(batch["source"][row], latent)
            assert torch.equal(batch["target"][row], latent)
            assert torch.equal(batch["prompt"][row][batch["prompt_mask"][row]], text.float())
    with pytest.raises(ValueError, match="as stored"):
        wl.Loader(tmp_path / "a.tar", fields=fields, batch_size=2, flip=0.5)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.mark.parametrize("name", ["0.tgt.npy", "0.tgt.pt"])
def test_nothing_is_unpickled(tmp_path, name):
    tar = write_tar(tmp_path / "a.tar", {name: npy_bytes(np.array([Bomb()], object))})
    with pytest.raises(wl.DataError, match=r"plain numbers|is a pickle"):
        list(wl.read(tar, fields={"target": "tgt"}, on_error="raise"))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("is_composed", [True, False])
def test_torchvision_transforms_move_aligned_fields_alike_and_repeat(tmp_path, is_composed, v2):
    parts = [v2.RandomVerticalFlip(), v2.RandomAffine(0, translate=(0.2, 0.2))]
    transform = v2.Compose(parts) if is_composed else torch.nn.Sequential(*parts)
    options = {"fields": TRIPLE | {"region": "mask"}, "transform": transform}
    batch = one_batch(tmp_path, with_regions(8), 8, threads=1, **options)
    assert torch.equal(batch["source"], batch["target"])
    assert torch.equal(batch["region"] > 0, batch["source"][:, :1] > 0)
    assert len({int(region.nonzero()[0, 2]) for region in batch["region"]}) > 2
    assert_same_batches([one_batch(tmp_path, with_regions(8), 8, threads=4, **options)], [batch])


def test_a_function_may_change_pixels_and_text_and_add_keys(tmp_path):
    def transform(sample):
        tokens = torch.ones(1 + int(sample["key"]), dtype=torch.int64)
        changes = {"target": 255 - sample["source"], "prompt": sample["prompt"].upper()}
        return sample | changes | {"tokens": tokens, "noise": torch.rand_like(torch.empty(2))}

    batch = one_batch(tmp_path, triple("0") | triple("1"), 2, transform=transform)
    assert torch.equal(batch["target"], -batch["source"])
    assert batch["prompt"] == ["EDIT 0", "EDIT 1"]
    assert batch["tokens"].tolist() == [[1, 0], [1, 1]]
    assert_same_batches(
        [one_batch(tmp_path, triple("0") | triple("1"), 2, transform=transform)], [batch]
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda sample: sample | {"source": sample["source"] * 2.0}, r"floats in \[0, 1\]"),
        (lambda sample: sample | {"source": sample["source"].numpy()}, "a tensor .* not ndarray"),
        (lambda sample: None, "must return the sample"),
    ],
)
def test_a_wrong_transform_is_explained_with_its_sample(tmp_path, transform, message):
    with pytest.raises((ValueError, TypeError), match=rf"(?s){message}.*a\.tar: sample 0"):
        one_batch(tmp_path, triple("0"), 1, transform=transform)


def test_a_transform_that_resizes_is_explained_with_its_sample(tmp_path, v2):
    with pytest.raises(ValueError, match=r"(?s)sizes are set by.*a\.tar: sample 0"):
        one_batch(tmp_path, triple("0"), 1, transform=v2.Resize(8))


def test_what_a_function_leaves_out_stays(tmp_path):
    plain = one_batch(tmp_path, triple("0"), 1)
    batch = one_batch(tmp_path, triple("0"), 1, transform=lambda s: {"source": s["target"]})
    assert_same_batches([batch], [plain | {"source": plain["target"]}])


def test_a_function_cannot_replace_a_fields_mask(tmp_path):
    options = {"fields": TRIPLE | {"source": wl.Field("src", optional=True)}}
    with pytest.raises(ValueError, match="'source_mask', which is a reserved"):
        one_batch(tmp_path, triple("0"), 1, transform=lambda s: s | {"source_mask": 1}, **options)


def test_patches_of_a_mixed_batch_name_their_rows(tmp_path):
    members = triple("0", frames=5) | triple("1", (60, 90))
    batch = one_batch(
        tmp_path, members, 2, patches=wl.Patches(layout="qwen2_vl"), dtype=torch.bfloat16
    )
    assert (batch["video_grid_row"].tolist(), batch["image_grid_row"].tolist()) == ([0], [1])
    assert batch["video_grid_thw"].tolist() == [[3, 4, 6]]
    assert batch["pixel_values_videos"].shape == (72, 1176)
    assert batch["pixel_values"].dtype == torch.bfloat16


@pytest.mark.parametrize("device", [None, "cpu"])
def test_images_alone_take_all_of_pad_to(tmp_path, device):
    members, fields = with_regions(1), TRIPLE | {"region": "mask"}
    batch = one_batch(tmp_path, members, 1, fields=fields, pad_to=(5, 40, 64), device=device)
    for name in ("source", "target", "region", "mask"):
        assert batch[name].shape[2:] == (5, 40, 64)
        assert batch[name][:, :, 0].any() and not batch[name][:, :, 1:].any()


def test_a_still_region_is_held_for_the_frames_of_its_clip(tmp_path):
    white = image_bytes(np.full((32, 48), 255, np.uint8))
    members = triple("0", frames=5) | {"0.mask.png": white} | triple("1") | {"1.mask.png": white}
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"region": "mask"})
    assert batch["size"][:, 0].tolist() == [5, 1]
    assert torch.equal(batch["region"], batch["mask"].float())


def ones(*shape):
    return npy_bytes(np.ones(shape, np.float32))


def test_an_optional_field_that_one_data_set_lacks_has_its_kind_from_another(tmp_path):
    sets = [wl.Shards(write_tar(tmp_path / "a.tar", triple("x", (32, 64))))]
    sets.append(wl.Shards(write_tar(tmp_path / "b.tar", with_regions(1))))
    fields = TRIPLE | {"region": wl.Field("mask", optional=True)}
    (batch,) = wl.Loader(sets, fields=fields, batch_size=2, shuffle=False)
    assert batch["region"].shape == (2, 1, 1, 32, 64)
    assert batch["region_mask"].flatten(1).any(1).tolist() == [False, True]


def test_a_latent_that_no_row_has_is_zeros_with_the_others_channels(tmp_path):
    edits = write_tar(tmp_path / "a.tar", {"0.src.npy": ones(4, 6, 8), "0.tgt.npy": ones(4, 6, 8)})
    plain = write_tar(tmp_path / "b.tar", {"1.tgt.npy": ones(4, 6, 8)})
    fields = {"source": wl.Field("src", optional=True), "target": "tgt"}
    sets = [wl.Shards(edits), wl.Shards(plain)]
    edit, bare = wl.Loader(sets, fields=fields, batch_size=1, shuffle=False)
    assert torch.equal(bare["source"], torch.zeros_like(edit["source"]))
    assert torch.equal(bare["source_mask"], ~edit["source_mask"])


@pytest.mark.parametrize("shape", [(3, 8), (8,)])
def test_a_dropped_embedding_keeps_its_shape(tmp_path, shape):
    members = {"0.tgt.npy": ones(4, 6, 8), "0.emb.npy": ones(*shape)}
    batch = one_batch(
        tmp_path, members, 1, fields={"target": "tgt", "prompt": "emb"}, prompt_dropout=1
    )
    assert torch.equal(batch["prompt"], torch.zeros(1, *shape))
    assert batch["prompt_mask"].tolist() == [[True] + [False] * (shape[0] - 1)]


def test_a_latent_that_stands_in_for_a_failed_one_fits_the_planned_shape(tmp_path):
    members = {"0.tgt.npy": ones(4, 2, 2), "0.json": "{}"}
    members |= {"1.tgt.npy": ones(4, 3, 6, 8), "1.json": '{"caption": "x"}'}
    fields = {"target": "tgt", "prompt": "json:caption"}
    tar = write_tar(tmp_path / "a.tar", members)
    failed, _ = wl.Loader(tar, fields=fields, batch_size=1, shuffle=False)
    assert torch.equal(failed["target"], torch.ones(1, 4, 1, 2, 2))
    assert failed["mask"].shape == failed["target_mask"].shape == (1, 1, 1, 2, 2)
    assert not failed["mask"].any()
