"""Says where a loader's time goes, and what would make it faster."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from wdsloader.dataset.shards import split_data
from wdsloader.media.image.compiled import fallbacks_in_use

_LARGE_SHARE = 0.3  # of the CPU time, or of the threads' time spent waiting
_BUSY = 0.7  # the share of a core at which a thread, or Python's lock, is a bottleneck


def cpu_shares(booked: Counter[str], total: float) -> dict[str, float]:
    """Each part's share of `total` CPU seconds, given the stopwatch's laps in that time."""
    parts = {name: float(booked[name]) for name in ("reading", "transform", "stacking", "python")}
    # Pictures are resized within their laps, and a clip's own threads take no laps.
    drawing = float(booked["image"] + booked["video"])
    rest = max(0.0, total - drawing - sum(parts.values()))
    if booked["video"]:
        drawing += rest
    else:
        parts["python"] += rest
    parts |= {"decoding": max(0.0, drawing - booked["resizing"]), "resizing": booked["resizing"]}
    order = ("reading", "decoding", "resizing", "transform", "stacking", "python")
    return {name: parts[name] / (sum(parts.values()) or 1) for name in order}


def advice(result: Mapping[str, Any], options: Mapping[str, Any], has_clips: bool) -> list[str]:
    """For the figures of all ranks together, the most promising first."""
    total = sum(result["cpu_ms_by_part"].values()) or 1
    shares = {name: ms / total for name, ms in result["cpu_ms_by_part"].items()}
    cores = result["cpu_ms_per_sample"] * result["samples_per_second"] / 1000
    hints, has_idle_threads = [], cores < _BUSY * result["threads"]
    if has_idle_threads and result["waiting_for_storage"] > _LARGE_SHARE:
        hints.append(
            "The threads wait for storage. Raise connections in wl.Transfer, or prefetch_bytes, "
            "to read further ahead. For remote shards, its cache_bytes keeps them on a local disk."
        )
    in_python = cores * (shares["python"] + shares["transform"]) / len(result["ranks"])
    if in_python > _BUSY * max(1, result["workers"]):
        instead = "" if options.get("device") is None else " in place of device"
        hints.append(
            "Python fills one core of each process, and can use no more. If the machine has "
            f"cores to spare, try --workers {2 * max(1, result['workers'])}{instead}."
        )
    for part in sorted(shares, key=shares.__getitem__, reverse=True):
        if shares[part] > _LARGE_SHARE:
            hints += _ways_to_shorten(part, options, has_clips, result["workers"])
    return hints


def _in_force(name: str, options: Mapping[str, Any]) -> list[Any]:
    """At the start, where a data set's own value replaces a stage's, and that the loader's."""
    staged = next((getattr(s, name) for s in options.get("stages") or () if s.step == 0), None)
    usual = staged or options.get(name)
    values = [usual]
    if "data" in options:
        values = [getattr(one, name) or usual for one in split_data(options["data"])]
    return [value for value in values if value]


def _ways_to_shorten(
    part: str, options: Mapping[str, Any], has_clips: bool, workers: int
) -> Iterator[str]:
    if part in ("decoding", "resizing") and (missing := fallbacks_in_use()):
        advice = "Install again with a C compiler and the headers of libjpeg-turbo and libwebp."
        if os.environ.get("WDSLOADER_KERNEL") == "torch":
            advice = "WDSLOADER_KERNEL=torch turns it off, so unset that."
        yield f"The compiled code for {', '.join(missing)} is not in use. {advice}"
    if part == "decoding":
        if has_clips and any(
            f.pick != "first" and not f.snap for f in _in_force("frames", options)
        ):
            yield "snap=True in frames starts at key frames, so fewer frames are decoded in vain."
        yield (
            "To decode less, encode the data once with `wdsloader precompute`. If it is stored "
            "larger than its training size, `wdsloader build --max-side` scales it down."
        )
    elif part == "resizing":
        on_host = str(options.get("device")).partition(":")[0] in ("None", "cpu")
        if on_host and str(options.get("dtype", "float32")).endswith("float32"):
            instead = ", but only without workers" if workers else ""
            yield f"dtype=bfloat16 writes half as many bytes, and device=cuda a quarter{instead}."
        filters = {getattr(policy, "filter", None) for policy in _in_force("resize", options)}
        if filters & {"lanczos", "bicubic"}:
            yield "filter=bilinear in resize takes less work, and gives softer pictures."
    elif part == "transform":
        yield "Your transform runs on the CPU for each sample. Move what you can to the GPU."
    elif part == "stacking":
        yield (
            "Arrays are copied least if dtype is the one that they are stored in, and if no row "
            "needs padding, as with pack=True or leftovers=short."
        )
