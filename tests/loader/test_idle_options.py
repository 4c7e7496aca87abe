"""Options that would do nothing, or the wrong thing, are refused when the loader is made."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.samples import npy_bytes, write_tar
from wdsloader.catalog import slow_paths

LATENTS = {"target": "tgt", "prompt": "txt", "emb": "emb", "pooled": "pooled"}
CAPTIONED = {"target": "tgt", "caption": "txt", "emb": "emb"}


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    arrays = {"tgt": (4, 8, 8), "emb": (3, 8), "pooled": (8,)}
    members = {f"{name}.npy": npy_bytes(np.ones(shape, "f4")) for name, shape in arrays.items()}
    members["txt"] = b"edit"
    named = {f"{key}.{suffix}": data for key in range(8) for suffix, data in members.items()}
    return write_tar(tmp_path_factory.mktemp("cached") / "a.tar", named)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("fields", "options", "advice"),
    [
        (LATENTS, {"max_tokens": 64}, r"token_size=\(1, 2, 2\)"),
        (LATENTS, {"stages": [wl.Stage(5, max_tokens=64)]}, r"token_size=\(1, 2, 2\)"),
        (LATENTS, {"tokens": ["target", "emb"]}, r"token_size=\(1, 2, 2\)"),
        (LATENTS, {"loss_unit": "token"}, r"token_size=\(1, 2, 2\)"),
        (LATENTS, {"prompt_dropout": 0.1}, r"wl.Dropout\(0.1, \['prompt', 'emb', 'pooled'\]\)"),
        (LATENTS, {"dropout": [wl.Dropout(0.2, "prompt")]}, r"wl.Dropout\(0.2, \['prompt', 'emb'"),
        (CAPTIONED, {"dropout": [wl.Dropout(0.2, "caption")]}, r"\(0.2, \['caption', 'emb'"),
        (LATENTS, {"dropout": [wl.Dropout(0.1, "target")]}, "blanks `target`"),
        (LATENTS, {"normalize": (0, 255)}, "divide by 255"),
        (LATENTS, {"normalize": (0.5, 0.2)}, "normalize would do nothing"),
        (LATENTS, {"dtype": torch.uint8}, "dtype would do nothing"),
        (LATENTS, {"on_error": "raise", "max_errors": 5}, "drop max_errors"),
    ],
)
def test_a_refusal_gives_the_line_to_write(cached, fields, options, advice):
    with pytest.raises(ValueError, match=advice):
        wl.Loader(cached, fields=fields, batch_size=2, **options)


def test_a_transform_of_pictures_is_refused_for_latents(cached, v2):
    with pytest.raises(ValueError, match="transform would do nothing"):
        wl.Loader(cached, fields=LATENTS, batch_size=2, transform=v2.RandomHorizontalFlip())


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": 64, "token_size": (1, 2, 2)},
        {"dropout": [wl.Dropout(0.1, ["prompt", "emb"])]},
        {"dropout": [wl.Dropout(0.1, "prompt"), wl.Dropout(0, ["emb", "pooled"])]},
        {"prompt_dropout": 0.1, "dropout": [wl.Dropout(0, ["emb", "pooled"])]},
        {"stages": [wl.Stage(0, batch_size=2), wl.Stage(9, batch_size=1)]},
    ],
)
def test_what_is_meant_needs_no_further_option(cached, options, caplog):
    assert list(wl.Loader(cached, fields=LATENTS, batch_size=2, **options))
    assert not caplog.text


def test_a_second_view_of_a_dropped_picture_must_be_named(images):
    fields = {"source": "src", "target": "tgt", "view": wl.Field("src", resize=wl.Cover(8, 8))}
    with pytest.raises(ValueError, match=r"wl.Dropout\(1, \['source', 'view'\]\)"):
        wl.Loader(images[0], fields=fields, batch_size=2, dropout=[wl.Dropout(1, "source")])
    both = [wl.Dropout(1, ["source", "view"])]
    assert (
        not wl.Loader(images[0], fields=fields, batch_size=2, dropout=both).take(1)[0]["view"].any()
    )


def test_all_that_is_wrong_is_listed_at_once(cached):
    with pytest.raises(ValueError, match=r"(?s)3 things.*batch_size.*flip.*on_error"):
        wl.Loader(cached, batch_size=0, flip=2, on_error="ignore")
    options = {"max_tokens": 64, "prompt_dropout": 0.1, "stages": [wl.Stage(9)]}
    with pytest.raises(ValueError, match=r"(?s)3 things.*token_size.*guidance.*changes nothing"):
        wl.Loader(cached, fields=LATENTS, **options)


def test_a_misspelt_option_is_named(cached):
    with pytest.raises(TypeError, match="Did you mean 'batch_size'"):
        wl.Loader(cached, batchsize=2)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("stage", "own", "cause"),
    [
        (wl.Stage(9), {}, "step 9 changes nothing"),
        (wl.Stage(9, resize=wl.Cover(8, 8), batch_size=2), {}, "step 9 changes nothing"),
        (wl.Stage(9, weights={"a": 2, "b": 2}), {}, "step 9 changes nothing"),
        (wl.Stage(9, batch_size=1), {"batch_size": 3}, "step 9 can't change batch_size"),
        (wl.Stage(9, resize=wl.Cover(4, 4)), {"resize": wl.Cover(8, 8)}, "can't change resize"),
    ],
)
def test_a_stage_that_changes_nothing_is_refused(images, stage, own, cause):
    sets = [wl.Shards(images[0], name=name, weight=1, **own) for name in "ab"]
    with pytest.raises(ValueError, match=cause):
        wl.Loader(sets, resize=wl.Cover(8, 8), batch_size=2, resampled=True, stages=[stage])


def test_a_dataloader_that_would_batch_again_is_refused(images):
    loader = wl.Loader(images[0], batch_size=2)
    with pytest.raises(ValueError, match=r"DataLoader\(loader, batch_size=None\)"):
        next(iter(DataLoader(loader)))
    assert next(iter(DataLoader(loader, collate_fn=lambda batches: batches[0])))["valid"].all()


def test_missing_compiled_code_is_told_of_once_if_the_data_needs_it(
    images, cached, monkeypatch, caplog
):
    monkeypatch.delenv("WDSLOADER_KERNEL", raising=False)
    monkeypatch.setattr(slow_paths, "fallbacks_in_use", lambda: ["resizing", "PNG", "WebP"])
    slow_paths._warn_once.cache_clear()
    wl.Loader(cached, fields=LATENTS, batch_size=2)
    assert not caplog.text
    for _ in range(2):
        wl.Loader(images[0], batch_size=2)
    assert len(caplog.messages) == 1
    assert "compiled code for resizing, PNG, so" in caplog.text
