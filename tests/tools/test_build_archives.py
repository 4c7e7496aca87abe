"""A table's paths are found inside archives, under other prefixes, and on object stores."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pytest

import wdsloader as wl
from shard_tools import build, verify
from shard_tools.build.files import archives
from shard_tools.build.write import writing
from tests.servers import bucket, s3_server  # noqa: F401
from tests.tools.advice import follow_advice
from tests.tools.making import (
    pairs,
    picture,
    snapshot,
    stored,
    write_files,
    write_parquet,
    write_tar,
)
from wdsloader.storage import Storage

pytestmark = pytest.mark.slow

FILES = {
    f"{side}/{n}.jpg": picture(2 * n + (side == "tgt")) for side in ("src", "tgt") for n in range(4)
}
TABLE = "src,tgt,prompt\n" + "".join(f"src/{n}.jpg,tgt/{n}.jpg,edit {n}\n" for n in range(4))
EXPECTED = {
    f"{n:09d}": {
        "src.jpg": FILES[f"src/{n}.jpg"],
        "tgt.jpg": FILES[f"tgt/{n}.jpg"],
        "txt": b"edit %d" % n,
    }
    for n in range(4)
}
PACKERS = {
    "tar": bytes,
    "tar.gz": gzip.compress,
    "tar.xz": lzma.compress,
    "tar.bz2": bz2.compress,
    "tar.zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def packed(kind, files):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.LNKTYPE, data, b""
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return PACKERS[kind](file.getvalue())


def split(name, data, endings):
    size = -(-len(data) // len(endings))
    return {name + ending: data[n * size : (n + 1) * size] for n, ending in enumerate(endings)}


@pytest.fixture
def run(tmp_path):
    def run(files, data="t.csv", **options):
        write_files(tmp_path / "in", {"t.csv": TABLE} | files)
        return build(tmp_path / "in" / data, tmp_path / "out", **{"workers": 1} | options)

    return run


@pytest.fixture
def passes(monkeypatch):
    """The archives that were opened, once for each time."""
    opened, check = [], archives._check_parts
    monkeypatch.setattr(archives, "_check_parts", lambda a: (opened.append(a.name), check(a)))
    return opened


@pytest.mark.parametrize("kind", [*PACKERS, "zip"])
@pytest.mark.parametrize(
    "endings", [[""], [".partaa", ".partab", ".partac"], [f".{n}" for n in range(1, 12)]]
)
def test_every_kind_of_archive_whole_or_split(kind, endings, run, tmp_path):
    outcome = run(split(f"files.{kind}", packed(kind, FILES), endings))
    assert (stored(tmp_path / "out"), outcome.notes) == (EXPECTED, [])


@pytest.mark.parametrize("data", ["all.tar.gz", "all.tar.gz.00", "all.tar.gz.*"])
def test_the_table_may_lie_last_in_the_archive(data, tmp_path, passes):
    files = {f"set/{name}": data for name, data in (FILES | {"pairs.csv": TABLE.encode()}).items()}
    write_files(tmp_path, split("all.tar.gz", packed("tar.gz", files), [".00", ".01"]))
    outcome = build(tmp_path / data, tmp_path / "out", workers=1)
    assert (stored(tmp_path / "out"), outcome.notes, passes) == (EXPECTED, [], ["all.tar.gz"])


def test_archives_may_stand_for_the_subfolders(tmp_path):
    for side, data in (("source", picture(0)), ("edited", picture(1))):
        write_tar(tmp_path / f"in/{side}.tar", {"x.jpg": data})
    build(tmp_path / "in", tmp_path / "out", workers=2)
    assert stored(tmp_path / "out") == {"x": {"src.jpg": picture(0), "tgt.jpg": picture(1)}}


def test_a_stream_is_read_once_for_only_what_is_needed_also_after_a_kill(
    run, tmp_path, passes, monkeypatch
):
    others = {f"other/{n}.jpg": picture(n, (200, 200)) for n in range(4)}
    files = {"src.tar.gz": packed("tar.gz", others | FILES), "unrelated.tar.gz": b"junk"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writing, "write_shard", lambda *_: 1 / 0)
        run(files)
    (pack,) = (tmp_path / "out/.build").glob("*.pack")
    assert pack.stat().st_size == sum(map(len, FILES.values()))
    build(tmp_path / "in/t.csv", tmp_path / "out", workers=1)
    assert (stored(tmp_path / "out"), passes) == (EXPECTED, ["src.tar.gz"])


@pytest.mark.parametrize(
    ("kind", "keep", "message"),
    [
        ("tar", [0, 2], "part before files.tar.2 is missing"),
        *((k, [0], "last part is missing") for k in [*PACKERS, "zip"]),
    ],
)
def test_a_missing_part_is_named(kind, keep, message, run):
    parts = list(split(f"files.{kind}", packed(kind, FILES), [".0", ".1", ".2"]).items())
    with pytest.raises(wl.DataError, match=message):
        run(dict(parts[n] for n in keep))


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_an_archive_that_inflates_too_far_is_refused(kind, run, monkeypatch):
    monkeypatch.setattr(archives, "INFLATION_ALLOWANCE", 0)
    with pytest.raises(wl.DataError, match="the limit is 200 times its size"):
        run({f"files.{kind}": packed(kind, {"tgt/0.jpg": bytes(2**22)})})


def test_names_and_links_in_an_archive_lead_nowhere_else(run, tmp_path):
    write_files(tmp_path, {"private.jpg": picture(9)})
    odd = {
        "../escape.jpg": picture(),
        f"{tmp_path}/rooted.jpg": picture(),
        "kept/x.jpg": FILES["tgt/2.jpg"],
    }
    links = {"tgt/2.jpg": "kept/x.jpg", "tgt/3.jpg": str(tmp_path / "private.jpg")}
    assert run({"files.tar.gz": packed("tar.gz", odd | FILES | links)}).rejected == 1
    assert stored(tmp_path / "out") == dict(list(EXPECTED.items())[:3])
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "private.jpg"}


@pytest.mark.parametrize("kind", ["tar.gz", "zip", None])
@pytest.mark.parametrize(
    ("old", "new"), [("", "v2/"), ("data/", ""), ("a/", "b/c/"), ("/mnt/theirs/", "")]
)
def test_a_unique_prefix_is_found_and_said(old, new, kind, run, tmp_path):
    files = {new + name: data for name, data in FILES.items()}
    files = {f"files.{kind}": packed(kind, files)} if kind else files
    files["t.csv"] = TABLE.replace("src/", f"{old}src/").replace("tgt/", f"{old}tgt/")
    if old and new:
        write_files(tmp_path / "in", files)
        (renamed,) = follow_advice(tmp_path / "in/t.csv", tmp_path / "out", "--rename a/=b/c/")
        assert stored(renamed) == EXPECTED
        return
    outcome = run(files)
    assert stored(tmp_path / "out") == EXPECTED
    assert f"source {old}src/0.jpg was found as {new}src/0.jpg" in outcome.notes[0]


@pytest.mark.parametrize("kind", ["tar.gz", None])
def test_a_missing_file_is_never_replaced_by_a_namesake(kind, run, tmp_path):
    def given(files):
        return {f"files.{kind}": packed(kind, files)} if kind else files

    with pytest.raises(wl.DataError, match="source is missing"):
        run(given({name: data for name, data in FILES.items() if "tgt" in name}))
    assert run(given({n.replace("src/3", "old/src/3"): d for n, d in FILES.items()})).rejected == 1


def test_two_possible_prefixes_need_a_rename(run, tmp_path):
    files = {
        f"{top}/{name}": data + top.encode() * (top == "b")
        for top in "ab"
        for name, data in FILES.items()
    }
    with pytest.raises(wl.DataError, match=r"(?s)could be a/src/0.jpg or b/src/0.jpg.*--rename"):
        run({"files.zip": packed("zip", files)})
    run({}, rename={"": "a/"})
    assert stored(tmp_path / "out") == EXPECTED


def test_parts_and_workers_change_no_byte(run, tmp_path):
    halves = [{n: d for n, d in FILES.items() if side in n} for side in ("src", "tgt")]
    run({f"{n}.tar.gz": packed("tar.gz", half) for n, half in enumerate(halves)}, shard_samples=2)
    for options in ({"part": "1/2"}, {"part": "0/2"}, {"merge": True}):
        build(tmp_path / "in/t.csv", tmp_path / "parts", shard_samples=2, workers=2, **options)
    assert snapshot(tmp_path / "parts") == snapshot(tmp_path / "out")


def test_tables_roots_and_the_output_on_s3(s3_server, bucket, tmp_path, private_cache):  # noqa: F811
    options = {"storage_options": s3_server.options, "workers": 1}
    tgt = {name: data for name, data in FILES.items() if "tgt" in name}
    files = {name: FILES[name] for name in FILES.keys() - tgt} | {"t.csv": TABLE.encode()}
    files |= split("tgt.tar.gz", packed("tar.gz", tgt), [".00", ".01"])
    further = write_parquet(tmp_path / "t.parquet", pairs(6)[4:])
    files["../embedded/t.parquet"] = further.read_bytes()
    with Storage(s3_server.options) as storage:
        for name, data in files.items():
            storage.write_file(f"{bucket}/in/{name}".replace("in/../", ""), data)
    assert build(f"{bucket}/in/t.csv", f"{bucket}/out", **options).notes == []
    assert build(f"{bucket}/in", f"{bucket}/out", **options).written == 0
    assert (
        build(f"{bucket}/embedded/*.parquet", f"{bucket}/out", append=True, **options).samples == 6
    )
    assert verify(f"{bucket}/out", **options).faults == []
    build(f"{bucket}/out", tmp_path / "out", where="key < '000000004'", **options)
    assert stored(tmp_path / "out") == EXPECTED
    assert not list(private_cache.rglob(".build*"))


def test_a_shard_in_xz_is_read_as_an_archive(tmp_path):
    members = {f"{key}.{name}": data for key, own in EXPECTED.items() for name, data in own.items()}
    write_files(tmp_path, {"in/0.tar.xz": packed("tar.xz", members)})
    build(tmp_path / "in", tmp_path / "out")
    assert stored(tmp_path / "out") == EXPECTED


def test_gzip_may_be_padded_but_not_damaged(run, tmp_path):
    data = packed("tar.gz", FILES)
    for at in (12, len(data) // 2):
        with pytest.raises(wl.DataError, match="the archive is damaged"):
            run({"files.tgz": data[:at] + b"\xff" * 8 + data[at + 8 :]})
    run({"files.tgz": data + bytes(500)})
    assert stored(tmp_path / "out") == EXPECTED
