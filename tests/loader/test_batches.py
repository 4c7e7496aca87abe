"""What a batch holds."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

import wdsloader as wl
from tests.samples import assert_same_batches, image_bytes, noise, valid_keys, write_set, write_tar


def test_mixed_batches_hold_each_sample_padded_and_masked(mixed):
    folder, keys = mixed
    stored = {sample["key"]: sample for sample in wl.read(folder)}
    batches = list(wl.Loader(folder, batch_size=4, dtype=torch.uint8, bucket=False))
    assert sorted(valid_keys(batches)) == keys
    for batch in batches:
        assert batch["mask"].dtype == torch.bool
        assert batch["source"].shape == batch["target"].shape == (4, 3, *batch["mask"].shape[2:])
        for row, key in enumerate(batch["key"]):
            f, h, w = batch["size"][row].tolist()
            for name in ("source", "target"):
                pixels = batch[name][row].clone()
                error = (pixels[:, :f, :h, :w].float() - stored[key][name].pixels).abs().mean()
                assert error < 1
                pixels[:, :f, :h, :w] = 0
                assert not pixels.any()
            assert batch["mask"][row].sum() == f * h * w * batch["valid"][row]
            assert batch["mask"][row, 0, :f, :h, :w].all() == batch["valid"][row]
            assert batch["prompt"][row] == f"edit {key}"
            assert batch["fps"][row] == (10 if f > 1 else 0)


@pytest.mark.slow
def test_recycled_buffers_leave_nothing_in_the_padding_and_never_change_a_kept_view(mixed):
    def loader():
        return wl.Loader(mixed[0], resize=wl.Area(128, 128), batch_size=2, bucket=False)

    expected, views, addresses = list(loader()), {}, []
    for number, batch in enumerate(loader()):
        assert_same_batches([batch], [expected[number]])
        addresses += [batch["source"].data_ptr(), batch["target"].data_ptr()]
        if number % 4 == 0:
            views[number] = batch["source"][1, :, 0].numpy()[::2]
        batch["target"].fill_(7)
    assert len(set(addresses)) < len(addresses)
    for number, view in views.items():
        assert np.array_equal(view, expected[number]["source"][1, ::2, 0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("normalize", [None, (0, 1), ((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))])
def test_floats_are_the_normalised_levels(images, dtype, normalize):
    options = {"resize": wl.Cover(24, 24), "batch_size": 3}
    levels = next(iter(wl.Loader(images[0], dtype=torch.uint8, **options)))["source"]
    found = next(iter(wl.Loader(images[0], dtype=dtype, normalize=normalize, **options)))["source"]
    mean, std = (torch.tensor(v).reshape(-1, 1, 1, 1) for v in normalize or (0.5, 0.5))
    torch.testing.assert_close(found, ((levels / 255 - mean) / std).to(dtype))


def test_the_batch_records_each_rows_geometry_and_flip(tmp_path):
    pictures = [noise(40, 80, seed) for seed in range(12)]
    members = {
        f"{n}.{s}": image_bytes(p) for n, p in enumerate(pictures) for s in ("src.png", "tgt.png")
    }
    tar = write_tar(tmp_path / "a.tar", members | {f"{n}.txt": "x" for n in range(12)})
    policy = wl.Cover(20, 20, crop="random")
    (batch,) = wl.Loader(tar, resize=policy, flip=0.5, batch_size=12, dtype=torch.uint8)
    assert batch["original_size"].tolist() == [[40, 80]] * 12
    assert batch["resized_size"].tolist() == [[20, 40]] * 12
    assert 0 < batch["flipped"].sum() < 12
    assert len(set(batch["crop"][:, 1].tolist())) > 3
    assert torch.equal(batch["source"], batch["target"])
    for row, key in enumerate(batch["key"]):
        x = int(batch["crop"][row, 1])
        window = np.array(Image.fromarray(pictures[int(key)]).resize((40, 20), Image.LANCZOS))[
            :, x : x + 20
        ]
        expected = window[:, ::-1] if batch["flipped"][row] else window
        assert (
            np.abs(batch["source"][row, :, 0].permute(1, 2, 0).numpy() - expected.astype(int)).max()
            <= 3
        )


def test_every_batch_has_one_template_and_its_scales(images):
    policy = wl.Template("infinity", "0.06M")
    loader = wl.Loader(images[0], resize=policy, batch_size=4, dtype=torch.uint8)
    for batch in loader:
        height, width = batch["source"].shape[-2:]
        assert batch["mask"][batch["valid"]].all()
        assert batch["scales"][-1] == [1, height // 16, width // 16]
    assert loader.stats()["padding"] == 0


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_leftover_keeps_its_own_template(tmp_path, world_size):
    keys = write_set(tmp_path, [3], ((1, 32, 48), (1, 48, 32), (1, 40, 40)))
    options = {"resize": wl.Template([(16, 16), (16, 24), (24, 16)]), "batch_size": 4}
    loaders = [
        wl.Loader(tmp_path, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]
    batches = [batch for loader in loaders for batch in loader]
    assert sorted(valid_keys(batches)) == keys
    sizes = {batch["key"][0]: batch["size"].tolist() for batch in batches}
    assert [sizes[key] for key in keys] == [[[1, *s]] * 4 for s in ((16, 24), (24, 16), (16, 16))]


def test_several_resolutions_are_drawn_anew_each_epoch(images):
    policy = wl.OneOf([wl.Cover(16, 16), wl.Cover(32, 32)], [1, 2])
    loader = wl.Loader(images[0], resize=policy, batch_size=1)
    epochs = [{b["key"][0]: b["source"].shape[-1] for b in loader} for _ in range(2)]
    assert set(epochs[0].values()) == {16, 32}
    assert epochs[0] != epochs[1]


def test_pad_to_fixes_the_shape(mixed):
    loader = wl.Loader(mixed[0], batch_size=2, pad_to=(9, 48, 64))
    assert {tuple(batch["target"].shape) for batch in loader} == {(2, 3, 9, 48, 64)}
    assert loader.shapes() == [(2, 9, 48, 64)]


@pytest.mark.parametrize("limit", [{"max_tokens": 10}, {"pad_to": (5, 48, 48), "batch_size": 2}])
def test_a_sample_that_no_batch_can_hold_is_named(mixed, limit):
    with pytest.raises(wl.DataError, match=r"shard-\d+\.tar: sample \d{4} "):
        wl.Loader(mixed[0], **limit)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "ask", [wl.Loader.shapes, lambda loader: loader.set_epoch(3), lambda loader: [*loader.plan()]]
)
def test_one_that_the_start_missed_is_named_when_its_round_is_planned(mixed, ask, monkeypatch):
    monkeypatch.setattr("wdsloader.catalog.catalog.rehearse", lambda *_: None)
    loader = wl.Loader(mixed[0], max_tokens=10, resampled=True, batches_per_epoch=5)
    with pytest.raises(wl.DataError, match=r"shard-\d+\.tar: sample \d{4} "):
        ask(loader)


def test_prompt_dropout_and_bytes(tmp_path):
    picture = image_bytes(noise(8, 8))
    members = {f"{n}.{s}": v for n in range(200) for s, v in (("png", picture), ("txt", "aé猫🎈"))}
    options = {"fields": {"target": "png", "prompt": "txt"}, "batch_size": 200}
    tar = write_tar(tmp_path / "a.tar", members)
    (batch,) = wl.Loader(tar, prompt_dropout=0.25, prompt_bytes=8, **options)
    assert 30 < batch["prompt"].count("") < 70
    rows = zip(batch["prompt_bytes"].tolist(), batch["prompt_length"].tolist(), strict=True)
    assert {(bytes(row), n) for row, n in rows} == {(bytes(8), 0), ("aé猫".encode() + bytes(2), 6)}


def test_global_settings_are_left_alone(mixed):
    from torchvision.transforms import v2

    def settings():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return *generators, torch.get_num_threads(), Image.MAX_IMAGE_PIXELS

    before = settings()
    policy = wl.Cover(16, 16, crop="random", filter="random")
    list(wl.Loader(mixed[0], resize=policy, flip=0.5, transform=v2.ColorJitter(0.5), batch_size=4))
    assert settings() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "batch_size, max_tokens"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 10**9}, "the limit is 1,048,576"),
        ({"batch_size": None, "max_tokens": 10**12, "pad_to": (1, 64, 64)}, "lower batch_size"),
        ({"device": "xla"}, "this torch can't use"),
        ({"batch_size": 2.0}, "whole number"),
        ({"resize": (8, 8)}, "wl.Cover"),
        ({"resize": wl.Cover}, "wl.Cover"),
        ({"frames": wl.Frames(0)}, "at least 1"),
        ({"frames": 33}, "wl.Frames"),
        ({"dtype": torch.int32}, "bfloat16"),
        ({"dtype": torch.uint8, "normalize": (0, 1)}, "not normalised"),
        ({"normalize": (127.5, 127.5)}, "0..1 scale"),
        ({"normalize": (0.5, 0)}, "above 0"),
        ({"flip": 2}, "from 0 to 1"),
        ({"shuffle": 1000}, "True or False"),
        ({"batches_per_epoch": 5}, "resampled=True"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 0}, "together"),
        ({"group": "dp"}, "ProcessGroup"),
        ({"on_error": "warn"}, "skip, raise"),
        ({"pad_to": (8, 8)}, r"\(F, H, W\)"),
        ({"device": "gpu"}, "torch knows"),
        ({"fields": {"mask": "mask"}}, "reserved"),
        ({"patches": "src"}, "source, target"),
        ({"resize": wl.Template("infinity", "1M"), "bucket": False}, "pinned aspect"),
    ],
)
def test_bad_options_are_refused_when_the_loader_is_made(images, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wl.Loader(images[0], **{"batch_size": 2, **options})


def test_normalize_takes_arrays_and_tensors(images):
    def run(mean, std):
        return wl.Loader(images[0], batch_size=21, normalize=(mean, std))

    mean, std = [0.25, 0.5, 0.75], [0.5, 0.25, 0.125]
    assert_same_batches(run(np.array(mean), torch.tensor(std)), run(mean, std))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((8, 8), "must return a wl.Geometry"),
        (wl.Geometry((8.0, 12.0), (0, 0), (8, 8)), "whole numbers"),
        (wl.Geometry((8, 8), (-1, -1), (10, 10), fill=300), "from 0 to 255"),
    ],
)
def test_a_fault_in_a_users_policy_is_not_blamed_on_the_data(images, answer, message):
    class Faulty(wl.ResizePolicy):
        def geometry(self, height, width):
            return answer

    with pytest.raises(TypeError, match=message):
        list(wl.Loader(images[0], resize=Faulty(), batch_size=2))
    with pytest.raises(TypeError, match=message):
        Faulty()(noise(8, 8))
