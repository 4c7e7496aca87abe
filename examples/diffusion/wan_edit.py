"""Trains Wan to edit a video, given a source clip and a prompt. Images count as clips of one frame.

    torchrun --nproc-per-node 8 examples/diffusion/wan_edit.py \\
        Wan-AI/Wan2.1-T2V-1.3B-Diffusers pairs.csv work

The source's latents lie beside the noisy ones as further channels, which is what diffusers'
LucyEditPipeline feeds a Wan transformer. Stop it at any time, and run it again to go on.
"""

from functools import partial

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from flow import built_shards, command_line, flow_loss, join_ranks, train
from torch.nn import functional

import wdsloader as wl
from shard_tools import precompute

TEXT_LENGTH = 512


class Encoders:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        vae = AutoencoderKLWan.from_pretrained(name, subfolder="vae")  # It needs float32.
        self.pipe = WanPipeline.from_pretrained(name, vae=vae, transformer=None, dtype=dtype)
        self.pipe.to(device)
        self.dtype, self.token_side = dtype, 2 * self.pipe.vae_scale_factor_spatial

    def latents(self, pixels: torch.Tensor) -> torch.Tensor:
        """From (B, C, F, H, W) to (B, C, f, h, w), normalised as the transformer expects."""
        vae = self.pipe.vae
        found = vae.encode(pixels.to(vae.device)).latent_dist.mode()
        mean, std = found.new_tensor([vae.config.latents_mean, vae.config.latents_std])
        return ((found - mean.view(-1, 1, 1, 1)) / std.view(-1, 1, 1, 1)).to(self.dtype)

    @torch.no_grad()
    def prompts(self, texts: list[str]) -> list[torch.Tensor]:
        """The pipeline fills each embedding up with zeros, which need not be stored."""
        found, _ = self.pipe.encode_prompt(
            texts, do_classifier_free_guidance=False, max_sequence_length=TEXT_LENGTH
        )
        return [one[one.any(1)] for one in found]

    def __call__(self, batch: dict) -> dict:
        # A still source is shown throughout its target.
        source, target = map(
            self.latents, torch.broadcast_tensors(batch["source"], batch["target"])
        )
        return {"src": source, "tgt": target, "t5": self.prompts(batch["prompt"])}


def make_loader(args, encode: Encoders, device: torch.device) -> wl.Loader:
    shards, latents = built_shards(args), args.work / "latents"
    resize, frames = wl.Area(*args.size, unit=encode.token_side), wl.Frames(args.frames, fps=16)
    precompute(shards, latents, encode, resize=resize, frames=frames, encoder=args.model)
    dist.barrier()  # The rank that ends last has now written the manifest.
    fields = {"source": "src", "target": "tgt", "t5": wl.Field("t5", null=encode.prompts([""])[0])}
    options = {"batch_size": args.batch_size, "dropout": [wl.Dropout(0.1, "t5")], "device": device}
    # Wan takes no mask, so the rows of a batch must have one shape.
    return wl.Loader(latents, fields=fields, leftovers="short", **options)


def with_source_channels(model: WanTransformer3DModel) -> WanTransformer3DModel:
    """A text-to-video model gets weights of zero for the source, so it starts as it was."""
    config, embedding = model.config, model.patch_embedding
    if config.in_channels == config.out_channels:
        weight = embedding.weight.data
        embedding.weight = torch.nn.Parameter(torch.cat([weight, torch.zeros_like(weight)], 1))
        embedding.in_channels *= 2
        model.register_to_config(in_channels=embedding.in_channels)
    return model


def predict(model, batch: dict, noisy: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    text = functional.pad(batch["t5"], (0, 0, 0, TEXT_LENGTH - batch["t5"].shape[1]))
    return model(
        hidden_states=torch.cat([noisy, batch["source"]], 1),
        timestep=1000 * level,
        encoder_hidden_states=text,
    ).sample


if __name__ == "__main__":
    parser = command_line(__doc__, size=(480, 832), trained=".")
    parser.add_argument("--frames", type=int, default=81)
    args = parser.parse_args()
    device, dtype = join_ranks()
    loader = make_loader(args, Encoders(args.model, device, dtype), device)
    model = WanTransformer3DModel.from_pretrained(args.model, subfolder="transformer", dtype=dtype)
    loss_of = partial(flow_loss, predict=predict, shift=3.0)
    train(with_source_channels(model).to(device), loader, loss_of, args)
