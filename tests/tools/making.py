"""Small inputs for the tools, and plain ways to look at what they wrote."""

import csv
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

COMMAND = [sys.executable, "-m", "shard_tools"]


def picture(seed=0, size=(24, 32), format="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def pairs(count, **options):
    return [
        {
            "src": picture(2 * n, **options),
            "tgt": picture(2 * n + 1, **options),
            "prompt": f"edit {n}",
        }
        for n in range(count)
    ]


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_csv(folder, count, **options):
    """pairs.csv, with a score for each row, and its pictures."""
    rows = [["src", "tgt", "prompt", "score"]]
    for n, pair in enumerate(pairs(count, **options)):
        write_files(folder, {f"img/{n}a.jpg": pair["src"], f"img/{n}b.jpg": pair["tgt"]})
        rows.append([f"img/{n}a.jpg", f"img/{n}b.jpg", pair["prompt"], n / 10])
    with open(folder / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "pairs.csv"


def write_parquet(path, rows, **options):
    """Bytes are embedded as Hugging Face does it."""
    embedded = [
        {k: {"bytes": v, "path": "x.bin"} if isinstance(v, bytes) else v for k, v in row.items()}
        for row in rows
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(embedded), path, **options)
    return path


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def tar_samples(path):
    """By key, each member's bytes by suffix, as Python's own tar reader sees them."""
    samples = {}
    with tarfile.open(path) as tar:
        for member in tar:
            key, _, suffix = member.name.partition(".")
            samples.setdefault(key, {})[suffix] = tar.extractfile(member).read()
    return samples


def stored(folder):
    return {k: v for path in sorted(folder.glob("*.tar")) for k, v in tar_samples(path).items()}


def columns(folder):
    """By key, the user's columns. Fails unless all shards have the same ones."""
    return _index_columns(folder, identity=False)


def identities(folder):
    """By key, the original path and the hash of each picture."""
    return _index_columns(folder, identity=True)


def _index_columns(folder, identity):
    table = pa.concat_tables(
        pq.read_table(path).drop_columns(["layout", "members"])
        for path in sorted(folder.glob("*.index.parquet"))
    )
    table = table.drop_columns([name for name in table.column_names if name.startswith("wds:")])
    return {
        row.pop("key"): {n: v for n, v in row.items() if n.endswith(("_path", "_hash")) == identity}
        for row in table.to_pylist()
    }


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def run(*arguments, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )
