"""The data that a call of `precompute` encodes, and the record that it leaves of it."""

import functools
import hashlib
import itertools
import re
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from wdsloader import DataError, Field, Shards
from wdsloader.basics.checks import as_list
from wdsloader.catalog.chosen import ChosenBatches
from wdsloader.dataset.computed.freshness import loose_tars
from wdsloader.dataset.computed.provenance import (
    Provenance,
    describe_files,
    describe_tables,
    relative,
)
from wdsloader.dataset.computed.stamps import TEXT_KINDS, Inputs
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.shards import absolute
from wdsloader.fields.member_matching import find_members
from wdsloader.fields.pairing import aligned_fields, needs_drift
from wdsloader.fields.table import BatchTable
from wdsloader.geometry.draws import Draws, mix, turns
from wdsloader.geometry.pairs import DRIFT_COLUMNS
from wdsloader.geometry.policy import alternatives, as_policy, behaviour, describe
from wdsloader.options.options import Options
from wdsloader.plan.sizing import planned_sizes
from wdsloader.storage import Storage


class Origin:
    """One version of the data. `wanted` are the places of the samples that the call is about.

    Places are those of the whole set, also if only some of its tars are named. So a sample has the
    same draws in every call, and the results of the other tars are not taken for strays.
    """

    def __init__(self, storage: Storage, shards: Shards, options: Options, variants: int | None):
        self.storage, self.options, self._asked = storage, options, (shards, variants)
        given = shards.fields or options.fields
        self.chosen = Dataset(storage, replace(shards, fields=given), purpose="encoding")
        self.fields, self.label = dict(self.chosen.fields), self.chosen.label
        snapshots = self.chosen.table.snapshots
        self.folder = snapshots[0].folder if len(snapshots) == 1 else ""  # if it has a manifest
        self.shards = replace(shards, fields=self.chosen.fields, where=None, exclude=None)
        if self.folder and not shards.index:
            self.shards = replace(self.shards, data=self.folder)
        self.dataset = self.chosen
        if shards.where or (self.folder and len(self.chosen.samples) < len(snapshots[0].urls)):
            own = self.chosen.version
            self.dataset = Dataset(storage, self.shards, agree=lambda _: own, purpose="encoding")
        self.table = self.dataset.table
        self.variants = self._settle_variants(variants)
        read_columns = list(DRIFT_COLUMNS) if needs_drift(self.fields) else []
        self.inputs = Inputs(storage, self.table, self.fields, read_columns)
        self.wanted = self._wanted_places()
        texts = {name: field for name, field in self.fields.items() if field.kind == "text"}
        drawn = {name: self._describe_drawn(name, field) for name, field in texts.items()}
        self.drawn_texts = {name: described for name, described in drawn.items() if described}
        self.drawn_pictures = bool(aligned_fields(self.fields)) and _draws_geometry(options)
        self.root = self.table.manifest.source or self.table.lineage
        self.folders = [h.folder for one in self.table.sets for h in one.snapshots if h.folder]

    def _settle_variants(self, variants: int | None) -> int:
        stored = self.table.variants
        if stored > 1 and variants not in (None, stored):
            raise ValueError(
                f"{self.label} has {stored} variants, so its results must have as many. "
                "Leave out variants=."
            )
        return variants or stored

    def _wanted_places(self) -> np.ndarray:
        chosen = self.chosen
        is_selected = np.unpackbits(chosen.selected_bits(), count=chosen.table.rows)
        places = np.setdiff1d(np.flatnonzero(is_selected), chosen.excluded, assume_unique=True)
        if len(chosen.samples) == len(self.dataset.samples):
            return places
        shards, rows = chosen.table.locate(places)
        numbers = np.array([shard.number for shard in chosen.table.shards])
        return np.sort(self.table.starts[numbers[shards]] + rows)

    def _describe_drawn(self, name: str, field: Field) -> dict[str, Any] | None:
        """None unless the text may be one of several, which JSON, a pattern or a list can give."""
        table = self.table
        columns = table.read_columns(self.storage, table.starts[table.samples > 0], field.columns)
        has_lists = any("list" in str(values.type) for values in columns.values())
        kinds = {layout[at].kind for layout in table.layouts for at in find_members(field, layout)}
        if not (has_lists or field.is_pattern or "json" in kinds):
            return None
        # What was drawn goes before whatever it may have been drawn from.
        parts = field.member.split(";")
        plain = itertools.takewhile(lambda part: part.startswith("column:"), parts)
        position = 0 if has_lists else len(list(plain))
        parts.insert(position, drawn_member(name))
        weights = field.weights and list(field.weights)
        return {"member": field.member, "weights": weights, "stored": ";".join(parts)}

    def newest(self) -> "Origin":
        """The same call on the data as it is now."""
        shards, variants = self._asked
        if self.folder and not self.dataset.refresh(self.storage):
            return self
        return Origin(self.storage, shards, self.options, variants)

    @functools.cached_property
    def reader(self) -> ChosenBatches:
        return ChosenBatches(self.storage, self.dataset, self.options)

    @functools.cached_property
    def work_ids(self) -> np.ndarray:
        """For every place, a number that stays while the work on that sample stays the same."""
        return mix(self.inputs.revisions, self.inputs.values)

    @functools.cached_property
    def call_id(self) -> str:
        """The same for all ranks of a call."""
        return hashlib.blake2b(self.work_ids[self.wanted].tobytes(), digest_size=4).hexdigest()

    @functools.cached_property
    def _work_order(self) -> np.ndarray:
        return np.argsort(self.work_ids)

    def places_of(self, work: np.ndarray) -> np.ndarray:
        """For each work id, the place of its sample, or -1 if the data has none in that form."""
        found = np.searchsorted(self.work_ids, work, sorter=self._work_order)
        places = self._work_order.take(found, mode="clip")
        return np.where(self.work_ids[places] == work, places, -1)

    def pixels(self, places: np.ndarray) -> np.ndarray:
        """About how many the recipe makes of each sample: a measure of its work."""
        if not self.dataset.leading:
            return np.ones(len(places), np.int64)
        recipe = self.reader.recipe
        shapes = self.dataset.shapes(self.storage, places)
        draws = Draws(self.work_ids[places])
        return planned_sizes(shapes, recipe.policy, recipe.frames, lambda: draws)[:, 3]

    def rows(self, places: np.ndarray, variant: int) -> BatchTable:
        """The loader's table for one variant: that of the pass whose turn it is."""
        shards, rows = self.table.locate(places)
        passes = (variant - turns(self.options.seed, 0, shards, rows)) % self.variants
        return self.reader.table(places, passes)

    def provenance(self, out: str, encoder: str) -> Provenance:
        shards, storage = self.shards, self.storage
        places = as_list(shards.data)
        is_listable = not self.folder and not any(str(one).startswith("pipe:") for one in places)
        return Provenance(
            recipe=self._describe_recipe() | {"encoder": encoder},
            fields={name: _what_it_reads(field) for name, field in self.fields.items()},
            data=[relative(out, absolute(place)) for place in places],
            lineage=self.table.lineage,
            versioned=bool(self.folder),
            version=self.table.manifest.number,
            pinned=shards.version is not None,
            index=relative(out, absolute(shards.index)) if shards.index else None,
            join=[relative(out, absolute(place)) for place in shards.joined],
            read_columns=list(self.inputs.columns),
            columns=self.table.columns,
            drawn_texts=self.drawn_texts,
            drawn_pictures=self.drawn_pictures,
            tables=[describe_tables(one.manifest) for one in self.table.sets if self.folder],
            files=describe_files(storage, loose_tars(storage, shards)) if is_listable else "",
        )

    def _describe_recipe(self) -> dict[str, str]:
        """What decides a batch's values, in words. Where a text comes from is left out."""
        options, recipe = self.options, self.reader.recipe
        transform = getattr(options.transform, "__qualname__", None) or repr(options.transform)
        fields = (f"{name}={_describe_field(field)}" for name, field in sorted(self.fields.items()))
        return {
            "fields": ", ".join(fields),
            "resize": _describe_policy(recipe.policy),
            "dtype and normalize": str(astuple(recipe.format)),
            "transform": re.sub(r" at 0x\w+", "", transform),
            "flip": str(recipe.flip),
            "jpeg_margin": str(float(options.jpeg_margin)),
            "frames": describe(options.frames),
            "patches": describe(recipe.patches),
            "prompt_bytes": describe(recipe.prompt_bytes),
            "seed": str(options.seed),
            "variants": str(self.variants),
        }


def drawn_member(name: str) -> str:
    """The stem of the member that holds what a text field drew."""
    return "encoded-" + re.sub(r"[^a-z0-9_-]", "_", name.lower())


def _draws_geometry(options: Options) -> bool:
    policies = alternatives(as_policy(options.resize))
    is_cropped = any(getattr(one, "crop", None) == "random" for one in policies)
    is_jittered = any(getattr(one, "jitter", None) for one in policies)
    is_windowed = options.frames is not None and options.frames.pick.startswith("random")
    return bool(options.flip or is_cropped or is_jittered or is_windowed or policies[1:])


def _what_it_reads(field: Field) -> dict[str, Any]:
    return {name: getattr(field, name) for name in ("member", "kind", "optional", "mask")}


def _describe_field(field: Field) -> str:
    if field.kind in TEXT_KINDS:
        if field.weights:
            return f"{field.kind} by {field.weights}"
        return str(field.kind)
    plain = describe(replace(field, null=None, resize=None))
    if field.resize:
        return f"{plain} with {_describe_policy(as_policy(field.resize))}"
    return plain


def _describe_policy(policy: Any) -> str:
    return " ".join(filter(None, [describe(policy), behaviour(policy)]))


def check_same_recipe(label: str, earlier: Provenance, now: Provenance) -> None:
    for name, value in now.recipe.items():
        if (before := earlier.recipe.get(name, value)) != value:
            raise DataError(
                f"{label}: it was computed with another recipe: {name} was {before or 'not given'}"
                f", and is now {value or 'not given'}. Choose another folder, or delete this one."
            )
