"""Tasks on a Ray cluster: the caller's, the one at `RAY_ADDRESS`, or a private one on loopback."""

import logging
import os
import site
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

_OBJECT_STORE_BYTES = 256 * 2**20  # tasks exchange only metadata


class RayPool:
    """Gives futures as a process pool does, so that `Engine` treats both alike."""

    def __init__(self, local_cores: int) -> None:
        try:
            import ray
        except ImportError:
            raise ImportError("--engine ray needs Ray: pip install 'wdsloader[ray]'") from None
        self._ray: Any = ray
        self._local_cores = local_cores
        self._exits = ExitStack()
        self._home: str | None = None

    def __enter__(self) -> Self:
        ray = self._ray
        with ExitStack() as exits:
            if not ray.is_initialized():
                if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
                    self._start_private(exits)
                else:
                    ray.init(logging_level=logging.ERROR)
                exits.callback(ray.shutdown)
            self.cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
            self._call = ray.remote(_call)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.close()

    def _start_private(self, exits: ExitStack) -> None:
        """Left to itself, Ray listens on every interface and contacts outside addresses."""
        from ray._private import ray_constants

        # Without this file it asks the clouds' metadata servers where it runs, even with usage
        # statistics and the dashboard off.
        home = exits.enter_context(tempfile.TemporaryDirectory())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        self._home = os.path.expanduser("~")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Off, it takes the loopback address instead of looking for a route to a public one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        exits.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        with patch.dict(os.environ, settings):
            self._ray.init(
                address="local",
                num_cpus=self._local_cores,
                num_gpus=0,
                resources={"TPU": 0},  # describing a TPU asks a metadata server too
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )

    def submit(self, function: Callable[[Any], Any], task: Any) -> Future[Any]:
        reference = self._call.remote(function, task, self._home)
        future: Future[Any] = Future()

        def settle(done: Future[Any], keep: Any = reference) -> None:
            if lost := done.exception():
                future.set_exception(ChildProcessError(f"a Ray task failed: {lost}"))
                return
            result, error = done.result()
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)

        reference.future().add_done_callback(settle)
        return future


def _call(function: Callable[[Any], Any], task: Any, home: str | None) -> tuple[Any, Any]:
    """An expected error comes back as a value: Ray would put a traceback into its message."""
    if home:
        os.environ["HOME"] = home
    try:
        return function(task), None
    except (ValueError, OSError) as error:
        return None, error
