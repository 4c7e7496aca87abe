"""Keeps together what `precompute` drew at random: crops, flips, windows and captions."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from wdsloader.dataset.computed.provenance import Provenance
from wdsloader.dataset.select.prompts import reads_txt, takes_mended_prompts
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.fields.pairing import aligned_fields
from wdsloader.legacy.computed import holds_lists
from wdsloader.storage import Storage, redact


def with_encoded_texts(
    storage: Storage, table: Table, fields: Mapping[str, Field]
) -> dict[str, Field]:
    """Beside an embedding, a text that was drawn from a list is the one that was encoded."""
    fields = dict(fields)
    for label, own, provenance in _computed_sets(table):
        if not any(
            field.kind == "array" and own.has_members_of(field) for field in fields.values()
        ):
            continue
        _check_same_columns(label, table, provenance, fields)
        for name, drawn in provenance.drawn_texts.items():
            if (field := fields.get(name)) is None or field.kind != "text":
                continue
            if not drawn and holds_lists(storage, table, field):
                raise DataError(
                    f"{label}: it has the embedding of one text of each list, and no record of "
                    f"which. Run `precompute` again, or leave {name!r} out of the fields."
                )
            if drawn and (field.member == drawn["member"] or reads_txt(field)):
                _check_weights(label, name, field, drawn["weights"])
                fields[name] = replace(field, member=drawn["stored"], weights=None)
    return fields


def _check_same_columns(
    label: str, table: Table, provenance: Provenance, fields: Mapping[str, Field]
) -> None:
    for name, encoded in provenance.input_fields().items():
        if encoded.kind != "text" or name not in fields:
            continue
        followed = set(encoded.columns)
        if takes_mended_prompts({name: encoded}):
            followed.add("prompt")
        if others := set(fields[name].columns).intersection(table.columns) - followed:
            column = min(others)
            raise DataError(
                f"{label}: its embeddings are of {encoded.member!r}, but {name!r} reads the column "
                f"{column!r}. Run `precompute` with that field, or give it another name here."
            )


def _check_weights(label: str, name: str, field: Field, weights: list[float] | None) -> None:
    if field.weights is not None and list(field.weights) != weights:
        raise DataError(
            f"{label}: {name!r} was drawn when its embeddings were computed, so these weights "
            "would do nothing. Give them to `precompute`."
        )


def check_same_draws(table: Table, fields: Mapping[str, Field]) -> None:
    """Sets that drew the same thing must have drawn it alike, or a sample's parts would differ."""
    sets = _computed_sets(table)
    for (label, _, one), (other_label, _, other) in itertools.combinations(sets, 2):
        shared = _shared_draws(one, other)
        if not shared:
            continue
        for option in ("variants", "seed", *shared.values()):
            ours, theirs = _setting(one, option), _setting(other, option)
            if ours != theirs:
                raise DataError(
                    f"{label} and {other_label} don't belong together: both drew "
                    f"{' and '.join(shared)}, but {option} was {ours} for one and {theirs} for the "
                    "other. Compute them with the same, and give each only the fields it encodes."
                )
    if not aligned_fields(fields):
        return
    for label, own, provenance in sets:
        is_read = any(
            field.kind != "text" and own.has_members_of(field) for field in fields.values()
        )
        if provenance.drawn_pictures and is_read:
            raise DataError(
                f"{label}: it was computed from random crops, flips or windows, which the pictures "
                "that are read beside it would not share. Compute it without those, or store the "
                "pictures' latents with the same recipe."
            )


def _shared_draws(one: Provenance, other: Provenance) -> dict[str, str]:
    """In words, each with a further option that must be the same."""
    shared = {}
    both_saw_pictures = aligned_fields(one.input_fields()) and aligned_fields(other.input_fields())
    if both_saw_pictures and (one.drawn_pictures or other.drawn_pictures):
        shared["from the pictures"] = "flip"
    for name in one.drawn_texts.keys() & other.drawn_texts.keys():
        if one.drawn_texts[name] and other.drawn_texts[name]:
            shared[f"a {name}"] = name
    return shared


def _setting(provenance: Provenance, option: str) -> object:
    if drawn := provenance.drawn_texts.get(option):
        return drawn["member"], drawn["weights"]
    return provenance.recipe.get(option)


def _computed_sets(table: Table) -> list[tuple[str, Table, Provenance]]:
    labelled = [(redact(own.snapshots[0].folder), own) for own in table.sets if own.snapshots]
    found = [(label, own, Provenance.of(own.manifest, label)) for label, own in labelled]
    return [(label, own, provenance) for label, own, provenance in found if provenance]
