"""A small data set that tests change, with a model of what it should hold."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

import shard_tools
import wdsloader as wl
from tests.paths import ROOT
from tests.samples import triple, write_tar
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.versions.claims import claim
from wdsloader.dataset.versions.commit import commit
from wdsloader.storage import Storage, join

FORMAT_1 = ROOT / "tests/data/formats/v1/shards"
GOOD = [("score", ">=", 0.5)]
SIZES = [(16, 16), (16, 32), (32, 16)]


class Killed(BaseException):
    pass


@contextmanager
def killed_after(writes):
    """Let so many writes and deletions through, as if the tool had then got SIGKILL."""
    names = ("write_file", "put_file", "copy_file", "create_file", "delete_file")
    real, left = {name: getattr(Storage, name) for name in names}, [writes]

    def counted(method):
        def call(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
            return method(*arguments, **options)

        return call

    try:
        for name in names:
            setattr(Storage, name, counted(real[name]))
        yield
    except Killed:
        pass
    finally:
        for name in names:
            setattr(Storage, name, real[name])


class ChangingSet:
    """`scores` has the samples that it should hold. Keys are never used twice."""

    def __init__(self, folder, prefix="", options=None):
        self.folder, self._prefix, self.options = str(folder), prefix, options
        self.scores, self._made = {}, 0

    @classmethod
    def of_format_1(cls, folder):
        made = cls(shutil.copytree(FORMAT_1, folder))
        made.scores = made.stored()
        return made

    def stored(self):
        fields = {"score": wl.Field("column:score", optional=True), "prompt": "txt"}
        found = list(wl.read(self.folder, fields=fields, storage_options=self.options))
        assert len({sample["key"] for sample in found}) == len(found)
        return {sample["key"]: sample["score"] for sample in found}

    def good(self):
        return {key for key, score in self.scores.items() if score >= 0.5}

    def append(self, count, score=1.0):
        keys = [f"{self._prefix}new{self._made + n:04d}" for n in range(count)]
        self._made += count
        self.scores |= dict.fromkeys(keys, score)
        members = {}
        for number, key in enumerate(keys):
            members |= triple(key, SIZES[number % 3], seed=self._made + number)
        name = f"{keys[0]}.tar"
        with Storage(self.options) as storage, tempfile.TemporaryDirectory() as scratch:
            tar = write_tar(Path(scratch) / name, members)
            index = scan_shard(storage, str(tar)).with_columns({"score": pa.array([score] * count)})
            assert claim(storage, self.folder, name, "test")
            storage.put_file(tar, join(self.folder, name))
            storage.write_file(index_url(join(self.folder, name)), index.to_bytes())
            commit(storage, self.folder, "append", lambda draft: draft.add(name, index))
        return keys

    def remove(self, keys, purge=False):
        self.scores = {key: score for key, score in self.scores.items() if key not in keys}
        shard_tools.remove(self.folder, list(keys), purge=purge, storage_options=self.options)

    def rescore(self, scores):
        self.scores |= scores
        rows = [{"key": key, "score": score} for key, score in scores.items()]
        shard_tools.annotate(self.folder, rows, storage_options=self.options)

    def index(self):
        return shard_tools.index(self.folder, workers=1, storage_options=self.options)
