"""Draws policies.png: what each resize policy delivers for one photograph.

Run `python docs/img/policies.py` from a checkout.
"""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import shard_tools
import wdsloader as wl
from shard_tools.inspect.preview.cards import add_stripes, to_picture
from wdsloader.media.output import PixelFormat

HERE = Path(__file__).parent
PHOTO = HERE.parents[1] / "tests/data/golden/inputs/coffee.png"

POLICIES = {
    "resize=None": None,
    "Cover(256, 256)": wl.Cover(256, 256),
    "SmallestSide(256, 192)": wl.SmallestSide(256, 192),
    'Template("infinity", "0.06M")': wl.Template("infinity", "0.06M"),
    "Area(256, 256)": wl.Area(256, 256),
    "Smart(max_pixels=256 * 256)": wl.Smart(max_pixels=256 * 256),
    "Stretch(256, 256)": wl.Stretch(256, 256),
    "SquarePad(fill=0, side=256)": wl.SquarePad(fill=0, side=256),
    "FitPad(256, 256)": wl.FitPad(256, 256),
    "FitPad(256, 256, jitter=(1.5, 2))": wl.FitPad(256, 256, jitter=(1.5, 2)),
}
COLUMNS, CELL, SCALE, MARGIN = 5, (216, 204), 0.56, 12
DEFAULT_FORMAT = PixelFormat("float32", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def draw(shards: Path) -> Image.Image:
    rows = -(-len(POLICIES) // COLUMNS)
    sheet = Image.new("RGB", (COLUMNS * CELL[0] + MARGIN, rows * CELL[1] + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, (label, policy) in enumerate(POLICIES.items()):
        with wl.Loader(shards, resize=policy, batch_size=1) as loader:
            batch = next(iter(loader))
        picture, mask = to_picture(batch["source"][0, :, 0], DEFAULT_FORMAT), batch["mask"][0, 0, 0]
        width, height = picture.size
        picture = picture.resize((round(width * SCALE), round(height * SCALE)), Image.LANCZOS)
        add_stripes(picture, mask)
        x, y = MARGIN + number % COLUMNS * CELL[0], MARGIN + number // COLUMNS * CELL[1]
        size = f"{height} x {width}" + ", masked where striped" * (not mask.all())
        pen.text((x, y), label, "black", font)
        pen.text((x, y + 18), size, "#5b6270", font)
        sheet.paste(picture, (x, y + 38))
    return sheet


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        photo = PHOTO.read_bytes()
        shard_tools.build([{"src": photo, "tgt": photo, "prompt": "-"}], folder, workers=1)
        sheet = draw(Path(folder))
    sheet.quantize(256, kmeans=2).save(HERE / "policies.png", optimize=True)
