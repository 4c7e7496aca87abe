"""Runs the scripts in examples/ on gloo ranks, over loopback."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.paths import ROOT

EXAMPLES = ROOT / "examples"
_PATIENCE = 400  # seconds; only a hang takes this long
_LINE = re.compile(r"^rank (\d+) step (\d+) loss \S+ samples (.*)$", re.MULTILINE)
# A module that calls `run_ranks` has these in its own `PRELOAD`: see tests/conftest.py.
FOR_RANKS = [__name__, "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


def steps(output):
    """What the examples print, as {(step, rank): the keys of the valid rows}."""
    found = {}
    for rank, step, keys in _LINE.findall(output):
        found.setdefault((int(step), int(rank)), []).extend(keys.split())
    return dict(sorted(found.items()))


def keys_of(taken):
    return [key for keys in taken.values() for key in keys]


def after(taken, step):
    return {place: keys for place, keys in taken.items() if place[0] > step}


def _environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def run_command(script, *args, torchrun=None):
    """Run an example as a user does: with python, or under torchrun on that many ranks."""
    environment, command = _environment(), [sys.executable]
    if torchrun:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={torchrun}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={environment['MASTER_PORT']}"]
    command += [EXAMPLES / script, *map(str, args)]
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            process.wait(_PATIENCE)
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)
        log.seek(0)
        output = log.read()
    assert process.returncode == 0, output
    return output


def run_ranks(script, *args, ranks=2, kill_at=None, launcher="torchrun"):
    """Run an example in forked ranks that have a launcher's variables, which saves the imports.

    The last rank gets SIGKILL as its optimiser is about to take step number `kill_at`.
    """
    context, environment = multiprocessing.get_context("forkserver"), _environment()
    with tempfile.NamedTemporaryFile() as log:
        processes = []
        for rank in range(ranks):
            variables = {"LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            if launcher == "torchrun":  # Lightning's own launcher sets neither.
                variables |= {"RANK": rank, "LOCAL_WORLD_SIZE": ranks}
            variables = environment | {name: str(value) for name, value in variables.items()}
            argv = [str(EXAMPLES / script), *map(str, args)]
            job = argv, variables, log.name, kill_at if rank == ranks - 1 else None
            processes.append(context.Process(target=_rank, args=job))
            processes[-1].start()
        _supervise(processes)
        output = Path(log.name).read_text()
    codes = [process.exitcode for process in processes]
    if kill_at:
        assert "killing this rank" in output, output
        assert codes[-1] == -signal.SIGKILL, output
    else:
        assert codes == [0] * ranks, output
    return output


def _supervise(processes):
    """As torchrun does, end all ranks once one has failed."""
    try:
        while running := [p.sentinel for p in processes if p.exitcode is None]:
            if any(p.exitcode for p in processes) or not wait(running, _PATIENCE):
                break
    finally:
        for process in processes:
            if process.exitcode is None:
                _kill_tree(process.pid)
            process.join()


def _kill_tree(pid):
    try:
        root = psutil.Process(pid)
        members = [*root.children(recursive=True), root]
    except psutil.NoSuchProcess:
        return
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def _rank(argv, variables, log, kill_at):
    gc.freeze()  # A collection would copy every page of the imported modules.
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    with open(log, "a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)

    def count_step(optimizer, *_):
        # torch's checkpointing takes a step at rate 0 to make the optimiser's state.
        if optimizer.param_groups[0]["lr"] and next(count) == kill_at:
            print("killing this rank\n", end="", flush=True)
            _kill_tree(os.getpid())

    count = itertools.count(1)
    register_optimizer_step_pre_hook(count_step)
    sys.argv = argv
    sys.path.insert(0, str(EXAMPLES))
    runpy.run_path(argv[0], run_name="__main__")
