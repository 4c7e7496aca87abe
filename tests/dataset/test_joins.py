"""`Shards(join=)`: members of other sets, matched by key."""

from itertools import islice

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.dataset.changing import GOOD, ChangingSet
from tests.samples import npy_bytes, valid_keys, write_tar
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.versions.commit import commit
from wdsloader.storage import Storage

pytestmark = pytest.mark.slow

FIELDS = {"target": "z.npy", "emb": "t5", "prompt": "txt"}


def add(folder, name, keys, suffix, offset=0):
    """Each array holds its key's number."""
    shapes = {"z": lambda n: (2, 2 + n % 2, 4), "t5": lambda n: (3 + n % 3, 4)}
    shapes["tgt"] = shapes["z"]
    members = {
        f"{key}.{suffix}.npy": npy_bytes(np.full(shapes[suffix](n), n + offset, np.float32))
        for key in keys
        for n in [int(key[3:])]
    }
    write_tar(folder / f"{name}.tar", members)
    shard_tools.index(folder, workers=1)


@pytest.fixture
def base(tmp_path):
    made = ChangingSet(tmp_path / "base")
    keys = made.append(7) + made.append(6)
    add(tmp_path / "z", "a", keys[::-2], "z")
    add(tmp_path / "z", "b", keys[1::2], "z")
    add(tmp_path / "text", "a", keys[::-1], "t5")
    return made


def joined(base, tmp_path, *more, **options):
    shards = wl.Shards(base.folder, join=[tmp_path / "z", tmp_path / "text", *more], **options)
    return wl.Loader(shards, fields=FIELDS, batch_size=2, threads=1, prefetch_bytes=1)


def values(batches):
    return {
        key: (int(batch["target"][row].max()), int(batch["emb"][row].max()), batch["prompt"][row])
        for batch in batches
        for row, key in enumerate(batch["key"])
        if batch["valid"][row]
    }


def test_members_meet_their_samples_and_the_last_set_wins(base, tmp_path):
    expected = {key: (int(key[3:]), int(key[3:]), f"edit {key}") for key in base.scores}
    assert values(joined(base, tmp_path)) == expected
    add(tmp_path / "later", "a", sorted(base.scores), "t5", offset=100)
    found = values(joined(base, tmp_path, tmp_path / "later"))
    assert found == {key: (z, emb + 100, text) for key, (z, emb, text) in expected.items()}
    latents = wl.Shards(tmp_path / "z", join=tmp_path / "text", fields={"z": "z", "emb": "t5"})
    assert all(
        one["z"].max() == one["emb"].max() == int(one["key"][3:]) for one in wl.read(latents)
    )


def test_filters_and_removals_of_any_set_hold(base, tmp_path, caplog):
    base.rescore({"new0000": 0.0})
    base.remove(["new0001"])
    shard_tools.remove(tmp_path / "text", ["new0002"], purge=True)
    rows = [{"key": key, "nice": key != "new0003"} for key in sorted(base.scores)]
    shard_tools.annotate(tmp_path / "z", rows)
    loader = joined(base, tmp_path, where=[*GOOD, ("nice", "==", True), ("width", "==", 4)])
    assert sorted(values(loader)) == [f"new{n:04d}" for n in range(4, 13)]
    assert not caplog.records


def test_a_missing_partner_is_reported(base, tmp_path, caplog):
    (key,) = base.append(1)
    add(tmp_path / "z", "c", [key], "z")
    assert sorted(values(joined(base, tmp_path))) == sorted(set(base.scores) - {key})
    assert f"sample {key}: join has no partner in {tmp_path / 'text'}" in caplog.text


def test_a_resume_reads_what_was_computed_again_and_adds_from_the_next_pass(base, tmp_path):
    first, old = joined(base, tmp_path), set(base.scores)
    seen = valid_keys(islice(first, 2))
    again, removed = sorted(old - set(seen))[:2]
    new = base.append(2)
    base.remove([removed])
    add(tmp_path / "z", "c", new, "z")
    add(tmp_path / "text", "a", [*sorted(old), *new], "t5", offset=100)
    resumed = joined(base, tmp_path)
    resumed.load_state_dict(first.state_dict())
    rest = values(resumed)
    assert sorted([*seen, *rest]) == sorted(old - {removed})
    assert rest[again][1] == int(again[3:]) + 100
    assert sorted(values(resumed)) == sorted(base.scores)


def test_sets_whose_keys_may_name_other_samples_are_refused(base, tmp_path):
    def computed_from(lineage):
        change = lambda draft: setattr(draft.manifest, "source", lineage)  # noqa: E731
        commit(Storage(), str(tmp_path / "z"), "test", change)

    computed_from(open_set(Storage(), base.folder).manifest.lineage)
    assert len(joined(base, tmp_path)) == 7
    computed_from("another")
    with pytest.raises(wl.DataError, match="computed from other data"):
        joined(base, tmp_path)
    computed_from("")
    add(tmp_path / "z", "c", ["new0004"], "z", offset=100)
    with pytest.raises(wl.DataError, match="several samples have the key 'new0004'"):
        joined(base, tmp_path)


def test_a_bare_name_means_the_last_sets_member(base, tmp_path):
    add(tmp_path / "latents", "a", sorted(base.scores), "tgt")
    shards = wl.Shards(base.folder, join=tmp_path / "latents")
    sample = next(wl.read(shards, fields={"target": "tgt", "picture": "tgt.png"}))
    assert sample["target"].shape[0] == 2
    assert sample["picture"].pixels.shape == (3, 1, 16, 16)
