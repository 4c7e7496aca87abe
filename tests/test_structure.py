"""The shape of the source, and what `help()` shows."""

import ast
import functools
import graphlib
import inspect
import re
import typing

import pytest

import wdsloader as wl
from tests.paths import ROOT
from tests.samples import write_set
from wdsloader.fields.field import RESERVED_KEYS, KindName
from wdsloader.fields.kinds import KINDS

# A package or module imports only itself and those on earlier lines.
LAYERS = [
    "errors",
    "limits basics",
    "geometry storage tokens",
    "plan media",
    "fields",
    "dataset",
    "runtime",
    "integrations options config",
    "catalog",
    "loader",
    "read rows compat",
]
# The one import against them, made only to word an error.
UPWARDS = ("wdsloader.dataset.resolve.build_advice", "shard_tools.build.advice.suggest")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("wdsloader", "shard_tools")
    for path in (ROOT / package).rglob("*.py")
}


@functools.cache
def imports(module):
    return list(find_imports(module))


def find_imports(module):
    """Wherever they stand: also inside functions, those for type checkers, and those by name."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from MODULES.keys() & {ast.unparse(node.args[0]).strip("'")}


def test_imports_point_one_way():
    height = {name: number for number, line in enumerate(LAYERS) for name in line.split()}
    upwards = [
        (module, other)
        for module in MODULES
        if module.startswith("wdsloader.")
        for other in imports(module)
        if other != "wdsloader"
        and (own := module.split(".")[1]) != (theirs := other.split(".")[1])
        and "legacy" not in (own, theirs)  # Each layer opens its own old files through it.
        and (other.startswith("shard_tools") or height[theirs] >= height[own])
    ]
    assert upwards == [UPWARDS]


def test_no_import_goes_in_a_circle():
    inner = MODULES.keys() - {"wdsloader", "shard_tools"}  # These two only list the public names.
    graph = {name: set(imports(name)) & inner for name in inner}
    graph[UPWARDS[0]].remove(UPWARDS[1])
    order = graphlib.TopologicalSorter(graph)
    assert set(order.static_order()) == inner


@pytest.mark.parametrize("public", [wl.Loader, wl.Field])
def test_help_describes_every_option(public):
    described = re.findall(r"^    (\w+): \S", inspect.getdoc(public), re.MULTILINE)
    assert described == list(inspect.signature(public).parameters)


def test_the_manual_lists_every_option():
    page = (ROOT / "docs/reference/api.md").read_text()
    names = [*inspect.signature(wl.Loader).parameters, *wl.__all__]
    assert [name for name in names if not re.search(rf"`(wl\.)?{name}\b", page)] == []


def test_the_batch_type_has_the_keys_of_a_batch(tmp_path):
    write_set(tmp_path, (2,))
    assert next(iter(wl.Loader(tmp_path, batch_size=1))).keys() == wl.Batch.__required_keys__
    assert RESERVED_KEYS - typing.get_type_hints(wl.Batch).keys() == {"seed"}


def test_every_kind_can_be_named():
    assert set(typing.get_args(KindName)) == KINDS.keys()
