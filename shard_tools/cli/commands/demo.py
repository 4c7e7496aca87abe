import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, printable, track
from wdsloader.basics.checks import check_int

_SETS = {"demo-train": (120, 4), "demo-test": (12, 2)}  # samples, and every how many is a clip
_BAR_WIDTH = 40


def command(
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FOLDER", help="For the shards and the picture.")
    ] = Path("wdsloader-demo"),
    steps: Annotated[int, typer.Option(metavar="N", help="Optimiser steps.")] = 160,
    as_json: flags.JsonFlag = False,
) -> None:
    """Draw a small data set, write shards, and train a tiny editing model on two ranks.

    Needs no download and no GPU. Saves a picture of a batch with its masks.

    \b
    Example:
      wdsloader demo
    """
    check_int("--steps", steps)
    from shard_tools.build.builder import build
    from shard_tools.demo.ranks import RANKS, RankProcesses
    from shard_tools.demo.scenes import edits

    def tell(*lines: str) -> None:
        if as_json:
            return
        for line in lines:
            print(printable(line), flush=True)

    result: dict[str, Any] = {"ranks": RANKS, "steps": steps, "losses": []}
    out.mkdir(parents=True, exist_ok=True)
    with RankProcesses(out, steps) as ranks:
        for seed, (name, (count, clip_every)) in enumerate(_SETS.items()):
            if (out / name).exists():  # from an earlier run, whose clips may differ by a bit
                shutil.rmtree(out / name)
            samples = track(edits(count, clip_every, seed), "Drawing", count)
            built = build(
                samples, out / name, name=name, shard_samples=20, shuffle=False, workers=1
            )
            shards = counted(built.shards, "shard")
            tell(f"{out / name}: {built.samples} image and clip edits in {shards}")
        for report in ranks.reports():
            if "loss" in report:
                result["losses"].append(report)
            else:
                result |= report
            _describe(report, result, tell)
    if as_json:
        print_json(result)


def _describe(report: dict[str, Any], result: dict[str, Any], tell: Callable[..., None]) -> None:
    if "backend" in report:
        where = "GPU" if report["device"] == "cuda" else "CPU"
        tell("", f"Training with DDP on {result['ranks']} ranks ({report['backend']}, {where})")
    elif "loss" in report:
        bar = "#" * round(_BAR_WIDTH * min(1, report["loss"] / result["losses"][0]["loss"]))
        tell(f"  step {report['step']:>4}  loss {report['loss']:.4f}  {bar}".rstrip())
    elif "samples" in report:
        tell(
            f"Trained on {report['samples']:,} samples at {report['samples_per_second']:,.0f} "
            f"samples/s. Rank 0 waited for data {report['waited']:.0%} of the time."
        )
    else:
        error = report["test_error"]
        shards = Path(report["picture"]).parent / "demo-train"
        tell(
            "",
            "Mean squared error on unseen samples",
            f"  with the right prompt  {error['right_prompt']:.4f}",
            f"  with a wrong prompt    {error['wrong_prompt']:.4f}",
            f"  with no edit at all    {error['unedited']:.4f}",
            "",
            f"A batch with its masks: {report['picture']}",
            f"Try next: wdsloader preview {shlex.quote(str(shards))} -o preview.html",
        )
