"""How right and how fast `audit` is, and what `fit="measured"` leaves of the drift.

    python benchmarks/audit.py [PAIRS] [--copies 10000000]

PAIRS is a folder that `harness/drifted.py` has made from photographs, or any with a pairs.csv and
a truth.json of that form. The drift that is left in batches is measured with OpenCV's corner
tracker, which shares no code with audit, and is skipped without OpenCV.
"""

import argparse
import json
import resource
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

import shard_tools
import wdsloader as wl
from shard_tools.audit.perceptual_hash import PERCEPTUAL_HASH, group_copies
from shard_tools.audit.transform import Transform
from wdsloader.geometry.pairs import DRIFT_COLUMNS

LEAST_POINTS = 40


def share(name: str, holds: list[bool]) -> None:
    print(f"{name}: {sum(holds)} of {len(holds)} ({sum(holds) / max(len(holds), 1):.1%})")


def report_findings(rows: dict[str, dict], truths: dict[str, dict]) -> None:
    known = {key: truth for key, truth in truths.items() if "transform" in truth}
    errors = np.full(len(known), np.inf)
    for number, (key, truth) in enumerate(known.items()):
        if (row := rows[key])["drift"] is not None:
            found = Transform(*(row[name] for name in DRIFT_COLUMNS))
            errors[number] = found.distance(truth["transform"], (row["height"], row["width"]))
    share("within 0.5 pixel", list(errors < 0.5))
    share("within 1 pixel", list(errors < 1))
    share("answered, but over 2 pixels wrong", list((errors > 2) & (errors < np.inf)))

    def of_kind(*kinds: str) -> list[dict]:
        return [rows[key] for key, truth in truths.items() if truth.get("kind") in kinds]

    aligned = [rows[key] for key, truth in known.items() if truth["offset"] < 0.5]
    share("aligned, but called over 2 pixels off", [(row["drift"] or 0) > 2 for row in aligned])
    if not of_kind("noop"):
        return
    strangers = of_kind("unrelated", "mirrored")
    share("unrelated or mirrored, but answered", [row["drift"] is not None for row in strangers])
    share("mirrored and found so", [row["mirrored"] for row in of_kind("mirrored")])
    share("others called mirrored", [rows[key]["mirrored"] for key in known])
    share("without an edit and found so", [row["edited_share"] == 0 for row in of_kind("noop")])
    misses = [abs(rows[key]["edited_share"] - truth["edited"]) for key, truth in known.items()]
    share("edited share within 5 points", [miss < 0.05 for miss in misses])


def drift_by_tracking(source: np.ndarray, target: np.ndarray) -> float | None:
    """At a corner, in the pictures' own pixels. None if too few points agree all over them."""
    import cv2

    # Without their brightness, which tint changes.
    source, target = (
        128 + 4 * (cv2.GaussianBlur(one, (0, 0), 0.8) - cv2.GaussianBlur(one, (0, 0), 5))
        for one in (np.float32(source), np.float32(target))
    )
    source, target = (one.clip(0, 255).round().astype(np.uint8) for one in (source, target))
    starts = cv2.goodFeaturesToTrack(source, 1500, 0.0001, 8, blockSize=7)
    ends, found, _ = cv2.calcOpticalFlowPyrLK(source, target, starts, None, winSize=(25, 25))
    size = np.array(source.shape[::-1])
    starts, ends = starts[:, 0], ends[:, 0]
    kept = (found[:, 0] > 0) & (abs(starts - size / 2) < size / 2 - 12).all(axis=1)
    starts, ends = starts[kept], ends[kept]
    if len(starts) < LEAST_POINTS:
        return None
    _, agree = cv2.estimateAffine2D(starts, ends, ransacReprojThreshold=0.4)
    agreeing = starts[agree.ravel() > 0]
    if len(agreeing) < LEAST_POINTS or (agreeing.std(axis=0) < 0.15 * size).any():
        return None
    shifts = (ends - starts)[agree.ravel() > 0]
    lines = (np.polyfit(agreeing[:, axis], shifts[:, axis], 1) for axis in (0, 1))
    furthest = [
        abs(np.polyval(line, [0, side])).max() for line, side in zip(lines, size, strict=True)
    ]
    return float(np.hypot(*furthest))


def loader(data: Path, fit: str, **options: object) -> wl.Loader:
    """Of the pairs that have an answer."""
    fields = {"source": "src", "target": wl.Field("tgt", fit=fit)}
    answered = wl.Shards(data, where=[("drift", "is null", False)])
    return wl.Loader(answered, fields=fields, threads=1, **options)


def drift_left(data: Path, fit: str) -> dict[str, float | None]:
    batches = loader(data, fit, resize=wl.Area(512, 512), batch_size=1, dtype="uint8")
    rows = (row for batch in batches for row in wl.rows(batch, pil=True))
    return {
        row["key"]: drift_by_tracking(*(row[name].convert("L") for name in ("source", "target")))
        for row in rows
    }


def report_drift_left(data: Path, truths: dict[str, dict]) -> None:
    """The last two lines test the judge: it must see no drift, and then nearly always some."""
    lined_up, stretched = drift_left(data, "measured"), drift_left(data, "stretch")
    offsets = {key: truths.get(key, {}).get("offset", np.nan) for key in stretched}
    groups = {
        'with fit="measured"': list(lined_up.values()),
        "control, pairs with no drift": [d for key, d in stretched.items() if offsets[key] == 0],
        "control, 2 pixels of drift left in": [d for k, d in stretched.items() if offsets[k] > 2],
    }
    for name, drifts in groups.items():
        judged = [drift < 0.5 for drift in drifts if drift is not None]
        share(f"left under 0.5 pixel, {name} ({len(drifts) - len(judged)} not judged)", judged)


def report_loading(data: Path, turns: int = 3) -> None:
    seconds = dict.fromkeys(("stretch", "measured"), 0.0)
    for turn, fit in enumerate([*seconds] * (turns + 1)):
        batches = loader(data, fit, resize=wl.Cover(512, 512), batch_size=8)
        began = time.process_time()
        for _ in batches:
            pass
        if turn >= len(seconds):  # The first of each warms up.
            seconds[fit] += time.process_time() - began
    print(f'loading with fit="measured": {seconds["stretch"] / seconds["measured"]:.0%} as fast')


def report_pairs(pairs: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        data, table = Path(folder, "data"), Path(folder, "table.parquet")
        shard_tools.build(pairs / "pairs.csv", data, key="key", workers=1)
        began = time.process_time()
        measured = shard_tools.audit(data, workers=1).measured
        print(f"CPU time for a pair: {1000 * (time.process_time() - began) / measured:.0f} ms")
        shard_tools.export(data, table)
        rows = {row["key"]: row for row in pq.read_table(table).to_pylist()}
        truths = json.loads((pairs / "truth.json").read_text())
        report_findings(rows, truths)
        report_loading(data)
        if find_spec("cv2"):
            report_drift_left(data, truths)


def report_copies(count: int) -> None:
    """Random hashes. A tenth are copies with up to 4 of the 64 coarse bits changed."""
    rng, hashes, copies = np.random.default_rng(0), np.zeros(count, PERCEPTUAL_HASH), count // 10
    hashes["bits"] = rng.integers(0, 2**64, (count, 4), np.uint64)
    hashes[-copies:] = hashes[:copies]
    for _ in range(4):
        hashes["bits"][-copies:] ^= np.uint64(1) << rng.integers(0, 64, (copies, 4), np.uint64)
    began = time.process_time()
    groups = group_copies(hashes)
    print(
        f"{count:,} hashes: {time.process_time() - began:.0f} s, "
        f"{np.mean(groups[-copies:] == np.arange(copies)):.3%} of the copies found, "
        f"{(groups[:-copies] != np.arange(count - copies)).sum()} joined wrongly, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pairs", type=Path, nargs="?")
    parser.add_argument("--copies", type=int, metavar="N", help="also group this many hashes")
    args = parser.parse_args()
    if args.pairs:
        report_pairs(args.pairs)
    if args.copies:
        report_copies(args.copies)


if __name__ == "__main__":
    main()
