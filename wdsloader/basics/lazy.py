"""Imports that wait until a name is first used, so that the shard tools start without torch."""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["export_lazily", "torch"]


def export_lazily(package: str, modules: Mapping[str, str]) -> None:
    """Give a package the names in `modules`, each from its module within that package."""

    class Package(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name not in modules:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

        def __setattr__(self, name: str, value: Any) -> None:
            # Importing the module `read` would otherwise put it in the place of the function.
            if not (name in modules and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return list(self.__all__)

    sys.modules[package].__class__ = Package


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # only introspection asks for these
            raise AttributeError(name)
        value = self.__dict__[name] = getattr(importlib.import_module("torch"), name)
        return value


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()
