import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = {"wdsloader", "shard_tools"}


def imported_packages():
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.slow
def test_every_import_is_a_declared_dependency():
    extras = (PROJECT["optional-dependencies"][name] for name in ("s3", "gcs", "hf", "ray"))
    declared = {name_of(line) for lines in (PROJECT["dependencies"], *extras) for line in lines}
    sources = packages_distributions()
    for package in set(imported_packages()) - PACKAGES - sys.stdlib_module_names:
        assert declared & set(map(name_of, sources.get(package, [package]))), package


def test_a_kernel_built_on_any_python_parses_its_arguments_on_the_oldest():
    kernel = pytest.importorskip("wdsloader.media.resample._kernel")
    assert b"\0PyArg_ParseTuple\0" not in Path(kernel.__file__).read_bytes()
