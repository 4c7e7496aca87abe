"""Lays cards out as one picture."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from shard_tools.inspect.preview.cards import LEGEND, Card, Section, Tile
from shard_tools.inspect.preview.lettering import fit
from wdsloader.storage import file_name

FRAMES = 3  # of a clip: the first, the middle and the last

_WIDTH, _NARROWEST_CARD = 1700, 300
_PAGE, _CARD, _FILLER = "#e9ebee", "#ffffff", "#ffeaf3"
_INK, _FAINT, _ALERT, _EDGE = "#16181d", "#5b6270", "#c2185b", "#c4c8d0"


def contact_sheet(title: str, sections: Sequence[Section]) -> Image.Image:
    grids = [_flow(list(map(_card, one.cards)), _WIDTH, 12, _PAGE) for one in sections]
    width = max(800, *(grid.width for grid in grids))
    parts = [_text(title, 15, width, _INK, _PAGE, 3), _text(LEGEND, 13, width, _FAINT, _PAGE, 2)]
    for section, grid in zip(sections, grids, strict=True):
        parts += [_framed(_text(section.heading, 16, width, _INK, _PAGE, 2), (0, 12), _PAGE), grid]
    return _framed(_stack(parts, 4, _PAGE), (16, 16), _PAGE)


def _card(card: Card) -> Image.Image:
    """Stills stand side by side. Clips are strips of frames, one under the other."""
    paper = _CARD if card.valid else _FILLER
    strips = [_tile(tile, paper) for tile in card.tiles if tile.length > 1]
    if stills := [_tile(tile, paper) for tile in card.tiles if tile.length == 1]:
        strips.append(_flow(stills, _WIDTH, 6, paper))
    width = max([_NARROWEST_CARD, *(strip.width for strip in strips)])
    above = [_text(f"{card.key} in {file_name(card.shard)}", 12, width, _FAINT, paper)]
    if not card.valid:
        above = [_text(f"FILLER, with the key {card.key}", 12, width, _ALERT, paper)]
    below = [_text(line, 12, width, _FAINT, paper, 2) for line in (*card.values, card.facts)]
    if card.prompt is not None:
        ink = _INK if card.prompt else _FAINT
        below.insert(0, _text(card.prompt or "(empty prompt)", 15, width, ink, paper, 4))
    return _framed(_stack([*above, *strips, *below], 4, paper), (10, 8), paper)


def _tile(tile: Tile, paper: str) -> Image.Image:
    cells = []
    for number, frame in tile.frames.items():
        label = f"{tile.label}, frame {number}"
        if tile.length == 1:
            label = tile.label
        caption = _text(label, 11, max(frame.width, 110), _FAINT, paper)
        cells.append(_stack([caption, _framed(frame, (1, 1), _EDGE)], 0, paper))
    return _flow(cells, sum(cell.width + 3 for cell in cells), 3, paper)


def _text(text: str, size: int, width: int, ink: str, paper: str, lines: int = 1) -> Image.Image:
    font, broken = fit(text, size, width, lines)
    step = round(size * 1.4)
    picture = Image.new("RGB", (width, step * len(broken)), paper)
    for number, line in enumerate(broken):
        ImageDraw.Draw(picture).text((0, number * step + size), line, ink, font, anchor="ls")
    return picture


def _stack(parts: Sequence[Image.Image], gap: int, paper: str) -> Image.Image:
    return _flow(parts, 0, gap, paper)


def _flow(parts: Sequence[Image.Image], width: int, gap: int, paper: str) -> Image.Image:
    """Left to right, in as many lines as it takes."""
    places, x, y, right, bottom = [], 0, 0, 0, 0
    for part in parts:
        if x and x + part.width > width:
            x, y = 0, bottom + gap
        places.append((x, y))
        right, bottom = max(right, x + part.width), max(bottom, y + part.height)
        x += part.width + gap
    picture = Image.new("RGB", (right, bottom), paper)
    for part, place in zip(parts, places, strict=True):
        picture.paste(part, place)
    return picture


def _framed(part: Image.Image, margin: tuple[int, int], colour: str) -> Image.Image:
    picture = Image.new("RGB", (part.width + 2 * margin[0], part.height + 2 * margin[1]), colour)
    picture.paste(part, margin)
    return picture
