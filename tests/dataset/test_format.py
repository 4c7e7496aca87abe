"""Format 3: replaced members, checksums, variants, and the table that opening gives."""

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import shard_tools
import wdsloader as wl
from tests.samples import image_bytes, noise, npy_bytes, triple, valid_keys, write_set, write_tar
from wdsloader.dataset.format import editor
from wdsloader.dataset.format.columns import DROPPED, LIVE, REMOVED
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.key_finder import KeyFinder
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.gather.gatherer import GONE, READY
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.versions.commit import commit
from wdsloader.storage import Storage


def change(folder, edit):
    return commit(Storage(), str(folder), "test", edit)


def add(folder, name, members, places=None, **settings):
    tar = write_tar(folder / name, members)
    index = scan_shard(Storage(), str(tar), checksums=True)
    Storage().write_file(index_url(str(tar)), index.to_bytes())

    def edit(draft):
        vars(draft.manifest).update(settings)
        draft.add(name, index, places=places)

    return change(folder, edit)


def test_a_replaced_sample_keeps_its_place_and_columns(tmp_path):
    add(tmp_path, "a.tar", triple("a") | triple("b", seed=1) | triple("c", seed=2))
    columns = {"score": pa.array([1, 2, 3]), "drift": pa.array([0.5] * 3)}
    change(tmp_path, lambda draft: draft.set_columns([0, 1, 2], columns))
    before = open_set(storage := Storage(), tmp_path).revisions(storage, np.arange(3))
    recaptioned = triple("a") | {"a.txt": "mended"}
    add(tmp_path, "b.tar", triple("c", (16, 16)) | triple("d") | recaptioned, [2, NEW, 0])
    fields = {name: wl.Field(f"column:{name}", optional=True) for name in columns}
    found = wl.read(tmp_path, fields=fields | {"prompt": "txt"})
    assert [(s["key"], s["score"], s["drift"], s["prompt"]) for s in found] == [
        ("a", 1, 0.5, "mended"),
        ("b", 2, 0.5, "edit b"),
        ("c", 3, None, "edit c"),
        ("d", None, None, "edit d"),
    ]
    dataset = Dataset(storage, wl.Shards(tmp_path))
    assert dataset.shapes(storage, np.arange(4))["height"].tolist() == [32, 32, 16, 32]
    assert (dataset.table.revisions(storage, np.arange(3)) == before).tolist() == [
        False,
        True,
        False,
    ]
    assert next(wl.read(wl.Shards(tmp_path, version=2)))["prompt"] == "edit a"
    assert shard_tools.verify(tmp_path, workers=1).faults == []


def test_a_dropped_sample_may_come_back_and_a_removed_one_never(tmp_path):
    add(tmp_path, "a.tar", triple("a") | triple("b", seed=1))
    change(tmp_path, lambda draft: (draft.drop([0]), draft.remove([1])))
    table = open_set(storage := Storage(), tmp_path)
    places = table.key_finder(storage)[0].find(name_hashes(["a", "b"]))
    assert table.status(storage, places).tolist() == [DROPPED, REMOVED]
    add(tmp_path, "b.tar", triple("a", seed=5) | triple("b", seed=6), [0, 1])
    assert [sample["key"] for sample in wl.read(tmp_path)] == ["a"]


def test_tables_of_many_segments_are_edited_and_read_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(editor, "SEGMENT_ROWS", 3)
    monkeypatch.setattr(editor, "_OPEN_SEGMENTS", 2)
    keys = write_set(tmp_path, (2, 1, 3, 2, 2, 4), [(1, 8, 8), (1, 8, 16)])
    shard_tools.index(tmp_path, workers=1)
    order = np.random.default_rng(0).permutation(len(keys))

    def edit(draft):
        for places in np.array_split(order, 4):
            draft.set_columns(places, {"n": pa.array(places)})
            draft.remove(places[:1])

    assert len(change(tmp_path, edit).segments) == 4
    table = open_set(storage := Storage(), tmp_path)
    found = table.read_columns(storage, order, ["key", "n"])
    assert found["n"].to_pylist() == list(map(int, found["key"].to_pylist())) == order.tolist()
    assert np.flatnonzero(table.status(storage, order)).tolist() == [0, 4, 8, 11]
    widths = Dataset(storage, wl.Shards(tmp_path)).shapes(storage, order)["width"]
    assert widths.tolist() == (8 + 8 * (order % 2)).tolist()
    assert change(tmp_path, edit).number == 2


def test_keys_whose_hashes_begin_alike_are_told_apart():
    hashes = np.array([2**40 + n for n in (3, 1, 2, 1, 2, 0)], np.uint64)
    finder = KeyFinder(
        hashes.copy(), np.array([LIVE, DROPPED, REMOVED, REMOVED, LIVE, LIVE], np.int8)
    )
    wanted = np.array([2**40 + n for n in range(5)] + [0, 2**63], np.uint64)
    assert finder.find(wanted).tolist() == [5, 3, 4, 0, -1, -1, -1]
    assert finder.repeated() is None
    assert KeyFinder(hashes, np.zeros(6, np.int8)).repeated() == 1


def test_every_key_of_many_is_found():
    hashes = np.random.default_rng(0).integers(1, 2**64, 200_000, np.uint64)
    finder = KeyFinder(hashes[:150_000].copy(), np.zeros(150_000, np.int8))
    assert finder.find(hashes).tolist() == [*range(150_000), *[-1] * 50_000]
    assert KeyFinder(hashes[:0], np.zeros(0, np.int8)).find(hashes[:1]).tolist() == [-1]


def test_a_gather_has_what_it_takes_to_read_an_array_in_place(tmp_path):
    arrays = [np.ones((2, 4, 6), np.float16), np.full((2, 4, 6), np.nan, np.float32).T.copy().T]
    files = list(map(npy_bytes, arrays))
    tar = write_tar(tmp_path / "a.tar", {f"{n}.tgt.npy": data for n, data in enumerate(files)})
    shard_tools.index(tmp_path, checksums=True, workers=1)
    dataset = Dataset(storage := Storage(), wl.Shards(tmp_path, fields={"target": "tgt"}))
    rows = dataset.gather(storage, np.array([1, 0]))
    members = rows.members["target"][:, 0]
    assert rows.key.tolist() == ["1", "0"] and members["finite"].tolist() == [False, True]
    assert members["checksum"].tolist() == [xxhash.xxh3_64_intdigest(one) for one in files[::-1]]
    fortran, plain = (rows.forms[number] for number in members["form"])
    assert (fortran.start, plain.dtype, plain.shape) == (0, "float16", (2, 4, 6))
    start = members["offset"][1] + plain.start
    assert tar.read_bytes()[start : start + arrays[0].nbytes] == arrays[0].tobytes()


def test_checksums_are_added_once_and_never_sign_off_damage(tmp_path):
    write_set(tmp_path, (3,))
    tar, first = tmp_path / "shard-000.tar", shard_tools.index(tmp_path, workers=1)
    loader = wl.Loader(tmp_path, batch_size=1, threads=1)
    seen, state = valid_keys([next(iter(loader))]), loader.state_dict()
    assert shard_tools.verify(tmp_path, workers=1).checksums == 0
    assert shard_tools.index(tmp_path, checksums=True, workers=1).version == first.version + 1
    assert shard_tools.index(tmp_path, checksums=True, workers=1).scanned == 0
    resumed = wl.Loader(tmp_path, batch_size=1, threads=1)
    resumed.load_state_dict(state)
    assert sorted(seen + valid_keys(resumed)) == ["0000", "0001", "0002"]
    tar.write_bytes(tar.read_bytes().replace(b"edit 0001", b"edit 0009"))
    (fault,) = shard_tools.verify(tmp_path, workers=1).faults
    assert fault.endswith("sample 0001: txt is damaged: its checksum is wrong")
    with pytest.raises(wl.DataError, match=r"checksums are not those.*--force"):
        shard_tools.index(tmp_path, workers=1)
    shard_tools.index(tmp_path, force=True, workers=1)
    assert [sample["prompt"] for sample in wl.read(tmp_path)][1] == "edit 0009"
    assert shard_tools.verify(tmp_path, workers=1).faults == []


def test_a_turn_shows_one_variant_of_each_joined_set(tmp_path):
    def arrays(key, name, count):
        return {f"{key}.{name}@{n}.npy": npy_bytes(np.zeros((1, 2, 2 + n))) for n in range(count)}

    captions = {f"{key}.@{n}.txt": f"caption {n}" for key in "ab" for n in range(2)}
    latents = sorted((arrays("a", "tgt", 2) | arrays("b", "tgt", 2) | captions).items())
    add(tmp_path / "latents", "a.tar", latents, variants=2)
    add(tmp_path / "text", "a.tar", arrays("b", "t5", 3) | arrays("a", "t5", 3), variants=3)
    fields = {"target": "tgt", "emb": "t5", "prompt": "txt"}
    shards = wl.Shards(tmp_path / "latents", join=tmp_path / "text", fields=fields)
    dataset, turns = Dataset(storage := Storage(), shards), np.arange(7)
    places = turns % 2
    rows = dataset.gather(storage, places, turns)
    assert dataset.variants == 6 and (rows.status == READY).all()
    for name, count in (("target", 2), ("emb", 3)):
        planned = dataset.extents(storage, places, name, turns)["width"][:, 0]
        assert planned.tolist() == rows.members[name]["width"][:, 0].tolist()
        assert planned.tolist() == (2 + turns % count).tolist()
    assert {rows.forms[form].suffix for form in rows.members["prompt"]["form"][:, 0]} == {"txt"}
    assert shard_tools.verify(tmp_path / "latents", workers=1).faults == []


def test_only_shards_with_unlike_pairs_are_read_to_find_them(tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", triple("a") | {"a.ref.png": image_bytes(noise(8, 64))})
    shard_tools.index(tmp_path, workers=1)
    with monkeypatch.context() as patched:
        patched.setattr(Storage, "fetch", None)
        assert Dataset(Storage(), wl.Shards(tmp_path), purpose="training").counts.tolist() == [1]
    add(tmp_path, "b.tar", triple("b") | {"b.src.jpg": image_bytes(noise(8, 64), "JPEG")})
    dataset = Dataset(storage := Storage(), wl.Shards(tmp_path), purpose="training")
    assert dataset.unusable_counts.tolist() == [0, 1]
    assert "another aspect ratio" in next(dataset.left_out(storage, [1])).cause


def test_a_job_never_gets_members_that_no_longer_fit_its_plan(tmp_path):
    write_tar(tmp_path / "a.tar", triple("a") | triple("b"))
    shard_tools.index(tmp_path, workers=1)
    running = Dataset(storage := Storage(), wl.Shards(tmp_path))
    write_tar(tmp_path / "a.tar", triple("b", seed=1) | triple("a", (16, 16)))
    shard_tools.index(tmp_path, workers=1)
    assert running.gather(storage, np.arange(2)).status.tolist() == [GONE, READY]
