"""Members that are not plain pictures or text."""

import bz2
import gzip
import io
import lzma
import tracemalloc
import wave

import av
import cbor2
import numpy as np
import pytest
import torch
import webdataset as wds
from safetensors.torch import save as save_tensors

import shard_tools
import wdsloader as wl
from tests.media.faults import read_all, read_member, recorded
from tests.media.made import clip, numbered_frames, save, texture
from tests.samples import npy_bytes, write_tar
from wdsloader.errors import SampleFault
from wdsloader.legacy.indexes import first_slots
from wdsloader.media.arrays import decode_array, view_array
from wdsloader.media.members import describe_member
from wdsloader.media.text import decode_json

ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def describe(suffix, data):
    return describe_member(suffix, 512, len(data), 0, data[:4096], lambda: data)


def npz(write=np.savez, **arrays):
    file = io.BytesIO()
    write(file, **arrays)
    return file.getvalue()


def wav():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    return file.getvalue()


def m4a():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_recorded_gzip():
    data, truth = recorded("member-gzip")
    for member in (truth["member"], "txt"):
        assert [s["prompt"] for s in read_all(data, prompt=member)] == truth["prompts"]


@pytest.mark.parametrize("name", ["member-npz", "safetensors-odd-dtype"])
def test_recorded_arrays(name):
    data, truth = recorded(name)
    (sample,) = read_all(data, target=truth.get("member", "tgt"))
    assert sample["target"].flatten().tolist() == truth["values"]


def test_a_tensor_of_an_odd_dtype_is_named_when_it_is_asked_for(tmp_path):
    data = save_tensors({"z": torch.ones(2), "q": torch.ones(2).to(torch.float8_e4m3fn)})
    with pytest.raises(wl.DataError, match="'q' is F8_E4M3"):
        read_member(tmp_path, "safetensors", data, "safetensors:q")


def test_what_webdataset_writes_is_read(tmp_path):
    picture, value = texture(24, 36), {"x": 3, "y": ["a", None]}
    members = {
        "txt.gz": "hello\n", "json.gz": value, "mp": value, "msg": value, "cls": 7,
        "cbor": cbor2.dumps(value),
        "ten": [ARRAY, ARRAY[0].astype(np.int16)], "npz": {"a": ARRAY, "b": ARRAY > 3},
        "one.tb": ARRAY, "npy.gz": ARRAY, "png.gz": picture, "mp4.gz": clip(numbered_frames(3)),
    }  # fmt: skip
    with wds.TarWriter(str(tmp_path / "a.tar")) as writer:
        for key in ("folder/0001", "folder/0002"):
            writer.write({"__key__": key} | members)
    names = [*members.keys() - {"ten", "npz"}, "ten:0", "ten:1", "npz:a", "npz:b", "mp:y.0"]
    _, sample = read_all(tmp_path / "a.tar", **{name: name for name in names})
    assert [sample[name] for name in ("txt.gz", "cls", "mp:y.0")] == ["hello", "7", "a"]
    assert [sample[name] for name in ("json.gz", "mp", "msg", "cbor")] == [value] * 4
    for name in ("ten:0", "npz:a", "one.tb", "npy.gz"):
        np.testing.assert_array_equal(sample[name], ARRAY)
    np.testing.assert_array_equal(sample["ten:1"], ARRAY[0].astype(np.int16), strict=True)
    np.testing.assert_array_equal(sample["npz:b"], ARRAY > 3)
    np.testing.assert_array_equal(sample["png.gz"].pixels[:, 0].permute(1, 2, 0), picture)
    assert sample["mp4.gz"].pixels.shape == (3, 3, 64, 96)


def test_a_pickle_inside_another_file_is_never_loaded(tmp_path):
    with pytest.raises(wl.DataError, match="does not hold plain numbers"):
        read_member(tmp_path, "npz", npz(z=np.array([{}], object)))
    with pytest.raises(wl.DataError, match="is a pickle"):
        read_member(tmp_path, "pyd.gz", gzip.compress(b"N."))


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("npz", npz(np.savez_compressed, z=ARRAY)),
        ("ten", bytes(wds.tenbin.encode_buffer([ARRAY]))),
        ("npy.gz", gzip.compress(npy_bytes(ARRAY), mtime=0)),
        ("cbor", cbor2.dumps({"a": [1.5, "b", {"c": 2**70}]})),
        ("mp", wds.writer.mp_dumps({"a": [1.5, "b", {"c": 2**40}]})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore")
def test_damage_raises_nothing_but_faults(suffix, data):
    random, faults = np.random.default_rng(0), 0
    for at in random.integers(0, len(data), 400):
        damaged = data[:at] + random.bytes(1) + (data[at + 1 :] if at % 5 else b"")
        try:
            member = describe(suffix, damaged)[0]
            (decode_json if member.kind == "json" else decode_array)(damaged, suffix)
        except SampleFault:
            faults += 1
    assert faults > 50


def test_a_huge_text_is_refused_without_being_read():
    for suffix in ("txt", "json", "caption", "mp"):
        (member,) = describe_member(suffix, 512, 2**30, 0, b"a" * 4096, pytest.fail)
        assert member.fault.startswith("is too large")


def test_a_text_that_unpacks_to_gigabytes_is_refused_in_little_memory(tmp_path):
    bomb = gzip.compress(b"a" * 2**22) * 512
    tracemalloc.start()
    try:
        with pytest.raises(wl.DataError, match="is too large: it unpacks to over"):
            read_member(tmp_path, "txt.gz", bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_an_npz_that_states_a_huge_array_is_refused():
    data = bytearray(npz(np.savez_compressed, z=ARRAY))
    at = data.index(b"PK\1\2") + 24
    data[at : at + 4] = (2**31).to_bytes(4, "little")
    assert describe("npz", bytes(data))[0].fault.startswith("is too large")


@pytest.mark.parametrize(
    ("suffix", "data", "kind"),
    [
        ("wav", wav(), "binary"),
        ("m4a", m4a(), "binary"),
        ("sound", m4a(), "binary"),
        ("bin", bytes([1, 2, 3]), "binary"),
        ("pose", ARRAY.tobytes(), "binary"),
        ("nii.gz", gzip.compress(bytes(99)), "binary"),
        ("cls", b"7", "text"),
        ("msg", b"hello", "text"),
        ("instruction", ("a" + "é" * 4000).encode(), "text"),
        ("txt", "hello".encode("utf-16"), "text"),
        ("caption", "café".encode("latin-1"), "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_binary_is_never_taken_for_text(suffix, data, kind):
    assert [(member.kind, member.fault) for member in describe(suffix, data)] == [(kind, None)]


def test_format_1_saw_the_new_kinds_as_text():
    odd = save_tensors({"z": torch.ones(2), "q": torch.ones(2).to(torch.float8_e4m3fn)})
    files = {
        "m4a": m4a(), "npz": npz(a=ARRAY, b=ARRAY), "png": save(texture(24, 24), "PNG"),
        "safetensors": odd, "txt.gz": gzip.compress(b"a"), "wav": wav(),
    }  # fmt: skip
    members = sorted(m for suffix, data in files.items() for m in describe(suffix, data))
    seen = first_slots([(m.suffix, m.kind, m.fault is None) for m in members])
    assert [members[place].suffix for place, _ in seen] == list(files)
    assert [slot[1:] for _, slot in seen] == [
        ("image", False), ("text", True), ("image", True), ("array", False), ("text", True),
        ("text", True),
    ]  # fmt: skip


def test_bfloat16_is_viewed_in_place():
    tensor = torch.from_numpy(ARRAY).bfloat16()
    data = save_tensors({"z": tensor})
    bits, dtype = view_array(memoryview(data), "safetensors")
    assert dtype == "bfloat16" and np.shares_memory(bits, np.frombuffer(data, np.uint8))
    np.testing.assert_array_equal(bits, tensor.view(torch.int16))


def test_recorded_compressed_shard():
    data, truth = recorded("folder-compressed-shard")
    assert [sample["key"] for sample in read_all(data, target="jpg")] == truth["keys"]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("module", "ending"), [(lzma, "txz"), (bz2, "tar.bz2")])
def test_other_compressed_shards_are_read_and_stay_so_in_a_purge(
    tmp_path, tmp_path_factory, module, ending
):
    png = save(texture(24, 24), "PNG")
    write_tar(tmp_path / "0.tar", {"BZh.txt": "a", "BZh.png": png})
    members = {"b.txt": "b", "b.png": png, "c.txt": "c", "c.png": png}
    packed = module.compress(write_tar(tmp_path / "x", members).read_bytes())
    (tmp_path / f"1.{ending}").write_bytes(packed)
    batches = wl.Loader(tmp_path, fields={"target": "png", "prompt": "txt"}, batch_size=1)
    assert sorted(batch["prompt"][0] for batch in batches) == ["a", "b", "c"]
    shard_tools.index(tmp_path, workers=1)
    shard_tools.remove(tmp_path, ["b"], purge=True)
    assert [sample["prompt"] for sample in read_all(tmp_path, prompt="txt")] == ["a", "c"]
    (rewritten,) = tmp_path.glob(f"*.{ending}")
    assert b"c.txt" in module.decompress(rewritten.read_bytes())
    for spoilt, cause in ((packed[:-9], "cut short"), (packed[:30] + packed[:29:-1], "damaged")):
        (loose := tmp_path_factory.mktemp("spoilt") / "1.bad").write_bytes(spoilt)
        with pytest.raises(wl.DataError, match=f"stream is {cause}"):
            read_all(loose, prompt="txt")
