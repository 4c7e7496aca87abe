"""Stops for what only all rows together show: repeats, losses, numbers that read two ways."""

from collections import Counter

import numpy as np

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.check.survey import Rejects, Survey
from shard_tools.build.inputs.input import Input
from shard_tools.tables.column_kinds import TwoReadings
from wdsloader import DataError
from wdsloader.storage import file_name

_SHARED = 0.1  # of a table's rows, past which it repeats another


def check_numbers(survey: Survey) -> None:
    try:
        survey.tally.columns()
    except TwoReadings as error:
        purposes = {".": "If 1.250 is a fraction", ",": "If 1,250 is a fraction", "": "For text"}
        fixes = [Fix(purpose, {"decimal": mark}) for mark, purpose in purposes.items()]
        raise Unclear(str(error), fixes) from None


def check_not_repeated(input: Input, survey: Survey) -> None:
    labels = list(dict.fromkeys(survey.labels))
    if len(labels) < 2:
        return
    numbers = {label: number for number, label in enumerate(labels)}
    tables = np.array([numbers[label] for label in survey.labels])[survey.entries["piece"]]
    _, firsts, places = np.unique(survey.entries["twin"], return_index=True, return_inverse=True)
    earlier, sizes = tables[firsts[places]], np.bincount(tables)
    again = earlier != tables
    for pair, count in Counter(zip(earlier[again], tables[again], strict=True)).items():
        if count > _SHARED * sizes[list(pair)].min():
            both = [labels[number] for number in pair]
            urls = {stream.label: stream.urls for stream in input.streams}
            raise Unclear(
                f"the tables {' and '.join(both)} repeat each other in {count:,} rows",
                [Fix(f"To take only {file_name(label)}", {}, urls[label]) for label in both],
            )


def check_loss(input: Input, good: int, rejects: Rejects) -> None:
    bad, limit, optional = rejects.causes.total(), input.asked.limit, input.asked.optional
    if not (good or bad):
        raise DataError("nothing was written: the input has no rows")
    if good and bad <= limit.allowed(good + bad):
        return
    how_many = f"{bad:,} of {good + bad:,} rows were" if good else "every row was"
    problem = (
        f"nothing was written: {how_many} rejected (listed in {rejects.save_refused()}). "
        f"The first: {rejects.examples[0]}"
    )
    if good:
        problem += f". --max-rejects allows {limit.allowed(good + bad):,}"
    cause, count = rejects.causes.most_common(1)[0]
    fixes = []
    is_outside = cause.endswith(("outside the root", "not a local file"))
    if is_outside and count == bad and input.files.outside:
        allow = [*input.asked.allow, *input.files.few_outside()]
        fixes.append(Fix("To read the files where the table says", {"allow": allow}))
    if good:
        fixes.append(Fix("To build the rest", {"max_rejects": bad}))
    for role in ("source", "prompt"):
        if lacking := rejects.causes[f"the sample has no {role}"]:
            options = {"optional": [*optional, role], "max_rejects": bad - lacking or None}
            keep = Fix(f"If those rows are meant to have no {role}", options)
            fixes.insert(0 if role == "source" else len(fixes), keep)
    found = [f"{count:,} times: {cause}" for cause, count in rejects.causes.most_common(5)]
    raise Unclear(problem, fixes, found + input.notes[:3])
