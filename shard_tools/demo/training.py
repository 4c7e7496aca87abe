"""What each rank of the demo runs: an ordinary DDP training loop."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import wdsloader as wl
from shard_tools.demo.model import Editor
from shard_tools.inspect.preview import sheet
from shard_tools.inspect.preview.cards import Viewer

Report = Callable[[dict[str, Any]], None]

_REPORTS = 10
_LEARNING_RATE = 0.02


def run_rank(rank: int, ranks: int, meeting: str, folder: Path, steps: int, report: Report) -> None:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
    # NCCL refuses two ranks on one GPU, which gloo lets them share.
    backend = "nccl" if gpus >= ranks and dist.is_nccl_available() else "gloo"
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=ranks)
    report({"backend": backend, "device": device.type})
    model = Editor().to(device)
    report(_train(model, folder / "demo-train", device, steps, report))
    # The group ends with the process. Destroying it right after a collective can hang torch 2.4.
    if rank == 0:
        report(_evaluate(model.cpu(), folder))


def _train(
    model: Editor, data: Path, device: torch.device, steps: int, report: Report
) -> dict[str, Any]:
    parallel = DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    loader = wl.Loader(
        data,
        resize=wl.Area(28, 28, unit=4),
        frames=wl.Frames(5, pick="random_start"),
        batch_size=8,
        flip=0.5,
        resampled=True,
        batches_per_epoch=steps,
        device=device,
    )
    every = -(-steps // _REPORTS)
    losses = []
    began = time.perf_counter()
    with loader:
        for step, batch in enumerate(loader, 1):
            error = (parallel(batch["source"], batch["prompt"]) - batch["target"]).square()
            loss = (error.mean(1, keepdim=True) * batch["mask"]).sum() * batch["loss_weight"]
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
            schedule.step()
            losses.append(loss.detach())
            if step % every == 0 or step == steps:
                mean = _sum_over_ranks(torch.stack(losses).mean()) / dist.get_world_size()
                report({"step": step, "loss": mean})
                losses.clear()
    seconds, stats = time.perf_counter() - began, loader.stats()
    samples = round(_sum_over_ranks(torch.tensor(stats["samples"], device=device)))
    return {
        "samples": samples,
        "samples_per_second": samples / seconds,
        "waited": stats["wait_seconds"] / seconds,
    }


def _sum_over_ranks(value: torch.Tensor) -> float:
    dist.all_reduce(value)
    return float(value)


@torch.no_grad()
def _evaluate(model: Editor, folder: Path) -> dict[str, Any]:
    """Score unseen samples, in batches of unlike shapes so that the picture shows padding."""
    loader = wl.Loader(
        folder / "demo-test",
        resize=wl.Area(96, 96, unit=8),
        frames=wl.Frames(5),
        batch_size=6,
        bucket=False,
        shuffle=False,
    )
    errors = dict.fromkeys(("right_prompt", "wrong_prompt", "unedited"), 0.0)
    pixels = 0
    with loader:
        batches: list[Any] = list(loader)
    prompts = sorted({prompt for batch in batches for prompt in batch["prompt"]})
    wrong = dict(zip(prompts, prompts[1:] + prompts[:1], strict=True))
    for batch in batches:
        source, mask = batch["source"], batch["mask"]
        batch["model output"] = model(source, batch["prompt"]) * mask
        misled = model(source, [wrong[prompt] for prompt in batch["prompt"]])
        for name, output in zip(errors, (batch["model output"], misled, source), strict=True):
            errors[name] += float(((output - batch["target"]).square().mean(1, True) * mask).sum())
        pixels += int(mask.sum())

    viewer = Viewer.of(loader, side=160, frames=sheet.FRAMES)
    formats = {**viewer.formats, "model output": viewer.formats["target"]}
    section = dataclasses.replace(viewer, formats=formats).section("A batch", batches[0])
    picture = folder / "batch.png"
    title = "Unseen images and clips in one batch, with bucket=False so that it needs padding."
    sheet.contact_sheet(title, [section]).save(picture)
    return {"test_error": {name: e / pixels for name, e in errors.items()}, "picture": str(picture)}
