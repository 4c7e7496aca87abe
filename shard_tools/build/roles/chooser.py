"""The steps by which a stream's columns get their roles."""

from collections.abc import Callable, Sequence

from shard_tools.build.choices import Choices
from shard_tools.build.roles import guessing, naming
from shard_tools.build.roles.assignment import Assignment
from shard_tools.build.roles.profile import InputColumn, resolve_among


def choose_roles(
    columns: Sequence[InputColumn],
    choices: Choices,
    resolve: naming.Resolve | None = None,
    caption_for: Callable[[str], list[InputColumn]] = lambda _: [],
) -> Assignment:
    """Only `naming` decides what is built. Whatever `guessing` adds comes with a doubt.

    A folder has its own way to `resolve` options, and a caption that depends on the target.
    """
    chosen = Assignment(columns, choices)
    naming.take_options(chosen, resolve or (lambda _, selector: resolve_among(columns, selector)))
    naming.take_preset(chosen)
    naming.name_pictures(chosen)
    naming.name_other_members(chosen)
    guessing.guess_pictures(chosen)

    captions = caption_for(chosen.selectors.get("target", ""))
    chosen.columns += captions
    chosen.free += [one for one in captions if one.selector not in chosen.selectors.values()]
    naming.name_prompt(chosen)
    guessing.guess_prompt(chosen)

    naming.name_key_and_split(chosen)
    guessing.guess_window(chosen)
    return chosen
