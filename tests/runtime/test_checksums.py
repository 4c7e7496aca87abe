"""A member whose bytes have changed on disk is a bad sample, never a valid row."""

import tarfile

import numpy as np
import pytest
from safetensors.numpy import save

import shard_tools
import wdsloader as wl
from tests.samples import image_bytes, noise, npy_bytes, valid_keys, write_tar
from tests.servers import HttpServer
from wdsloader.fields.arrays import values as array_values

LATENT = np.ones((4, 8, 8), "f4")
MEMBERS = {
    "tgt.npy": npy_bytes(LATENT),
    "tgt.safetensors": save({"z": LATENT}),
    "tgt.png": image_bytes(noise(32, 32)),
    "tgt.jpg": image_bytes(noise(32, 32), "JPEG"),
    "txt": b"a caption that is long enough",
}


def indexed(folder, suffix):
    members = [(f"{n}.{suffix}", MEMBERS[suffix]) for n in range(3)]
    ends = bytes(2**17)  # A change near a tar's ends is taken for another tar.
    tar = write_tar(folder / "a.tar", [("0.bin", ends), *members, ("2.bin", ends)])
    shard_tools.index(folder, checksums=True, workers=1)
    return tar, {"prompt": "txt"} if suffix == "txt" else {"target": "tgt"}


def flip_a_bit(tar, name):
    with tarfile.open(tar) as file:
        member = file.getmember(name)
    data = bytearray(tar.read_bytes())
    data[member.offset_data + member.size - 8] ^= 1
    tar.write_bytes(data)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("suffix", MEMBERS)
def test_a_flipped_bit_costs_its_sample(tmp_path, caplog, suffix):
    tar, fields = indexed(tmp_path, suffix)
    flip_a_bit(tar, f"1.{suffix}")
    assert sorted(valid_keys(wl.Loader(tmp_path, fields=fields, batch_size=3))) == ["0", "2"]
    assert (
        "sample 1" in caplog.text
        and "is damaged: its bytes don't match the checksum" in caplog.text
    )
    assert [sample["key"] for sample in wl.read(tmp_path, fields=fields)] == ["0", "2"]


def test_from_a_server_too(tmp_path):
    tar, fields = indexed(tmp_path, "tgt.npy")
    flip_a_bit(tar, "1.tgt.npy")
    with (
        HttpServer(tmp_path) as server,
        wl.Loader(server.url, fields=fields, batch_size=3) as loader,
    ):
        assert sorted(valid_keys(loader)) == ["0", "2"]


def test_a_member_that_was_finite_is_not_searched_again(tmp_path, monkeypatch):
    members = {"0.tgt.npy": npy_bytes(LATENT), "1.tgt.npy": npy_bytes(LATENT * np.nan)}
    write_tar(tmp_path / "a.tar", members | {"2.tgt.npy": npy_bytes(LATENT)})
    shard_tools.index(tmp_path, checksums=True, workers=1)
    searched, is_finite = [], array_values.is_finite
    monkeypatch.setattr(array_values, "is_finite", lambda a: searched.append(1) or is_finite(a))
    loader = wl.Loader(tmp_path, fields={"target": "tgt"}, batch_size=3)
    assert sorted(valid_keys(loader.take(1))) == ["0", "2"]
    assert len(searched) == 1
