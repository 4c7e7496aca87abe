"""Lays cards out as one HTML file, with no script and nothing to fetch."""

import base64
import html
import io
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template

from PIL import Image, ImageOps

from shard_tools.cli.console import printable
from shard_tools.inspect.preview.cards import LEGEND, Card, Section, Tile
from wdsloader.storage import file_name

FRAMES = 49  # of a longer clip, evenly spread

_GAP, _NARROWEST_CELL, _TILES_IN_A_LINE, _EDGE = 6, 80, 6, "#9aa0ab"
_FPS_OF_A_STILL = 10  # in a batch of clips, where it is padded like one
_SHORTEST_FRAME_MS = 20  # browsers slow down anything much shorter


def section_html(section: Section) -> str:
    cards = "\n".join(map(_card, section.cards))
    return f'<section><h2>{escaped(section.heading)}</h2><div class="cards">{cards}</div></section>'


def page_html(
    title: str,
    sections: Sequence[str],
    heading: str = "What the model will see",
    legend: str = LEGEND,
) -> str:
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        heading=heading, title=escaped(title), legend=legend, sections="\n".join(sections)
    )


def _card(card: Card) -> str:
    name = f"{escaped(card.key)} in {escaped(file_name(card.shard))}"
    if not card.valid:
        name = f"<b>FILLER</b>, with the key {name}"
    parts = [f'<p class="faint" title="{escaped(card.shard)}">{name}</p>', '<div class="pictures">']
    for start in range(0, len(card.tiles), _TILES_IN_A_LINE):
        parts.append(_figure(card.tiles[start : start + _TILES_IN_A_LINE], card.fps))
    parts.append("</div>")
    if card.prompt:
        lines = "\n".join(map(escaped, card.prompt.splitlines()))
        parts.append(f'<p class="prompt" dir="auto">{lines}</p>')
    elif card.prompt is not None:
        parts.append('<p class="faint">(empty prompt)</p>')
    parts += [f'<p class="faint">{escaped(line)}</p>' for line in (*card.values, card.facts)]
    kind = "sample" if card.valid else "filler"
    return f'<article class="{kind}">{"".join(parts)}</article>'


def still_figure(images: Mapping[str, Image.Image]) -> str:
    """Side by side, each under its label."""
    return _figure([Tile(label, {0: image}, 1) for label, image in images.items()], 0)


def _figure(tiles: Sequence[Tile], fps: float) -> str:
    """The tiles are one animation, so that source and target can't drift apart as they play."""
    widths = [max(tile.size[0] + 2, _NARROWEST_CELL) + _GAP for tile in tiles]
    size = sum(widths) - _GAP, max(tile.size[1] for tile in tiles) + 2
    longest = max(tiles, key=lambda tile: tile.length)
    frames = []
    for number in longest.frames:
        frames.append(Image.new("RGBA", size))
        for place, tile in enumerate(tiles):
            shown = tile.frames[max(n for n in tile.frames if n <= number)]
            frames[-1].paste(ImageOps.expand(shown, 1, _EDGE), (sum(widths[:place]), 0))
    duration = 1000 * longest.length / len(frames) / (fps or _FPS_OF_A_STILL)
    stream = io.BytesIO()
    frames[0].save(
        stream,
        "WEBP",
        save_all=True,
        append_images=frames[1:],
        duration=round(min(max(duration, _SHORTEST_FRAME_MS), 10_000)),
        quality=92 if len(frames) == 1 else 80,
        method=2,
    )
    labels = [escaped(tile.label) for tile in tiles]
    margins = [_GAP] * (len(tiles) - 1) + [0]
    caption = "".join(
        f'<span style="width:{width - _GAP}px;margin-right:{margin}px">{label}</span>'
        for width, margin, label in zip(widths, margins, labels, strict=True)
    )
    return (
        f'<figure><figcaption>{caption}</figcaption><img alt="{", ".join(labels)}" '
        f'width="{size[0]}" height="{size[1]}" '
        f'src="data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}"></figure>'
    )


def escaped(text: str) -> str:
    return html.escape(printable(text))
