"""From a command line to a Loader's options."""

from dataclasses import replace
from typing import Any

from shard_tools.cli.flags import parse_field_options, parse_pairs
from shard_tools.inspect.usual_fields import present_fields, shape_fields
from wdsloader import Area, Field, Frames
from wdsloader.basics.checks import as_list
from wdsloader.config import parse_option, read_config
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.select.fields import settle_fields
from wdsloader.dataset.shards import split_data
from wdsloader.fields.field import DEFAULT_FIELDS, Layout, parse_fields
from wdsloader.geometry.policy import describe as describe_option
from wdsloader.storage import Storage, redact

# Without a recipe. Stored sizes and lengths could make a batch of any size.
_BOUNDS = {"resize": Area(512, 512), "frames": Frames(17)}
_IMAGE_BATCH, _CLIP_BATCH = 8, 2
_EXTRA_FIELDS = {"region": Field("mask", optional=True), "references": Field("ref*")}
_DESCRIBED = ("resize", "frames", "batch_size", "max_tokens", "pad_to", "dtype")


def loader_options(
    data: str | None,
    config: str | None,
    fields: list[str] | None,
    settings: list[str] | None,
    flags: dict[str, Any],
) -> dict[str, Any]:
    """The command line goes before the recipe, and the recipe before what the data suggests."""
    if data and data.lower().endswith((".yaml", ".yml")):
        if config:
            raise ValueError(f"DATA is a recipe ({data}), and so is --config: give only one")
        data, config = None, data
    recipe = read_config(config) if config else {}
    options = recipe | parse_settings(settings)
    flags = flags | {"data": data, "fields": parse_field_options(fields)}
    options |= {name: value for name, value in flags.items() if value is not None}
    if options.get("data") is None:
        lack = f"{config} names no data" if config else "no data was given"
        raise ValueError(f"{lack}: add DATA, such as a folder of shards or a tar")
    is_sized = options.get("batch_size") is not None or options.get("max_tokens") is not None
    if config and is_sized:
        return options
    layouts, defaults = _look_at_data(options)
    if not is_sized:
        has_clips = any(slot.kind == "video" for layout in layouts for slot in layout)
        options["batch_size"] = _CLIP_BATCH if has_clips else _IMAGE_BATCH
    if config:
        return options
    chosen = parse_fields(options.get("fields") or _fields_found(layouts, defaults))
    has_pictures = any(f.kind == "picture" for f in present_fields(chosen, layouts).values())
    if has_pictures:
        options = _BOUNDS | options
    return options | {"fields": chosen}


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in parse_pairs(settings, "--set").items():
        try:
            options |= parse_option(name, value)
        except ValueError as error:
            raise ValueError(f"--set {name}: {error}") from None
    return options


def _look_at_data(options: dict[str, Any]) -> tuple[list[Layout], dict[str, Field]]:
    """Which members the samples have, and the fields that a Loader would read by default."""
    anything = {"target": Field("tgt", optional=True)}
    layouts = []
    defaults = parse_fields(DEFAULT_FIELDS)
    with Storage(options.get("storage_options"), options.get("transfer")) as storage:
        for shards in split_data(options["data"]):
            dataset = Dataset(storage, replace(shards, fields=anything, where=None))
            layouts += dataset.layouts
            prompt = settle_fields(storage, dataset.table, None)["prompt"]
            if prompt.columns:
                defaults["prompt"] = prompt  # as `annotate` has mended it
    return layouts, defaults


def _fields_found(layouts: list[Layout], defaults: dict[str, Field]) -> dict[str, Field] | None:
    """Those of the usual fields that the data has. Lacking src and tgt, its commonest picture."""
    found = present_fields(defaults, layouts)
    if not found.keys() & {"source", "target"}:
        if not (pictures := shape_fields(layouts)):
            return None  # The Loader then says what it looked for and what is there.
        found = {"target": pictures[0]} | found
    extras = present_fields(_EXTRA_FIELDS, layouts)
    return found | {name: f for name, f in extras.items() if f.kind in ("mask", "reference")}


def describe(options: dict[str, Any]) -> dict[str, str]:
    """The options that a reader of a result needs most, in words and without secrets."""
    places = [place for shards in split_data(options["data"]) for place in as_list(shards.data)]
    more = f" and {len(places) - 3:,} more" if len(places) > 3 else ""
    words = {"data": ", ".join(redact(str(place)) for place in places[:3]) + more}
    if options.get("fields"):
        fields = parse_fields(options["fields"]).items()
        words["fields"] = ", ".join(f"{name}={field.member}" for name, field in fields)
    given = {name: options[name] for name in _DESCRIBED if options.get(name) is not None}
    for name, value in given.items():
        words[name] = value if isinstance(value, str) else describe_option(value)
    return words
