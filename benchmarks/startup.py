"""What rank 0 of 1,024 spends before its first batch, through the real Loader on real files.

    python benchmarks/startup.py make FOLDER [CASE ...]
    python benchmarks/startup.py run FOLDER [CASE ...]

A few real tars and indexes are linked under thousands of names. The tables give every sample a key
of its own, and are written by the tools' code. Each case runs in a fresh process.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

import wdsloader as wl
from wdsloader.dataset.format.columns import KEY_HASH
from wdsloader.dataset.format.editor import NewShard, TableEditor
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest, Segment
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.versions.history import create_version
from wdsloader.storage import Storage

FIVE_SIZES = [(36, 64), (64, 36), (48, 48), (48, 64), (64, 48)]
_DISTINCT_SHARDS = 20_000  # Further ones share these shards' tables, which are read again.
_MOST_LINKS = 30_000  # to one file: ext4 allows 65,000


class Data(NamedTuple):
    shards: int
    shard_samples: int = 500
    sets: int = 1
    many_sizes: bool = False
    joined_to: str = ""  # the set whose embeddings it holds, in another order within each shard


DATA = {
    "10M": Data(20_000),
    "10M-text": Data(20_000, joined_to="10M-0"),
    "100M": Data(200_000),
    "mix": Data(400, sets=50),
    "2M": Data(4_000),
    "2M-sizes": Data(4_000, many_sizes=True),
    "large-shards": Data(200, 50_000),
}
PAIR = {"source": "src", "target": "tgt", "prompt": "txt"}
WHERE = {"where": [("score", ">", 0.3), ("frames", "==", 1)]}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("10M", {}),
    "where": ("10M", WHERE),
    "fields": ("10M", {"fields": {"target": "ref", "prompt": "txt"}}),
    "join": ("10M", {"join": "10M-text", "fields": PAIR | {"emb": "t5"}}),
    "mix": ("mix", {}),
    "five-sizes": ("2M", {}),
    "million-sizes": ("2M-sizes", {}),
    "large-shards": ("large-shards", {}),
    "100M": ("100M", {}),
    "100M-where": ("100M", WHERE),
}


def jpeg(height: int, width: int) -> bytes:
    stream = io.BytesIO()
    Image.new("RGB", (width, height), "olive").save(stream, "JPEG")
    return stream.getvalue()


def write_model(path: Path, data: Data, seed: int) -> ShardIndex:
    """A real tar with its index."""
    random, pictures = np.random.default_rng(seed), [jpeg(*size) for size in FIVE_SIZES]
    np.save(embedding := io.BytesIO(), np.zeros((8, 16), np.float16))
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for row, (size, other) in enumerate(random.integers(0, 5, (data.shard_samples, 2))):
            members = {"src.jpg": pictures[size], "tgt.jpg": pictures[size], "txt": b"an edit"}
            members["ref.jpg"] = pictures[other]
            if data.joined_to:
                members = {"t5.npy": embedding.getvalue()}
            for suffix, content in members.items():
                info = tarfile.TarInfo(f"{seed:02d}{row:07d}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    index = scan_shard(Storage(), str(path), checksums=True)
    Path(index_url(str(path))).write_bytes(index.to_bytes())
    return index


def with_many_sizes(index: ShardIndex, seed: int) -> ShardIndex:
    """An index that states other sizes than its tar has. Its samples can be planned, not read."""
    members, random = index.table["members"].combine_chunks(), np.random.default_rng(seed)
    columns = dict(
        zip((one.name for one in members.values.type), members.values.flatten(), strict=True)
    )
    for side in ("height", "width"):
        sides = random.integers(400, 1600, len(index), np.int32)
        columns[side] = pa.array(
            np.repeat(sides, np.diff(index.starts)) * (index.numbers[side] > 0)
        )
    structs = pa.StructArray.from_arrays(list(columns.values()), list(columns))
    table = index.table.set_column(2, "members", pa.ListArray.from_arrays(members.offsets, structs))
    return ShardIndex(table, index.layouts, index.tar)


def make(root: Path, name: str) -> None:
    data, models = DATA[name], root / "models"
    models.mkdir(parents=True, exist_ok=True)
    count = 1 if data.shard_samples > 500 else max(4, -(-data.shards // _MOST_LINKS))
    tars = [models / f"{name}-{number}.tar" for number in range(count)]
    indexes = [write_model(tar, data, seed) for seed, tar in enumerate(tars)]
    described = [NewShard.of("", index) for index in indexes]
    for folder in folders(root, name):
        folder.mkdir()
        random = np.random.default_rng(list(folder.name.encode()))
        editor = TableEditor(Storage(), str(folder), Manifest())
        distinct = min(data.shards, _DISTINCT_SHARDS)
        numbers = np.arange(distinct * data.shard_samples)
        keys = random.permuted(numbers.reshape(distinct, -1), axis=1) if data.joined_to else numbers
        for number, own in enumerate(keys.reshape(distinct, -1)):
            model, tar = random.integers(count), folder / f"{number:06d}.tar"
            shard = described[model]
            os.link(tars[model], tar)
            if data.many_sizes:
                index = with_many_sizes(indexes[model], number)
                Path(index_url(str(tar))).write_bytes(index.to_bytes())
                shard = NewShard.of("", index)
            else:
                os.link(index_url(str(tars[model])), index_url(str(tar)))
            columns = {
                "key": pc.utf8_lpad(pa.array(own).cast(pa.string()), 9, "0"),
                "score": pa.array(random.random(len(own), "f4")),
            }
            columns[KEY_HASH] = pa.array(name_hashes(columns["key"]))
            editor.append(NewShard(shard.record._replace(path=tar.name), shard.block, columns))
        manifest = replace(editor.finish(), number=1, lineage=folder.name, source=data.joined_to)
        repeat_shards(folder, manifest, data.shards)
        create_version(Storage(), str(folder), manifest)


def repeat_shards(folder: Path, manifest: Manifest, shards: int) -> None:
    segments = list(manifest.segments)
    for number in range(len(manifest.shards), shards):
        copy, model = divmod(number, _DISTINCT_SHARDS)
        record, path = manifest.shards[model], f"{number:06d}.tar"
        os.link(folder / record.path, folder / path)
        os.link(index_url(str(folder / record.path)), index_url(str(folder / path)))
        segment, *rest = record.tables
        tables = [copy * len(segments) + segment, *rest]
        manifest.shards.append(record._replace(path=path, tables=tables))
        if model == 0:
            manifest.segments += [linked(folder, one, copy) for one in segments]


def linked(folder: Path, segment: Segment, copy: int) -> Segment:
    """The segment with its shapes under another name, so that no reads are joined."""
    os.link(folder / segment.shapes.path, folder / (path := f"{segment.shapes.path}-{copy}"))
    return segment._replace(shapes=segment.shapes._replace(path=path))


def folders(root: Path, name: str) -> list[Path]:
    return [root / f"{name}-{number}" for number in range(DATA[name].sets)]


def count_requests(counts: Counter[str]) -> None:
    """Count what is asked of storage. Each is one request to an object store."""

    def note(url: str) -> None:
        is_shard = url.endswith((".tar", ".index.parquet"))
        counts["shard" if is_shard and counts["opened"] else "plan"] += 1

    def counted(name: str) -> Any:
        method = getattr(Storage, name)

        def call(storage: Storage, asked: Any, *rest: Any, **options: Any) -> Any:
            many = name in ("read_files", "fetch")
            asked = list(asked) if many else asked
            for url in [getattr(one, "url", one) for one in asked] if many else [asked]:
                counts["indexes"] += name == "read_files" and url.endswith(".index.parquet")
                note(url)
            return method(storage, asked, *rest, **options)

        return call

    for name in ("stat", "is_folder", "list_folder", "read_files", "fetch"):
        setattr(Storage, name, counted(name))


def measure(root: Path, case: str) -> dict[str, float]:
    name, options = CASES[case]
    options = {"fields": PAIR} | options
    if "join" in options:
        options["join"] = folders(root, options["join"])
    sets = [wl.Shards(folder, **options) for folder in folders(root, name)]
    loader_class, counts = wl.Loader, Counter[str]()
    count_requests(counts)
    began = time.process_time()
    # The smallest prefetch, so that only the first batch's shards are opened.
    options = {"batch_size": 4, "rank": 0, "world_size": 1024, "ranks_per_node": 8}
    loader = loader_class(sets, resize=wl.Area(64, 64), prefetch_bytes=1, threads=1, **options)
    counts["opened"] = 1
    batches: Iterator[Any] = loader.plan() if name.startswith("2M") else iter(loader)
    assert next(batches)["valid"].all()
    result = {"cpu": time.process_time() - began, **counts}
    for _ in range(300 if case == "large-shards" else 0):
        next(batches)
    return result | {"memory": peak_megabytes() - after_torch()}


def after_torch() -> float:
    """The megabytes of a process that has only imported torch."""
    script = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    return int(subprocess.check_output([sys.executable, "-c", script])) / 1e6


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["make", "run", "one"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    arguments = parser.parse_args()
    root, cases = arguments.folder.resolve(), arguments.cases or list(CASES)
    if arguments.action == "one":
        return print(json.dumps(measure(root, cases[0])))
    needed = [name for case in cases for name in (CASES[case][0], CASES[case][1].get("join"))]
    for name in dict.fromkeys(filter(None, needed)):
        if not (folders(root, name)[-1] / "manifest.json").exists():
            make(root, name)
    if arguments.action == "run":
        print(
            "| case | CPU | indexes opened | requests for the plan | memory |\n"
            + "| --- " * 5
            + "|"
        )
        for case in cases:
            command = [sys.executable, __file__, "one", str(root), case]
            found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            print(
                f"| {case} | {found['cpu']:.1f} s | {found['indexes']:,} | {found['plan']:,} "
                f"| {found['memory']:,.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
