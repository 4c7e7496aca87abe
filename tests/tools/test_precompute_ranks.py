"""`precompute` on several ranks, beside another call, and after a crash."""

import multiprocessing
import os
import signal
import time
from functools import partial

import pytest

import shard_tools
import wdsloader as wl
from shard_tools.precompute.precompute import precompute
from tests.samples import write_set
from tests.tools.encoders import by_key, text_encoder, text_of, vae
from tests.tools.precomputing import TEXT, encoded, rows

pytestmark = pytest.mark.slow
PRELOAD = [__name__]


def test_ranks_share_one_shard_evenly_and_the_last_writes_the_manifest(tmp_path, out):
    keys = write_set(tmp_path / "data", (20,), shapes=[(1, 16, 16)])
    shares = []
    for rank in (2, 0, 3, 1):
        assert not (out / "manifest.json").exists()
        shares.append(encoded(tmp_path / "data", out, rank=rank, world_size=4))
        if len(shares) == 1:
            with pytest.raises(wl.DataError):
                wl.Loader(out, batch_size=1)
    assert [len(share) for share in shares] == [5] * 4
    assert sorted(by_key(out)) == sorted(key for share in shares for key in share) == keys


def test_shares_are_even_in_pixels(tmp_path, out):
    write_set(tmp_path / "data", (10,), shapes=[(9, 16, 16)] + [(1, 16, 16)] * 9)
    assert encoded(tmp_path / "data", out, rank=0, world_size=2) == ["0000"]


def test_there_may_be_more_ranks_than_samples(tmp_path, out):
    write_set(tmp_path / "data", (2,))
    done = [precompute(tmp_path / "data", out, vae, rank=r, world_size=5) for r in range(5)]
    assert sum(one.encoded for one in done) == done[-1].samples == 2
    assert done[-1].version == 1


def test_after_an_error_nothing_is_lost_and_other_ranks_share_the_rest(data, out):
    def fails(batch):
        if batch["key"] == ["06"]:
            raise KeyboardInterrupt
        return vae(batch)

    with pytest.raises(KeyboardInterrupt):
        precompute(data, out, fails)
    shares = [encoded(data, out, rank=rank, world_size=3) for rank in range(3)]
    assert shares == [["06", "07"], ["08", "09"], ["10", "11"]]
    assert len(by_key(out)) == 12


def run_rank(data, out, rank, world_size, killed_at, start):
    def fn(batch):
        if batch["key"] == [killed_at]:
            while not list(out.glob(".build-*/.*.part")) or not list(out.glob("*/*/*.json")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return vae(batch)

    start.wait()
    precompute(data, out, fn, rank=rank, world_size=world_size)


def run_ranks(data, out, world_size, killed_at=None):
    context = multiprocessing.get_context("forkserver")
    start = context.Barrier(world_size)
    ranks = [
        context.Process(target=run_rank, args=(data, out, r, world_size, killed_at, start))
        for r in range(world_size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def test_sigkill_loses_at_most_a_shard_and_leaves_no_litter(data, out):
    assert run_ranks(data, out, 1, killed_at="07") == [-signal.SIGKILL]
    shares = [encoded(data, out, rank=rank, world_size=2) for rank in range(2)]
    assert shares == [["04", "05", "06", "07"], ["08", "09", "10", "11"]]
    assert len(by_key(out)) == 12
    assert len(list(out.glob("*.tar"))) == 3
    assert not [*out.glob(".build*"), *out.glob("_wdsloader/precompute/*")]


def test_ranks_that_end_together_make_one_version(data, tmp_path):
    for attempt in range(3):
        assert run_ranks(data, out := tmp_path / str(attempt), 4) == [0] * 4
        assert len(by_key(out)) == 12
        assert len(list(out.glob("_wdsloader/versions/*"))) == 1


def test_a_tar_without_its_receipt_is_done_again_and_deleted(data, out):
    encoded(data, out, rank=1, world_size=2)
    for receipt in out.glob("_wdsloader/precompute/*"):
        receipt.unlink()
    assert len(encoded(data, out)) == len(by_key(out)) == 12
    assert len(list(out.glob("*.tar"))) == 3


def test_two_jobs_that_overlap_store_each_sample_once(data, out):
    """As when a rank of an earlier job is still alive."""

    def fn(batch):
        if batch["key"] == ["01"]:
            precompute(data, out, vae, rank=1, world_size=5)
            precompute(data, out, vae, rank=4, world_size=5)
        return vae(batch)

    assert precompute(data, out, fn).samples == len(by_key(out)) == 12
    shard_tools.remove(data, ["03", "11"])
    assert precompute(data, out, vae).samples == len(by_key(out)) == 10


def test_a_rank_may_begin_the_call_for_other_samples_while_one_ends_the_first(data, out):
    low, high = (wl.Shards(data, where=[("score", op, 5)]) for op in ("<", ">="))

    def fn(batch):
        if batch["key"] == ["07"]:
            while not list(out.glob(".build-*/.*.part")):
                time.sleep(0.01)
            assert precompute(low, out, vae, rank=1, world_size=2).samples == 5
        return vae(batch)

    precompute(low, out, vae, rank=0, world_size=2)
    precompute(high, out, fn, rank=0, world_size=2)
    assert encoded(high, out, rank=1, world_size=2) == ["08", "09", "10", "11"]
    assert len(by_key(out)) == 12


@pytest.mark.parametrize("later_ranks", [1, 2])
@pytest.mark.parametrize("change", ["append", "annotate", "remove"])
def test_a_long_call_keeps_what_another_made_of_newer_data(data, out, caplog, change, later_ranks):
    low, high = (wl.Shards(data, where=[("score", op, 6)]) for op in ("<", ">="))
    captions = {f"{n:02d}": f"edit {n}" for n in range(12)}
    later = partial(precompute, high, out, text_encoder, fields=TEXT, world_size=later_ranks)

    def fn(batch):
        if batch["key"] == ["02"]:
            if change == "append":
                added = [one | {"score": n} for one, n in zip(rows([19, 20]), (0, 9), strict=True)]
                shard_tools.build(added, data, append=True, workers=1)
                captions.update({"19": "edit 19", "20": "edit 20"})
            elif change == "annotate":
                shard_tools.annotate(data, [{"key": k, "caption": "new"} for k in ("03", "06")])
                captions.update({"03": "new", "06": "new"})
            else:
                shard_tools.remove(data, ["03", "06"])
                del captions["03"], captions["06"]
            later(rank=0)
        return text_encoder(batch)

    assert precompute(low, out, fn, fields=TEXT).missing == 0
    assert ("no result for 1 of them" in caplog.text) == (change != "remove")
    assert later(rank=later_ranks - 1).missing == 0
    left = {"append": ["19"], "annotate": ["03"], "remove": []}[change]
    assert sorted(by_key(out, emb="t5")) == sorted(captions.keys() - left)
    assert encoded(data, out, text_encoder, fields=TEXT) == left
    assert {key: text_of(one["emb"]) for key, one in by_key(out, emb="t5").items()} == captions


def test_a_long_call_keeps_what_another_made_of_a_newer_join(data, out, tmp_path):
    encoded(data, text := tmp_path / "text", text_encoder, fields=TEXT)
    low, high = (wl.Shards(data, join=[text], where=[("score", op, 6)]) for op in ("<", ">="))

    def fn(batch):
        if batch["key"] == ["02"]:
            shard_tools.annotate(data, [{"key": "09", "caption": "new"}])
            encoded(data, text, text_encoder, fields=TEXT)
            precompute(high, out, fn, fields={"emb": "t5"})
        return {"copy": batch["emb"]}

    assert precompute(low, out, fn, fields={"emb": "t5"}).samples == 12


def test_finished_parts_of_another_call_do_not_move_its_shares(data, out):
    low, high = (wl.Shards(data, where=[("score", op, 6)]) for op in ("<", ">="))
    done = [precompute(s, out, vae, rank=r, world_size=2) for r in range(2) for s in (low, high)]
    assert [(one.encoded, one.samples) for one in done] == [(3, 0), (3, 0), (3, 6), (3, 12)]


def test_work_files_of_another_call_are_deleted_only_once_abandoned(data, out):
    for name, age in (("old", 10**6), ("new", 0)):
        (folder := out / f".build-{name}-rank3").mkdir(parents=True)
        os.utime(folder, (time.time() - age,) * 2)
    encoded(data, out)
    assert [path.name for path in out.glob(".build*")] == [".build-new-rank3"]
