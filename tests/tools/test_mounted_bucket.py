"""Tools on two s3fs-fuse mounts of one bucket, as on two machines. conda-forge has the program."""

import os
import shutil
import subprocess
import time

import pytest

import wdsloader as wl
from shard_tools import annotate, build, remove, verify, versions
from tests.servers import bucket, s3_server  # noqa: F401
from tests.tools.making import write_csv
from wdsloader.storage import Storage

ALONE = {"storage_options": {"one_writer": True}}


@pytest.fixture
def mounts(s3_server, bucket, tmp_path):  # noqa: F811
    if not (program := shutil.which("s3fs")):
        pytest.skip("needs s3fs-fuse")
    keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
    folders, daemons = [tmp_path / "here", tmp_path / "there"], []
    try:
        for folder in folders:
            folder.mkdir()
            options = f"url={s3_server.endpoint},use_path_request_style"
            command = [program, bucket.removeprefix("s3://"), folder, "-f", "-o", options]
            daemons.append(subprocess.Popen(command, env=os.environ | keys))
            while not folder.is_mount():
                if daemons[-1].poll() is not None:
                    pytest.skip("this machine can't mount with FUSE")
                time.sleep(0.05)
        yield [folder / "set" for folder in folders]
    finally:
        for daemon in daemons:
            daemon.terminate()  # It unmounts.
            daemon.wait(30)


def left(data, **options):
    return sorted(int(one["key"]) for one in wl.read(data, on_error="raise", **options))


@pytest.mark.slow
def test_a_takedown_on_one_mount_holds_on_the_other(mounts, s3_server, bucket, tmp_path):  # noqa: F811
    here, there = mounts
    build(write_csv(tmp_path / "in", 6), here, shard_samples=3, workers=1)
    assert left(there) == [0, 1, 2, 3, 4, 5]  # This mount now remembers sizes and absent files.
    with pytest.raises(wl.DataError, match="one_writer"):
        remove(here, ["1"])
    remove(here, ["1"], **ALONE)
    assert left(there) == [0, 2, 3, 4, 5]
    annotate(there, [{"key": 0, "score": 9}], **ALONE)
    build(write_csv(tmp_path / "in", 7), here, append=True, workers=1, **ALONE)
    remove(there, ["4"], purge=True, **ALONE)
    assert left(here) == left(there) == [0, 2, 3, 5, 6]
    versions(here, clean=True, keep=1, **ALONE)
    assert left(f"{bucket}/set", storage_options=s3_server.options) == [0, 2, 3, 5, 6]
    assert verify(here, workers=1).faults == verify(there, workers=1).faults == []
    with Storage(s3_server.options) as storage:
        stored = storage.read_files(storage.list_tree(f"{bucket}/set"), 2**20)
    assert {n for n in range(7) for data in stored if data and b"edit %d" % n in data} == {
        0,
        2,
        3,
        5,
        6,
    }
