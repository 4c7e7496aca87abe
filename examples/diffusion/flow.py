"""What the diffusion examples share: a command line, flow matching and a loop that resumes."""

import argparse
import gc
import math
import os
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wdsloader as wl
from shard_tools import build
from wdsloader.config import read_config

# From the model, a batch, its noisy latents and their noise levels (B,), to the model's velocity.
Predict = Callable[[nn.Module, dict, torch.Tensor, torch.Tensor], torch.Tensor]


def command_line(
    description: str, size: tuple[int, int] | None, trained: str
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a model's name on the Hugging Face Hub, or its folder")
    parser.add_argument("table", help="a table or a folder, as `wdsloader build` takes them")
    parser.add_argument("work", type=Path, help="a folder for shards, latents and checkpoints")
    parser.add_argument(
        "--size", type=int, nargs=2, default=size, metavar=("H", "W"), help="the area to scale to"
    )
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--train", default=trained, metavar="REGEX", help="which weights to train")
    return parser


def join_ranks() -> tuple[torch.device, torch.dtype]:
    """Start the process group. Returns this rank's device, and the dtype to compute in."""
    patience = timedelta(hours=12)  # Ranks wait for each other while the data is prepared.
    if not torch.cuda.is_available():
        dist.init_process_group("gloo", timeout=patience)
        return torch.device("cpu"), torch.float32
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=patience, device_id=device)
    return device, torch.bfloat16


def built_shards(args: argparse.Namespace) -> Path:
    """Run again, it takes up what has changed in the input, and otherwise writes nothing."""
    if dist.get_rank() == 0:
        build(args.table, args.work / "shards", overwrite=True)
    dist.barrier()
    return args.work / "shards"


def ready_recipe(name: str, args: argparse.Namespace) -> dict:
    """The pixels that the model gets at inference, unless --size asks for others."""
    recipe = read_config(name)
    if args.size:
        recipe["resize"] = wl.Area(*args.size)
    return recipe


def references(batch: dict) -> list[torch.Tensor]:
    """(B, C, 1, H, W) for each reference. All rows have the shapes of the first."""
    shapes = [ref.shape[-2:] for row in wl.rows(batch)[:1] for ref in row["refs"]]
    return [batch["refs"][:, n, ..., :height, :width] for n, (height, width) in enumerate(shapes)]


def as_tokens(latents: torch.Tensor) -> torch.Tensor:
    """From (B, C, 1, H, W) to (B, tokens, 4 C), with a token for each 2 x 2 cells."""
    return torch.pixel_unshuffle(latents[:, :, 0], 2).flatten(2).transpose(1, 2)


def as_latents(tokens: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The first tokens, as latents of the size of `like`."""
    grid = like.shape[-2] // 2, like.shape[-1] // 2
    own = tokens[:, : math.prod(grid)].transpose(1, 2).unflatten(2, grid)
    return torch.pixel_shuffle(own, 2)[:, :, None]


def noise_levels(latents: torch.Tensor, shift: float) -> torch.Tensor:
    """`shift` moves them towards pure noise, as the model's scheduler does."""
    level = torch.randn(len(latents), device=latents.device).sigmoid()
    return shift * level / (1 + (shift - 1) * level)


def flow_error(
    model: nn.Module,
    batch: dict,
    predict: Predict,
    clean: torch.Tensor,
    noise: torch.Tensor,
    level: torch.Tensor,
) -> torch.Tensor:
    """The squared error of the velocity, as (B, 1, F, H, W)."""
    noisy = torch.lerp(clean, noise, level.view(-1, 1, 1, 1, 1))
    with torch.autocast("cuda", torch.bfloat16, enabled=clean.is_cuda):
        velocity = predict(model, batch, noisy, level)
    return (velocity.float() - (noise - clean)).square().mean(1, keepdim=True)


def flow_loss(model: nn.Module, batch: dict, predict: Predict, shift: float) -> torch.Tensor:
    clean = batch["target"].float()
    noise, level = torch.randn_like(clean), noise_levels(clean, shift)
    error = flow_error(model, batch, predict, clean, noise, level)
    # The loader reads latents, so its mask and its weight count latent cells.
    return (error * batch["mask"]).sum() * batch["loss_weight"]


def train(
    model: nn.Module,
    loader: wl.Loader,
    loss_of: Callable[[nn.Module, dict], torch.Tensor],
    args: argparse.Namespace,
) -> None:
    """Go on from the last checkpoint, if there is one."""
    gc.collect()  # Frees the encoders' memory.
    rank, checkpoint, step = dist.get_rank(), args.work / "checkpoint.pt", 0
    model.requires_grad_(False).enable_gradient_checkpointing()
    chosen = [weight for name, weight in model.named_parameters() if re.search(args.train, name)]
    trained = nn.ParameterList(chosen).float().requires_grad_()
    optimizer = torch.optim.AdamW(trained.parameters(), lr=args.lr)
    parts = {"trained": trained, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved.pop(name))
        step = saved["step"]
    wrapped = DistributedDataParallel(model.train())
    wl.check_ranks(loader)
    while step < args.steps:
        for batch in loader:
            step += 1
            torch.manual_seed(step * dist.get_world_size() + rank)  # the same noise after a resume
            loss = loss_of(wrapped, batch)
            loss.backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            keys = " ".join(k for k, ok in zip(batch["key"], batch["valid"], strict=True) if ok)
            line = f"rank {rank} step {step} loss {loss.item():.6f} samples {keys}\n"
            print(line, end="", flush=True)  # in one write, so that ranks' lines don't mix
            if rank == 0 and (step % args.save_every == 0 or step == args.steps):
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"step": step}, partial := checkpoint.with_suffix(".part"))
                partial.replace(checkpoint)
            if step == args.steps:
                break
    if rank == 0:
        model.save_pretrained(args.work / "transformer")
    loader.close()
    dist.destroy_process_group()
