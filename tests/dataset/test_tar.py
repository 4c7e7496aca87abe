import io
import tarfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsloader as wl
from tests.samples import npy_bytes, triple, write_tar
from wdsloader.dataset.format.tar import walk_tar
from wdsloader.errors import SampleFault
from wdsloader.media.arrays import decode_array
from wdsloader.media.members import describe_member

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    path = tmp_path_factory.mktemp("tar") / "a.tar"

    def run(data):
        path.write_bytes(data)
        with open(path, "rb") as file:
            entries = list(walk_tar(file.fileno(), "a.tar"))
        assert all(0 < e.offset <= e.offset + e.length <= len(data) for e in entries)
        return {e.name: data[e.offset : e.offset + e.length] for e in entries}

    return run


@given(
    st.dictionaries(
        st.text("aé猫 =\n-", min_size=1, max_size=150), st.binary(max_size=600), max_size=4
    ),
    st.sampled_from(FORMATS[1:]),
)
def test_whatever_tarfile_writes_is_read_back(walk, members, format):
    assert walk(tar_bytes(members, format)) == members


SOUND = tar_bytes({"a.txt": b"x" * 600, "é" * 80 + ".txt": bytes(1024), "c.txt": b""})
END = 512 * 9  # where the end-of-archive marker starts


def test_a_cut_anywhere_is_noticed(walk):
    assert len(walk(SOUND[: END + 512])) == 3
    for length in [*range(0, END + 512, 37), *range(0, END + 1, 512)]:
        with pytest.raises(wl.DataError, match=r"a\.tar: .*(truncated|empty|not a tar)"):
            walk(SOUND[:length])


def test_a_blanked_header_does_not_pass_for_the_end(walk):
    with pytest.raises(wl.DataError, match="damaged"):
        walk(bytes(512) + SOUND[512:])


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, END), st.binary(min_size=1, max_size=12)), min_size=1, max_size=3
    )
)
def test_damage_is_refused_or_stays_in_bounds(walk, patches):
    data = bytearray(SOUND)
    for at, patch in patches:
        data[at : at + len(patch)] = patch
        header = at // 512 * 512
        if data[header + 257 : header + 262] == b"ustar":  # Mend the checksum, to get past it.
            data[header + 148 : header + 156] = b" " * 8
            data[header + 148 : header + 155] = b"%06o\0" % sum(data[header : header + 512])
    try:
        assert len(walk(bytes(data))) <= 4
    except wl.DataError as error:
        assert "a.tar" in str(error)


SAFETENSORS = b'{"z":{"dtype":"F16","shape":[2,1,2],"data_offsets":[0,8]}}'
ARRAYS = {
    "npy": npy_bytes([[1.0, 2.0]]),
    "safetensors": len(SAFETENSORS).to_bytes(8, "little") + SAFETENSORS + bytes(8),
}


@settings(max_examples=600)
@given(
    st.sampled_from(list(ARRAYS)), st.integers(0, 72), st.text("-0129,.()[]{}\"'eO<", max_size=4)
)
@pytest.mark.filterwarnings("ignore")
def test_damaged_arrays_are_faults(suffix, at, patch):
    data = ARRAYS[suffix][:at] + patch.encode() + ARRAYS[suffix][at + len(patch) :]
    member = describe_member(suffix, 512, len(data), 0, data, lambda: data)[0]
    if member.fault:
        with pytest.raises(SampleFault):
            decode_array(data, suffix)
    else:
        assert decode_array(data, suffix).nbytes < len(data)


def test_stock_webdataset_shards_are_read(tmp_path):
    import webdataset as wds

    with wds.ShardWriter(str(tmp_path / "s-%d.tar"), maxcount=2, verbose=0) as writer:
        for key in "abc":
            writer.write(
                {"__key__": key} | {n.partition(".")[2]: v for n, v in triple(key).items()}
            )
    assert [sample["prompt"] for sample in wl.read(tmp_path)] == ["edit a", "edit b", "edit c"]


def test_ascii_saved_as_utf16_without_a_mark_is_not_a_prompt(tmp_path):
    tar = write_tar(tmp_path / "a.tar", triple("0") | {"0.txt": "hello".encode("utf-16-le")})
    with pytest.raises(wl.DataError, match="not UTF-8"):
        list(wl.read(tar, on_error="raise"))


def test_zstd_is_named(walk):
    with pytest.raises(wl.DataError, match=r"not a tar file but zstd.*pipe:zstd -dc"):
        walk(pa.compress(SOUND, "zstd", asbytes=True))


def test_a_file_url_is_unquoted(tmp_path):
    tar = write_tar(tmp_path / "my données" / "a.tar", triple("0"))
    for place in (tar, tar.parent):
        assert [sample["shard"] for sample in wl.read(place.as_uri())] == [str(tar)]
