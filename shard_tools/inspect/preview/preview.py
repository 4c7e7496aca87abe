"""Runs a Loader for a few batches, and saves what it delivered."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shard_tools.cli.console import track
from shard_tools.inspect.loader_facts import run_facts
from shard_tools.inspect.preview import page, sheet
from shard_tools.inspect.preview.cards import ColumnsOf, Section, Viewer
from shard_tools.inspect.preview.origins import OriginFinder
from wdsloader import Loader


def preview(
    loader: Loader,
    out: Path,
    title: str,
    samples: int,
    step: int,
    side: int,
    columns_of: ColumnsOf,
    origins: OriginFinder,
) -> list[dict[str, Any]]:
    """Write a PNG or HTML file of `samples` rows from the Loader's position, which is `step`."""
    is_sheet = out.suffix.lower() == ".png"
    frames = sheet.FRAMES if is_sheet else page.FRAMES
    viewer = Viewer.of(loader, side, frames, columns_of)
    accumulate = run_facts(loader)["accumulate"]
    shown: list[dict[str, Any]] = []

    def sections() -> Iterator[Section]:
        for count, batch in enumerate(track(loader, "Drawing batches")):
            number = step + count // accumulate
            section = viewer.section(f"Step {number:,}", batch, samples - len(shown))
            section = origins.illustrated(section, viewer)
            shown.extend(
                {"step": number, "key": card.key, "shard": card.shard, "valid": card.valid}
                for card in section.cards
            )
            yield section
            if len(shown) >= samples:
                return

    out.parent.mkdir(parents=True, exist_ok=True)
    if is_sheet:
        sheet.contact_sheet(title, list(sections())).save(out, "PNG", compress_level=3)
    else:
        out.write_text(page.page_html(title, list(map(page.section_html, sections()))), "utf-8")
    return shown
