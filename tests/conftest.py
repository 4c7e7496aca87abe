import contextlib
import gc
import multiprocessing
import signal
import socket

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

# From Python 3.14 on, workers come from a fork server, and each would import torch anew.
multiprocessing.set_forkserver_preload(["wdsloader.loader"])

# Slow tests that carry no marker themselves, by the start of their ids. New tests use the marker.
SLOW = (
    "tests/compat/test_passes.py::test_new_workers_agree",
    "tests/compat/test_stages.py::test_draws_are_seeded",
    "tests/compat/test_stages.py::test_in_a_resampled_pipeline",
    "tests/compat/test_varedit.py::test_as_the_trainer_calls_it",
    "tests/compat/test_varedit.py::test_two_ranks_divide",
    "tests/loader/test_bad_data.py::test_max_errors_counts",
    "tests/loader/test_budgets.py::test_the_ranks_mean_gradient",
    "tests/loader/test_golden_pixels.py::test_real_",
    "tests/media/test_cases.py",
    "tests/media/test_image.py::test_bench_",
    "tests/media/test_video.py::test_any_choice_of_frames",
    "tests/storage/test_cache.py::test_ranks_share_the_bound",
    "tests/storage/test_http.py::test_a_slow_server",
    "tests/storage/test_http.py::test_an_outage_raises",
    "tests/storage/test_http.py::test_fork_in_mid_flight",
    "tests/storage/test_http.py::test_thousands_of_files",
    "tests/test_manual.py::test_python_examples",
    "tests/test_manual.py::test_the_commands",
    "tests/test_packaging.py::test_every_import",
    "tests/tools/test_bench.py::test_prefetched_work",
    "tests/tools/test_bench.py::test_under_torchrun",
    "tests/tools/test_cli.py::test_help_and_the_shard_tools",
    "tests/tools/test_demo.py",
    "tests/tools/test_loading_setup.py::test_indexes_elsewhere",
    "tests/tools/test_plan.py::test_a_step_holds",
    "tests/tools/test_ray_engine.py",
    "tests/tools/test_verification.py::test_damage_is_named",
)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW) or "s3_server" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("WDSLOADER_CACHE", str(folder))
    return folder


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
def no_earlier_threads():
    """Other tests leave open loaders to the garbage collector."""
    gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
