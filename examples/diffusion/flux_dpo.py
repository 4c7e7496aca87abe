"""Teaches Flux Kontext a preference with DPO, from a better and a worse edit of each source.

    torchrun --nproc-per-node 8 examples/diffusion/flux_dpo.py \\
        black-forest-labs/FLUX.1-Kontext-dev preferences.csv work

The table has the columns src, chosen, rejected and prompt. Stop it at any time, and run it again
to go on.
"""

from functools import partial

import torch
import torch.distributed as dist
from flow import (
    built_shards,
    command_line,
    flow_error,
    join_ranks,
    noise_levels,
    ready_recipe,
    train,
)
from flux_kontext import ATTENTION, Encoders, load_model, shift_of, velocity
from torch.nn import functional

import wdsloader as wl
from shard_tools import precompute

PICTURES = {"source": "src", "target": "chosen", "rejected": "rejected"}


def make_loader(args, encoders: Encoders, device: torch.device) -> wl.Loader:
    def encode(batch: dict) -> dict:
        latents = {member: encoders.latents(batch[name]) for name, member in PICTURES.items()}
        return latents | encoders.prompts(batch["prompt"])

    # The three pictures of a sample share one size and one crop.
    recipe, latents = ready_recipe("flux_kontext", args), args.work / "latents"
    recipe["fields"] = PICTURES | {"prompt": "txt"}
    precompute(built_shards(args), latents, encode, encoder=args.model, **recipe)
    dist.barrier()  # The rank that ends last has now written the manifest.
    fields = PICTURES | {"t5": "t5", "clip": "clip"}
    options = {"batch_size": args.batch_size, "leftovers": "short", "device": device}
    return wl.Loader(latents, fields=fields, loss_unit="sample", **options)


def predict(model, batch: dict, noisy: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    return velocity(model, batch, [noisy, batch["source"]], level)


def loss_of(model, batch: dict, reference: torch.nn.Module, beta: float) -> torch.Tensor:
    """Both edits get the same noise, and go through the model together."""
    chosen, rejected = batch["target"].float(), batch["rejected"].float()
    noise, level = torch.randn_like(chosen), noise_levels(chosen, shift_of(chosen))
    twice = {name: torch.cat([batch[name]] * 2) for name in ("source", "t5", "clip")}
    inputs = torch.cat([chosen, rejected]), torch.cat([noise] * 2), torch.cat([level] * 2)

    def margin(one: torch.nn.Module) -> torch.Tensor:
        """How much better it predicts the chosen edit."""
        of_chosen, of_rejected = (
            flow_error(one, twice, predict, *inputs).flatten(1).mean(1).chunk(2)
        )
        return of_rejected - of_chosen

    with torch.no_grad():
        at_the_start = margin(reference)
    losses = -functional.logsigmoid(beta * (margin(model) - at_the_start))
    return (losses * batch["valid"]).sum() * batch["loss_weight"]


if __name__ == "__main__":
    parser = command_line(__doc__, None, ATTENTION)
    parser.add_argument("--beta", type=float, default=100, help="how near the model stays")
    args = parser.parse_args()
    device, dtype = join_ranks()
    loader = make_loader(args, Encoders(args.model, device, dtype), device)
    model, reference = (load_model(args.model, device, dtype) for _ in range(2))
    train(model, loader, partial(loss_of, reference=reference, beta=args.beta), args)
