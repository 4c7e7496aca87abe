"""Times `build` against a `webdataset.ShardWriter` loop and against unpacking first; and `index`.

    python benchmarks/build.py [--pairs 300] [--repeats 3] [--folder SCRATCH]

Each run is a fresh process, timed after its imports, from a warm page cache. The contenders take
turns, and the median is shown. `build` syncs each shard to disk, so the loop runs with and without
doing the same. Memory is the peak of the largest process. Linux only.

The cost of a row is the CPU time of one worker, on pairs so small that their bytes hardly count.
"""

import argparse
import csv
import io
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHARD_BYTES = 50 * 10**6
INPUTS = ["csv", "parquet", "tar.gz"]


def make_inputs(folder: Path, pairs: int, side: int = 1024) -> None:
    """JPEGs, of about 170 kB at 1024 pixels: as files, as a split tar.gz, and in Parquet."""
    random, jpegs = np.random.default_rng(0), []
    for _ in range(16):
        image = Image.fromarray(random.integers(0, 256, (48, 48, 3), np.uint8))
        image.resize((side, side), Image.Resampling.BICUBIC).save(
            file := io.BytesIO(), "JPEG", quality=88
        )
        jpegs.append(file.getvalue())

    def jpeg(number: int) -> bytes:
        """With a comment that makes it unique, so that Parquet stores every one."""
        data = jpegs[number % len(jpegs)]
        return data[:2] + b"\xff\xfe\x00\x0a%08d" % number + data[2:]

    (folder / "images").mkdir(parents=True)
    picture = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    schema = pa.schema([("src", picture), ("tgt", picture), ("prompt", pa.string())])
    with (
        open(folder / "pairs.csv", "w", newline="") as text,
        pq.ParquetWriter(folder / "pairs.parquet", schema) as parquet,
    ):
        table, group = csv.writer(text), []
        table.writerow(schema.names)
        for number in range(pairs):
            row: dict[str, Any] = {"prompt": f"make edit number {number}"}
            for side, name in enumerate(("src", "tgt")):
                row[name] = {"bytes": jpeg(2 * number + side), "path": f"images/{number}{name}.jpg"}
                (folder / row[name]["path"]).write_bytes(row[name]["bytes"])
            table.writerow([row["src"]["path"], row["tgt"]["path"], row["prompt"]])
            group.append(row)
            if len(group) == 100 or number == pairs - 1:  # as Hugging Face groups pictures
                parquet.write_table(pa.Table.from_pylist(group, schema))
                group = []
    (folder / "packed").mkdir()
    shutil.copy(folder / "pairs.csv", folder / "packed")
    pack = "tar c images | gzip -1 | split -d -b 100M - packed/images.tar.gz."
    subprocess.run(pack, shell=True, check=True, cwd=folder)
    os.sync()


def plain_samples(table: Path) -> Iterator[tuple[bytes, bytes, str]]:
    if table.suffix == ".parquet":
        for batch in pq.ParquetFile(table).iter_batches(100):
            for row in batch.to_pylist():
                yield row["src"]["bytes"], row["tgt"]["bytes"], row["prompt"]
        return
    with open(table, newline="") as file:
        for row in csv.DictReader(file):
            source, target = ((table.parent / row[name]).read_bytes() for name in ("src", "tgt"))
            yield source, target, row["prompt"]


def sync_file(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def prepare(contender: str, table: Path, out: Path) -> Callable[[], object]:
    """Import what the contender needs, and return its work."""
    if contender.startswith("build"):
        from shard_tools import build

        workers = 1 if contender == "build-1" else None
        return lambda: build(table, out, shard_size=SHARD_BYTES, workers=workers)
    if contender == "unpack+build":
        from shard_tools import build

        def unpack_and_build() -> None:
            (files := out / "files").mkdir(parents=True)
            parts = sorted(table.parent.glob("*.tar.gz.*"))
            with subprocess.Popen(["cat", *parts], stdout=subprocess.PIPE) as cat:
                subprocess.run(["tar", "xz", "-C", files], stdin=cat.stdout, check=True)
            build(table, out / "shards", root=files, shard_size=SHARD_BYTES)

        return unpack_and_build
    if contender.startswith("index"):
        from shard_tools import index

        return lambda: index(out, force=True, workers=1 if contender == "index-1" else None)
    from webdataset import ShardWriter

    def loop() -> None:
        out.mkdir()
        post = sync_file if contender == "loop+sync" else None
        with ShardWriter(f"{out}/%04d.tar", maxsize=SHARD_BYTES, post=post, verbose=0) as writer:
            for number, (source, target, prompt) in enumerate(plain_samples(table)):
                writer.write(
                    {
                        "__key__": f"{number:09d}",
                        "src.jpg": source,
                        "tgt.jpg": target,
                        "txt": prompt,
                    }
                )

    return loop


def run_here(contender: str, table: str, out: str) -> None:
    work = prepare(contender, Path(table), Path(out))
    start, cpu_before = time.perf_counter(), time.process_time()
    work()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_before
    # Not `ru_maxrss` for this process, which on Linux starts at its parent's.
    own = next(
        int(line.split()[1])
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith("VmHWM")
    )
    peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    print(json.dumps([seconds, peak / 1000, cpu]))


def run(contender: str, table: Path, out: Path) -> list[float]:
    command = [sys.executable, __file__, "--run", contender, str(table), str(out)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure(folder: Path, pairs: int, inputs: list[str], repeats: int) -> None:
    if not folder.exists():
        make_inputs(folder, pairs)
    out = folder / "out"
    for input in inputs if repeats else ():
        table = folder / ("packed/pairs.csv" if input == "tar.gz" else f"pairs.{input}")
        others = ("unpack+build",) if input == "tar.gz" else ("loop", "loop+sync")
        runs: dict[str, list[list[float]]] = {name: [] for name in (*others, "build")}
        for _ in range(repeats):
            for name in runs:
                os.sync()
                runs[name].append(run(name, table, out))
                shutil.rmtree(out)
        rates = {name: pairs / statistics.median(r[0] for r in runs[name]) for name in runs}
        print(
            f"{pairs:>7,} pairs from {input:<8}"
            + "".join(f"{name} {rate:,.0f}/s, " for name, rate in rates.items())
            + "".join(f"{rates['build'] / rates[name]:.2f}x {name}, " for name in others)
            + f"its peak is {max(r[1] for r in runs['build']):.0f} MB",
            flush=True,
        )


def measure_rows(folder: Path, pairs: int, repeats: int) -> None:
    make_inputs(folder, pairs, side=64)
    (loose := folder / "loose").mkdir()
    for number, (source, target, prompt) in enumerate(plain_samples(folder / "pairs.csv")):
        (loose / f"{number:06d}_source.jpg").write_bytes(source)
        (loose / f"{number:06d}_target.jpg").write_bytes(target)
        (loose / f"{number:06d}.txt").write_text(prompt)
    contenders = {
        "build from CSV": ("build-1", folder / "pairs.csv"),
        "build from Parquet": ("build-1", folder / "pairs.parquet"),
        "build from a folder": ("build-1", loose),
        "ShardWriter loop from CSV": ("loop", folder / "pairs.csv"),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (contender, input) in contenders.items():
            times[name].append(run(contender, input, out := folder.with_name("out"))[2])
            shutil.rmtree(out)
    for name, seconds in times.items():
        print(
            f"{name}: {1000 * statistics.median(seconds) / pairs:.2f} ms of CPU a row", flush=True
        )


def measure_index(out: Path, pairs: int, repeats: int) -> None:
    """Indexing reads only headers, so small pictures allow many pairs in little space."""
    from shard_tools import build

    Image.effect_noise((128, 128), 40).convert("RGB").save(file := io.BytesIO(), "JPEG")
    sample = {"src": file.getvalue(), "tgt": file.getvalue(), "prompt": "make an edit"}
    build((sample for _ in range(pairs)), out, shard_samples=1250)
    for name, label in (("index-1", "one worker"), ("index", "all cores")):
        seconds = statistics.median(run(name, out, out)[0] for _ in range(repeats))
        print(f"{pairs:>7,} pairs indexed on {label}: {pairs / seconds:,.0f}/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=300, help="in the smaller set")
    parser.add_argument("--scales", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--index-pairs", type=int, default=20_000, help="0 leaves `index` out")
    parser.add_argument("--row-pairs", type=int, default=10_000, help="0 leaves a row's cost out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to keep the data while it runs")
    parser.add_argument("--keep", action="store_true", help="leave the inputs there, to use again")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return run_here(*options.run)
    for scale in options.scales:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            pairs, home = options.pairs * scale, (options.keep and options.folder) or folder
            measure(Path(home, f"{pairs}-pairs"), pairs, options.inputs, options.repeats)
    if options.row_pairs:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure_rows(Path(folder, "rows"), options.row_pairs, options.repeats)
    if options.index_pairs:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure_index(Path(folder), options.index_pairs, options.repeats)


if __name__ == "__main__":
    main()
