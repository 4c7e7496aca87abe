"""Small inputs that would take gigabytes are refused first, and large sets open in few reads."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import image_bytes, noise, npy_bytes, triple, valid_keys, write_set, write_tar
from wdsloader.dataset import open as dataset
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.gather import gatherer
from wdsloader.storage import Storage

OPEN_UNDER_A_CAP = """
import resource, sys
from wdsloader import DataError, Shards
from wdsloader.dataset.open import Dataset
from wdsloader.storage import Storage
import pyarrow.compute, psutil
cap = psutil.Process().memory_info().data + 700 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for data in sys.argv[1:]:
    try:
        Dataset(Storage(), Shards(data))
    except DataError as error:
        print(error)
"""


def with_index(folder, change):
    write_set(folder, (2,))
    shard_tools.index(folder, workers=1)
    (folder / "manifest.json").unlink()
    path = folder / "shard-000.tar.index.parquet"
    change(pq.read_table(path), path)
    assert path.stat().st_size < 300_000
    return folder


def many_rows(table, path):
    zeros = pa.table({"layout": np.zeros(2**24, np.int8)}, metadata=table.schema.metadata)
    with pq.ParquetWriter(path, zeros.schema, compression="zstd") as writer:
        for _ in range(4):
            writer.write_table(zeros, 2**24)


def one_long_text_many_times(table, path):
    keys = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["k" * 500_000])
    table = pa.table({"key": keys})
    with pq.ParquetWriter(path, table.schema, compression="zstd", store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"wdsloader": json.dumps({"version": 1})})


def with_many_samples(folder, shards, each):
    write_set(folder, (2,))
    shard_tools.index(folder, workers=1)
    stored = json.loads((folder / "manifest.json").read_text())
    shard = {"path": "a.tar", "size": 10**15, "digest": "", "samples": each}
    stored |= {"version": 1}
    stored["shards"] = [shard | {"layout_counts": [[0, each]]}] * shards
    (folder / "manifest.json").write_text(json.dumps(stored))
    return folder / "manifest.json"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_input_that_would_fill_the_memory_is_refused_under_a_cap(tmp_path):
    cases = {
        with_index(tmp_path / "rows", many_rows): "would unpack to over",
        with_index(tmp_path / "text", one_long_text_many_times): "would unpack to over",
        tmp_path / "{000000000..999999999}.tar": "names over 2,000,000",
        tmp_path / "{a,{0..99999}{0..99999}}.tar": "names over 2,000,000",
        with_many_samples(tmp_path / "one", 1, 10**12): "states 1,000,000,000,000 samples",
        with_many_samples(tmp_path / "all", 10**5, 10**7): "states 1,000,000,000,000 samples",
    }
    command = [sys.executable, "-c", OPEN_UNDER_A_CAP, *map(str, cases)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=80)
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stdout.splitlines(), cases.values(), strict=True):
        assert message in line


def test_a_filter_and_other_fields_open_no_index_for_the_plan(tmp_path, monkeypatch):
    keys = write_set(tmp_path, (2,) * 12)
    shard_tools.index(tmp_path, workers=1)
    shard_tools.annotate(tmp_path, [{"key": key, "score": int(key)} for key in keys])
    monkeypatch.setattr(ShardIndex, "from_bytes", None)
    reads, fetch = Counter(), Storage.fetch
    monkeypatch.setattr(Storage, "fetch", lambda s, parts: reads.update(parts) or fetch(s, parts))
    shards = wl.Shards(tmp_path, where=[("score", ">=", 6), ("height", "==", 48)])
    assert len(wl.Loader(shards, fields={"target": "tgt"}, batch_size=1).shapes()) == 1
    assert 0 < reads.total() <= 2


def test_a_large_shard_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(gatherer, "CHUNK_ROWS", 2)
    members = {name: data for n in range(20) for name, data in triple(f"{n:02d}").items()}
    del members["05.txt"]
    write_tar(tmp_path / "a.tar", members)
    shard_tools.index(tmp_path, workers=1)
    shard_tools.remove(tmp_path, ["03", "11"], purge=True)
    shard_tools.remove(tmp_path, ["12"])
    batches = list(wl.Loader(tmp_path, batch_size=1))
    assert all(batch["prompt"] == [f"edit {batch['key'][0]}"] for batch in batches)
    assert sorted(map(int, valid_keys(batches))) == sorted(set(range(20)) - {3, 5, 11, 12})


def test_every_members_shape_is_known_without_its_index(tmp_path):
    array = npy_bytes(np.zeros((7, 4), np.float32))
    refs = {f"b.ref{n}.png": image_bytes(noise(8 * n, 16)) for n in (1, 2)}
    write_tar(tmp_path / "a.tar", triple("a") | {"a.t5.npy": array} | triple("b") | refs)
    shard_tools.index(tmp_path, workers=1)
    (tmp_path / "a.tar.index.parquet").write_bytes(b"")
    fields = {"target": "tgt", "refs": "ref*", "emb": wl.Field("t5", optional=True)}
    view = dataset.Dataset(storage := Storage(), wl.Shards(tmp_path, fields=fields))
    assert view.extents(storage, np.arange(2), "refs")["height"].tolist() == [[0, 0], [8, 16]]
    assert view.extents(storage, np.arange(2), "emb")["first_axis"].tolist() == [[7], [0]]
