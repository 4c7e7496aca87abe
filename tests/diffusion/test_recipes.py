"""The ready recipes against the pipelines of diffusers, which run until a model would be called."""

import io
from unittest.mock import MagicMock

import av
import numpy as np
import pytest
import torch
from PIL import Image

import wdsloader as wl
from tests.paths import GOLDEN
from tests.samples import clip_bytes, image_bytes, write_tar
from wdsloader.fields.patches import CLIP_STD

pytestmark = pytest.mark.slow

SIZES = [
    (1024, 1024), (1500, 1500), (1080, 1920), (1333, 750), (479, 641), (97, 65), (1025, 1023),
    (300, 2000), (1000, 2560), (815, 1007), (1201, 900), (511, 530),
]  # fmt: skip
CLIP_SIZES = [
    (480, 832), (480, 854), (720, 1280), (1280, 720), (832, 480), (362, 642), (98, 130),
    (1080, 1080), (534, 1278), (600, 802), (486, 826), (514, 766),
]  # fmt: skip


class Reached(Exception):
    """A pipeline has come to the call that gets its pictures."""


@pytest.fixture(scope="module")
def diffusers():
    return pytest.importorskip("diffusers", minversion="0.43")


def photo(height, width, pan=0):
    picture = Image.open(GOLDEN / "inputs/cat.png").convert("RGB")
    box = (pan, 0, picture.width - 20 + pan, picture.height)
    pixels = np.array(picture.resize((width, height), Image.BICUBIC, box))
    # Hard edges, as of text, show in which order and in which colours a picture was scaled.
    squares = np.random.default_rng(0).integers(0, 2, (height // 6, width // 3 + 1, 3), np.uint8)
    pixels[: height // 6 * 3] = 255 * squares.repeat(3, axis=0).repeat(3, axis=1)[:, :width]
    return pixels


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A shard, and each sample's source and references as Pillow opens them."""
    files = [image_bytes(photo(*size), "JPEG") for size in SIZES]
    members, opened = {}, {}
    for key, data in enumerate(files):
        own = {"src": data} | {f"ref{n}": files[n + 4] for n in range(key % 3)}
        members |= {f"{key}.{name}.jpg": file for name, file in (own | {"tgt": data}).items()}
        members[f"{key}.txt"] = "keep it"
        opened[str(key)] = [Image.open(io.BytesIO(file)) for file in own.values()]
    return write_tar(tmp_path_factory.mktemp("images") / "a.tar", members), opened


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A shard, and the first frame of each sample as FFmpeg gives it."""
    members, frames = {}, {}
    for key, size in enumerate(CLIP_SIZES):
        data = clip_bytes([photo(*size, pan) for pan in (0, 9)])
        members |= {f"{key}.src.mp4": data, f"{key}.tgt.mp4": data, f"{key}.txt": "keep it"}
        with av.open(io.BytesIO(data)) as container:
            frame = next(container.decode(video=0)).to_ndarray(format="rgb24", threads=1)
        frames[str(key)] = Image.fromarray(frame)
    return write_tar(tmp_path_factory.mktemp("clips") / "a.tar", members), frames


def batches(recipe, data):
    """Each batch of one row, with what its pipeline is given."""
    tar, inputs = data
    with wl.Loader.from_config(recipe, data=tar, on_error="raise") as loader:
        found = [(batch, inputs[batch["key"][0]]) for batch in loader]
    assert len(found) == len(inputs)
    return found


def run_until(pipeline_class, step, processor, **arguments):
    """The stand-in for the pipeline, which remembers its calls."""
    pipeline = MagicMock(image_processor=processor, vae_scale_factor=8, default_sample_size=128)
    pipeline.encode_prompt.return_value = [MagicMock()] * (2 + ("Kontext" in str(pipeline_class)))
    pipeline.prepare_latents.return_value = None, None
    getattr(pipeline, step).side_effect = Reached
    with pytest.raises(Reached):
        pipeline_class.__call__(pipeline, prompt="keep it", **arguments)
    return pipeline


def sources(batch, first="source", others="references"):
    """The row's source and references without padding, each (C, H, W)."""
    found = [batch[first][0, :, 0]]
    for pixels, mask in zip(batch[others][0], batch[f"{others}_mask"][0], strict=True):
        if mask.any():
            found.append(pixels[:, 0, : mask[0, 0, :, 0].sum(), : mask[0, 0, 0].sum()])
    return found


def assert_close(found, expected, levels, per_level=2 / 255):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.squeeze().shape
        error = (one.float() - other.squeeze()).abs().mean() / per_level
        print(f"mean error: {error:.3f}")
        assert error < levels


def test_qwen_image_edit(diffusers, images):
    processor = diffusers.image_processor.VaeImageProcessor(vae_scale_factor=16)
    pipeline_class = diffusers.QwenImageEditPlusPipeline
    encoders_processor = pytest.importorskip("transformers").Qwen2VLImageProcessor()
    for batch, pictures in batches("qwen_image_edit", images):
        ran = run_until(pipeline_class, "prepare_latents", processor, image=pictures)
        assert_close(sources(batch), ran.prepare_latents.call_args.args[0], 0.3)
        assert torch.equal(batch["source"], batch["target"])
        views = ran.encode_prompt.call_args.kwargs["image"]
        expected = [torch.from_numpy(np.array(view)).permute(2, 0, 1) for view in views]
        assert_close(sources(batch, "source_view", "reference_views"), expected, 0.3, per_level=1)
        made = encoders_processor(images=views, return_tensors="pt")
        assert torch.equal(batch["image_grid_thw"], made["image_grid_thw"])
        assert_close([batch["pixel_values"]], [made["pixel_values"]], 0.3, 1 / 255 / max(CLIP_STD))


def test_flux_kontext(diffusers, images):
    processor = diffusers.image_processor.VaeImageProcessor(vae_scale_factor=16)
    pipeline_class = diffusers.FluxKontextPipeline
    for batch, pictures in batches("flux_kontext", images):
        ran = run_until(pipeline_class, "prepare_latents", processor, image=pictures[0])
        assert_close([batch["source"][0, :, 0]], ran.prepare_latents.call_args.args[:1], 0.3)


def test_flux2(diffusers, images):
    from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor

    processor = Flux2ImageProcessor(vae_scale_factor=16)
    for batch, pictures in batches("flux2", images):
        ran = run_until(diffusers.Flux2Pipeline, "prepare_image_latents", processor, image=pictures)
        assert_close(sources(batch), ran.prepare_image_latents.call_args.kwargs["images"], 0.3)


def test_wan_vace(diffusers, clips):
    from diffusers.video_processor import VideoProcessor

    pipeline = MagicMock(video_processor=VideoProcessor(vae_scale_factor=8))
    pipeline.vae_scale_factor_spatial, pipeline.transformer.config.patch_size = 8, (1, 2, 2)
    for batch, frame in batches("wan_vace", clips):
        video, _, _ = diffusers.WanVACEPipeline.preprocess_conditions(pipeline, [frame])
        assert_close([batch["source"][0, :, 0]], [video], 2)


def test_ltx2(diffusers, clips):
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    pipeline = MagicMock(vae_temporal_compression_ratio=8)
    pipeline.vae.dtype, pipeline.trim_conditioning_sequence.return_value = torch.float32, 1
    for batch, frame in batches("ltx2", clips):
        condition = LTX2VideoCondition([frame, frame])
        videos, *_ = diffusers.LTX2ConditionPipeline.preprocess_conditions(pipeline, condition)
        assert_close([batch["source"][0, :, 0]], videos, 2)
