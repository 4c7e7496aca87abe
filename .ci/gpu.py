"""Runs the GPU tests, the examples on NCCL and the benchmarks on all cores, and writes one report.

    make gpu [PYTHON=python3] [FLAGS="--report FILE --images TAR ... --clips TAR ..."]

A step that fails or hangs is reported, and the others still run. One that needs a package that is
absent is skipped. `--device cpu` rehearses the same commands on gloo. Without shards of your own,
the benchmarks run on drawn pictures.
"""

import argparse
import contextlib
import os
import platform
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import shard_tools
import wdsloader as wl
from shard_tools.demo.scenes import edits
from wdsloader.media.image.compiled import image_decoders
from wdsloader.media.resample.scaling import backend

ROOT = Path(__file__).resolve().parent.parent
_BENCH_SHARDS = ROOT.parent / "shared" / "bench"
_KEPT_LINES = 60
_DIFFUSION_NEEDS = ("diffusers", "transformers", "accelerate")


class Step(NamedTuple):
    name: str
    share: float  # of the whole time, after which it counts as hung
    arguments: list[object]  # python's
    needs: tuple[str, ...] = ()  # packages beyond wdsloader's own


class Outcome(NamedTuple):
    step: Step
    verdict: str
    seconds: float = 0
    output: str = ""


def examples(folder: Path, ranks: int) -> list[Step]:
    data = folder / "small"
    shard_tools.build(edits(24, 4, 0), data, shard_samples=7, workers=1)

    def training(name: str, *flags: object) -> list[object]:
        return [f"examples/{name}.py", data, folder / name, "--save-every", 3, *flags]

    return [
        on_ranks(ranks, ["examples/check_gradient.py", data]),
        on_ranks(ranks, ["examples/validate.py", data]),
        on_ranks(ranks, ["examples/train_packed.py", data]),
        on_ranks(ranks, training("train_ddp")),
        on_ranks(ranks, training("train_mesh", "--tensor-parallel", ranks)),
        on_ranks(ranks, training("train_stateful"), "torchdata"),
        on_ranks(ranks, training("train_accelerate"), "accelerate"),
        on_ranks(ranks, training("train_lightning", "--devices", ranks), "lightning"),
    ]


def diffusion_examples(folder: Path, ranks: int) -> list[Step]:
    """With tiny random models, which the first step makes, and a table for each."""
    making = ["-m", "tests.diffusion.jobs", folder]
    steps = [Step("tiny diffusion models", 0.2, making, _DIFFUSION_NEEDS)]
    for name in ("flux_kontext", "qwen_image_edit", "wan_edit", "flux_dpo", "flux_grpo"):
        places = [folder / name / part for part in ("model", "table.csv", "work")]
        script = [f"examples/diffusion/{name}.py", *places, "--size", 32, 64, "--steps", 4]
        steps.append(on_ranks(ranks, script, *_DIFFUSION_NEEDS))
    return steps


def on_ranks(ranks: int, script: list[object], *needs: str) -> Step:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr=127.0.0.1"]
    return Step(str(script[0]), 0.15, [*torchrun, "--master-port", free_port(), *script], needs)


def gpu_tests() -> Step:
    """Only their own files are collected, since others import packages that may be absent."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    marked = [file.relative_to(ROOT) for file in files if "mark.gpu" in file.read_text()]
    return Step("GPU tests", 0.25, ["-m", "pytest", "-q", "-m", "gpu", *marked], ("pytest",))


def benchmarks(folder: Path, device: str, images: list[Path], clips: list[Path]) -> list[Step]:
    images = images or draw(folder / "images", 16, (768, 1024), 1)
    clips = clips or draw(folder / "clips", 2, (360, 640), 33)
    steps = []
    for kind, tars, recipe in (("images", images, "varedit"), ("clips", clips, "univideo")):
        data = f"data=[{', '.join(repr(str(tar)) for tar in tars)}]"
        bench = ["-m", "shard_tools", "bench", "--config", recipe, "--seconds", 3, "--set", data]
        for place in dict.fromkeys(("cpu", device)):
            steps.append(Step(f"{kind} to {place}", 0.08, [*bench, "--set", f"device={place}"]))
    flags = ["--rounds", 3, "--seconds", 1, "--images", *images, "--clips", *clips]
    return [
        *steps,
        Step("beside a busy trainer", 0.25, ["benchmarks/training.py", "loop", *flags]),
        Step("against other loaders", 0.5, ["benchmarks/compare.py", *flags]),
    ]


def draw(folder: Path, count: int, size: tuple[int, int], frames: int) -> list[Path]:
    shard_tools.build(edits(count, 1, 0, [size], [frames]), folder, workers=1)
    return sorted(folder.glob("*.tar"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(step: Step, limit: float) -> Outcome:
    if absent := [name for name in step.needs if not find_spec(name)]:
        return Outcome(step, f"skipped without {', '.join(absent)}")
    if limit <= 0:
        return Outcome(step, "no time left")
    command, began = [sys.executable, *map(str, step.arguments)], time.monotonic()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        try:
            verdict = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
            # By descent, since torchrun's ranks leave its process group.
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        log.seek(0)
        return Outcome(step, verdict, time.monotonic() - began, log.read())


def run_all(steps: list[Step], seconds: float, report: Path, header: str) -> bool:
    """The report is written after every step, so that it outlasts a machine that is taken away."""
    deadline, outcomes = time.monotonic() + seconds, []
    for step in steps:
        outcomes.append(run(step, min(step.share * seconds, deadline - time.monotonic())))
        print(f"{step.name}: {outcomes[-1].verdict}, {outcomes[-1].seconds:.0f} s", flush=True)
        report.write_text(f"{header}\n\n{describe(outcomes)}\n")
    return all(outcome.verdict.startswith(("passed", "skipped")) for outcome in outcomes)


def describe(outcomes: list[Outcome]) -> str:
    lines = ["| Step | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {step.name} | {verdict} | {took:.0f} |" for step, verdict, took, _ in outcomes]
    for step, _, _, output in outcomes:
        command = shlex.join(["python", *map(str, step.arguments)])
        shown = [f"$ {command}", *output.splitlines()[-_KEPT_LINES:]]
        lines += ["", f"## {step.name}", "", *(f"    {line}" for line in shown)]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9, help="for all steps together")
    for kind in ("images", "clips"):
        tars = sorted(_BENCH_SHARDS.glob(f"{kind}-*.tar"))
        parser.add_argument(f"--{kind}", nargs="+", type=Path, default=tars, metavar="TAR")
    args, began = parser.parse_args(), time.monotonic()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        ranks, hardware = 2, "No GPU: a rehearsal on gloo, with the GPU tests skipped"
    elif gpus := torch.cuda.device_count():
        ranks = min(gpus, 2)  # NCCL takes only one rank on each GPU.
        hardware = f"{gpus} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        sys.exit("torch finds no CUDA device. To rehearse without one, add --device cpu")
    images, clips = ([tar.resolve() for tar in tars] for tars in (args.images, args.clips))
    decoders = ", ".join(f"{format} by {name}" for format, name in image_decoders().items())
    header = (
        f"# wdsloader {wl.__version__} on {args.device}\n\n"
        f"- {hardware}\n- {len(os.sched_getaffinity(0))} cores, {platform.machine()}\n"
        f"- Python {platform.python_version()}, torch {torch.__version__}\n"
        f"- Decoders: {decoders}; resizing by {backend()}\n"
        f"- Ranks in the examples: {ranks}\n"
        f"- Images are {'given' if images else 'drawn'}, and clips {'given' if clips else 'drawn'}"
    )
    with tempfile.TemporaryDirectory() as folder:
        steps = [
            gpu_tests(),
            *examples(Path(folder), ranks),
            *diffusion_examples(Path(folder), ranks),
            *benchmarks(Path(folder), args.device, images, clips),
        ]
        passed = run_all(steps, args.minutes * 60 - (time.monotonic() - began), args.report, header)
    print(f"The report is in {args.report}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
