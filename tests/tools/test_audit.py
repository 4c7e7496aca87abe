"""`audit` on whole data sets."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import ImageOps

import shard_tools
import wdsloader as wl
from shard_tools.audit import measuring, tasks
from tests.samples import clip_bytes, write_tar
from tests.tools.running import call
from tests.tools.scenes import jpeg, painted, scene, view

FOUND = ("drift", "drift_dx", "edited_share", "tint", "mirrored", "source_group")
SMALL = (160, 128)
SHIFTED = (0.96, 0.96, 0.02, -0.01)


def pair(key, seed, transform=(1, 1, 0, 0), edit=painted):
    whole = scene(seed, SMALL)
    source, target = view(whole), edit(view(whole, transform))
    return {"key": key, "src": jpeg(source), "tgt": jpeg(target), "prompt": f"edit {key}"}


def rows():
    copy = pair("copy", 0) | {"src": jpeg(view(scene(0, SMALL), size=(120, 96)), 60)}
    unrelated = pair("unrelated", 4) | {"tgt": pair("", 5)["tgt"]}
    others = pair("same", 2, edit=lambda one: one), pair("mirrored", 3, edit=ImageOps.mirror)
    return [pair("aligned", 0), pair("<b>shifted", 1, SHIFTED), *others, unrelated, copy]


def build(folder, samples, **options):
    named = [{name: value for name, value in row.items() if name != "key"} for row in samples]
    shard_tools.build(named, folder, workers=1, **options)
    return folder


def columns(folder):
    """By the name in each prompt."""
    shard_tools.export(folder, table := folder.parent / "table.parquet")
    prompts = {one["key"]: one["prompt"] for one in wl.read(folder, fields={"prompt": "txt"})}
    return {prompts[row["key"]][5:]: row for row in pq.read_table(table).to_pylist()}


def findings(folder):
    return {key: [row[name] for name in FOUND] for key, row in columns(folder).items()}


def audit(*arguments, **options):
    return shard_tools.audit(*arguments, workers=1, **options)


@pytest.fixture
def data(tmp_path):
    return build(tmp_path / "data", rows())


def test_the_findings_become_columns(data):
    result, found = audit(data), columns(data)
    assert (result.samples, result.measured, result.version) == (6, 6, 2)
    assert (result.drifted, result.unedited, result.mirrored, result.source_groups) == (1, 1, 1, 5)
    shifted = found["<b>shifted"]
    transform = [shifted[f"drift_{name}"] for name in ("sx", "sy", "dx", "dy")]
    assert transform == pytest.approx(SHIFTED, abs=0.002)
    assert found["aligned"]["drift"] < 1 and shifted["drift"] == pytest.approx(47.8, abs=1)
    assert found["unrelated"]["drift"] is found["mirrored"]["drift_sx"] is None
    assert found["copy"]["source_group"] == found["aligned"]["source_group"]
    assert not any(name.startswith("wds:") or name == "overlap" for name in shifted)


@pytest.mark.slow
def test_every_filter_and_option_of_the_report_works(data, tmp_path):
    benchmark = build(tmp_path / "benchmark", [pair("theirs", 1)])
    report = " ".join(audit(data, against=benchmark).report)
    kept = [
        len(wl.Loader(wl.Shards(data, where=eval(where)), batch_size=1))
        for where in re.findall(r"where=(\[.*?\])", report)
    ]
    assert kept == [3, 4, 5, 5, 5]
    assert 'wl.Field("tgt", fit="measured")' in report


def test_measured_pairs_arrive_lined_up(data):
    audit(data)

    def difference(target):
        fields = {"source": "src", "target": target}
        shifted = wl.Shards(data, where=[("drift", ">", 2)])
        (batch,) = wl.Loader(shifted, fields=fields, batch_size=1, dtype="uint8")
        return (batch["source"].float() - batch["target"]).abs()[..., 90:, :].mean()

    assert difference(wl.Field("tgt", fit="measured")) < 5 < 15 < difference("tgt")


@pytest.mark.slow
def test_only_new_and_changed_samples_are_measured(tmp_path):
    def table(samples):
        for row in samples:
            for side in ("src", "tgt"):
                (tmp_path / f"{row['key']}-{side}.jpg").write_bytes(row[side])
        named = [
            row | {side: f"{row['key']}-{side}.jpg" for side in ("src", "tgt")} for row in samples
        ]
        (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, named)))
        shard_tools.build(tmp_path / "pairs.jsonl", data, overwrite=True, workers=1)

    data = tmp_path / "data"
    table([pair("a", 0), pair("b", 1), pair("c", 2)])
    version = audit(data).version
    again = audit(data)
    assert (again.measured, again.version, again.pairs) == (0, version, 3)
    table([pair("a", 0) | {"prompt": "edit A"}, pair("b", 1, SHIFTED), pair("c", 2), pair("d", 2)])
    assert columns(data)["b"]["drift"] is None
    assert audit(data).measured == 2
    found = columns(data)
    assert found["A"]["drift"] < 1 < 40 < found["b"]["drift"]
    assert found["d"]["source_group"] == found["c"]["source_group"]


def test_a_killed_audit_goes_on(data, monkeypatch):
    monkeypatch.setattr(measuring, "RUN_LENGTH", 2)
    run, done = tasks.run, []

    def run_two(task):
        if len(done) == 2:
            raise KeyboardInterrupt
        done.append(run(task))
        return done[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "run", run_two)
        audit(data)
    result = audit(data)
    assert (result.measured, result.pairs, result.drifted) == (2, 6, 1)
    assert not list((data / "_wdsloader/audit").rglob("*.parquet"))


@pytest.mark.slow
def test_parts_and_workers_give_the_same_columns(data, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "RUN_LENGTH", 2)
    shard_tools.audit(data, workers=2)
    other = build(tmp_path / "other", rows())
    assert audit(other, part="0/2").measured == 4
    with pytest.raises(wl.DataError, match="2 samples are not measured yet"):
        audit(other, merge=True)
    assert audit(other, part="1/2").version is None
    assert audit(other, merge=True).measured == 0
    assert findings(other) == findings(data)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("ray") is None, reason="needs the ray extra")
def test_ray_gives_the_same_columns(data, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    other = build(tmp_path / "other", rows())
    program = "import sys, shard_tools; shard_tools.audit(sys.argv[1], engine='ray')"
    subprocess.run([sys.executable, "-c", program, other], check=True)
    audit(data)
    assert findings(other) == findings(data)


@pytest.mark.slow
def test_marks_of_overlap_add_up_and_a_new_sample_is_not_clear_until_compared(data, tmp_path):
    first = build(tmp_path / "first", [pair("x", 0)])
    write_tar(
        tmp_path / "second/a.tar", {"y.jpg": jpeg(painted(view(scene(5, SMALL), size=(80, 64))))}
    )
    audit(data, against=first)
    audit(data, against=tmp_path / "second")
    marked = {key for key, row in columns(data).items() if row["overlap"]}
    assert marked == {"aligned", "copy", "unrelated"}
    build(data, [pair("new", 9)], append=True)
    assert audit(data, against=first).not_compared == 1
    assert columns(data)["new"]["overlap"] is None
    audit(data, against=[first, tmp_path / "second"])
    assert columns(data)["new"]["overlap"] is False


def test_a_bad_file_is_named_and_the_others_are_measured(tmp_path):
    good = pair("good", 0)
    members = {
        f"{key}.{side}.jpg": good[side] for key in ("good", "bad") for side in ("src", "tgt")
    }
    members["bad.tgt.jpg"] = members["bad.tgt.jpg"][:2000]
    write_tar(tmp_path / "data/a.tar", members)
    shard_tools.index(tmp_path / "data", workers=1)
    result = audit(tmp_path / "data")
    assert result.pairs == 1 and len(result.faults) == 1
    assert result.faults[0].startswith("sample bad: tgt.jpg ")


@pytest.mark.slow
def test_clips_are_measured_on_a_few_frames(tmp_path):
    whole = scene(0, SMALL)

    def clip(*transforms):
        return clip_bytes([np.asarray(view(whole, transform)) for transform in transforms])

    still = clip(*[(1, 1, 0, 0)] * 9)
    panning = clip(*[(1, 1, 0.005 * frame, 0) for frame in range(9)])
    samples = [("edit shifted", clip(*[SHIFTED] * 9)), ("edit panning", panning)]
    data = build(tmp_path / "data", [{"src": still, "tgt": tgt, "prompt": p} for p, tgt in samples])
    audit(data, page=tmp_path / "page.html")
    found = columns(data)
    assert found["shifted"]["drift"] == pytest.approx(47.8, abs=1.5)
    assert found["panning"]["drift"] is None


def test_in_a_set_of_single_pictures_only_copies_are_looked_for(tmp_path):
    members = {f"{row['key']}.jpg": row["src"] for row in rows()}
    members |= {f"{row['key']}.txt": row["prompt"] for row in rows()}
    write_tar(tmp_path / "data/a.tar", members)
    shard_tools.index(tmp_path / "data", workers=1)
    result, found = audit(tmp_path / "data"), columns(tmp_path / "data")
    assert (result.pairs, result.source_groups) == (0, 5) and found["copy"]["drift"] is None
    assert found["copy"]["source_group"] == found["aligned"]["source_group"]


def test_a_set_without_pictures_is_refused(tmp_path):
    write_tar(tmp_path / "a.tar", {"0.txt": "a prompt"})
    shard_tools.index(tmp_path, workers=1)
    with pytest.raises(wl.DataError, match="no pictures to compare"):
        audit(tmp_path)


def test_the_command_reports_and_writes_a_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    members = {f"{row['key']}.{side}.jpg": row[side] for row in rows() for side in ("src", "tgt")}
    write_tar(tmp_path / "data/a.tar", members)
    shard_tools.index("data", workers=1)
    code, output, error = call(capsys, "audit", "data", "--workers", 1)
    assert code == 0, error
    assert "Drift: 1 of 6 targets" in output and "No edit: 1 pair" in output
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;b&gt;shifted" in page and "<b>shifted" not in page
    assert page.count("<article>") == 3 and ">after<" in page
