"""The first half of `build`: every row is checked and spooled, or the build is refused."""

import uuid
from collections.abc import Iterator

from shard_tools.build.advice import refusals
from shard_tools.build.advice.unused import Unused, find_unused
from shard_tools.build.check.probing import DEFAULT_FPS
from shard_tools.build.check.survey import Rejects, Survey, reject_incomplete, survey_input
from shard_tools.build.inputs.input import Input
from shard_tools.build.options import BuildOptions
from shard_tools.build.row_draft import TIE
from shard_tools.build.write.out_folder import OutFolder
from shard_tools.cli.console import counted
from shard_tools.workers.engine import Engine

_UNUSED_NOTED = 100


def open_input(
    asked: BuildOptions, output: OutFolder, pool: Engine, *, trial: bool = False
) -> tuple[Input, list[Unused]]:
    reader = Input(asked, output, pool, trial=trial)
    refusals.check_options_fit(reader)
    if reader.is_tars or reader.samples:  # Only their rows tell what they have.
        return reader, []
    unused = find_unused(reader)
    if reader.streams:
        refusals.check_nothing_lacks(reader, unused, reader.selectors)
    for stream in reader.streams:  # It comes last, as the unused files may hold the other side.
        if stream.chooser:
            stream.chooser.check_target(stream.label)
    return reader, unused


def read_input(
    asked: BuildOptions, output: OutFolder, pool: Engine
) -> tuple[Input, list[Unused], Survey, Rejects]:
    reader, unused = open_input(asked, output, pool)
    path = output.work_file(f"{uuid.uuid4().hex}.rejects")
    with output.replacing(path, durable=False) as file:
        rejects = Rejects(output, path, file)
        survey = survey_input(reader, pool, asked.share, rejects)
        roles = ["source", "target", "prompt"]
        if reader.is_tars:  # Their samples need not be alike, but for what an option picks.
            roles = [role for role in roles if getattr(asked.choices, role)]
        reject_incomplete(survey, [role for role in roles if role not in asked.optional], rejects)
    if reader.is_tars:
        unused = find_unused(reader)
        if not survey.tally.counts["several members"]:  # Only bare pictures surely lack a role.
            refusals.check_nothing_lacks(reader, unused, ["target"])
    refusals.check_survey(reader, survey, rejects)
    return reader, unused, survey, rejects


def notes_on(reader: Input, survey: Survey, unused: list[Unused]) -> Iterator[str]:
    """What was left out, and what the input did not say."""
    yield from reader.notes
    counts = survey.tally.counts
    if counts["ties"]:
        yield f"left out: {counted(counts['ties'], 'pair')} in which {TIE}"
    if counts["empty prompts"]:
        yield f"the prompt is empty in {counted(counts['empty prompts'], 'sample')}"
    if counts["joined"] and not reader.choices.fps:
        folders = counted(counts["joined"], "folder")
        yield f"{folders} of frames got {DEFAULT_FPS} frames a second; --fps sets the rate"
    choosers = (one.chooser for one in reader.readers if one.chooser)
    for name in dict.fromkeys(name for chooser in choosers for name in chooser.not_copied()):
        yield f"the column {name!r} is not copied into the shards; --field NAME={name} copies it"
    yield from (f"not used: {item}" for item in unused[:_UNUSED_NOTED])
    if len(unused) > _UNUSED_NOTED:
        yield f"not used: {len(unused) - _UNUSED_NOTED:,} more, which --json lists"
