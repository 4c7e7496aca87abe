"""Text for pictures, in whichever installed font has its letters."""

import bisect
import contextlib
import functools

from PIL import ImageFont

from shard_tools.cli.console import printable

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow looks for these in the system's folders. Its own font has little more than ASCII.
_FONT_FILES = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
)
_IN_NO_FONT = "\U0010ffff"


def fit(text: str, size: int, width: int, most_lines: int = 1) -> tuple[Font, list[str]]:
    """A font, and `text` broken into lines. A letter that the font lacks is written as its code."""
    text = printable(" ".join(text.split()))[: width * most_lines]
    font = max(_fonts(size), key=lambda font: sum(_has(font, letter) for letter in set(text)))
    text = "".join(letter if _has(font, letter) else ascii(letter)[1:-1] for letter in text)
    lines: list[str] = []
    while text and len(lines) < most_lines:
        count = _letters_within(font, text, width)
        if count < len(text) and len(lines) == most_lines - 1:
            lines.append(text[: _letters_within(font, text, width - font.getlength("..."))] + "...")
            break
        if count < len(text) and (space := text.rfind(" ", 0, count + 1)) > 0:
            count = space
        lines.append(text[:count])
        text = text[count:].lstrip()
    return font, lines


def _letters_within(font: Font, text: str, width: float) -> int:
    lengths = range(1, len(text) + 1)
    return max(1, bisect.bisect(lengths, width, key=lambda n: font.getlength(text[:n])))


@functools.cache
def _fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in _FONT_FILES:
        with contextlib.suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return [*fonts, ImageFont.load_default(size)]


@functools.cache
def _has(font: Font, letter: str) -> bool:
    return letter.isascii() or bytes(font.getmask(letter)) != bytes(font.getmask(_IN_NO_FONT))
