import math
from typing import TYPE_CHECKING, Any

from shard_tools.cli import flags
from shard_tools.cli.console import counted, in_bytes, print_json, say

if TYPE_CHECKING:
    from shard_tools.inspect.stats import Stats

_BAR_WIDTH = 40
_VALUES_SHOWN = 5
_FINDINGS = {
    "duplicates": "duplicates",
    "identical_pairs": "target equals source",
    "unlike_shape": "unlike shape",
    "unlike_length": "unlike length",
}


def command(
    data: flags.DataArgument,
    field: flags.FieldsFlag = None,
    where: flags.WhereFlag = None,
    index: flags.IndexFlag = None,
    version: flags.VersionFlag = None,
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show counts, duplicates, doubtful pairs, columns, and histograms of sizes and lengths.

    Only the indexes are read.

    \b
    Example:
      wdsloader stats shards
      wdsloader stats shards --where 'score >= 0.5'
    """
    from shard_tools.inspect.stats import stats

    result = stats(
        data,
        fields=flags.parse_field_options(field),
        where=where,
        index=index,
        version=version,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if as_json:
        return print_json(result)
    _print_counts(result)
    _print_findings(result)
    _print_contents(result)


def _print_counts(result: "Stats") -> None:
    clips = counted(result.clips, "clip")
    if result.clips:
        clips += f" ({result.seconds:,.0f} s)"
    say(
        f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}, "
        f"{in_bytes(result.bytes)}: {counted(result.images, 'image')} and {clips}"
    )
    if result.version:
        say(f"This is version {result.version}, with {counted(result.removed, 'sample')} removed.")
    if result.unusable:
        say(f"{result.unusable:,} have an unusable member. `wdsloader verify` lists them.")


def _print_findings(result: "Stats") -> None:
    findings = []
    for name, title in _FINDINGS.items():
        count = getattr(result, name)
        if count:
            findings.append((title, count, f"such as {', '.join(result.examples[name])}"))
        elif count is not None:
            findings.append((title, count, ""))
    _section("Samples to look at", findings)
    if result.samples and result.duplicates is None:
        say("  Duplicates are unknown without the hash columns that `wdsloader build` writes.")


def _print_contents(result: "Stats") -> None:
    members = [
        (suffix, facts["samples"], f"{facts['kind']}, {in_bytes(facts['bytes'])}")
        for suffix, facts in result.members.items()
    ]
    _section("Members", members)
    _section("Columns", [(n, c["samples"], _describe(n, c)) for n, c in result.columns.items()])
    quantiles = [
        (name, result.columns[name]["samples"], "  ".join(f"{p}: {v:.4g}" for p, v in own.items()))
        for name, own in result.quantiles.items()
    ]
    _section("Quantiles", quantiles)
    _bars("Commonest shapes (frames x height x width)", result.shapes)
    for name, bins in result.histograms.items():
        _bars(name.replace("_", " ").capitalize(), {_range(bin): bin["samples"] for bin in bins})


def _section(title: str, rows: list[tuple[str, int, str]]) -> None:
    if rows:
        width = max(16, *(len(name) for name, _, _ in rows))
        say("", title, *(f"  {name:<{width}} {n:>11,}  {note}".rstrip() for name, n, note in rows))


def _bars(title: str, counts: dict[str, int]) -> None:
    most = max(counts.values(), default=0)
    rows = []
    for name, count in counts.items():
        rows.append((name, count, "#" * math.ceil(_BAR_WIDTH * count / most)))
    _section(title, rows)


def _range(bin: dict[str, Any]) -> str:
    if bin["to"] is None:
        return f"{bin['from']} and over"
    return f"{bin['from']} to < {bin['to']}"


def _describe(name: str, column: dict[str, Any]) -> str:
    if "mean" in column:
        return f"{column['type']}: {column['min']:g} to {column['max']:g}, mean {column['mean']:g}"
    if "min" in column:
        return f"{column['type']}: {column['min']} to {column['max']}"
    values = [f"{value[:30]} ({count:,})" for value, count in column.get("values", {}).items()]
    shown = ", ".join(values[:_VALUES_SHOWN])
    if len(values) > _VALUES_SHOWN:
        shown += ", ..."
    if values and not name.endswith("_hash"):
        return f"{column['type']}: {shown}"
    return column["type"]
