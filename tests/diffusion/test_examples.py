"""The diffusion examples, with tiny random models."""

import importlib
import math
import re
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import wdsloader as wl
from tests.integrations.launch import EXAMPLES, FOR_RANKS, run_ranks

pytestmark = pytest.mark.slow
PRELOAD = [
    *FOR_RANKS,
    "diffusers.pipelines.flux.pipeline_flux_kontext",
    "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus",
    "diffusers.pipelines.wan.pipeline_wan",
]
SAMPLES = 7  # so that one of two ranks gets a filler


@pytest.fixture(scope="module")
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """Also in the ranks, which get this process's path."""
    monkeypatch.syspath_prepend(EXAMPLES / "diffusion")


@pytest.fixture(scope="module")
def models(diffusers, tmp_path_factory):
    from tests.diffusion.jobs import MODELS

    saved = {save: save(tmp_path_factory.mktemp("model")) for save in set(MODELS.values())}
    return {example: saved[save] for example, save in MODELS.items()}


@pytest.fixture
def write_table(diffusers):
    return importlib.import_module("tests.diffusion.jobs").write_table


def losses(output):
    found = re.findall(r"^rank (\d) step (\d+) loss (\S+) samples (.*)$", output, re.MULTILINE)
    return {(int(step), rank): (float(loss), keys) for rank, step, loss, keys in found}


@pytest.fixture
def run_and_resume(models, write_table, tmp_path):
    """Runs an example whole, and again through a kill. Gives the output of the first run."""

    def run_twice(example, *flags):
        table = write_table(tmp_path, example)
        options = "--size", 32, 64, "--steps", 6, "--save-every", 2, "--lr", 0.01, *flags

        def run(work, **kill):
            arguments = models[example], table, tmp_path / work, *options
            return run_ranks(f"diffusion/{example}.py", *arguments, **kill)

        output = run("whole")
        assert len(whole := losses(output)) == 12
        assert max(losses(run("killed", kill_at=3))) < (4, "")
        assert losses(run("killed")) == {place: one for place, one in whole.items() if place[0] > 2}
        assert (tmp_path / "killed/transformer/config.json").exists()
        return output

    return run_twice


@pytest.mark.timeout(300)
@pytest.mark.parametrize("example", ["flux_kontext", "qwen_image_edit", "wan_edit", "flux_dpo"])
def test_a_killed_run_goes_on_with_the_same_losses(example, run_and_resume):
    whole = losses(run_and_resume(example))
    first_epoch = " ".join(keys for (step, _), (_, keys) in whole.items() if step <= 4).split()
    assert len(first_epoch) == len(set(first_epoch)) == SAMPLES
    assert all((loss > 0) == bool(keys) for loss, keys in whole.values())
    if example == "flux_dpo":  # At first the model is its own reference.
        undecided = pytest.approx(math.log(2) * 8 / SAMPLES, abs=1e-4)  # An epoch has 8 rows.
        assert whole[1, "0"][0] == undecided != whole[3, "0"][0]


@pytest.mark.timeout(300)
def test_grpo_spreads_the_copies_of_each_prompt_over_the_ranks(run_and_resume):
    output = run_and_resume("flux_grpo", "--copies", 4)
    whole = losses(output)
    prompts = [whole[step, "0"][1] for step in range(1, 7)]
    assert prompts == [whole[step, "1"][1] for step in range(1, 7)]
    copies = re.findall(r"^copy of (\S+) with seed (\d+)$", output, re.MULTILINE)
    assert Counter(key for key, _ in copies) == dict.fromkeys(prompts, 4)
    assert len({seed for _, seed in copies}) == 24
    assert any(loss for loss, _ in whole.values())


@pytest.fixture
def prepare(models, write_table, tmp_path, monkeypatch):
    """An example's module, and its batches and pixels by key, without a process group."""

    def prepared(example, rows=1, with_refs=True, **recipe):
        module = importlib.import_module(example)
        for user in (module, importlib.import_module("flow")):
            monkeypatch.setattr(user, "dist", SimpleNamespace(get_rank=int, barrier=int))
        args = SimpleNamespace(model=models[example], work=tmp_path, size=(32, 64), frames=9)
        args.table, args.batch_size = write_table(tmp_path, example, with_refs), rows
        device = torch.device("cpu")
        encoders = module.Encoders(args.model, device, torch.float32)
        batches = module.make_loader(args, encoders, device)
        pixels = wl.Loader(tmp_path / "shards", resize=wl.Area(32, 64), batch_size=1, **recipe)
        return module, *({one["key"][0]: one for one in own} for own in (batches, pixels))

    return prepared


def first_call(model, run):
    """The arguments that `run` gives the model, and what the model returns."""
    calls = []
    with model.register_forward_hook(lambda _, __, *call: calls.append(call), with_kwargs=True):
        result = run()
    return calls[0][0], calls[0][1][0], result


def assert_same_inputs(ours, theirs):
    for name, value in ours.items():
        torch.testing.assert_close(value, theirs[name].to(value.dtype), atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_flux_gets_what_its_own_pipeline_gives_it(diffusers, models, prepare):
    example, batches, pixels = prepare("flux_kontext")
    pipe = diffusers.FluxKontextPipeline.from_pretrained(models["flux_kontext"])
    model = pipe.transformer
    count = {key: int(one["refs_mask"].flatten(2).any(2).sum()) for key, one in batches.items()}
    key = next(k for k, one in batches.items() if not (count[k] or one["dropped"]["t5"]))
    noisy, image = torch.randn_like(batches[key]["target"]), pixels[key]["source"][:, :, 0]
    height, width = image.shape[-2:]
    theirs, velocity, _ = first_call(model, lambda: pipe(
        image / 2 + 0.5, pixels[key]["prompt"], height=height, width=width, max_area=height * width,
        _auto_resize=False, latents=pipe._pack_latents(noisy[:, :, 0], 1, *noisy[0, :, 0].shape),
        num_inference_steps=1, guidance_scale=1.0, output_type="latent",
    ))  # fmt: skip
    ours, _, found = first_call(
        model, lambda: example.predict(model, batches[key], noisy, torch.ones(1))
    )
    assert_same_inputs(ours, theirs)
    expected = pipe._unpack_latents(velocity[:, : height * width // 256], height, width, 8)
    torch.testing.assert_close(found[:, :, 0], expected, atol=1e-4, rtol=1e-4)

    both = batches[max(count, key=count.get)]
    ours, _, _ = first_call(
        model, lambda: example.predict(model, both, both["target"], torch.ones(1))
    )
    cells = both["refs_mask"][0].flatten(1).sum(1) // 4
    assert ours["img_ids"][:, 0].int().bincount().tolist() == [8, 8, *cells.tolist()]
    assert not both["refs_mask"].all()


@torch.no_grad()
def test_flux_trains_on_a_table_without_references(diffusers, models, prepare):
    example, batches, _ = prepare("flux_kontext", with_refs=False)
    model = diffusers.FluxKontextPipeline.from_pretrained(models["flux_kontext"]).transformer
    assert len(batches) == SAMPLES
    ours, _, loss = first_call(model, lambda: example.loss_of(model, batches["000000000"]))
    assert ours["img_ids"][:, 0].int().bincount().tolist() == [8, 8]
    assert loss > 0


@torch.no_grad()
def test_qwen_gets_what_its_own_pipeline_gives_it(
    diffusers, models, prepare, monkeypatch, tmp_path
):
    example, batches, pixels = prepare("qwen_image_edit")
    pipe = diffusers.QwenImageEditPlusPipeline.from_pretrained(models["qwen_image_edit"])
    monkeypatch.setattr(sys.modules[type(pipe).__module__], "VAE_IMAGE_SIZE", 32 * 64)
    batch = batches[key := next(key for key in batches if pixels[key]["prompt"] == ["make it red"])]
    (row,) = wl.rows(pixels[key], pil=True)
    noisy = torch.randn_like(batch["target"])
    theirs, velocity, _ = first_call(pipe.transformer, lambda: pipe(
        row["source"], row["prompt"], height=64, width=32, true_cfg_scale=1, num_inference_steps=1,
        latents=pipe._pack_latents(noisy[:, :, 0], 1, *noisy[0, :, 0].shape), output_type="latent",
    ))  # fmt: skip
    ours, _, found = first_call(
        pipe.transformer, lambda: example.predict(pipe.transformer, batch, noisy, torch.ones(1))
    )
    assert ours.pop("img_shapes") == theirs["img_shapes"]
    assert ours.pop("encoder_hidden_states_mask").all()
    text = "encoder_hidden_states"  # of a view that may be a level off
    torch.testing.assert_close(ours.pop(text), theirs[text], atol=0.02, rtol=0)
    assert_same_inputs(ours, theirs)
    expected = pipe._unpack_latents(velocity[:, :8], 64, 32, 8)
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("example", ["flux_kontext", "qwen_image_edit", "wan_edit"])
def test_larger_batches_show_the_model_no_padding(example, prepare):
    _, batches, _ = prepare(example, rows=4)
    assert max(len(batch["key"]) for batch in batches.values()) > 1
    for batch in batches.values():
        assert batch["mask"].all()
        masks = batch.get("refs_mask", batch["source_mask"])
        assert (masks == masks[0]).all()


@torch.no_grad()
def test_wan_gets_what_an_editing_pipeline_gives_it(diffusers, models, prepare):
    example, batches, pixels = prepare("wan_edit", frames=wl.Frames(9, fps=16))
    wan = diffusers.WanPipeline.from_pretrained(models["wan_edit"])
    key = next(k for k, b in batches.items() if b["size"][0, 0] == 3 and not b["dropped"]["t5"])
    noisy, clip = torch.randn_like(batches[key]["target"]), pixels[key]["source"]
    text, _ = wan.encode_prompt(pixels[key]["prompt"], None, False, max_sequence_length=512)
    as_it_was = wan.transformer(noisy, torch.tensor([1000.0]), text).sample
    model = example.with_source_channels(wan.transformer)
    pipe = diffusers.LucyEditPipeline(**wan.components)
    theirs, _, _ = first_call(model, lambda: pipe(
        video=clip.transpose(1, 2) / 2 + 0.5, prompt_embeds=text, height=clip.shape[-2],
        width=clip.shape[-1], num_frames=9,
        num_inference_steps=1, guidance_scale=1.0, output_type="latent",
    ))  # fmt: skip
    start = theirs["hidden_states"][:, :16]
    ours, _, _ = first_call(
        model, lambda: example.predict(model, batches[key], start, torch.ones(1))
    )
    assert_same_inputs(ours, theirs)
    found = example.predict(model, batches[key], noisy, torch.ones(1))
    torch.testing.assert_close(found, as_it_was)
