"""Has every piece of the input spooled, and gathers the good rows and the rejects."""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from shard_tools.build.draft import Choices
from shard_tools.build.inputs.pieces import Input
from shard_tools.build.write.cuts import repeated
from shard_tools.build.write.out_folder import REJECTS_NAME, Output
from shard_tools.build.write.spool import ENTRY, read_record, spool
from shard_tools.build.write.tally import Tally
from shard_tools.cli.console import track
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError
from wdsloader.storage import redact

_EXAMPLES = 10


class RejectLimit(NamedTuple):
    """A build fails if it rejects more than this many rows, and more than this share of them."""

    rows: int = 10
    share: float = 0.5

    @classmethod
    def parse(cls, limit: int | float | str | None) -> "RejectLimit":
        text = str(limit).strip()
        if limit is None or text.isdecimal():
            return cls() if limit is None else cls(int(text), 0)
        found = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) ?(%?)", text)
        if found and (share := float(found[1]) / (100 if found[2] else 1)) <= 1:
            return cls(0, share)
        raise ValueError(f"--max-rejects is a number of rows, or a share such as 5%, not {limit!r}")


@dataclass
class Rejects:
    """Written as JSON lines, in which no cell can become a spreadsheet's formula."""

    output: Output
    path: str  # a work file
    file: BinaryIO
    causes: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)

    def add(self, place: str, cause: str) -> None:
        line = json.dumps({"place": place, "cause": cause}, ensure_ascii=False) + "\n"
        self.file.write(line.encode(errors="backslashreplace"))
        self.causes[cause.partition(": ")[0]] += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(f"{place}: {cause}")

    def save(self, url: str) -> None:
        with open(self.path, "rb") as lines, self.output.replacing(url) as file:
            shutil.copyfileobj(lines, file)

    def check(self, good: int, limit: RejectLimit, notes: Iterable[str]) -> None:
        bad = self.causes.total()
        if not (good or bad):
            raise DataError("nothing was written: the input has no rows")
        if good and (bad <= limit.rows or bad <= limit.share * (good + bad)):
            return
        # A finished set keeps its own list.
        url = self.output.file("rejects-refused.jsonl" if self.output.has_set() else REJECTS_NAME)
        self.save(url)
        how_many = f"{bad:,} of {good + bad:,} rows were" if good else "every row was"
        raise DataError(
            f"nothing was written: {how_many} rejected (listed in {redact(url)}). "
            f"The first: {self.examples[0]}"
            + "".join(f". Note: {note}" for note in itertools.islice(notes, 3))
            + f". --max-rejects {bad} would build the rest" * bool(good)
        )


@dataclass
class Survey:
    """`entries` has one `ENTRY` for each good row, in the input's order."""

    entries: np.ndarray
    spools: list[str] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    rows: int = 0  # with the rejected ones

    def digest(self) -> str:
        content = hashlib.sha256(self.entries["digest"].tobytes())
        content.update(self.entries["row"].tobytes())
        return content.hexdigest()


def survey_input(
    input: Input, output: Output, choices: Choices, engine: Engine, part: Part, rejects: Rejects
) -> Survey:
    task = partial(spool, output, choices)
    if part.of > 1 and input.kind != "samples":
        # Its own share first: by then the other jobs have spooled most of the rest.
        own = itertools.islice(enumerate(input.jobs()), part.number, None, part.of)
        for _ in track(engine.map(task, own), "Reading this part's share"):
            pass
    # Sending a sample's bytes to a worker costs more than spooling them.
    run = map if input.kind == "samples" and not choices.decodes else engine.map
    survey, arrays = Survey(np.empty(0, ENTRY)), []
    for spooled in track(run(task, enumerate(input.jobs())), "Reading the input"):
        entries = spooled.entries.copy()
        entries["piece"] = len(survey.spools)
        entries["row"] += survey.rows
        arrays.append(entries)
        survey.rows += spooled.rows
        survey.spools.append(spooled.path)
        survey.tally.update(spooled.tally)
        for place, cause in spooled.rejects:
            rejects.add(place, cause)
    survey.entries = np.concatenate([survey.entries, *arrays])
    survey.entries["repeat"] = repeated(survey.entries["key"])
    return survey


def reject_incomplete(survey: Survey, optional: Collection[str], rejects: Rejects) -> None:
    """Once one row has a source or a prompt, a row without one is a fault, not another task."""
    for role in ("source", "prompt"):
        has = survey.entries[role]
        if role in optional or not has.any() or has.all():
            continue
        for entry in survey.entries[~has]:
            fd = os.open(survey.spools[entry["piece"]], os.O_RDONLY)
            try:
                place = read_record(fd, entry).place
            finally:
                os.close(fd)
            rejects.add(place, f"the sample has no {role}: --optional {role} would keep it")
        survey.entries = survey.entries[has]
