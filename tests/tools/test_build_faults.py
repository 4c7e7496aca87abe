"""Ordinary inputs that were once misread give the right samples."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow.parquet as pq
import pytest

import wdsloader as wl
from shard_tools import build
from tests.paths import ROOT
from tests.tools.advice import files, follow_advice, jsonl
from tests.tools.making import columns, stored, write_files
from wdsloader.media.sound import decode_sound

FAULTS = ROOT / "tests/data/faults"


def case(name):
    truth = json.loads((FAULTS / f"build-{name}/truth.json").read_text())
    return FAULTS / f"build-{name}/input" / truth.get("table", ""), truth


def prompts(out):
    return sorted(sample["txt"].decode() for sample in stored(out).values())


def beep(data):
    wave = np.abs(decode_sound(data, 16_000)[0])
    return np.argmax(wave > wave.max() / 2) / 16_000


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "name",
    [
        "cache-files", "caption-map", "headerless", "line-lists", "tsv-quotes",
        "caption-double-extension", "caption-extension",
    ],
)  # fmt: skip
def test_prompts(name, out):
    data, truth = case(name)
    assert build(data, out).rejected == 0
    assert prompts(out) == truth["prompts"]


@pytest.mark.parametrize("options", [{}, {"prompt": "prompts.json"}])
def test_a_map_of_captions_in_the_folder(options, out):
    data, truth = case("caption-map")
    build(data.parent, out, **options)
    assert prompts(out) == truth["prompts"]


@pytest.mark.parametrize("name", ["captioned-pair-endings", "numbered-pairs", "pair-endings"])
def test_pairs(name, out):
    data, truth = case(name)
    assert build(data, out).samples == truth["samples"]
    for sample in wl.read(out, fields={"source": "src", "target": "tgt"}):
        for role in ("source", "target"):
            assert np.abs(sample[role].pixels.numpy().mean((1, 2, 3)) - truth[role]).max() < 8
    if name == "numbered-pairs":
        assert set(prompts(out)) == {"make it green"}


def test_patterns_name_the_endings(out):
    roles = {"source": "{stem}_edit.jpg", "target": "{stem}_origin.jpg"}
    data, _ = case("pair-endings")
    build(data, out, **roles)
    assert stored(out)["barn"]["src.jpg"] == (data / "barn_edit.jpg").read_bytes()


def test_a_captioners_question_is_not_the_prompt(out):
    data, truth = case("captioner-prompt")
    assert prompts(follow_advice(data, out, "same in every row")[0]) == truth["prompts"]


def test_tables_that_repeat_each_other(out):
    folders = follow_advice(case("overlapping-tables")[0], out, "repeat each other")
    assert [len(stored(folder)) for folder in folders] == [3, 3]


@pytest.mark.parametrize(
    ("options", "at"),
    [({"start": "start", "end": "end"}, 0.5), ({"start": "", "max_side": 16}, 1.5)],
)
def test_a_clip_keeps_its_sound(options, at, out):
    build(case("drops-sound")[0], out, **options)
    assert beep(stored(out)["000000000"]["tgt.mp4"]) == pytest.approx(at, abs=0.01)


def test_any_file_is_a_field(tmp_path, out):
    data, truth = case("field-npz")
    build(data, out, fields={"emb": "t5"}, shuffle=False)
    samples = wl.read(out, fields={"target": "tgt", "emb": "emb"})
    assert [float(sample["emb"].mean()) for sample in samples] == truth["values"]
    write_files(tmp_path, {"t.csv": "prompt,mesh\np,m/a.ply", "m/a.ply": b"\0ply"})
    build(tmp_path / "t.csv", tmp_path / "mesh", fields={"mesh": "mesh"})
    assert stored(tmp_path / "mesh") == {"000000000": {"txt": b"p", "mesh.ply": b"\0ply"}}


def test_sound_is_a_field_and_is_cut_with_its_clip(tmp_path, out):
    data, _ = case("field-sound")
    build(data, out, fields={"audio": "input_audio"})
    assert stored(out)["000000000"]["audio.wav"] == (data.parent / "w/a.wav").read_bytes()
    rows = [{"audio": data.parent / "w/a.wav", "tgt": data.parent / "v/a.mp4", "from": 0.25}]
    build(rows, tmp_path / "cut", start="from")
    assert beep(stored(tmp_path / "cut")["000000000"]["audio.wav"]) == pytest.approx(0.25, abs=0.01)


def test_a_window_cuts_every_clip_of_its_row(out):
    data, truth = case("window-field")
    build(data, out, start="start", end="end", fields={"depth": "depth"})
    (sample,) = wl.read(out, fields={"target": "tgt", "depth": "depth"})
    for name in ("target", "depth"):
        rows = sample[name].pixels.numpy()[0, :, 4]  # Eight bars spell each frame's number.
        bits = rows[:, rows.shape[1] // 16 :: rows.shape[1] // 8] > 127
        assert np.packbits(bits, axis=1, bitorder="little")[:, 0].tolist() == truth["frames"]


def test_frames_directly_in_the_named_folders(out):
    build(case("fps-ignored")[0], out, target="surf", fields={"mask": "surf_mask"}, fps=24)
    (sample,) = wl.read(out, fields={"target": "tgt", "region": "mask"})
    assert [sample[name].pixels.shape[1] for name in ("target", "region")] == [9, 9]


def test_a_stray_quote_in_a_csv_swallows_no_rows(tmp_path, out):
    write_files(tmp_path, {"t.csv": 'tgt,prompt\n0.png,"Make it\n1.png,hat\n2.png,to 27"\n'})
    with pytest.raises(wl.DataError, match="line 2: a quote is never closed"):
        build(tmp_path / "t.csv", out)


def test_signatures_are_neither_stored_nor_shown(tmp_path, out):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    write_files(tmp_path / "www", files("{}.png"))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "www")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        url = base + "/{}.png?X-Amz-Signature=SECRET"
        row = {"tgt": url, "key": url, "page": f"see {base}/?sig=SECRET", "watch": f"{base}/?v=7"}
        write_files(tmp_path / "in", {"t.jsonl": jsonl(row, "abc")})
        options = {"prompt": "", "workers": 1, "fields": {"note": "{page}"}}
        with pytest.raises(wl.DataError) as refusal:
            build(tmp_path / "in/t.jsonl", out, **options)
        outcome = build(tmp_path / "in/t.jsonl", out, allow=[base], **options)
        server.shutdown()
    assert (outcome.samples, outcome.rejected) == (2, 1)
    assert "SECRET" not in f"{outcome}{refusal.value}"
    assert {own["watch"] for own in columns(out).values()} == {f"{base}/?v=7"}
    for path in (path for path in out.rglob("*") if path.is_file()):
        data = path.read_bytes()
        text = str(pq.read_table(path).to_pydict()) if data[:4] == b"PAR1" else str(data)
        assert "SECRET" not in text, path
