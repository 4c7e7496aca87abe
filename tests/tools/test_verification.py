import shutil

import pytest
import torch
from safetensors.torch import save

from shard_tools import build, index, remove, verify
from tests.paths import ROOT
from tests.samples import npy_bytes
from tests.tools.making import pairs, picture, write_tar


@pytest.fixture
def out(tmp_path):
    build(pairs(6), tmp_path, shard_samples=2)
    return tmp_path


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-2000])


TAR, INDEX = "wds_data_0001.tar", "wds_data_0001.tar.index.parquet"
DAMAGE = {
    "checksum": lambda out: flip(out / TAR, 1400),
    "truncated": lambda out: cut(out / TAR),
    "does not exist": lambda out: (out / TAR).unlink(),
    "index is missing": lambda out: (out / INDEX).unlink(),
    "index is damaged": lambda out: cut(out / INDEX),
    "index is stale": lambda out: (out / INDEX).write_bytes(
        (out / INDEX.replace("1", "2")).read_bytes()
    ),
    "shapes file does not match": lambda out: flip(next(out.rglob("*.bin")), 0),
    "shapes file is missing": lambda out: next(out.rglob("*.bin")).unlink(),
    "not valid JSON": lambda out: flip(out / "manifest.json", 0),
    "does not list it": lambda out: write_tar(out / "more.tar", {"a.txt": b""}),
}


def test_a_built_set_is_sound(out):
    result = verify(out, decode=True)
    assert (result.faults, result.samples, result.checksums) == ([], 6, 3)
    assert [verify(out, part=(n, 2)).shards for n in (0, 1)] == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message, out):
    DAMAGE[message](out)
    assert message in "\n".join(verify(out).faults)


def test_damage_to_a_set_of_the_first_format_is_named(tmp_path):
    shutil.copytree(ROOT / "tests/data/formats/v1/shards", out := tmp_path / "old")
    shutil.copy(out / INDEX.replace("1", "2"), out / INDEX)
    assert "index is stale" in verify(out, workers=1).faults[-1]


def test_every_fault_is_listed(out):
    (out / TAR).unlink()
    flip(out / "wds_data_0002.tar", 1400)
    first, second, *_ = verify(out).faults
    assert first.endswith("0001.tar: the shard does not exist")
    assert "0002.tar: its checksum" in second


def test_building_again_restores_a_lost_shard_and_hides_no_damage(out):
    (out / TAR).unlink()
    flip(out / "wds_data_0002.tar", 1400)
    assert build(pairs(6), out, shard_samples=2).written == 1
    assert "0002.tar: its checksum" in verify(out).faults[0]


@pytest.mark.slow
def test_the_tab_manifests_count_is_checked(out):
    (out / "data.txt").write_text("data\t7\t3\n")
    assert "states 7 samples" in verify(out / "data.txt").faults[0]


def test_decoding_finds_what_headers_hide(tmp_path):
    members = {
        "a.tgt.jpg": picture(size=(200, 200))[:9000], "a.txt": b"p",
        "b.tgt.jpg": picture(), "b.txt": b"\xff",
        "c.tgt.jpg": picture(),
    }  # fmt: skip
    tar = write_tar(tmp_path / "a.tar", members)

    def faulty_keys(**options):
        return sorted(fault.split("sample ")[1][0] for fault in verify(tar, **options).faults)

    assert faulty_keys() == ["c"]
    assert faulty_keys(decode=True) == ["a", "b", "c"]


@pytest.mark.slow
def test_a_damaged_column_file_is_named(out):
    flip(max(out.rglob("tables/*.parquet"), key=lambda path: path.stat().st_size), 60)
    assert "column file is damaged" in verify(out).faults[0]


def test_latents_that_are_not_finite_are_faults_until_removed(tmp_path):
    good, bad = torch.ones(4, 8, 8), torch.ones(4, 8, 8)
    bad[0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    members = {
        "a.tgt.npy": npy_bytes(good.numpy()),
        "b.tgt.npy": npy_bytes(bad.half().numpy()),
        "c.tgt.safetensors": save({"z": bad.bfloat16()}),
    }
    write_tar(tmp_path / "a.tar", members)
    index(tmp_path)
    assert verify(tmp_path).faults == []
    assert [fault.partition("sample ")[2] for fault in verify(tmp_path, decode=True).faults] == [
        "b: tgt.npy holds NaN or infinity: 2 of its 256 values",
        "c: tgt.safetensors:z holds NaN or infinity: 2 of its 256 values",
    ]
    remove(tmp_path, ["b", "c"])
    assert verify(tmp_path, decode=True).faults == []
