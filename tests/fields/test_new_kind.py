"""The field kind that CONTRIBUTING.md shows works wherever fields do."""

import re
from typing import Literal

import wdsloader as wl
from tests.paths import ROOT
from tests.samples import write_tar
from wdsloader.compat import DecodeBatches
from wdsloader.fields import field
from wdsloader.fields.kinds import KINDS


def test_the_example_kind(tmp_path, monkeypatch, caplog):
    source = re.search(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    exec(source[1], names := {})
    monkeypatch.setattr(field, "KindName", Literal[field.KindName, "label"])
    text = KINDS["text"]
    monkeypatch.delitem(KINDS, "text")
    monkeypatch.setitem(KINDS, "label", names["Label"]())
    monkeypatch.setitem(KINDS, "text", text)

    tar = write_tar(tmp_path / "a.tar", {"0.cls": "7", "1.cls": "cat", "2.cls": "3\n"})
    options = {"fields": {"label": "cls"}, "batch_size": 3, "bucket": False}
    (batch,) = wl.Loader(tar, shuffle=False, **options)
    assert batch["label"].tolist() == [7, 7, 3] and batch["valid"].tolist() == [True, False, True]
    assert "sample 1: label is not a class number" in caplog.text
    assert [sample["label"] for sample in wl.read(tar, fields={"label": "cls"})] == [7, 3]
    (batch,) = DecodeBatches(**options)([{"__key__": str(n), "cls": b"4"} for n in range(3)])
    assert batch["label"].tolist() == [4, 4, 4]
