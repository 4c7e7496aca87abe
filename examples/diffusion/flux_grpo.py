"""Trains Flux on a reward with GRPO, from prompts alone. Each prompt is sampled K times in a step.

    torchrun --nproc-per-node 8 examples/diffusion/flux_grpo.py \\
        black-forest-labs/FLUX.1-dev prompts.csv work --copies 8

The ranks form a mesh of prompts by copies. Those in one row of it get the same batch from the
loader, and divide its copies among them. Stop it at any time, and run it again to go on.
"""

import io
import math
import zlib
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from flow import built_shards, command_line, join_ranks, train
from flux_kontext import ATTENTION, Encoders, load_model, velocity
from PIL import Image
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import wdsloader as wl
from shard_tools import precompute

LEVELS = torch.linspace(0.98, 0, 9).tolist()  # of noise, from step to step
EXPLORATION = 0.7


class Copy(NamedTuple):
    row: int
    group: str  # the prompt's key, which all its copies share
    seed: int


def make_loader(args, encoders: Encoders, mesh: DeviceMesh, device: torch.device) -> wl.Loader:
    def encode(batch: dict) -> dict:
        return encoders.prompts(batch["prompt"])

    text = args.work / "text"
    precompute(built_shards(args), text, encode, fields={"prompt": "txt"}, encoder=args.model)
    dist.barrier()  # The rank that ends last has now written the manifest.
    options = {"batch_size": args.batch_size, "loss_unit": "sample", "device": device}
    return wl.Loader(text, fields={"t5": "t5", "clip": "clip"}, group=mesh["prompts"], **options)


def own_copies(batch: dict, count: int, sharing: DeviceMesh) -> list[Copy]:
    """This rank's share. The state is another in each step, and the same after a resume."""
    return [
        Copy(row, key, zlib.crc32(f"{batch['state']} {key} {number}".encode()))
        for row, key in enumerate(batch["key"])
        for number in range(sharing.get_local_rank(), count, sharing.size())
    ]


def next_step(model, text: dict, latents: torch.Tensor, step: int) -> tuple[torch.Tensor, float]:
    """The mean and the deviation of the next latents. The noise makes sampling a policy."""
    level, fall = LEVELS[step], LEVELS[step] - LEVELS[step + 1]
    with torch.autocast("cuda", torch.bfloat16, enabled=latents.is_cuda):
        found = velocity(model, text, [latents], latents.new_full([len(latents)], level)).float()
    variance = EXPLORATION**2 * level / (1 - level)
    drift = found + variance / (2 * level) * (latents + (1 - level) * found)
    return latents - drift * fall, math.sqrt(variance * fall)


@torch.no_grad()
def sample(model, text: dict, copies: list[Copy], shape: tuple[int, ...]) -> list[torch.Tensor]:
    """The latents at each of `LEVELS`."""
    generators = [torch.Generator().manual_seed(copy.seed) for copy in copies]

    def noise() -> torch.Tensor:
        return torch.stack([torch.randn(shape, generator=one) for one in generators]).to(
            text["t5"].device
        )

    path = [noise()]
    for step in range(len(LEVELS) - 1):
        mean, deviation = next_step(model, text, path[-1], step)
        path.append(mean + deviation * noise())
    return path


@torch.no_grad()
def rewards_of(vae, latents: torch.Tensor) -> torch.Tensor:
    """Smaller JPEG files are better. Put your own reward model here."""
    scaled = latents[:, :, 0] / vae.config.scaling_factor + vae.config.shift_factor
    pixels = vae.decode(scaled.to(vae.dtype)).sample.clamp(-1, 1)
    sizes = []
    for picture in (pixels * 127.5 + 127.5).byte().permute(0, 2, 3, 1).cpu().numpy():
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=95)
        sizes.append(file.tell())
    return -latents.new_tensor(sizes)


def advantages_of(rewards: torch.Tensor, sharing: DeviceMesh) -> torch.Tensor:
    """`rewards` is (prompts, own copies). Each is compared with all copies of its prompt."""
    parts = [torch.empty_like(rewards) for _ in range(sharing.size())]
    dist.all_gather(parts, rewards, group=sharing.get_group())
    deviation, mean = torch.std_mean(torch.cat(parts, 1), dim=1, keepdim=True)
    return (rewards - mean) / (deviation + 1e-4)


def loss_of(model, batch: dict, args, vae, sharing: DeviceMesh) -> torch.Tensor:
    copies = own_copies(batch, args.copies, sharing)
    for copy in copies:
        print(f"copy of {copy.group} with seed {copy.seed}\n", end="", flush=True)
    text = {name: batch[name][[copy.row for copy in copies]] for name in ("t5", "clip")}
    shape = vae.config.latent_channels, 1, args.size[0] // 8, args.size[1] // 8
    path = sample(model.module, text, copies, shape)
    rewards = rewards_of(vae, path[-1]).view(len(batch["key"]), -1)
    step = int(torch.randint(len(LEVELS) - 1, ()))
    mean, deviation = next_step(model, text, path[step], step)
    log_odds = -((path[step + 1] - mean) / deviation).square().flatten(1).mean(1) / 2
    losses = -(advantages_of(rewards, sharing) * log_odds.view_as(rewards)).mean(1)
    return (losses * batch["valid"]).sum() * batch["loss_weight"]


if __name__ == "__main__":
    parser = command_line(__doc__, (512, 512), ATTENTION)
    parser.add_argument("--copies", type=int, default=4, metavar="K", help="of each prompt")
    args = parser.parse_args()
    device, dtype = join_ranks()
    sharing = math.gcd(args.copies, dist.get_world_size())
    shape = dist.get_world_size() // sharing, sharing
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("prompts", "copies"))
    encoders = Encoders(args.model, device, dtype)
    loader, vae = make_loader(args, encoders, mesh, device), encoders.pipe.vae
    del encoders
    loss = partial(loss_of, args=args, vae=vae, sharing=mesh["copies"])
    train(load_model(args.model, device, dtype), loader, loss, args)
