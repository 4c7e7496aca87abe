"""Trains Flux Kontext to edit an image, given a source, a prompt and any number of references.

    torchrun --nproc-per-node 8 examples/diffusion/flux_kontext.py \\
        black-forest-labs/FLUX.1-Kontext-dev pairs.csv work

The table may have the columns ref0, ref1 and so on. Stop it at any time, and run it again to go on.
"""

import math

import torch
import torch.distributed as dist
from diffusers import FluxKontextPipeline, FluxTransformer2DModel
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

ATTENTION = r"^transformer_blocks.*attn\.to_"  # DDP has no room to train all 12 billion.


class Encoders:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.pipe = FluxKontextPipeline.from_pretrained(name, transformer=None, dtype=dtype)
        self.pipe.to(device)

    def latents(self, pixels: torch.Tensor) -> torch.Tensor:
        """From (B, C, 1, H, W) to (B, C, h, w), normalised as the transformer expects."""
        vae = self.pipe.vae
        found = vae.encode(pixels[:, :, 0].to(vae.device, vae.dtype)).latent_dist.mode()
        return (found - vae.config.shift_factor) * vae.config.scaling_factor

    @torch.no_grad()
    def prompts(self, texts: list[str]) -> dict:
        t5, clip, _ = self.pipe.encode_prompt(texts)
        return {"t5": t5, "clip": clip}

    def __call__(self, batch: dict) -> dict:
        refs = [[self.latents(ref[None])[0] for ref in row] for row in batch["refs"]]
        source, target = self.latents(batch["source"]), self.latents(batch["target"])
        return {"src": source, "tgt": target, "ref": refs} | self.prompts(batch["prompt"])


def make_loader(args, encode: Encoders, device: torch.device) -> wl.Loader:
    recipe, latents = ready_recipe("flux_kontext", args), args.work / "latents"
    refs = wl.Field("ref*", kind="reference", optional=True)  # The table may have none at all.
    fields = {"source": "src", "target": "tgt", "refs": refs}
    recipe["fields"] = fields | {"prompt": "txt"}
    precompute(built_shards(args), latents, encode, encoder=args.model, **recipe)
    dist.barrier()  # The rank that ends last has now written the manifest.
    text = {name: wl.Field(name, null=empty) for name, empty in encode.prompts([""]).items()}
    options = {"batch_size": args.batch_size, "token_size": (1, 2, 2), "device": device}
    options["dropout"] = [wl.Dropout(0.1, ["t5", "clip"])]
    # Flux takes no mask, so the rows of a batch must have one shape in all of `tokens`.
    return wl.Loader(latents, fields=fields | text, tokens=[*fields], leftovers="short", **options)


def position_ids(latents: torch.Tensor, number: int) -> torch.Tensor:
    """Each token's picture, row and column."""
    axes = [torch.tensor([number]), *(torch.arange(side // 2) for side in latents.shape[-2:])]
    return torch.cartesian_prod(*axes).to(latents.device).float()


def velocity(model, batch: dict, pictures: list[torch.Tensor], level: torch.Tensor) -> torch.Tensor:
    """Of the first of `pictures`, which is the noisy one. The others are conditions."""
    config = getattr(model, "module", model).config
    tokens = model(
        hidden_states=torch.cat([as_tokens(one) for one in pictures], 1),
        img_ids=torch.cat([position_ids(one, number) for number, one in enumerate(pictures)]),
        encoder_hidden_states=batch["t5"],
        txt_ids=level.new_zeros(batch["t5"].shape[1], 3),
        pooled_projections=batch["clip"],
        timestep=level,
        guidance=torch.ones_like(level) if config.guidance_embeds else None,
    ).sample
    return as_latents(tokens, pictures[0])


def predict(model, batch: dict, noisy: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    return velocity(model, batch, [noisy, batch["source"], *references(batch)], level)


def shift_of(latents: torch.Tensor) -> float:
    """Flux's scheduler shifts more for larger pictures: by e^0.5 at 256 tokens, e^1.15 at 4,096."""
    tokens = math.prod(latents.shape[-2:]) / 4
    return math.exp(0.5 + 0.65 * (tokens - 256) / (4096 - 256))


def loss_of(model, batch: dict) -> torch.Tensor:
    return flow_loss(model, batch, predict, shift_of(batch["target"]))


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> FluxTransformer2DModel:
    model = FluxTransformer2DModel.from_pretrained(name, subfolder="transformer", dtype=dtype)
    return model.to(device)


if __name__ == "__main__":
    args = command_line(__doc__, None, ATTENTION).parse_args()
    device, dtype = join_ranks()
    loader = make_loader(args, Encoders(args.model, device, dtype), device)
    train(load_model(args.model, device, dtype), loader, loss_of, args)
