"""The workloads, and the shards that they run on."""

import argparse
import inspect
import io
import itertools
import mmap
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import shard_tools
from harness import derived
from harness.latents import Latents
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.scale import Area, Cover

CORES = len(os.sched_getaffinity(0))
PICTURES = ("source", "target")

_FIELDS = {"src": "source", "tgt": "target", "txt": "prompt"}
_DEFAULT_SHARDS = Path(__file__).resolve().parents[3] / "shared" / "bench"
_FEWEST_SHARDS = max(8, CORES)  # so that every DataLoader worker has one


class Workload(NamedTuple):
    name: str
    format: str
    batch_size: int
    peers: tuple[str, ...]
    resize: Any = None
    frames: Frames | None = None
    snap: bool = False  # apart from `frames`, which an older checkout must be able to make
    latents: Latents | None = None
    derive: Callable | None = None  # None takes the given shards as they are

    @property
    def options(self):
        if self.latents:
            return self.latents.options(self.batch_size)
        frames = replace(self.frames, snap=True) if self.snap else self.frames
        return {"resize": self.resize, "batch_size": self.batch_size, "frames": frames}

    def data(self, folder):
        """What a loader is given."""
        return self.latents.data(folder) if self.latents else folder


def _pictures(name, format, peers, to=512, batch_size=16, **how):
    derive = partial(derived.pictures, format=format, **how) if how else None
    return Workload(name, format, batch_size, peers, Cover(to, to), derive=derive)


def _clips(name, frames, derive, snap=False):
    return Workload(name, "mp4", 1, ("torchcodec",), Area(480, 832), frames, snap, derive=derive)


def _minute(gop, frames, repeats):
    """Of H.264 at 24 frames a second, with a key frame every `gop` frames."""
    keys = {"x264-params": f"keyint={gop}:min-keyint={gop}:scenecut=0"}
    options = {"preset": "veryfast", "crf": "20", **keys}
    return partial(derived.clips, codec="libx264", frames=frames, repeats=repeats, **options)


def _latents(name, batch_size, latents):
    return Workload(name, "arrays", batch_size, _LATENT_PEERS, latents=latents)


_STORES = ("safetensors", "Arrow", "LitData", "Mosaic")
_LATENT_PEERS = (*_STORES, *(f"{name}, workers" for name in ("wdsloader", *_STORES)))


def _shapes(latent, emb, **others):
    return {"source": latent, "target": latent, "emb": emb, **others}


_SMALL = Latents("small-latents", 2048, "float16", _shapes((4, 64, 64), (77, 768)))
_VIDEO = Latents("video-latents", 48, "bfloat16", _shapes((16, 21, 60, 104), (512, 4096)))
_FLUX_SHAPES = _shapes((16, 128, 128), (512, 4096), pooled=(768,))
_FLUX = Latents("flux", 128, "bfloat16", _FLUX_SHAPES, is_joined=True, dropout=0.1)
_FLUX_TOKENS = 2 * 64 * 64 + 512

_JPEG_PEERS = ("torchcodec", "OpenCV", "kornia-rs", "SPDL", "DALI")
_PNG_PEERS = ("torchcodec", "OpenCV", "kornia-rs")
_CLIP_PEERS = ("torchcodec", "SPDL", "plain recipe")
_RUN, _SPREAD = Frames(33, pick="random_start"), Frames(8, unit=1, pick="uniform")
_QUIET_X265 = {"preset": "superfast", "crf": "23", "x265-params": "log-level=none"}

W1 = _pictures("jpeg-512", "jpeg", (*_JPEG_PEERS, "plain recipe"))
W2 = _pictures("jpeg-256", "jpeg", _JPEG_PEERS, to=256)
W3 = Workload("short-clips", "mp4", 2, _CLIP_PEERS, Area(480, 832), Frames(33))
WORKLOADS = {
    workload.name: workload
    for workload in (
        W1,
        W2,
        _pictures("small-jpeg", "jpeg", _JPEG_PEERS, 256, 32, count=48, side=256, quality=90),
        _pictures("png", "png", _PNG_PEERS, noise=1),
        _pictures("rgba-png", "png", _PNG_PEERS, noise=1, cut_out=True),
        _pictures("webp", "webp", ("torchcodec", "OpenCV"), quality=90),
        W3,
        _clips("long-clips", _RUN, _minute(48, 144, 10)),
        _clips("snapped-run", _RUN, _minute(250, 250, 6), snap=True),
        _clips("snapped-uniform", _SPREAD, _minute(250, 250, 6), snap=True),
        _clips("hevc", _SPREAD, partial(derived.clips, codec="libx265", frames=81, **_QUIET_X265)),
        _latents("small-latents", 32, _SMALL),
        _latents("flux", 4, _FLUX),
        _latents("flux-packed", 4, _FLUX._replace(max_tokens=4 * _FLUX_TOKENS))._replace(peers=()),
        _latents("video-latents", 2, _VIDEO),
    )
}


def chosen_workloads(names, default):
    if unknown := set(names) - {"all", *WORKLOADS}:
        raise SystemExit(f"the workloads are {', '.join(WORKLOADS)}, not {', '.join(unknown)}")
    return WORKLOADS.values() if "all" in names else [WORKLOADS[name] for name in names] or default


def argument_parser(description, timed=True):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for kind, suffix in (("images", "jpg"), ("clips", "mp4")):
        parser.add_argument(
            f"--{kind}",
            nargs="+",
            type=Path,
            metavar="TAR",
            default=sorted(_DEFAULT_SHARDS.glob(f"{kind}-*.tar")),
            help=f"shards of KEY.src.{suffix}, KEY.tgt.{suffix} and KEY.txt",
        )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="reuse derived shards here")
    if timed:
        parser.add_argument("--rounds", type=int, default=6, help="turns for each contender")
        parser.add_argument("--seconds", type=float, default=1, help="the least length of a turn")
    return parser


def run_parts(description, *functions):
    """The command line of a script whose functions each return a report."""
    parser, parts = argument_parser(description), {part.__name__: part for part in functions}
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}, not {', '.join(unknown)}")
    for name in arguments.parts or parts:
        print(parts[name](arguments), end="\n\n", flush=True)


def given_shards(arguments, workload):
    kind = "clips" if workload.frames else "images"
    if not (tars := getattr(arguments, kind)):
        raise SystemExit(f"{workload.name} needs shards: give --{kind} TAR [TAR ...]")
    return tars


@contextmanager
def data_set(arguments, workload, at_least=_FEWEST_SHARDS):
    """The workload's shards, indexed, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="wdsloader-bench-") as scratch:
        if workload.latents:
            folder = Path(arguments.keep or scratch, workload.latents.name)
            if not folder.exists():
                workload.latents.write(folder)
            for part in workload.latents.parts:
                index(folder / part)
            yield folder
            return
        tars = given_shards(arguments, workload)
        if workload.derive:
            given = itertools.chain.from_iterable(map(stored_samples, tars))
            tars = [Path(arguments.keep or scratch, f"{workload.name}.tar")]
            at_least = 2 if workload.frames else at_least  # Long clips are slow to index.
            if not tars[0].exists():
                _write_shard(tars[0], workload.derive(given))
        with indexed_copies(tars, at_least) as folder:
            yield folder


def _write_shard(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(unfinished := path.with_suffix(".part"), "w") as tar:
        for number, members in enumerate(samples):
            for suffix, data in members.items():
                entry = tarfile.TarInfo(f"{number:06}.{suffix}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
    unfinished.rename(path)


@contextmanager
def indexed_copies(tars, at_least=_FEWEST_SHARDS):
    """A temporary, indexed data set. A few shards are copied under several names."""
    with tempfile.TemporaryDirectory(prefix="wdsloader-bench-") as folder:
        for number, tar in enumerate(tars * -(-at_least // len(tars))):
            shutil.copyfile(tar, f"{folder}/{number:05}.tar")
        index(folder)
        yield Path(folder)


def index(folder):
    """With checksums, as `build` and `precompute` record them, if this checkout has any."""
    has_checksums = "checksums" in inspect.signature(shard_tools.index).parameters
    shard_tools.index(folder, workers=1, **{"checksums": True} if has_checksums else {})


def shards_in(folder):
    return sorted(map(str, Path(folder).glob("*.tar")))


def group_members(shard, members):
    """Samples from (name, bytes) pairs, as dicts of shard, key, source, target and prompt."""
    named = ((*_split_name(name), data) for name, data in members)
    for key, own in itertools.groupby(named, lambda member: member[0]):
        found = {_FIELDS[field]: data for _, field, data in own if field in _FIELDS}
        if len(found) == len(_FIELDS):
            yield {"shard": shard, "key": key, **found}


def _split_name(name):
    folder, slash, base = name.rpartition("/")
    stem, field, *_ = (*base.split("."), "")
    return folder + slash + stem, field


def stored_samples(shard):
    with tarfile.open(shard) as tar:
        members = (
            (member.name, tar.extractfile(member).read()) for member in tar if member.isreg()
        )
        yield from group_members(str(shard), members)


def mapped_samples(shard):
    """As `stored_samples`, with views of the file."""
    with tarfile.open(shard) as tar:
        view = memoryview(mmap.mmap(tar.fileobj.fileno(), 0, prot=mmap.PROT_READ))
        places = [(m.name, (m.offset_data, m.offset_data + m.size)) for m in tar if m.isreg()]
    for sample in group_members(str(shard), places):
        yield sample | {field: view[slice(*sample[field])] for field in _FIELDS.values()}
