"""From an input to shards, their indexes and the manifests."""

import hashlib
import inspect
import os
import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from shard_tools.build.inputs.jobs import Places
from shard_tools.build.inputs.samples import Samples
from shard_tools.build.options import BuildOptions, listed, paths_in
from shard_tools.build.reading import notes_on, open_input, read_input
from shard_tools.build.signatures import unsigned
from shard_tools.build.suggest import Advice, Call, Unclear, suggest
from shard_tools.build.write.out_folder import REJECTS_NAME, OutFolder
from shard_tools.build.write.writing import SetWriter
from shard_tools.cli.conditions import WhereOption
from shard_tools.workers.engine import Engine
from wdsloader import DataError
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.storage import Storage, redact


@dataclass
class BuildResult:
    """`samples` and `shards` are of the whole set; `written` counts the shards of this run.

    `roles` says which column was taken for what. `causes` counts the rejects, and `examples` has
    the first few. `unused` lists the files and folders that were left out; `notes` has the first
    hundred of them too. A part writes no `manifest`, and so makes no `version`. `added`,
    `changed` and `dropped` count the samples that this run brought up to date.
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
    added: int = 0
    changed: int = 0
    dropped: int = 0


def build(
    input: PathOrUrl | Sequence[PathOrUrl] | Samples,
    out: PathOrUrl,
    *,
    source: str | None = None,
    target: str | None = None,
    prompt: str | None = None,
    key: str | None = None,
    fields: Mapping[str, str] | None = None,
    optional: Collection[str] = (),
    root: PathOrUrl | None = None,
    allow: Sequence[PathOrUrl] = (),
    rename: Mapping[str, str] | None = None,
    start: str | None = None,
    end: str | None = None,
    fps: float | None = None,
    conversations: bool = False,
    split: str | None = None,
    decimal: str | None = None,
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
    them, if `out` holds another set, or if the input leaves a doubt; it then has a command to copy.
    """
    given = {option: value for option, value in locals().items() if option in _DEFAULTS}
    try:
        return _build(input, out, BuildOptions(given))
    except Unclear as doubt:
        raise Advice(_advice(input, out, given, doubt)) from None


_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(build).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def _advice(input: Any, out: PathOrUrl, given: Mapping[str, Any], doubt: Unclear) -> str:
    changed = {name: value for name, value in given.items() if value != _DEFAULTS[name]}
    for name in {"optional", "allow"} & changed.keys():
        changed[name] = listed(changed[name])
    named = paths_in(input)
    inputs = None if named is None else [os.fspath(path) for path in named]
    return suggest(Call(inputs, os.fspath(out), changed), doubt, _try_out)


def _try_out(call: Call) -> None:
    """Opens the input, and writes nothing but work files, in a folder of their own."""
    options = BuildOptions(_DEFAULTS | dict(call.options))
    if call.inputs is None:
        return
    with (
        tempfile.TemporaryDirectory() as scratch,
        Engine(workers=1) as pool,
        Storage(options.given["storage_options"]) as storage,
    ):
        output = _TrialFolder(absolute(call.out), storage, scratch)
        open_input(options.request(call.inputs), output, pool, trial=True)


class _TrialFolder(OutFolder):
    """Its `job` is the folder for its work files."""

    @property
    def work(self) -> str:
        return self.job


def advice_on(place: str, out: str) -> str | None:
    """What `build` would say of this input, if it needs options. It is for the loader's error."""
    call = Call([place], out, {})
    try:
        _try_out(call)
    except Unclear as doubt:
        return suggest(call, doubt, _try_out)
    except (ValueError, OSError):  # `build` itself will name the cause.
        pass
    return None


def _build(input: Any, out: PathOrUrl, asked: BuildOptions) -> BuildResult:
    given, options, share, request = asked.given, asked.stored, asked.share, asked.request(input)
    append, overwrite, part, merge = (given[n] for n in ("append", "overwrite", "part", "merge"))
    run = repr((request.data, options)) if isinstance(request.data, Places) else uuid.uuid4().hex
    job = hashlib.sha256(run.encode()).hexdigest()[:12] if append or overwrite else ""

    with ExitStack() as exits:
        pool = exits.enter_context(Engine(given["engine"], given["workers"]))
        storage = exits.enter_context(Storage(given["storage_options"]))
        output = OutFolder.at(absolute(out), storage, job)
        was_there = output.has_set()
        if not (job and was_there):
            _check_new_set(output, options, overwrite and not merge, merge)
        if part is None and not merge:
            output.remove_partial_files()
        try:
            reader, unused, survey, rejects = read_input(request, output, pool, asked)
            writer = SetWriter(
                output, survey, options, pool, None if part is None else share, merge
            )
            done = writer.write(append=append, overwrite=overwrite)
        except DataError:
            # Unpacked archives are worth keeping for the next try, but not beside a finished set.
            if part is None and not merge and (output.has_set() or not output.has_unpacked()):
                output.remove_work_files()
            raise
        except FileNotFoundError as error:
            output.check_work_is_there(error)
            raise
        rejects_name = REJECTS_NAME
        if append and was_there:  # The set keeps the list of its first input.
            rejects_name = f"rejects-{survey.digest()[:8]}.jsonl"
        if rejects.causes or not was_there or output.storage.stat(output.file(rejects_name)):
            rejects.save(output.file(rejects_name))
    if part is None:
        output.remove_work_files()

    manifest = done.manifest
    return BuildResult(
        samples=manifest.samples if manifest else len(survey.entries),
        shards=sum(not one.retired for one in manifest.shards) if manifest else done.shards,
        written=done.written,
        rejected=rejects.causes.total(),
        causes=dict(rejects.causes.most_common()),
        examples=rejects.examples,
        rejects_file=redact(output.file(rejects_name)) if rejects.causes else None,
        roles={role: unsigned(selector) for role, selector in reader.selectors.items()},
        columns={n: str(c.type) for n, c in done.columns.items() if n in survey.tally.kinds},
        notes=[*notes_on(reader, survey, unused), *done.notes],
        manifest=redact(output.file(MANIFEST_NAME)) if manifest else None,
        unused=list(map(str, unused)),
        version=manifest.number if manifest else None,
        added=done.added,
        changed=done.changed,
        dropped=done.dropped,
    )


def _check_new_set(output: OutFolder, options: dict[str, Any], discard: bool, merge: bool) -> None:
    """A folder with another set is refused before the input is read."""
    if discard and (started := output.read_record()) and started.difference(options):
        output.discard_unfinished(started)
    if not output.check_ours(options) and merge:
        raise DataError(f"{output.label}: there is nothing to merge: no --part has run here")
