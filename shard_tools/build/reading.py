"""The first half of `build`: every row is checked and spooled, or the build is refused."""

import uuid
from collections.abc import Iterator

from shard_tools.build.advice import idle, losses
from shard_tools.build.advice.lacking import check_nothing_lacks
from shard_tools.build.advice.unused import Unused, find_unused
from shard_tools.build.check.probing import DEFAULT_FPS
from shard_tools.build.check.survey import Rejects, Survey, reject_incomplete, survey_input
from shard_tools.build.inputs.input import Input
from shard_tools.build.options import BuildOptions
from shard_tools.build.roles.guessing import check_lone_picture
from shard_tools.build.row_draft import TIE
from shard_tools.build.write.out_folder import OutFolder
from shard_tools.cli.console import counted
from shard_tools.workers.engine import Engine

_UNUSED_NOTED = 100


def open_input(
    asked: BuildOptions, output: OutFolder, pool: Engine, *, trial: bool = False
) -> tuple[Input, list[Unused]]:
    reader = Input(asked, output, pool, trial=trial)
    idle.check_options_fit(reader)
    if reader.is_tars or reader.samples:  # Only their rows tell what they have.
        return reader, []
    unused = find_unused(reader)
    if reader.streams:
        check_nothing_lacks(reader, unused, reader.selectors)
    for stream in reader.streams:  # It comes last, as the unused files may hold the other side.
        if stream.chosen:
            check_lone_picture(stream.chosen, stream.label)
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
            check_nothing_lacks(reader, unused, ["target"])
    losses.check_not_repeated(reader, survey)
    losses.check_loss(reader, len(survey.entries), rejects)
    idle.check_options_worked(reader, survey)
    losses.check_numbers(survey)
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
    assignments = (one.chosen for one in reader.readers if one.chosen)
    for name in dict.fromkeys(name for chosen in assignments for name in chosen.not_copied()):
        yield f"the column {name!r} is not copied into the shards; --field NAME={name} copies it"
    unused = [item for item in unused if item.may_be_data]
    yield from (f"not used: {item}" for item in unused[:_UNUSED_NOTED])
    if len(unused) > _UNUSED_NOTED:
        yield f"not used: {len(unused) - _UNUSED_NOTED:,} more, which --json lists"
