"""Has every piece of the input spooled, and gathers the good rows and the rejects."""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

import numpy as np

from shard_tools.build.check.spool import ENTRY, SpooledRow, Spools, spool
from shard_tools.build.check.tally import RowTally
from shard_tools.build.inputs.input import Input, Job
from shard_tools.build.write.cuts import repeated
from shard_tools.build.write.out_folder import REJECTS_NAME, OutFolder
from shard_tools.cli.console import track
from shard_tools.workers.engine import Engine, Part
from wdsloader.storage import redact

_EXAMPLES = 10


@dataclass
class Rejects:
    """Written as JSON lines, in which no cell can become a spreadsheet's formula."""

    output: OutFolder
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
        stored = self.output.storage.stat(url)
        if stored and stored.size == os.path.getsize(self.path):
            with open(self.path, "rb") as lines:
                if self.output.storage.read_file(url, stored.size) == lines.read():
                    return
        with open(self.path, "rb") as lines, self.output.replacing(url) as file:
            shutil.copyfileobj(lines, file)

    def save_refused(self) -> str:
        """Returns where. A finished set keeps its own list."""
        url = self.output.file("rejects-refused.jsonl" if self.output.has_set() else REJECTS_NAME)
        self.save(url)
        return redact(url)


@dataclass
class Survey:
    """`entries` has one `ENTRY` for each good row, in the input's order."""

    entries: np.ndarray
    spools: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # of each spool's table
    tally: RowTally = field(default_factory=RowTally)
    rows: int = 0  # with the rejected ones

    def digest(self) -> str:
        content = hashlib.sha256(self.entries["digest"].tobytes())
        content.update(self.entries["row"].tobytes())
        return content.hexdigest()

    def records(self, entries: np.ndarray) -> Iterator[SpooledRow]:
        with Spools(self.spools) as spools:
            yield from map(spools.record, entries)


def survey_input(input: Input, engine: Engine, part: Part, rejects: Rejects) -> Survey:
    task = partial(spool, input.output, input.choices)
    if part.of > 1 and not input.samples:
        # Its own share first: by then the other jobs have spooled most of the rest.
        own = itertools.islice(enumerate(input.jobs()), part.number, None, part.of)
        for _ in track(engine.map(task, own), "Reading this part's share"):
            pass
    # Sending a sample's bytes to a worker costs more than spooling them.
    run = map if input.samples and not input.choices.decodes else engine.map
    survey, arrays = Survey(np.empty(0, ENTRY)), []
    survey.tally.decimal = input.choices.decimal

    def jobs() -> Iterator[Job]:
        for job in input.jobs():
            survey.labels.append(job.label)
            yield job

    for spooled in track(run(task, enumerate(jobs())), "Reading the input"):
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


def reject_incomplete(survey: Survey, roles: Collection[str], rejects: Rejects) -> None:
    """Once one row has a role, a row without it is a fault, not another task."""
    for role in roles:
        has = survey.entries[role]
        if not has.any() or has.all():
            continue
        for record in survey.records(survey.entries[~has]):
            rejects.add(record.place, f"the sample has no {role}")
        survey.entries = survey.entries[has]
