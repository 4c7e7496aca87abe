import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageSequence

import wdsloader as wl
from shard_tools import annotate, build
from shard_tools.inspect.preview.cards import Viewer
from shard_tools.inspect.preview.lettering import fit
from tests.samples import clock_clip, image_bytes, noise, triple, write_set, write_tar
from tests.tools.making import pairs
from tests.tools.running import call, result

pytestmark = pytest.mark.slow


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def pictures(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(s.partition(",")[2]))) for s in sources]


def cards(tar, side=48, **options):
    with wl.Loader(tar, shuffle=False, bucket=False, **options) as loader:
        return Viewer.of(loader, side, 3).section("", next(iter(loader))).cards


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "uint8"}, {"dtype": "float16"}, {"normalize": ((0.4, 0.5, 0.6), (0.2, 0.3, 1))}],
)
def test_normalisation_is_undone(options, tmp_path):
    region = np.tri(32, 48, dtype=np.uint8) * 255
    tar = write_tar(tmp_path / "a.tar", triple("a") | {"a.mask.png": image_bytes(region)})
    (card,) = cards(tar, batch_size=1, fields={"target": "tgt", "region": "mask"}, **options)
    target, shown = (np.asarray(tile.frames[0]) for tile in card.tiles)
    assert np.array_equal(target, noise(32, 48, 10_000))
    assert np.array_equal(shown[..., 0], region)


def test_stripes_mark_padding_and_fillers_and_nothing_else(tmp_path):
    tar = write_tar(tmp_path / "a.tar", triple("a", (32, 48)) | triple("b", (32, 24)))
    found = cards(tar, batch_size=3, fields={"target": "tgt"})
    narrow, filler = next(card for card in found if card.key == "b" and card.valid), found[2]
    target, mask = (np.asarray(tile.frames[0]) for tile in narrow.tiles)
    assert np.array_equal(target[:, :24], noise(32, 24, 10_000))
    assert len(np.unique(target[:, 24:].reshape(-1, 3), axis=0)) == 2
    assert mask[:, :24].all()
    assert not mask[:, 24:].any()
    repeated = next(card for card in found if card.key == filler.key)
    assert not filler.valid
    assert filler.tiles[0].frames[0] != repeated.tiles[0].frames[0]


def test_references_are_shown_where_a_sample_has_them(tmp_path):
    references = {f"a.ref{n}.png": image_bytes(noise(16, 16, n)) for n in range(2)}
    tar = write_tar(tmp_path / "a.tar", triple("a") | references | triple("b"))
    one, other = cards(tar, batch_size=2, fields={"target": "tgt", "refs": "ref*"})
    assert [tile.label for tile in one.tiles] == ["target", "refs[0]", "refs[1]"]
    assert [tile.label for tile in other.tiles] == ["target"]
    assert "no refs" in other.facts


def test_the_page_is_self_contained_and_text_stays_text(tmp_path, capsys):
    prompt, key = '</p><script>alert("$title")</script> &amp; 把猫变蓝 اجعل 🐱', '"><b onclick=x>'
    tar = write_tar(tmp_path / "<i>.tar", triple(key) | {f"{key}.txt": prompt})
    result(capsys, "preview", tar, "-o", tmp_path / "p.html", "--batch-size=1")
    page = Page(tmp_path / "p.html")
    assert prompt in page.text
    assert f"{key} in <i>.tar" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "b", "i"}
    assert all(a["src"].startswith("data:") for _, a in page.tags if "src" in a)


def test_clips_play_together_at_their_rate(tmp_path, capsys):
    clip = clock_clip(9, fps=5)
    tar = write_tar(tmp_path / "a.tar", {"a.src.mp4": clip, "a.tgt.mp4": clip, "a.txt": "x"})
    flags = ["--batch-size=1", "--set", "resize=null"]
    result(capsys, "preview", tar, "-o", tmp_path / "p.html", *flags)
    (animation,) = Page(tmp_path / "p.html").pictures()
    assert animation.n_frames == 9
    for number, frame in enumerate(ImageSequence.Iterator(animation)):
        levels = [frame.convert("L").getpixel((x, 50)) for x in (50, frame.width - 50)]
        assert levels == pytest.approx([20 + 20 * number] * 2, abs=5)
        assert frame.info["duration"] == 200


def test_the_sheet_shows_the_step_and_rank_asked_for(tmp_path, capsys):
    write_set(tmp_path)
    place = [tmp_path, "--batch-size=2", "--ranks=2", "--rank=1", "--step=7"]
    out = tmp_path / "new/sheet.PNG"
    rows = result(capsys, "preview", *place, "--samples=3", "-o", out)["rows"]
    (planned,) = result(capsys, "plan", *place)["batches"]
    assert [row["step"] for row in rows] == [7, 7, 8]
    assert [row["key"] for row in rows[:2]] == [sample["key"] for sample in planned["samples"]]
    with Image.open(out) as sheet:
        assert sheet.format == "PNG"
        assert len(sheet.getcolors(2**24)) > 10_000


def test_lettering_fits_and_loses_no_letter():
    font, lines = fit("many words " * 500 + "x" * 500, 15, 200, 3)
    assert len(lines) == 3
    assert lines[-1].endswith("...")
    assert max(map(font.getlength, lines)) <= 200
    assert fit("a\x00\U0010fffd", 15, 400)[1] == ["a\\x00\\U0010fffd"]


@pytest.mark.parametrize("flag", ["--out=p.gif", "--samples=0", "--samples=9999", "--side=1"])
def test_bad_flags(flag, capsys):
    code, _, error = call(capsys, "preview", "shards", flag)
    assert code == 1
    assert flag.partition("=")[0] in error


def test_the_difference_shows_the_edit_and_nothing_else(tmp_path):
    source = noise(32, 48)
    target = source.copy()
    target[8:16, 8:16] ^= 128
    members = {"a.src.png": source, "a.tgt.png": target, "b.src.png": source, "b.tgt.png": source}
    tar = write_tar(tmp_path / "a.tar", {name: image_bytes(p) for name, p in members.items()})
    edited, same = cards(tar, batch_size=2, fields={"source": "src", "target": "tgt"})
    shown = np.asarray(edited.tiles[2].frames[0])[..., 0]
    assert np.array_equal(shown, (source != target).any(axis=2) * 255)
    assert (len(same.tiles), "the target equals the source" in same.facts) == (2, True)


def test_keys_and_filters_choose_samples_in_a_mix_and_columns_are_shown(tmp_path, capsys):
    for name in "ab":
        rows = [pair | {"key": f"{name}{n}", "score": n / 4} for n, pair in enumerate(pairs(3))]
        build(rows, tmp_path / name, workers=1)
    (recipe := tmp_path / "r.yaml").write_text(
        "data: [{data: a, weight: 1}, {data: b, weight: 2}]\nresampled: true\nbatch_size: 1"
    )

    def shown(*flags):
        rows = result(capsys, "preview", recipe, "-o", tmp_path / "p.html", *flags)["rows"]
        return sorted(row["key"] for row in rows)

    assert shown("--where", "score > 0.3") == ["a2", "b2"]
    assert shown("--key=b1", "--key=b0") == ["b0", "b1"]
    assert "score: 0.25" in Page(tmp_path / "p.html").text
    code, _, error = call(capsys, "preview", recipe, "--key=c")
    assert (code, "no sample has the key c" in error) == (1, True)


def test_a_state_shows_what_came_next(tmp_path, capsys):
    write_set(tmp_path / "s")
    (recipe := tmp_path / "r.yaml").write_text("data: s\nbatch_size: 2")
    batches = list(wl.Loader.from_config(recipe))
    (tmp_path / "state.json").write_text(json.dumps({"state": batches[3]["state"]}))
    for state in (batches[3]["state"], tmp_path / "state.json"):
        flags = [recipe, "--state", state, "--step=1"]
        rows = result(capsys, "preview", *flags, "--samples=2", "-o", tmp_path / "p.png")["rows"]
        (planned,) = result(capsys, "plan", *flags)["batches"]
        assert [row["key"] for row in rows] == batches[5]["key"]
        assert [sample["key"] for sample in planned["samples"]] == batches[5]["key"]


def test_a_mended_prompt_and_a_held_out_sample_are_shown(tmp_path, capsys):
    build(pairs(3), out := tmp_path / "out", workers=1)
    annotate(out, [{"key": 0, "prompt": "mended", "split": "test"}])
    page = tmp_path / "p.html"
    shown = result(capsys, "preview", out, "-o", page)["rows"]
    assert sorted(int(row["key"]) for row in shown if row["valid"]) == [1, 2]
    assert result(capsys, "preview", out, "-o", page, "--key=0")["rows"][0]["key"] == "000000000"
    assert "mended" in Page(page).text and "edit 0" not in Page(page).text
