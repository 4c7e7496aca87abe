"""One script goes from a folder to training, and is run again after the folder was mended."""

import pytest

import shard_tools
import wdsloader as wl
from tests.tools.encoders import text_encoder, text_of, vae
from tests.tools.making import picture, write_files

PAIR = {"source": "src", "target": "tgt"}
NAMES = [f"p{n}" for n in range(10)]


@pytest.fixture
def folder(tmp_path):
    for n, name in enumerate(NAMES):
        files = {f"source/{name}.jpg": picture(2 * n), f"target/{name}.jpg": picture(2 * n + 1)}
        write_files(tmp_path / "in", files | {f"target/{name}.txt": f"edit {name}"})
    return tmp_path / "in"


def apart(work, **recipe):
    latents = shard_tools.precompute(work / "data", work / "latents", vae, fields=PAIR, **recipe)
    prompt = {"prompt": "txt"}
    text = shard_tools.precompute(work / "data", work / "text", text_encoder, fields=prompt)
    return wl.Shards(work / "latents", join=[work / "text"]), (latents.encoded, text.encoded)


def varied(work):
    return apart(work, variants=2, flip=0.5, resize=wl.Cover(16, 16, crop="random"), batch_size=4)


def together(work):
    done = shard_tools.precompute(work / "data", work / "all", lambda b: vae(b) | text_encoder(b))
    return work / "all", (done.encoded,)


def script(folder, encode):
    """The loader, and how many samples each call of `precompute` encoded."""
    work = folder.parent / "work"
    shard_tools.build(folder, work / "data", overwrite=True, workers=1)
    data, encoded = encode(work)
    return wl.Loader(data, fields=PAIR | {"prompt": "txt", "emb": "t5"}, batch_size=2), encoded


def prompts(batches):
    rows = [row for batch in batches for row in wl.rows(batch)]
    assert all(text_of(row["emb"]) == row["prompt"] for row in rows)
    return sorted((row["key"], row["prompt"]) for row in rows)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("encode", "expected"),
    [
        (apart, (0, 3)),
        pytest.param(varied, (0, 3), marks=pytest.mark.slow),
        pytest.param(together, (3,), marks=pytest.mark.slow),
    ],
)
def test_mend_three_captions_delete_two_pictures_and_go_on(folder, encode, expected):
    first = next(iter(script(folder, encode)[0]))
    left = sorted(set(NAMES) - set(first["key"]))
    write_files(folder, {f"target/{name}.txt": f"mended {name}" for name in left[:3]})
    (folder / f"target/{left[3]}.jpg").unlink()
    (folder / f"source/{left[4]}.jpg").unlink()

    loader, encoded = script(folder, encode)
    assert encoded == expected
    loader.load_state_dict({"state": first["state"]})
    mended = [(name, f"mended {name}") for name in left[:3]]
    assert prompts(loader) == mended + [(name, f"edit {name}") for name in left[5:]]

    before = files(folder.parent)
    assert not any(script(folder, encode)[1])
    assert files(folder.parent) == before


@pytest.mark.slow
def test_a_picture_that_comes_back_is_trained_on_again_but_a_removed_one_is_not(folder):
    script(folder, apart)
    (folder / "target/p1.jpg").rename(folder.parent / "p1.jpg")
    shard_tools.remove(folder.parent / "work/data", ["p2"], purge=True)
    assert [key for key, _ in prompts(script(folder, apart)[0])] == ["p0", *NAMES[3:]]
    (folder.parent / "p1.jpg").rename(folder / "target/p1.jpg")
    write_files(folder, {"target/p2.txt": "mended", "target/p3.jpg": picture(99)})
    loader, _ = script(folder, apart)
    assert [key for key, _ in prompts(loader)] == ["p0", "p1", *NAMES[3:]]
    assert script(folder, apart)[1] == (0, 0)
