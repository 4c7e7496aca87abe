"""A real local Ray, which the tools start themselves."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from shard_tools import build
from tests.tools.making import snapshot, write_csv

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("ray") is None, reason="needs the ray extra"),
]

PROGRAM = """
import os, sys, psutil, ray, shard_tools
from shard_tools.workers.engine import Engine

table, out = sys.argv[1:]
home = os.environ["HOME"]
with Engine("ray") as engine:
    assert list(engine.map(os.getenv, ["HOME"])) == [home]
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    children = psutil.Process().children(recursive=True)
    hosts = {c.laddr.ip for child in children for c in child.net_connections("inet")}
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, hosts
    # These join the Ray that is running.
    assert shard_tools.build(table, out, shard_samples=100, engine="ray").written == 3
    assert shard_tools.index(out, force=True, engine="ray").scanned == 3
    assert shard_tools.verify(out, decode=True, engine="ray").faults == []
    try:
        list(engine.map(int, ["x"]))
    except ValueError as error:
        print(error)
assert not ray.is_initialized() and os.environ["HOME"] == home
"""


@pytest.mark.slow
def test_ray_stays_on_loopback_and_changes_no_byte(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    table = write_csv(tmp_path / "in", 300)
    build(table, tmp_path / "local", shard_samples=100)
    command = [sys.executable, "-c", PROGRAM, table, tmp_path / "ray"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout == "invalid literal for int() with base 10: 'x'\n"
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "local")
