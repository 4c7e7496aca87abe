import collections
import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest

with contextlib.suppress(ImportError):  # `make gpu` runs with the packages that a machine has.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

# A background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Idle threads of OpenMP and OpenBLAS would spin, on cores that other tests' processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_ignore_collect(collection_path, config):
    """`make quick` doesn't import a file that is slow as a whole, nor the trainers that it uses."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text() or None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Of a `mostly_slow` test, every fifth case is quick. Five is out of step with most grids."""
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            if seen[item.function] % 5:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays to the end, so the garbage collector need never look through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish(session):
    """One fork server serves all tests, so it imports what any of their modules has in `PRELOAD`.

    From Python 3.14 on, DataLoader workers come from it too, and each would import torch anew.
    """
    wanted = {name for item in session.items for name in getattr(item.module, "PRELOAD", ())}
    multiprocessing.set_forkserver_preload(["wdsloader.loader", *sorted(wanted)])


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show whether a file was synced."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def private_cache(caches, monkeypatch):
    folder = tempfile.mkdtemp(dir=caches)  # `mktemp` would list all the earlier ones.
    monkeypatch.setenv("WDSLOADER_CACHE", folder)
    return Path(folder)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A library's default endpoint must never stand in for a test's own server."""
    local = {None, "localhost", "127.0.0.1", "::1", socket.gethostname()}
    resolve, refused = socket.getaddrinfo, []

    def resolve_local(host, *arguments, **options):
        if host not in local:
            refused.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "tests stay on loopback")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_local)
    yield
    assert not refused


@pytest.fixture
def v2():
    """Importing it takes seconds, which only the process that uses it should spend."""
    return importlib.import_module("torchvision.transforms.v2")


@pytest.fixture
def no_earlier_threads():
    """Other tests leave open loaders to the garbage collector."""
    gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
