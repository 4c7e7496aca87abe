"""From an input to shards, their indexes and the manifests."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shard_tools.build.draft import Choices
from shard_tools.build.inputs.accounting import check_nothing_lacks, find_unused, unused_columns
from shard_tools.build.inputs.pieces import Input, Places, Samples
from shard_tools.build.mapping import check_field_names
from shard_tools.build.write import editions
from shard_tools.build.write.cuts import DEFAULT_SHARD_SIZE, cut_bounds, parse_size, shuffled
from shard_tools.build.write.editions import Edition, Overtaken
from shard_tools.build.write.out_folder import BUILD_VERSION, REJECTS_NAME, BuildRecord, Output
from shard_tools.build.write.shard import Cut, finished_index, write_shard
from shard_tools.build.write.survey import (
    RejectLimit,
    Rejects,
    Survey,
    reject_incomplete,
    survey_input,
)
from shard_tools.cli.conditions import WhereOption, parse_conditions
from shard_tools.cli.console import counted, track
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError, limits
from wdsloader.checks import check_int, check_positive
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.shards import Place, absolute
from wdsloader.dataset.versions.history import read_newest
from wdsloader.storage import Storage, file_name, is_remote, redact

_UNUSED_NOTED = 100


@dataclass
class BuildResult:
    """`samples` and `shards` are of the whole set; `written` counts the shards of this run.

    `roles` says which column was taken for what. `causes` counts the rejects, and `examples` has
    the first few. `unused` lists the files and folders that were left out; `notes` has the first
    hundred of them too. A part writes no `manifest`, and so makes no `version`.
    """

    samples: int
    shards: int
    written: int
    rejected: int
    causes: dict[str, int]
    examples: list[str]
    rejects_file: str | None
    roles: dict[str, str]
    columns: dict[str, str]
    notes: list[str] = field(default_factory=list)
    manifest: str | None = None
    unused: list[str] = field(default_factory=list)
    version: int | None = None


def build(
    input: Place | Sequence[Place] | Samples,
    out: Place,
    *,
    source: str | None = None,
    target: str | None = None,
    prompt: str | None = None,
    key: str | None = None,
    fields: Mapping[str, str] | None = None,
    optional: Collection[str] = (),
    root: Place | None = None,
    allow: Sequence[Place] = (),
    rename: Mapping[str, str] | None = None,
    start: str | None = None,
    end: str | None = None,
    fps: float | None = None,
    where: WhereOption = None,
    name: str = "data",
    varedit: bool = False,
    shard_size: int | str | None = None,
    shard_samples: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    max_side: int | None = None,
    decode: bool = False,
    max_rejects: int | float | str | None = None,
    append: bool = False,
    overwrite: bool = False,
    part: str | tuple[int, int] | None = None,
    merge: bool = False,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
) -> BuildResult:
    """Write `input` as WebDataset shards in the folder `out`.

    `input` is a table, a folder, an archive, tars, a pattern, a Hugging Face `Dataset`, or an
    iterable of dicts, which is read once. The options are those of `wdsloader build`. Bad rows
    are left out and listed in `out/rejects.jsonl`. `DataError` is raised if there are too many of
    them, or if `out` holds another set.
    """
    optional = sorted([optional] if isinstance(optional, str) else optional)
    choices = Choices(
        source, target, prompt, key, dict(fields or {}), max_side, decode, varedit,
        dict(rename) if rename else None, start, end, fps, parse_conditions(where),
    )  # fmt: skip
    _check_options(choices, name, optional, shard_samples, seed)
    if append and overwrite:
        raise ValueError("--append keeps the set's samples and --overwrite replaces them: give one")
    if shard_size is not None or shard_samples is None:
        shard_size = parse_size(DEFAULT_SHARD_SIZE if shard_size is None else shard_size)
    options = asdict(choices) | {
        "name": name, "optional": optional, "shard_size": shard_size,
        "shard_samples": shard_samples, "seed": seed if shuffle else None,
    }  # fmt: skip
    options = json.loads(json.dumps(options, default=str))  # as they will be read back
    share, limit, data = Part.parse(part, merge), RejectLimit.parse(max_rejects), _data(input)
    allow = [allow] if isinstance(allow, str | os.PathLike) else allow
    home, others = _folder(root) if root else None, [_folder(folder) for folder in allow]
    run = repr((data, options)) if isinstance(data, Places) else uuid.uuid4().hex
    job = hashlib.sha256(run.encode()).hexdigest()[:12] if append or overwrite else ""

    with ExitStack() as exits:
        pool = exits.enter_context(Engine(engine, workers))
        output = Output(absolute(out), exits.enter_context(Storage(storage_options)), job)
        if not (job and output.has_set()):
            _check_new_set(output, options, overwrite and not merge, merge)
        if part is None and not merge:
            output.remove_partial_files()
        try:
            reader = Input(data, choices, home, others, output, pool, exits)
            survey, rejects = _survey(reader, output, choices, pool, share, optional)
            unused = find_unused(reader, output.storage, output.folder)
            left = [f"not used: {item}" for item in unused[:_UNUSED_NOTED]]
            rejects.check(len(survey.entries), limit, [*reader.notes, *left])
            check_nothing_lacks(reader, survey, unused, choices)
            record = BuildRecord(BUILD_VERSION, options, survey.digest())
            edition = _edition(output, record, survey, append, overwrite)
        except DataError:
            # Unpacked archives are worth keeping for the next try, but not beside a finished set.
            if part is None and (output.has_set() or not output.has_unpacked()):
                output.remove_work_files()
            raise
        if rejects.causes or edition.rejects_name == REJECTS_NAME:
            rejects.save(output.file(edition.rejects_name))
        while True:
            urls, written = _write_shards(edition, survey, pool, share, merge)
            try:
                if part is None and not edition.is_committed:
                    edition.commit(urls)
                break
            except Overtaken:
                for url in (*urls, *map(index_url, urls)):
                    output.storage.delete_file(url)
                edition = _edition(output, record, survey, append, overwrite)
        if manifest := read_newest(output.storage, output.folder) if part is None else None:
            manifest = editions.write_tab_manifest(output.storage, output.folder, manifest)
    if part is None:
        output.remove_work_files()

    notes = [*reader.notes, *survey.tally.notes(len(survey.entries)), *edition.notes]
    if repeats := int(edition.entries["repeat"].sum()):
        notes.append(f"the row's number was added to {counted(repeats, 'repeated key')}")
    notes += [*unused_columns(survey), *left]
    if len(unused) > _UNUSED_NOTED:
        notes.append(f"not used: {len(unused) - _UNUSED_NOTED:,} more, which --json lists")
    return BuildResult(
        samples=manifest.samples if manifest else len(survey.entries),
        shards=len(manifest.shards if manifest else urls),
        written=written,
        rejected=rejects.causes.total(),
        causes=dict(rejects.causes.most_common()),
        examples=rejects.examples,
        rejects_file=redact(output.file(edition.rejects_name)) if rejects.causes else None,
        roles=reader.roles,
        columns={n: str(c.type) for n, c in edition.columns.items() if n in survey.tally.kinds},
        notes=notes,
        manifest=redact(output.file(MANIFEST_NAME)) if manifest else None,
        unused=list(map(str, unused)),
        version=manifest.number if manifest else None,
    )


def _check_options(
    choices: Choices, name: str, optional: list[str], shard_samples: int | None, seed: int
) -> None:
    check_field_names(choices.fields)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", name):
        raise ValueError(f"--name is up to 80 letters, digits, - and _, not {name!r}")
    if unknown := set(optional) - {"source", "prompt"}:
        raise ValueError(f"--optional is source or prompt, not {min(unknown)!r}")
    if shard_samples is not None:
        check_int("--shard-samples", shard_samples)
    side = choices.max_side
    if side is not None and check_int("--max-side", side, 2) > limits.MAX_SIDE:
        raise ValueError(f"--max-side must be at most {limits.MAX_SIDE:,} pixels, not {side}")
    if choices.fps is not None and not 0.01 <= check_positive("--fps", choices.fps) <= 1000:
        raise ValueError(f"--fps must be from 0.01 to 1,000, not {choices.fps}")
    check_int("seed", seed, -(2**63))


def _data(input: Any) -> Places | Samples:
    named = list(input) if isinstance(input, list | tuple) else [input]
    if named and all(isinstance(item, str | os.PathLike) for item in named):
        return Places(url.rstrip("/") if is_remote(url) else url for url in map(absolute, named))
    if isinstance(input, Mapping | bytes) or not isinstance(input, Iterable):
        hint = '. Give one split, such as data["train"]' * hasattr(input, "with_format")
        raise TypeError(
            f"the input is a path or an iterable of dicts, not {type(input).__name__}{hint}"
        )
    return input


def _folder(place: Place) -> str:
    if is_remote(folder := absolute(place)):
        return folder.rstrip("/")
    if not os.path.isdir(folder):
        raise ValueError(f"--root and --allow take folders, and {folder} is not one")
    return folder


def _check_new_set(output: Output, options: dict[str, Any], discard: bool, merge: bool) -> None:
    """A folder with another set is refused before the input is read."""
    if discard and (started := output.read_record()) and started.difference(options):
        output.discard_unfinished(started)
    if not output.check_ours(options) and merge:
        raise DataError(f"{output.label}: there is nothing to merge: no --part has run here")


def _survey(
    reader: Input, output: Output, choices: Choices, pool: Engine, part: Part, optional: list[str]
) -> tuple[Survey, Rejects]:
    path = output.work_file(f"{uuid.uuid4().hex}.rejects")
    with output.replacing(path, durable=False) as file:
        rejects = Rejects(output, path, file)
        survey = survey_input(reader, output, choices, pool, part, rejects)
        if reader.kind != "tars":
            reject_incomplete(survey, optional, rejects)
    return survey, rejects


def _edition(
    output: Output, record: BuildRecord, survey: Survey, append: bool, overwrite: bool
) -> Edition:
    if base := read_newest(output.storage, output.folder) if append or overwrite else None:
        return (editions.addition if append else editions.replacement)(output, record, survey, base)
    started = output.read_record()
    if overwrite and started and started.difference(record.options, record.content):
        output.discard_unfinished(started)
    return editions.new_set(output, record, survey)


def _write_shards(
    edition: Edition, survey: Survey, pool: Engine, share: Part, merge: bool
) -> tuple[list[str], int]:
    """Returns the URLs of all its shards, and how many of them this run had to write."""
    output, entries, options = edition.output, edition.entries, edition.record.options
    if options["seed"] is not None:
        entries = entries[shuffled(len(entries), options["seed"])]
    bounds = cut_bounds(entries["size"], options["shard_size"], options["shard_samples"])
    urls = [output.shard(edition.series, number) for number in range(len(bounds) - 1)]
    if edition.is_committed and not edition.may_mend:
        return urls, 0
    lacking = [n for n in share.share(len(urls)) if finished_index(output, urls[n]) is None]
    if merge and lacking:
        raise DataError(
            f"{output.label}: {len(lacking):,} of {len(urls):,} shards are not written, such as "
            f"{file_name(urls[lacking[0]])}. Has every --part finished?"
        )
    edition.reserve([urls[number] for number in lacking])

    def cut(url: str, own: np.ndarray) -> Cut:
        return Cut(url, own, {piece: survey.spools[piece] for piece in set(own["piece"].tolist())})

    cuts = (cut(urls[n], entries[bounds[n] : bounds[n + 1]]) for n in lacking)
    for _ in track(
        pool.map(partial(write_shard, output, edition.columns), cuts), "Writing", len(lacking)
    ):
        pass
    return urls, len(lacking)
