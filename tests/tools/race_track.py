"""A small set with its latents, the tools that change them, and a model of what each must do."""

import csv
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import shard_tools
import wdsloader as wl
from tests.samples import image_bytes, noise
from tests.tools.making import write_files

FIRST, ALL = range(6), range(8)  # The latents lack the samples that came later.
CONTESTED = (1, 2, 6)  # Tools choose among these, so that they often want the same sample.
DELETED, REMOVED = 4, 5  # from the input by `overwrite`; from the set before the race
ORIGINAL, NEW_CAPTION, NEW_PICTURE = EDITIONS = range(3)
LATENT_FIELDS = {"target": "tgt", "prompt": "txt", "text": "t5"}


class Model(NamedTuple):
    """`live` has each sample's edition."""

    live: dict[int, int]
    removed: frozenset[int]


START = Model({number: ORIGINAL for number in ALL if number != REMOVED}, frozenset([REMOVED]))


class Tool(NamedTuple):
    name: str
    run: Callable[[], object]
    effect: Callable[[Model], Model] = lambda model: model
    purges: tuple[int, ...] = ()
    column: str | None = None


def caption(number, edition):
    return f"secret caption <{number}> {'mended' if edition == NEW_CAPTION else 'first'}"


def number_in(prompt):
    return int(prompt.partition("<")[2].partition(">")[0])


def target(number, edition):
    return noise(16, 16, 100 * number + (edition == NEW_PICTURE))


def source(number):
    return noise(16, 16, 100 * number + 50)


def sample_of(prompt, picture, text=None):
    """The number and edition of a sample or of its latents. `picture` is (3, 1, H, W)."""
    number, step = number_in(prompt), 16 // picture.shape[-1]
    levels = np.asarray(picture)[:, 0].transpose(1, 2, 0)
    levels = levels if levels.dtype == np.uint8 else ((levels + 1) * 127.5).round()
    assert text is None or text.flatten().tolist() == [*prompt.encode()], "an embedding is stale"
    for edition in EDITIONS:
        is_its_picture = np.array_equal(levels, target(number, edition)[::step, ::step])
        if prompt == caption(number, edition) and is_its_picture:
            return number, edition
    raise AssertionError(f"the picture and the caption of {number} don't belong together")


def path_of(number):
    return f"img/secret-{number}-target.png"


def traces_of(number):
    """All that a purge must erase of a sample, in any of its editions."""
    traces = [f"<{number}>", path_of(number), as_floats(f"<{number}>").tobytes()]
    pictures = [source(number), *(target(number, edition) for edition in EDITIONS)]
    return traces + [image_bytes(picture) for picture in pictures]


def as_floats(text):
    return np.array([*text.encode()], np.float32)


def encode(batch):
    texts = [torch.from_numpy(as_floats(text))[:, None] for text in batch["prompt"]]
    return {"tgt": batch["target"][..., ::8, ::8].clone(), "t5": texts}


def write_input(folder, editions):
    """The table has no keys, so `build` must know each sample by its files."""
    rows = [["src", "tgt", "prompt", "about"]]
    for number, edition in editions.items():
        files = {f"img/{number}.png": source(number), path_of(number): target(number, edition)}
        write_files(folder, {name: image_bytes(picture) for name, picture in files.items()})
        rows.append([*files, caption(number, edition), f"about <{number}>"])
    with open(folder / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "pairs.csv"


def lay_out(root):
    """`root` gets `data`, which has some history, and `latents`."""
    build(write_input(root / "first", dict.fromkeys(FIRST, ORIGINAL)), root)
    precompute(root)
    build(write_input(root / "all", dict.fromkeys(ALL, ORIGINAL)), root, append=True)
    shard_tools.remove(root / "data", [path_of(REMOVED)], on="target_path")


def build(table, root, **options):
    shard_tools.build(table, root / "data", shard_samples=3, workers=1, **options)


def precompute(root):
    shard_tools.precompute(root / "data", root / "latents", encode, batch_size=4, threads=1)


def _append(root, side, chosen):
    editions = dict.fromkeys([chosen, REMOVED, 8 + side, 10], ORIGINAL)

    def effect(model):
        new = {number: ORIGINAL for number in editions if number not in model.removed}
        return model._replace(live=new | model.live)

    table = write_input(root / f"append{side}", editions)
    return Tool("append", partial(build, table, root, append=True), effect)


def _overwrite(root, side, chosen):
    editions = {number: ORIGINAL for number in (*ALL, 11) if number != DELETED}
    editions |= {0: NEW_PICTURE - side, chosen: NEW_CAPTION + (chosen + side) % 2}

    def effect(model):
        live = {number: one for number, one in editions.items() if number not in model.removed}
        return model._replace(live=live)

    table = write_input(root / f"overwrite{side}", editions)
    return Tool("overwrite", partial(build, table, root, overwrite=True), effect)


def _remove(root, side, chosen, purge=False):
    def effect(model):
        live = {number: one for number, one in model.live.items() if number != chosen}
        return Model(live, model.removed | {chosen})

    run = partial(
        shard_tools.remove, root / "data", [path_of(chosen)], on="target_path", purge=purge
    )
    return Tool("purge", run, effect, (chosen, REMOVED)) if purge else Tool("remove", run, effect)


def _annotate(root, side, chosen):
    column = f"note{side}"
    rows = [{"target_path": path_of(number), column: f"note <{number}>"} for number in ALL]
    run = partial(shard_tools.annotate, root / "data", rows, on="target_path")
    return Tool("annotate", run, column=column)


def _split(root, side, chosen):
    return Tool("split", partial(shard_tools.split, root / "data", fraction=0.3), column="split")


def _audit(root, side, chosen):
    run = partial(shard_tools.audit, root / "data", workers=1)
    return Tool("audit", run, column="source_group")


def _index(root, side, chosen):
    return Tool("index", partial(shard_tools.index, root / "data", force=True, workers=1))


def _clean(root, side, chosen):
    def run():
        for name in ("data", "latents"):
            shard_tools.versions(root / name, clean=True, keep=1)

    return Tool("clean", run)


def _precompute(root, side, chosen):
    return Tool("precompute", partial(precompute, root))


TOOLS = {
    "append": _append,
    "overwrite": _overwrite,
    "remove": _remove,
    "purge": partial(_remove, purge=True),
    "annotate": _annotate,
    "split": _split,
    "audit": _audit,
    "index": _index,
    "clean": _clean,
    "precompute": _precompute,
}


def make_tool(name, root, side, draw: random.Random):
    """`side` is 0 or 1, so that two tools of one kind make different changes."""
    return TOOLS[name](root, side, draw.choice(CONTESTED))


def open_job(root, name):
    fields = LATENT_FIELDS if name == "latents" else {"target": "tgt", "prompt": "txt"}
    return wl.Loader(root / name, fields=fields, batch_size=2, threads=1, on_error="raise")
