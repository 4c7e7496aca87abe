"""However a loop ends, nothing is left running."""

import os
import signal
import subprocess
import sys
import threading
import weakref

import psutil
import pytest

import wdsloader as wl
from wdsloader.runtime.feed import Feed, Resources
from wdsloader.runtime.report import Reporter

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch, wdsloader as wl
loader = wl.Loader(sys.argv[1], resize=wl.Cover(128, 128), batch_size=4, resampled=True)
stream = iter(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=int(sys.argv[2])))
next(stream)
print("running", flush=True)
if sys.argv[3] != "exit":
    for batch in stream:
        pass
"""


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("wdsloader")]


@pytest.mark.usefixtures("no_earlier_threads")
def test_no_thread_outlives_a_loop(mixed):
    loader = wl.Loader(mixed[0], batch_size=1, threads=4)
    for _ in loader:
        assert our_threads()
    assert not our_threads()
    for _ in loader:
        break
    assert not our_threads()
    with pytest.raises(KeyError):
        for batch in loader:
            batch["nothing"]
    assert not our_threads()
    with loader:
        stream = iter(loader)
        next(stream)
    assert not our_threads()
    assert len(list(stream)) == len(loader) - 3


@pytest.mark.usefixtures("no_earlier_threads")
def test_a_take_that_comes_after_closing_starts_no_thread():
    feed = Feed([], Resources(2, 2**20), Reporter(), lambda: None)
    feed.close()
    with pytest.raises(RuntimeError, match="was closed"):
        feed.take(0)
    assert not our_threads()


def test_a_dropped_loader_is_freed_at_once(images):
    loader = wl.Loader(images[0], batch_size=1)
    list(loader)
    alive = weakref.ref(loader)
    del loader
    assert alive() is None


@pytest.mark.parametrize(
    ("workers", "ending"), [(0, "exit"), (0, "SIGINT"), (2, "SIGINT"), (2, "SIGKILL")]
)
def test_a_process_leaves_nothing_behind(mixed, workers, ending):
    command = [sys.executable, "-c", SCRIPT, mixed[0], str(workers), ending]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "running\n"
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        pids = [member.pid for member in family]
        if ending != "exit":
            os.killpg(process.pid, getattr(signal, ending))
        try:
            errors = process.communicate(timeout=120)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == (0 if ending == "exit" else -getattr(signal, ending)), errors
    assert ending != "exit" or not errors
    alive = psutil.wait_procs(family[1:], timeout=10)[1]
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in alive)
    assert not [name for name in os.listdir("/dev/shm") for pid in pids if f"_{pid}_" in name]


def test_an_iteration_that_is_open_at_exit_prints_nothing(images):
    script = (
        "import sys, torch, wdsloader as wl\n"
        "torch.kept = iter(wl.Loader(sys.argv[1], batch_size=2))\n"
        "next(torch.kept)"
    )
    done = subprocess.run([sys.executable, "-c", script, images[0]], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
