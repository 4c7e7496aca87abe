import io

import pytest
from PIL import Image

import wdsloader as wl
from shard_tools import build, precompute, remove, stats
from tests.samples import clock_clip
from tests.tools.encoders import vae
from tests.tools.making import picture
from tests.tools.running import call


def test_counts_and_histograms(tmp_path):
    frames = [Image.new("RGB", (32, 18), colour) for colour in ("red", "blue", "lime")]
    frames[0].save(
        clip := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=500
    )
    rows = [
        {"tgt": picture(size=(16, 16)), "prompt": "a" * 20, "score": 1, "task": "add"},
        {"tgt": picture(size=(16, 16)), "prompt": "b" * 40, "score": 4, "task": "add"},
        {"tgt": clip.getvalue(), "prompt": "c" * 20, "score": None, "task": "move"},
    ]
    build(rows, tmp_path, shard_samples=2)
    result = stats(tmp_path)
    assert (result.samples, result.shards, result.images, result.clips) == (3, 2, 2, 1)
    assert result.bytes == sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
    assert result.shapes == {"1x16x16": 2, "3x18x32": 1}
    assert result.members["txt"] == {"kind": "text", "samples": 3, "bytes": 80}
    assert result.columns["score"] == {
        "type": "int64",
        "samples": 2,
        "min": 1,
        "mean": 2.5,
        "max": 4,
    }
    assert result.columns["task"]["values"] == {"add": 2, "move": 1}
    filled = {
        name: {bin["from"]: bin["samples"] for bin in bins if bin["samples"]}
        for name, bins in result.histograms.items()
    }
    assert filled == {
        "megapixels": {0: 3},
        "width_over_height": {0.95: 2, 1.65: 1},
        "frames": {1: 2, 2: 1},
        "seconds": {1: 1},
        "prompt_bytes": {16: 2, 32: 1},
    }
    with pytest.raises(wl.DataError, match=r"no sample has the fields target.*tgt\.gif"):
        stats(tmp_path, fields={"target": "png"})


def test_doubtful_samples_quantiles_and_where(tmp_path, capsys):
    a, b, short, long = picture(1), picture(2), clock_clip(5), clock_clip(9)
    media = [(a, b), (a, a), (a, b), (a, picture(size=(8, 8))), (short, long), (b, a), (a, b)]
    media.append((short, clock_clip(10, fps=20)))
    rows = [{"src": s, "tgt": t, "prompt": "x", "n": n} for n, (s, t) in enumerate(media)]
    build(rows, tmp_path, shard_samples=3, shuffle=False)
    remove(tmp_path, ["6"])
    found = stats(tmp_path)
    assert {name: list(map(int, keys)) for name, keys in found.examples.items()} == {
        "duplicates": [0, 2], "identical_pairs": [1], "unlike_shape": [3], "unlike_length": [4],
    }  # fmt: skip
    counts = found.duplicates, found.identical_pairs, found.unlike_shape, found.unlike_length
    assert (counts, found.samples, found.removed) == ((1, 1, 1, 1), 7, 1)
    assert (found.quantiles["n"]["25%"], found.quantiles["n"]["50%"]) == (1.5, 3)
    some = stats(tmp_path, where=["n > 0", ("frames", "==", 1)])
    assert (some.samples, some.duplicates, some.members["txt"]["samples"]) == (4, 0, 4)
    assert "such as 000000001" in call(capsys, "stats", tmp_path, "--where=n<2")[1]
    assert "'nope'" in call(capsys, "stats", tmp_path, "--where=nope<2")[2]


def test_a_set_with_variants_is_measured_by_its_first(data, out):
    precompute(data, out, vae, variants=2, flip=0.5, batch_size=12)
    assert stats(out).shapes == {"1x2x3": 12}
