"""From an input to shards, their indexes and the manifests."""

import gc
import hashlib
import inspect
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from shard_tools.build.advice.suggest import Advice, suggest
from shard_tools.build.advice.unclear import Unclear
from shard_tools.build.options import BuildOptions
from shard_tools.build.reading import notes_on, read_input
from shard_tools.build.signatures import unsigned
from shard_tools.build.write.out_folder import REJECTS_NAME, OutFolder
from shard_tools.build.write.writing import SetWriter
from shard_tools.workers.engine import Engine
from wdsloader import DataError
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.storage import Storage, redact

_OBJECTS_PER_COLLECTION = 100_000
_Arguments = ParamSpec("_Arguments")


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


def _takes_arguments_of(
    options: Callable[_Arguments, BuildOptions],
) -> Callable[[Callable[..., BuildResult]], Callable[_Arguments, BuildResult]]:
    """For type checkers and `help`."""

    def decorate(function: Any) -> Any:
        function.__signature__ = inspect.signature(options).replace(return_annotation=BuildResult)
        return function

    return decorate


@_takes_arguments_of(BuildOptions)
def build(input: Any, out: PathOrUrl, **options: Any) -> BuildResult:
    """Write `input` as WebDataset shards in the folder `out`.

    `input` is a table, a folder, an archive, tars, a pattern, a Hugging Face `Dataset`, or an
    iterable of dicts, which is read once. The options are those of `wdsloader build`. Bad rows
    are left out and listed in `out/rejects.jsonl`. `DataError` is raised if there are too many of
    them, if `out` holds another set, or if the input leaves a doubt; it then has a command to copy.
    """
    asked = BuildOptions(input, out, **options)
    try:
        return _build(asked)
    except Unclear as doubt:
        raise Advice(suggest(asked, doubt)) from None


def _build(asked: BuildOptions) -> BuildResult:
    options, append, overwrite, merge = asked.stored, asked.append, asked.overwrite, asked.merge
    part = None if asked.part is None else asked.share
    run = uuid.uuid4().hex if asked.samples else repr((asked.places, options))
    job = hashlib.sha256(run.encode()).hexdigest()[:12] if append or overwrite else ""

    with ExitStack() as exits:
        if not asked.samples:  # Rows make no cycles, and looking for some took 6% of the time.
            exits.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
        pool = exits.enter_context(Engine(asked.engine, asked.workers))
        storage = exits.enter_context(Storage(asked.storage_options))
        output = OutFolder.at(absolute(asked.out), storage, job)
        was_there = output.has_set()
        if not (job and was_there):
            _check_new_set(output, options, overwrite and not merge, merge)
        if part is None and not merge:
            output.remove_partial_files()
        try:
            reader, unused, survey, rejects = read_input(asked, output, pool)
            writer = SetWriter(output, survey, options, pool, part, merge)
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
