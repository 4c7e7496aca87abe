"""What a loader makes of a set when it is told nothing special."""

import os
import shlex
import shutil
import stat

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import image_bytes, noise, triple, write_set, write_tar
from tests.tools.making import pairs, picture, write_csv, write_files
from tests.tools.running import call


def build(folder, rows, **options):
    shard_tools.build(rows, folder, workers=1, shuffle=False, **options)
    return folder


def edits(data, **options):
    """The numbers in the prompts of one epoch."""
    with wl.Loader(data, batch_size=2, threads=1, **options) as loader:
        rows = [
            row for batch in loader for row in zip(batch["prompt"], batch["valid"], strict=True)
        ]
    return sorted(int(prompt.split()[-1]) for prompt, valid in rows if valid)


def test_a_mended_prompt_is_delivered(tmp_path):
    build(tmp_path, pairs(3))
    shard_tools.annotate(tmp_path, [{"key": "000000001", "prompt": "mended 11"}])
    assert edits(tmp_path) == [0, 2, 11]
    assert [sample["prompt"] for sample in wl.read(tmp_path)] == ["edit 0", "mended 11", "edit 2"]
    assert edits(tmp_path, fields={"target": "tgt", "prompt": "txt"}) == [0, 2, 11]
    stored = wl.read(tmp_path, fields={"stored": "txt"})
    assert [sample["stored"] for sample in stored] == ["edit 0", "edit 1", "edit 2"]


def test_a_column_that_build_did_not_take_for_the_prompt_is_no_mended_one(tmp_path):
    rows = [row | {"edit": row["prompt"], "prompt": "scene 99"} for row in pairs(4)]
    build(tmp_path, rows, prompt="edit", shard_samples=2)
    assert edits(tmp_path) == [0, 1, 2, 3]
    shard_tools.annotate(tmp_path, [{"key": "000000003", "prompt": "mended 13"}])
    with pytest.raises(wl.DataError, match="column:caption;txt"):
        edits(tmp_path)
    shard_tools.annotate(tmp_path, [{"key": n, "prompt": f"mended {10 + n}"} for n in range(3)])
    assert edits(tmp_path) == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("member", "count"), [("ref", 1), ("ref_2", 1), ("reference", 1), ("refined", 0)]
)
def test_references_are_known_by_their_usual_names(tmp_path, member, count):
    write_tar(tmp_path / "a.tar", triple("a") | {f"a.{member}.png": image_bytes(noise(8, 8))})
    (sample,) = wl.read(tmp_path)
    assert len(sample.get("references", [])) == count


def test_references_are_delivered_if_any_sample_has_them(tmp_path):
    references = {f"b.ref{n}.png": image_bytes(noise(8, 8 * (n + 1))) for n in range(2)}
    write_tar(tmp_path / "with/a.tar", triple("a") | triple("b") | references)
    write_tar(tmp_path / "without/a.tar", triple("c"))
    (batch,) = wl.Loader([tmp_path / "with", tmp_path / "without"], batch_size=3, bucket=False)
    counts = batch["references_mask"].flatten(2).any(2).sum(1).tolist()
    assert dict(zip(batch["key"], counts, strict=True)) == {"a": 0, "b": 2, "c": 0}
    assert "references" not in next(iter(wl.Loader(tmp_path / "without", batch_size=1)))


def test_held_out_rows_are_left_out_of_training_only(tmp_path):
    splits = ["train", "TestA", "val", None, "validation_2", "testament", "validate", "train"]
    build(tmp_path, [row | {"split": one} for row, one in zip(pairs(8), splits, strict=True)])
    assert edits(tmp_path) == [0, 3, 5, 7]
    assert edits(wl.Shards(tmp_path, where=[("key", "<", "000000004")])) == [0, 3]
    assert edits(wl.Shards(tmp_path, where=[("split", "==", "val")])) == [2]
    assert len(list(wl.read(tmp_path))) == shard_tools.stats(tmp_path).samples == 8
    with pytest.raises(wl.DataError, match="split"):
        edits(wl.Shards(tmp_path, where=[("key", "==", "000000001")]))
    shard_tools.remove(tmp_path, ["000000000", "000000003", "000000005", "000000007"])
    assert edits(tmp_path) == [1, 2, 4, 6]


def test_exclude_takes_keys_as_people_save_them_and_refuses_others(tmp_path):
    build(tmp_path, pairs(6), shard_samples=3)
    shard_tools.remove(tmp_path, ["000000005"], purge=True)
    saved = ["\ufeff000000000", "3", "4.0\r\n", "", "5"]
    assert edits(wl.Shards(tmp_path, exclude=saved)) == [1, 2]
    assert edits(wl.Shards(tmp_path / "wds_data_0000.tar", exclude=saved)) == [1, 2]
    with pytest.raises(wl.DataError, match=r"1 of the keys in exclude, such as '6'.*'000000000'"):
        edits(wl.Shards(tmp_path, exclude=["3", "6"]))


def test_an_exact_key_in_exclude_fits_no_other(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"7.txt": "a", "07.txt": "b", "007.txt": "c"})
    left = wl.read(wl.Shards(tar, exclude=["07"]), fields={"prompt": "txt"})
    assert [sample["key"] for sample in left] == ["7", "007"]
    with pytest.raises(wl.DataError, match="fits several"):
        list(wl.read(wl.Shards(tar, exclude=["7.0"]), fields={"prompt": "txt"}))


def test_a_key_in_exclude_that_several_samples_have_is_refused(tmp_path):
    one = write_tar(tmp_path / "a.tar", triple("0") | triple("1"))
    write_tar(tmp_path / "b.tar", triple("0", seed=1) | triple("2"))
    assert edits(wl.Shards(tmp_path, exclude=["1"])) == [0, 0, 2]
    assert edits(wl.Shards([one, one], exclude=["0"])) == [1, 1]
    with pytest.raises(wl.DataError, match="several samples have the key '0'"):
        edits(wl.Shards(tmp_path, exclude=["0"]))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("field", "message"),
    [
        (wl.Field("msk", optional=True), "Did you mean 'mask'"),
        (wl.Field("maks", kind="mask", optional=True), "Did you mean 'mask'"),
        (wl.Field("depth", optional=True), "give its `kind`"),
        (wl.Field("column:scroe", optional=True), "Did you mean 'score'"),
        (wl.Field("depth", kind="mask", optional=True), None),
    ],
)
def test_an_optional_field_that_no_sample_has_must_be_meant(tmp_path, field, message):
    mask = image_bytes(np.zeros((24, 32), np.uint8))
    build(tmp_path, [row | {"mask": mask, "score": 1} for row in pairs(2)])
    fields = {"target": "tgt", "prompt": "txt", "extra": field}
    if message is None:
        assert edits(tmp_path, fields=fields) == [0, 1]
    else:
        with pytest.raises(wl.DataError, match=message):
            edits(tmp_path, fields=fields)


def test_a_set_may_lack_an_optional_source_or_prompt(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.tgt.png": image_bytes(noise(16, 16))})
    optional = {"source": wl.Field("src", optional=True), "prompt": wl.Field("txt", optional=True)}
    (batch,) = wl.Loader(tmp_path, fields=optional | {"target": "tgt"}, batch_size=1)
    assert batch["prompt"] == [""] and not batch["source_mask"].any()


def test_sets_that_were_built_apart_are_not_joined_by_their_row_numbers(tmp_path):
    rows = pairs(4)
    extra = [row | {"emb": np.full((2, 4), n, np.float32)} for n, row in enumerate(rows)]
    texts = [{"prompt": row["prompt"], "emb": row["emb"]} for row in extra]
    keyed = [row | {"key": f"{n:09d}"} for n, row in enumerate(texts)]
    build(tmp_path / "data", rows)

    def joined(name, rows):
        both = wl.Shards(tmp_path / "data", join=build(tmp_path / name, rows))
        return [
            int(one["emb"].max()) for one in wl.read(both, fields={"target": "tgt", "emb": "emb"})
        ]

    assert joined("same order", extra) == joined("keyed", keyed[::-1]) == [0, 1, 2, 3]
    with pytest.raises(wl.DataError, match="row numbers that name other samples"):
        joined("reversed", extra[::-1])
    with pytest.raises(wl.DataError, match="nothing shows that they name the same"):
        joined("no pictures", texts)


def test_a_repr_shows_no_secret():
    secret = "https://me:hunter2@127.0.0.1/a.tar?signature=hunter2"
    shown = repr(wl.Shards([secret], join=secret, index=secret, weight=2))
    assert "hunter2" not in shown
    assert shown.startswith("Shards(['https://127.0.0.1/a.tar'], weight=2, join=")


def test_a_cached_index_is_private(tmp_path, private_cache):
    write_set(tmp_path / "set", (1,))
    before = os.umask(0o022)
    try:
        list(wl.read(tmp_path / "set"))
    finally:
        os.umask(before)
    (index,) = private_cache.rglob("*.parquet")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (index.parent, index)] == [0o700, 0o600]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["my files", "my files/*.jpg", "in/pairs.csv", "in/rows.jsonl"])
def test_loose_files_and_tables_get_a_command_that_builds_them(tmp_path, given, capsys):
    write_csv(tmp_path / "in", 2)
    row = '{{"src": "img/{0}a.jpg", "tgt": "img/{0}b.jpg", "prompt": "edit {0}"}}\n'
    (tmp_path / "in/rows.jsonl").write_text(row.format(0) + row.format(1))
    for n in range(2):
        write_files(tmp_path / "my files", {f"{n}.jpg": picture(n), f"{n}.txt": f"edit {n}"})
    with pytest.raises(wl.DataError, match="wdsloader build") as refusal:
        wl.Loader(tmp_path / given, batch_size=1)
    command = shlex.split(str(refusal.value).split("`")[-2])
    assert call(capsys, *command[1:], "--workers=1")[0] == 0
    assert edits(command[-1], fields={"target": "tgt", "prompt": "txt"}) == [0, 1]
    shutil.rmtree(command[-1])
