"""The `wdsloader` command, and the same tools as functions."""

from typing import TYPE_CHECKING

from wdsloader.basics.lazy import export_lazily

if TYPE_CHECKING:
    from shard_tools.audit.audit import audit
    from shard_tools.build.builder import build
    from shard_tools.edit.annotate import annotate
    from shard_tools.edit.index import index
    from shard_tools.edit.remove import remove
    from shard_tools.edit.split import split
    from shard_tools.edit.versions import versions
    from shard_tools.inspect.export import export
    from shard_tools.inspect.stats import stats
    from shard_tools.inspect.verify import verify
    from shard_tools.precompute.precompute import precompute

# Imported on first use, so that `wdsloader --help` is quick.
_MODULES = {
    "annotate": "edit.annotate",
    "audit": "audit.audit",
    "build": "build.builder",
    "export": "inspect.export",
    "index": "edit.index",
    "precompute": "precompute.precompute",
    "remove": "edit.remove",
    "split": "edit.split",
    "stats": "inspect.stats",
    "verify": "inspect.verify",
    "versions": "edit.versions",
}

__all__ = [
    "annotate",
    "audit",
    "build",
    "export",
    "index",
    "precompute",
    "remove",
    "split",
    "stats",
    "verify",
    "versions",
]

export_lazily(__name__, _MODULES)
