"""Stops for an option that has no effect."""

import re

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.check.survey import Survey
from shard_tools.build.inputs.input import Input
from wdsloader import DataError


def check_options_fit(input: Input) -> None:
    """Raise for an option that this kind of input has no use for."""
    choices, idle = input.choices, {}
    if choices.where and not input.is_tars:
        raise DataError(
            "--where takes a part of an existing set. Build the whole input first, or give "
            "`where` to the loader."
        )
    has_paths = input.files.has_paths or any(stream.pieces for stream in input.streams)
    has_paths = has_paths or input.is_folder or input.samples is not None
    if input.asked.root and (not has_paths or input.is_folder):
        idle["root"] = "the input has no table of paths"
    if choices.rename and input.is_folder:
        idle["rename"] = "the input has no table of paths"
    if input.asked.allow and not has_paths:
        idle["allow"] = "the input names no files"
    _refuse_idle(idle)


def check_options_worked(input: Input, survey: Survey) -> None:
    """Raise for an option that changed no row."""
    choices, optional = input.choices, input.asked.optional
    counts, idle = survey.tally.counts, {}
    members = [name.removeprefix("member ") for name in counts if name.startswith("member ")]
    asked = {"src": choices.source, "tgt": choices.target, "txt": choices.prompt}
    for member, selector in (asked | dict(choices.fields)).items():
        start = "ref" if re.fullmatch(r"ref\d*", member) else member.removesuffix("*")
        is_kept_whole = choices.conversations and member in ("tgt", "txt")
        if selector and not is_kept_whole and not any(name.startswith(start) for name in members):
            raise DataError(f"no row has anything at {selector}. Mend that, or leave it out.")
    has_pictures = counts["image"] or counts["video"]
    if choices.fps and not counts["joined"]:
        idle["fps"] = "the input has no folders of frames"
    if (choices.start or choices.end) and not counts["cut"]:
        idle |= dict.fromkeys(("start", "end"), "no row has a clip and a time")
    if choices.varedit and not counts["image"]:
        idle["varedit"] = "the input has no stills"
    if choices.conversations and not any(name.startswith("step1") for name in members):
        idle["conversations"] = "no row has several turns"
    has_text_cells = survey.tally.kinds and any(stream.from_text for stream in input.streams)
    if not has_text_cells:
        idle["decimal"] = "the input has no table of text with further columns"
    if not has_pictures:
        idle |= dict.fromkeys(("max_side", "decode"), "the input has no pictures")
    if unused := input.files.renaming.unused():
        idle["rename"] = f"no path starts with {unused[0]!r}"
    idle = {name: cause for name, cause in idle.items() if getattr(choices, name)}
    if lacking := [role for role in optional if not survey.entries[role].any()]:
        idle["optional"] = f"no row has a {lacking[0]}"
    kept = {old: new for old, new in (choices.rename or {}).items() if old not in unused}
    _refuse_idle(idle, rename=kept, optional=[role for role in optional if role not in lacking])


def _refuse_idle(causes: dict[str, str], **kept: object) -> None:
    if causes:
        each = (f"--{name.replace('_', '-')} has no effect: {why}" for name, why in causes.items())
        raise Unclear("; ".join(each), [Fix("Without that", {n: kept.get(n) for n in causes})])
