import dataclasses
import datetime
import inspect
import math
import re
from typing import Literal

import pytest
import torch
from safetensors.torch import save, save_file

import wdsloader as wl
from tests.paths import ROOT
from tests.samples import assert_same_batches, image_bytes, noise, write_set, write_tar
from wdsloader.config import read_config
from wdsloader.config.recipe_file import read_options

EMB = save({"emb": torch.ones(5, 4)})
PLAIN = "resize: {type: Cover, height: 16, width: 24}\nbatch_size: 4  # é\n"


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_set(folder, (5, 4))
    return folder


# fmt: off
VALUES = [
    ("resize", "{type: Area, height: 480, width: 832}", wl.Area(480, 832)),
    ("resize", "{type: Cover, height: 8, width: 9, crop: random}", wl.Cover(8, 9, crop="random")),
    ("resize", "{type: SmallestSide, height: 8, width: 9}", wl.SmallestSide(8, 9)),
    ("resize", "{type: Stretch, height: 8, width: 9, filter: box}", wl.Stretch(8, 9, filter="box")),
    ("resize", "{type: SquarePad, fill: 0}", wl.SquarePad(0)),
    ("resize", "{type: Smart, max_pixels: 1e6}", wl.Smart(max_pixels=1_000_000)),
    ("resize", "{type: FitPad, height: 8, width: 9, rotate_tall: yes, jitter: [1, 1.1]}",
     wl.FitPad(8, 9, True, (1.0, 1.1))),
    ("resize", "{type: Template, family: infinity, size: 0.60M, aspect: 1}",
     wl.Template("infinity", "0.60M", 1.0)),
    ("resize", "{type: Template, family: cosmos_predict2_video, size: 480}",
     wl.Template("cosmos_predict2_video", "480")),
    ("resize", "{type: Template, family: [[8, 8], [4, 16]]}", wl.Template([(8, 8), (4, 16)])),
    ("resize", "{type: OneOf, weights: [3, 1], policies: [&a {type: Area, height: 32, width: 32},"
     " {<<: *a, width: 64}]}", wl.OneOf([wl.Area(32, 32), wl.Area(32, 64)], [3, 1])),
    ("resize", "None", None),
    ("resize", "", None),
    ("frames", "{count: [1, 17], fps: 7.5, pick: uniform}", wl.Frames([1, 17], 4, 7.5, "uniform")),
    ("frames", "{count: 33, fps: null}", wl.Frames(33)),
    ("patches", "source", "source"),
    ("patches", "[source, target]", ["source", "target"]),
    ("patches", "{layout: qwen2_vl, grid: [4, 6]}", wl.Patches(layout="qwen2_vl", grid=(4, 6))),
    ("fields", "{target: jpg;png, prompt: 'json:caption', on: 0}",
     {"target": "jpg;png", "prompt": "json:caption", "on": "0"}),
    ("fields", "{refs: {member: ref*, optional: true, resize: {type: SquarePad, side: 8}}}",
     {"refs": wl.Field("ref*", optional=True, resize=wl.SquarePad(side=8))}),
    ("data", "{data: /a, name: no, weight: 1e-3, fields: {target: jpg}}",
     wl.Shards("/a", name="no", weight=0.001, fields={"target": "jpg"})),
    ("data", "{data: /a, where: [[lang, in, [no, en]], [key, =, 007], [ok, ==, True],"
     " [score, '>=', 5e-1], [n, <, 1_000], [day, <, 2024-02-03], [id, ==, '5']]}",
     wl.Shards("/a", where=[
         ["lang", "in", ["no", "en"]], ["key", "=", "007"], ["ok", "==", True],
         ["score", ">=", 0.5], ["n", "<", 1000], ["day", "<", datetime.date(2024, 2, 3)],
         ["id", "==", "5"]])),
    ("data", "{data: /a, where: [score, <, 3]}", wl.Shards("/a", where=["score", "<", 3])),
    ("data", "s3://bucket/a-{000..009}.tar", "s3://bucket/a-{000..009}.tar"),
    ("transfer", "{timeout: 5, cache_bytes: 1.5e3}", wl.Transfer(timeout=5, cache_bytes=1500)),
    ("storage_options", "{anon: true, more: {tries: 3}}", {"anon": True, "more": {"tries": 3}}),
    ("normalize", "[[0.4, .5, 0.6], 1]", [[0.4, 0.5, 0.6], 1.0]),
    ("max_tokens", "65_536", 65_536),
    ("max_tokens", "1E6", 1_000_000),
    ("seed", "010", 10),
    ("seed", "-9007199254740993", -9007199254740993),
    ("flip", "1", 1.0),
    ("jpeg_margin", ".inf", math.inf),
    ("shuffle", "no", False),
    ("shuffle", "On", True),
    ("bucket", "False", False),
    ("max_errors", "~", None),
    ("device", "cuda:1", "cuda:1"),
    ("device", "1", 1),
]

FAULTS = [
    ("batchsize: 4", "line 1: unknown key 'batchsize'. Did you mean 'batch_size'? Allowed: data,"),
    ("seed: 1\nresize:\n  type: Area\n  hieght: 4",
     "line 4: resize: unknown key 'hieght'. Did you mean 'height'? Allowed: height, width, unit"),
    ("resize: {type: area}", "resize: unknown type 'area'. Did you mean 'Area'? Allowed: Area, Co"),
    ("resize: {type: os.system}", "resize: unknown type 'os.system'"),
    ("resize: {height: 4}", "resize needs a type, one of Area, Cover, FitPad, OneOf"),
    ("resize: {type: Area, height: 4}", "resize.width is missing"),
    ("resize: Area(480, 832)", "resize must be a mapping such as {type: Cover"),
    ("resize: {type: Smart, filter: cubic}", "resize: filter must be one of nearest, box"),
    ("resize: {type: Template, family: infinity, size: 2M}", "must be one of 0.06M, 0.25M"),
    ("resize: {type: OneOf, policies: [{type: Smart}, {type: Smart, factor: 0}]}",
     "resize.policies[1]: factor must be at least 1, not 0"),
    ("resize: {type: Area, height:480, width: 8}", "unknown key 'height:480'. Did you mean"),
    ("frames: 33", "frames must be a mapping of {count, unit, fps, pick, snap}, or null; not '33'"),
    ("data: [{data: a, wieght: 1}]", "data[0]: unknown key 'wieght'. Did you mean 'weight'?"),
    ("data: ''", "data must be a path"),
    ("data: 'pipe:touch x'", "data is a shell command"),
    ("data: [{data: ['file://pipe:touch x']}]", "data[0].data[0] is a shell command"),
    ("fields: {prompt: null}", "fields.prompt must be text, or a mapping of {member, kind"),
    ("batch_size: 4\nseed: 1\nbatch_size: 8", "line 3: batch_size is set twice; first on line 1"),
    ("frames: {count: 1, count: 2}", "frames.count is set twice"),
    ("batch_size: 2.5", "batch_size must be a whole number, or null; not '2.5'"),
    ("batch_size: yes", "batch_size must be a whole number"),
    ("batch_size: '4'", "not the quoted text '4'"),
    ("max_tokens: 65,536", "max_tokens must be a whole number"),
    ("max_tokens: 1e999", "max_tokens must be a whole number"),
    ("seed: 1:30", "seed must be a whole number"),
    ("seed:", "seed must be a whole number; not empty"),
    ("flip: 50%", "flip must be a number"),
    ("shuffle: 1", "shuffle must be true or false"),
    ("pad_to: (1, 8, 8)", "pad_to must be a list in [ ]"),
    ("transform: os.system", "Pass transform=... to from_config"),
    ("seed: !!python/object/apply:os.getpid []", "but a recipe is plain data"),
    ("!!python/object:os.stat_result {seed: 1}", "but a recipe is plain data"),
    ("data:\n  data: a\n  where:\n  - [a, >=, 1]", "Put quotes around"),
    ("data:\n  data: a\n  where:\n  - [a, !=, 1]", "Put quotes around"),
    ("data: {data: a-{0..9}.tar}", "Put quotes around"),
    ("frames:\n\tcount: 3", "line 2: has a tab"),
    ("seed:\t3", "line 1: has a tab"),
    ("frames:\n  count: 3\n unit: 2", "line 3: is not valid YAML"),
    ("seed: 1\n---\nseed: 2", "expected a single document"),
    ("seed: 'open", "is not valid YAML"),
    ("version: 2\nnovelty: 1", "version must be 1, not 2. Upgrade wdsloader"),
    ("version: one", "version must be a whole number"),
    ("", "is empty"),
    ("# nothing\n---\n", "is empty"),
    ("- seed: 1", "must have lines such as `batch_size: 16`, not a list"),
    ("batch_size = 4", "must have lines such as"),
    ("seed: 1 # é".encode("cp1252"), "is not UTF-8"),
    ("storage_options: &a {again: *a}", "an alias holds itself"),
]
# fmt: on


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("key", "text", "expected"), VALUES)
def test_values_as_people_type_them(recipe, key, text, expected):
    found = read_config(recipe(f"version: 1\n{key}: {text}\n"))
    assert found == {key: expected}
    assert type(found[key]) is type(expected)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("text", "message"), FAULTS)
def test_a_fault_names_the_file_the_key_and_what_is_allowed(recipe, text, message):
    path = recipe(text)
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        read_config(path)
    assert str(caught.value).startswith(str(path))


def test_every_option_with_a_default_can_be_written(recipe):
    defaults = {
        name: option.default
        for name, option in inspect.signature(wl.Loader).parameters.items()
        if name not in ("data", "group", "transform", "dtype")
    }
    defaults = {name: list(v) if isinstance(v, tuple) else v for name, v in defaults.items()}
    assert read_config(recipe("\n".join(f"{n}: {v}" for n, v in defaults.items()))) == defaults


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        "---\n" + PLAIN.rstrip(),
        '{"resize": {"type": "Cover", "height": 16, "width": 24}, "batch_size": 4}',
    ],
)
def test_files_as_editors_save_them(recipe, saved):
    assert read_config(recipe(saved)) == {"resize": wl.Cover(16, 24), "batch_size": 4}


@pytest.mark.slow
def test_a_file_past_the_limits_is_refused(recipe):
    with pytest.raises(ValueError, match="over 1,048,576 bytes"):
        read_config(recipe("# " + "x" * 2**20))
    lines = [f"  k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]" for n in range(12)]
    with pytest.raises(ValueError, match="values, the limit"):
        read_config(recipe("\n".join(["storage_options:", "  k0: &k0 {a: 1}", *lines])))


def test_relative_paths_start_at_the_file(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    recipe("data:\n- a-{0..1}.tar\n- ~/b\n- 2024\n- {data: [../c, 'https://host/d.tar']}")
    monkeypatch.chdir(tmp_path.parent)
    assert read_config(f"{tmp_path.name}/recipe.yaml")["data"] == [
        f"{tmp_path}/a-{{0..1}}.tar",
        "/home/someone/b",
        f"{tmp_path}/2024",
        wl.Shards([f"{tmp_path.parent}/c", "https://host/d.tar"]),
    ]


def test_a_data_sets_own_options(recipe, tmp_path):
    text = "data: {data: a, exclude: [007, no, 1e3], index: ../i, join: [b, s3://c/d], version: 3}"
    assert read_config(recipe(text))["data"] == wl.Shards(
        f"{tmp_path}/a",
        exclude=["007", "no", "1e3"],
        index=f"{tmp_path.parent}/i",
        join=[f"{tmp_path}/b", "s3://c/d"],
        version=3,
    )


def test_dropout_puts_an_array_from_a_file_in_place(recipe, tmp_path):
    save_file({"empty": torch.full((2, 4), 3.0, dtype=torch.bfloat16)}, tmp_path / "e.safetensors")
    write_tar(tmp_path / "a.tar", {"0.png": image_bytes(noise(8, 8)), "0.emb.safetensors": EMB})
    text = """
        data: a.tar
        batch_size: 1
        dropout: [{p: 1, fields: [emb]}]
        fields:
          target: png
          emb: {member: emb, kind: array, dtype: float16, null: {file: e.safetensors}}
    """
    (batch,) = wl.Loader.from_config(recipe(text))
    assert batch["emb"].dtype == torch.float16
    assert batch["emb"][batch["emb_mask"]].tolist() == [[3.0] * 4] * 2
    for name in ("absent.npy", "a.tar"):
        with pytest.raises(ValueError, match=f"line 7: fields.emb.null: can't read .*{name}"):
            read_config(recipe(text.replace("e.safetensors", name)))


def test_a_recipe_gives_the_batches_of_the_same_call(recipe, tmp_path):
    write_set(tmp_path / "shards", (5, 4))
    loader = wl.Loader.from_config(recipe(PLAIN + "data: shards\ndtype: bfloat16\nflip: 0.5"))
    options = {"resize": wl.Cover(16, 24), "batch_size": 4, "dtype": torch.bfloat16, "flip": 0.5}
    assert_same_batches(loader, wl.Loader(tmp_path / "shards", **options))


def test_overrides_replace_keys(recipe, data, monkeypatch):
    monkeypatch.chdir(data.parent)
    path = recipe(PLAIN + "data: absent")
    loader = wl.Loader.from_config(path, data=data.name, batch_size=3, resize=None)
    assert_same_batches(loader, wl.Loader(data, batch_size=3))
    with pytest.raises(TypeError, match="Did you mean 'batch_size'"):
        wl.Loader.from_config(path, data=data, batchsize=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_size: 0", "batch_size must be at least 1, not 0"),
        ("seed: 1", "give batch_size, max_tokens or both"),
        ("batch_size: 1\ndtype: fp16", "dtype must be one of"),
        ("batch_size: 1\nflip: 2", "flip is a probability"),
        ("batch_size: 1\non_error: ignore", "on_error must be one of skip, raise"),
        ("batch_size: 1\ntoken_size: [16, 16]", "token_size must be (t, h, w)"),
        ("batch_size: 1\npatches: []", "patches takes a field's name"),
        ("batch_size: 1\ndevice: gpu", "device"),
        ("batch_size: 1\nfields: {mask: mask}", "'mask' is a reserved batch key"),
    ],
)
def test_what_the_loader_refuses_names_the_file(recipe, data, text, message):
    path = recipe(text)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{re.escape(message)}"):
        wl.Loader.from_config(path, data=data)


def test_a_ready_recipe_is_found_by_its_name(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "varedit").mkdir()  # a data set, say
    path = ROOT / "configs/varedit.yaml"
    assert read_config("varedit") == read_config(path)
    by_name, by_path = (wl.Loader.from_config(config, data=data) for config in ("varedit", path))
    assert by_name.state_dict() == by_path.state_dict()
    assert read_config("image_video_mix")["data"][0].data == f"{tmp_path}/data/images"


def test_a_users_file_is_never_replaced_by_a_ready_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cosmos").write_text("seed: 7")
    assert read_config("cosmos") == {"seed": 7}
    for absent in ("varedit.yaml", "configs/varedit.yaml", "var_edit"):
        with pytest.raises(FileNotFoundError, match=f"ready recipe .*univideo.*{absent}"):
            read_config(absent)


def test_a_choice_is_read_as_the_type_of_its_values(recipe):
    @dataclasses.dataclass
    class Options:
        pick: Literal["first", "no"] = "first"
        depth: Literal[8, 16] | None = None

    assert read_options(Options, recipe("pick: no\ndepth: 16")) == {"pick": "no", "depth": 16}
    assert read_options(Options, recipe("depth: null")) == {"depth": None}


def test_all_faults_of_a_recipe_are_listed_at_once(recipe):
    with pytest.raises(ValueError, match=r"(?s)3 things.*line 1.*batchsize.*line 2.*seed.*line 4"):
        read_config(recipe("batchsize: 2\nseed: many\nflip: 0.5\nresize: {type: Kover}"))


def test_max_errors_is_a_count_or_a_share(recipe):
    found = [read_config(recipe(f"max_errors: {text}"))["max_errors"] for text in ("1", "1.0")]
    assert list(map(type, found)) == [int, float]


def test_a_keyword_that_every_data_set_overrides_is_refused(recipe, data):
    path = recipe(f"data: {{data: {data}, batch_size: 2}}")
    assert wl.Loader.from_config(path, seed=1)
    with pytest.raises(ValueError, match="every data set of the recipe has its own batch_size"):
        wl.Loader.from_config(path, batch_size=4)


def test_absent_data(recipe):
    with pytest.raises(ValueError, match=r"recipe\.yaml: data is not set"):
        wl.Loader.from_config(recipe(PLAIN))
    with pytest.raises(wl.DataError, match=r"absent\.tar"):
        wl.Loader.from_config(recipe(PLAIN + "data: absent.tar"))


def test_the_manual_is_right(recipe):
    page = (ROOT / "docs/reference/configs.md").read_text()
    options = read_config(recipe(re.search(r"```yaml\n(.*?)```", page, re.S)[1]))
    assert [shards.weight for shards in options["data"]] == [3, 1]
    assert options["transfer"].cache_bytes == 200 * 10**9
