"""A page with the worst pairs, each as it is stored and as `fit="measured"` lines it up."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from shard_tools.audit.pictures import decode, grey_of, lined_up, working_size
from shard_tools.audit.report import VISIBLE_DRIFT, audited_columns
from shard_tools.audit.tasks import PairFields, StoredPair, read_pair, stored_pairs
from shard_tools.audit.transform import Transform
from shard_tools.inspect.preview.page import escaped, page_html, still_figure
from wdsloader.dataset.table import Table
from wdsloader.geometry.pairs import DRIFT_COLUMNS
from wdsloader.storage import Storage

_SIDE = 320
_LEGEND = (
    "In the overlays the source is red and the target cyan. Where they agree the picture is grey, "
    "so coloured edges show drift, and coloured areas the edit."
)


def write_page(
    storage: Storage,
    table: Table,
    fields: PairFields,
    label: str,
    report: Sequence[str],
    path: str | os.PathLike[str],
) -> None:
    sections = ["<section>" + "".join(f"<p>{escaped(line)}</p>" for line in report) + "</section>"]
    for heading, places in _worst(storage, table).items():
        pairs = {pair.place: pair for pair in stored_pairs(storage, table, places, fields)}
        cards = "".join(_card(storage, table, pairs[place]) for place in places.tolist())
        if cards:
            sections.append(
                f'<section><h2>{heading}</h2><div class="cards">{cards}</div></section>'
            )
    page = page_html(
        label, sections, heading="How the targets sit on their sources", legend=_LEGEND
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(page, "utf-8")


def _worst(storage: Storage, table: Table) -> dict[str, np.ndarray]:
    parts = [
        columns.select(["drift", "edited_share", "mirrored"]).append_column(
            "place", pa.array(places)
        )
        for places, columns in audited_columns(storage, table)
    ]
    if not parts:
        return {}
    found = pa.concat_tables(parts)
    places = np.asarray(found["place"])
    drift = np.asarray(found["drift"].fill_null(0))
    furthest = np.argsort(-drift, kind="stable")[:16]
    return {
        "Furthest off": places[furthest[drift[furthest] > VISIBLE_DRIFT]],
        "No edit found": places[np.asarray(found["edited_share"].fill_null(1)) == 0][:4],
        "Mirrored": places[np.asarray(found["mirrored"].fill_null(False))][:4],
    }


def _card(storage: Storage, table: Table, pair: StoredPair) -> str:
    names = ["key", "drift", "edited_share", *DRIFT_COLUMNS]
    (row,) = pa.table(table.read_columns(storage, np.array([pair.place]), names)).to_pylist()
    source, target = read_pair(storage, pair)
    assert source and target
    size = working_size(source.size, _SIDE)
    instant = [0.5 * (source.is_clip and target.is_clip)]
    (before,), (after,) = decode(source, size, instant), decode(target, size, instant)
    pictures = {"source": before, "target": after}
    facts = f"{row['edited_share']:.1%} edited"
    if (row["drift"] or 0) > VISIBLE_DRIFT:
        transform = Transform(*(row[name] for name in DRIFT_COLUMNS))
        pictures["before"] = _overlay(before, after)
        pictures["after"] = _overlay(*next(lined_up([before], target, instant, transform)))
        facts = f"{row['drift']:.1f} pixels off, {facts}"
    images = {name: Image.fromarray(one.transpose(1, 2, 0)) for name, one in pictures.items()}
    caption = f'<p class="faint">{escaped(row["key"])}: {facts}</p>'
    return f"<article>{caption}{still_figure(images)}</article>"


def _overlay(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    red, cyan = grey_of(source), grey_of(target)
    return np.stack([red, cyan, cyan]).clip(0, 255).astype(np.uint8)
