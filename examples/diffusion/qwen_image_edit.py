"""Trains Qwen-Image-Edit (2509 and later) to edit an image, given one or more sources and a prompt.

    torchrun --nproc-per-node 8 examples/diffusion/qwen_image_edit.py \\
        Qwen/Qwen-Image-Edit-2509 pairs.csv work

Further sources are the table's columns ref0, ref1 and so on. The prompt's embedding depends on the
sources, which the vision-language encoder sees in a second, smaller view. Stop it at any time, and
run it again to go on.
"""

from functools import partial

import torch
import torch.distributed as dist
from diffusers import QwenImageEditPlusPipeline, QwenImageTransformer2DModel
from flow import (
    as_latents,
    as_tokens,
    built_shards,
    command_line,
    flow_loss,
    join_ranks,
    ready_recipe,
    references,
    train,
)

import wdsloader as wl
from shard_tools import precompute


class Encoders:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.pipe = QwenImageEditPlusPipeline.from_pretrained(name, transformer=None, dtype=dtype)
        self.pipe.to(device)

    def latents(self, pixels: torch.Tensor) -> torch.Tensor:
        """From (B, C, 1, H, W) to (B, C, 1, h, w), normalised as the transformer expects."""
        vae = self.pipe.vae
        found = vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist.mode()
        mean, std = found.new_tensor([vae.config.latents_mean, vae.config.latents_std])
        return (found - mean.view(-1, 1, 1, 1)) / std.view(-1, 1, 1, 1)

    def text(self, row: dict) -> torch.Tensor:
        views = [row["source_view"], *row["reference_views"]]
        embeddings, _ = self.pipe.encode_prompt(row["prompt"], views)
        return embeddings[0]

    def __call__(self, batch: dict) -> dict:
        refs = [[self.latents(ref[None])[0] for ref in row["references"]] for row in wl.rows(batch)]
        source, target = self.latents(batch["source"]), self.latents(batch["target"])
        text = [self.text(row) for row in wl.rows(batch, pil=True)]
        return {"src": source, "tgt": target, "ref": refs, "text": text}


def make_loader(args, encode: Encoders, device: torch.device) -> wl.Loader:
    recipe, latents = ready_recipe("qwen_image_edit", args), args.work / "latents"
    precompute(built_shards(args), latents, encode, encoder=args.model, **recipe)
    dist.barrier()  # The rank that ends last has now written the manifest.
    refs = wl.Field("ref*", kind="reference", optional=True)
    pictures = {"source": "src", "target": "tgt", "refs": refs}
    options = {"batch_size": args.batch_size, "token_size": (1, 2, 2), "device": device}
    # The model takes a mask for the text alone, so the pictures of a batch must have one shape.
    options |= {"tokens": [*pictures], "leftovers": "short"}
    return wl.Loader(latents, fields=pictures | {"text": "text"}, **options)


def predict(model, batch: dict, noisy: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    pictures = [noisy, batch["source"], *references(batch)]
    shapes = [(1, one.shape[-2] // 2, one.shape[-1] // 2) for one in pictures]
    tokens = model(
        hidden_states=torch.cat([as_tokens(one) for one in pictures], 1),
        img_shapes=[shapes] * len(noisy),
        encoder_hidden_states=batch["text"],
        encoder_hidden_states_mask=batch["text_mask"],
        timestep=level,
    ).sample
    return as_latents(tokens, noisy)


if __name__ == "__main__":
    attention = r"attn\.to_[qkv]"  # DDP has no room to train all 20 billion.
    args = command_line(__doc__, None, attention).parse_args()
    device, dtype = join_ranks()
    loader = make_loader(args, Encoders(args.model, device, dtype), device)
    model = QwenImageTransformer2DModel.from_pretrained(
        args.model, subfolder="transformer", dtype=dtype
    )
    train(model.to(device), loader, partial(flow_loss, predict=predict, shift=2.0), args)
