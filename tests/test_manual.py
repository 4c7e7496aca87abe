"""Runs the manual's examples. The blocks of one page build on each other."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

import shard_tools
from shard_tools.demo import scenes
from tests.paths import ROOT
from tests.samples import MIXED_SHAPES, image_bytes, noise, triple
from tests.servers import s3_server  # noqa: F401
from tests.tools.running import call

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = 20


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    rows = [("src", "tgt", "prompt", "score")]
    for number in range(SAMPLES):
        frames, *size = MIXED_SHAPES[number % len(MIXED_SHAPES)]
        source, target, _ = members = triple(number, size, frames, number)
        for name in (source, target):
            (folder / name).write_bytes(members[name])
        rows.append((source, target, f"edit {number}", number / SAMPLES))
    with open(folder / "pairs.csv", "w", newline="") as table:
        csv.writer(table).writerows(rows)
    (folder / "recipe.yaml").write_text(blocks(ROOT / "docs/guide/quick-start.md", "yaml")[0])
    return folder


@pytest.fixture
def workplace(downloaded, tmp_path, monkeypatch):
    shutil.copytree(downloaded, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)


def edits():
    picture = image_bytes(noise(32, 32), "JPEG")
    return [(picture, picture, f"edit {number}", 0.5) for number in range(SAMPLES)]


def names_of_the_reader(page, request):
    """What a page's examples take for granted."""
    if page == "storage.md":
        server, patch = map(request.getfixturevalue, ("s3_server", "monkeypatch"))
        patch.setenv("AWS_ACCESS_KEY_ID", server.options["key"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", server.options["secret"])
        server.client().create_bucket(Bucket="my-bucket")
        server.upload("data", "s3://my-bucket/edits")
        return {"endpoint": server.endpoint}
    if page == "post-training.md":
        pairs = Path("pairs.csv").read_text().splitlines()[1:]
        lines = ["{0},{1},{0},{2}".format(*line.split(",")) for line in pairs]
        Path("preferences.csv").write_text("\n".join(["src,chosen,rejected,prompt", *lines]))
    if page == "webdataset.md":
        rows = ({"src": a, "tgt": b, "prompt": text} for a, b, text, _ in edits())
        shard_tools.build(rows, "shards", name="ImgEdit", varedit=True, workers=1)
        Path("shards/SEEDEdit.txt").touch()
        return {"urls": "shards/wds_ImgEdit_0000.tar", "data_path": "shards", "buffersize": 100}
    if page == "README.md":
        shutil.copytree("data", "wdsloader-demo/demo-train")
    return {"device": "cpu", "epochs": 1} if page == "distributed.md" else {}


@pytest.mark.slow
@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run_without_a_skipped_sample(page, request, caplog):
    if page.parent.name == "guide":  # It promises to run on the demo's set, which has no scores.
        shard_tools.build(scenes.edits(SAMPLES, clip_every=4, seed=0), "data", workers=1)
    else:
        shard_tools.build("pairs.csv", "data", workers=1)
    names = names_of_the_reader(page.name, request)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    assert not [record.message for record in caplog.records if record.name == "wdsloader"]
    names.clear()  # closes the iterations that the examples left open


@pytest.mark.slow
@pytest.mark.usefixtures("workplace")
def test_the_commands_of_the_quick_start_succeed(capsys):
    lines = "".join(blocks(ROOT / "docs/guide/quick-start.md", "sh")).splitlines()
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wdsloader ")
    ]
    assert len(commands) == 6
    for command in commands:
        code, _, error = call(capsys, *command)
        assert code == 0, error
    assert "edit " in Path("preview.html").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_source_files_that_pages_name_exist():
    folders = ["wdsloader", "shard_tools", "tests", "benchmarks", "examples"]
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.[ch]")]
    files += [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    of_the_reader = {"encoders.py"}
    missing = [
        (page.name, name)
        for page in [*PAGES, ROOT / "CONTRIBUTING.md"]
        for name in re.findall(r"`([\w/]+\.(?:py|c|h))[` ]", page.read_text())
        if name not in of_the_reader and not any(file.endswith(f"/{name}") for file in files)
    ]
    assert not missing


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w/-]+\.md)\)", PAGES[0].read_text())) == {
        str(page.relative_to(ROOT / "docs")) for page in PAGES[1:]
    }
