"""A sample that was taken down stays out: of running jobs, through outages, and of copied tars."""

import functools
import gzip
import http.server
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import triple, valid_keys, write_set, write_tar
from tests.tools.making import pairs
from wdsloader.dataset import watch
from wdsloader.dataset.open import Dataset
from wdsloader.storage import Storage


@pytest.fixture(params=["built", "indexed"])
def folder(request, tmp_path):
    """Six samples in two tars, with and without checksums."""
    if request.param == "built":
        rows = [row | {"key": f"{n:04d}"} for n, row in enumerate(pairs(6))]
        shard_tools.build(rows, tmp_path / "set", shard_samples=3, shuffle=False, workers=1)
    else:
        write_set(tmp_path / "set", (3, 3))
        shard_tools.index(tmp_path / "set", workers=1)
    return tmp_path / "set"


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def left(data):
    return sorted(int(sample["key"]) for sample in wl.read(data, fields={"prompt": "txt"}))


def test_a_running_job_loses_a_sample_from_its_next_epoch(folder):
    with wl.Loader(folder, batch_size=2, threads=1) as loader:
        assert len(valid_keys(loader)) == 6
        shard_tools.remove(folder, ["0003"])
        assert sorted(map(int, valid_keys(loader))) == [0, 1, 2, 4, 5]


def test_a_batch_that_was_read_ahead_loses_it_within_a_minute(folder, clock):
    with wl.Loader(folder, batch_size=1, threads=1, shuffle=False, bucket=False) as loader:
        batches = iter(loader)
        seen = valid_keys([next(batches)])
        last = max({f"{n:04d}" for n in range(6)} - set(seen))
        shard_tools.remove(folder, [last])
        clock.seconds += 59
        rest = list(batches)
    assert len(rest) == 5 and len(valid_keys(rest)) == 4 and last not in valid_keys(rest)


def test_a_takedown_holds_for_a_job_on_an_old_version(folder):
    shard_tools.remove(folder, ["0003"])
    first = wl.Shards(folder, version=1)
    assert "0003" not in valid_keys(wl.Loader(first, batch_size=2, threads=1))
    assert left(first) == [0, 1, 2, 4, 5]


@pytest.fixture
def server(folder):
    """Serves the set. `versions`, if set, is the status for the files of its versions."""
    state = SimpleNamespace(versions=None, missing=404)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_head(self):
            if state.versions and "versions/" in self.path:
                return self.send_error(state.versions)
            return super().send_head()

        def send_error(self, code, *rest):
            super().send_error(state.missing if code == 404 else code)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        yield state
        running.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["indexed"], indirect=True)
def test_an_outage_is_not_taken_for_no_later_version(folder, server, clock):
    lagging = (folder / "manifest.json").read_bytes()
    with Storage(None, wl.Transfer(retries=0)) as storage:
        running = Dataset(storage, wl.Shards(server.url + "/manifest.json"))
        assert running.taken_down(storage, np.arange(6)) is None
        shard_tools.remove(folder, ["0003"])
        (folder / "manifest.json").write_bytes(lagging)  # The tool was killed after its commit.
        server.versions = 503
        for name in ("manifest.json", "shard-001.tar"):
            with pytest.raises(wl.DataError, match="503"):
                Dataset(storage, wl.Shards(f"{server.url}/{name}"))
        clock.seconds += 59
        for status in (503, 401, 403, 400):  # The last three: credentials have expired.
            server.versions = status
            with pytest.raises(wl.DataError, match=str(status)):
                running.taken_down(storage, np.arange(6))
        server.versions, server.missing = None, 403  # as from a bucket that can't be listed
        assert np.flatnonzero(running.taken_down(storage, np.arange(6))).tolist() == [3]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("purge", [False, True])
@pytest.mark.parametrize("form", ["copy", "gzip"])
def test_a_copy_of_a_tar_brings_nothing_back_and_doubles_nothing(folder, purge, form):
    saved = sorted(folder.glob("*.tar"))[1].read_bytes()
    shard_tools.remove(folder, ["0003"], purge=purge)
    (folder / "backup.tar").write_bytes(gzip.compress(saved) if form == "gzip" else saved)
    for data in (folder, folder / "*.tar", folder / "backup.tar"):
        with pytest.raises(wl.DataError, match=r"lacks backup\.tar"):
            left(data)
    (note,) = shard_tools.index(folder, workers=1).notes
    assert note.startswith("backup.tar only repeats")
    assert left(folder) == left(folder / "*.tar") == [0, 1, 2, 4, 5]
    assert shard_tools.verify(folder, workers=1).faults == []


@pytest.mark.parametrize("folder", ["indexed"], indirect=True)
def test_a_purged_sample_stays_out_under_another_key(folder):
    shard_tools.remove(folder, ["0003"], purge=True)
    same = {name.replace("0003", "0013"): data for name, data in triple("0003", seed=3).items()}
    write_tar(folder / "more.tar", same | triple("0014"))
    shard_tools.index(folder, workers=1)
    assert left(folder) == [0, 1, 2, 4, 5, 14]


def test_tars_that_all_use_the_same_keys_lose_nothing(tmp_path):
    write_tar(tmp_path / "a.tar", triple("0") | triple("1", seed=1))
    shard_tools.index(tmp_path, workers=1)
    write_tar(tmp_path / "b.tar", triple("0", seed=2) | triple("1", seed=3))
    shard_tools.index(tmp_path, workers=1)
    shard_tools.remove(tmp_path, [{"key": "0", "shard": "a.tar"}])
    write_tar(tmp_path / "c.tar", triple("0", seed=4) | triple("1", seed=5))
    shutil.copy(tmp_path / "b.tar", tmp_path / "d.tar")
    shard_tools.index(tmp_path, workers=1)
    assert left(tmp_path) == [0, 0, 1, 1, 1]
    write_tar(tmp_path / "e.tar", triple("0") | triple("2"))  # with the removed sample
    shard_tools.index(tmp_path, workers=1)
    assert left(tmp_path) == [0, 0, 1, 1, 1, 2]


@pytest.mark.parametrize("folder", ["indexed"], indirect=True)
def test_repacked_tars_keep_columns_takedowns_and_places(folder):
    shard_tools.annotate(folder, [{"key": f"{n:04d}", "score": n} for n in range(6)])
    shard_tools.remove(folder, ["0003"])
    before = Dataset(Storage(), wl.Shards(folder)).digest(2)
    for tar in folder.glob("*.tar"):
        tar.unlink()
    for name, numbers in {"even": (4, 2, 0), "odd": (1, 3, 5)}.items():
        members = [one for n in numbers for one in triple(f"{n:04d}", (16, 16), seed=9).items()]
        write_tar(folder / f"{name}.tar", members)
    assert shard_tools.index(folder, workers=1).notes == []
    for data in (folder, folder / "*.tar"):
        found = wl.read(data, fields={"target": "tgt", "score": "column:score"})
        assert [(s["score"], s["target"].pixels.shape[-1]) for s in found] == [
            (n, 16) for n in (0, 1, 2, 4, 5)
        ]
    assert Dataset(Storage(), wl.Shards(folder)).digest(2) == before
    assert shard_tools.verify(folder, workers=1).faults == []
