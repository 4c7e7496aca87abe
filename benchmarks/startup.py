"""What rank 0 of 1,024 spends before its first batch, through the real Loader on real files.

    python benchmarks/startup.py make FOLDER [CASE ...]
    python benchmarks/startup.py run FOLDER [CASE ...]

A few real tars and indexes are linked under thousands of names. Manifests and tables are written by
the code behind `wdsloader index`. Each case runs in a fresh process.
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
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

import wdsloader as wl
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.versions.commit import Draft, commit
from wdsloader.storage import Storage

FIVE_SIZES = [(36, 64), (64, 36), (48, 48), (48, 64), (64, 48)]
_DISTINCT_SHARDS = 20_000  # Further ones share these shards' tables, which are read again.
_MOST_LINKS = 30_000  # to one file: ext4 allows 65,000


class Data(NamedTuple):
    shards: int
    shard_samples: int = 500
    sets: int = 1
    many_sizes: bool = False


DATA = {
    "10M": Data(20_000),
    "100M": Data(200_000),
    "mix": Data(400, sets=50),
    "2M": Data(4_000),
    "2M-sizes": Data(4_000, many_sizes=True),
    "large-shards": Data(200, 50_000),
}
WHERE = {"where": [("score", ">", 0.3), ("frames", "==", 1)]}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("10M", {}),
    "where": ("10M", WHERE),
    "fields": ("10M", {"fields": {"target": "ref", "prompt": "txt"}}),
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


def write_model(path: Path, samples: int, seed: int) -> ShardIndex:
    """A real tar with its index."""
    random, pictures = np.random.default_rng(seed), [jpeg(*size) for size in FIVE_SIZES]
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for row, (size, other) in enumerate(random.integers(0, 5, (samples, 2))):
            members = {"src.jpg": pictures[size], "tgt.jpg": pictures[size], "txt": b"an edit"}
            for suffix, data in (members | {"ref.jpg": pictures[other]}).items():
                info = tarfile.TarInfo(f"{seed:02d}{row:07d}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    index = scan_shard(Storage(), str(path))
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
    indexes = [write_model(tar, data.shard_samples, seed) for seed, tar in enumerate(tars)]

    def add_shards(folder: Path, draft: Draft) -> None:
        random = np.random.default_rng(list(folder.name.encode()))
        for number in range(min(data.shards, _DISTINCT_SHARDS)):
            model, path = random.integers(count), f"{number:06d}.tar"
            tar, index = tars[model], indexes[model]
            os.link(tar, folder / path)
            if data.many_sizes:
                index = with_many_sizes(index, number)
                Path(index_url(str(folder / path))).write_bytes(index.to_bytes())
            else:
                os.link(index_url(str(tar)), index_url(str(folder / path)))
            draft.add(
                path, index.with_columns({"score": pa.array(random.random(len(index), "f4"))})
            )

    def repeat_shards(folder: Path, draft: Draft) -> None:
        segments = list(draft.manifest.segments)
        for number in range(_DISTINCT_SHARDS, data.shards):
            copy, model = divmod(number, _DISTINCT_SHARDS)
            record, path = draft.records[model], f"{number:06d}.tar"
            os.link(folder / record.path, folder / path)
            os.link(index_url(str(folder / record.path)), index_url(str(folder / path)))
            segment, *rest = record.place or ()
            place = [copy * len(segments) + segment, *rest]
            draft.records[number] = record._replace(path=path, place=place)
            if model == 0:
                draft.manifest.segments += [linked(folder, one, copy) for one in segments]

    for folder in folders(root, name):
        folder.mkdir()
        for change in (add_shards, repeat_shards):
            commit(Storage(), str(folder), "benchmark", partial(change, folder))


def linked(folder: Path, segment: Any, copy: int) -> Any:
    """The segment with its shapes under another name, so that no reads are joined."""
    os.link(folder / segment.shapes.path, folder / (path := f"{copy}-{segment.shapes.path}"))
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
    for name in dict.fromkeys(CASES[case][0] for case in cases):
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
