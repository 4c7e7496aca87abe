"""Inputs whose files can be told apart by their names, and a way to run what `build` advises."""

import json
import re
import shlex

import numpy as np
import pytest

from shard_tools import build
from shard_tools.build.cells import encode_array
from shard_tools.cli.main import main
from tests.media.made import clip, numbered_frames
from tests.tools.making import picture, stored
from wdsloader import DataError


def content(name):
    if name.endswith((".txt", ".caption")):
        return f"about {name}".encode()
    if name.endswith(".npy"):
        return encode_array(np.array(list(name.encode())))
    if name.endswith(".mp4"):
        return clip(numbered_frames(2 + sum(name.encode()) % 7))
    return picture(list(name.encode()), (8, 8), "PNG" if name.endswith(".png") else "JPEG")


def files(*patterns, stems="ab"):
    """Each pattern, with each stem for its `{}`."""
    return {name: content(name) for s in stems for name in (p.replace("{}", s) for p in patterns)}


def jsonl(row, stems="ab"):
    return "\n".join(json.dumps(row).replace("{}", stem) for stem in stems)


def check(out, members, stems="ab"):
    """The set has a sample for each stem. A member is given as its file's pattern, or as bytes."""
    expected = [
        {
            member: own.replace(b"{}", stem.encode())
            if isinstance(own, bytes)
            else content(own.replace("{}", stem))
            for member, own in members.items()
        }
        for stem in stems
    ]
    samples = [{n.partition(".")[0]: data for n, data in s.items()} for s in stored(out).values()]
    assert [sorted(sample) for sample in samples] == [sorted(members)] * len(stems)
    assert all(sample in samples for sample in expected)


def commands_in(message):
    return [shlex.split(line) for line in re.findall(r"^ *wdsloader (build .*)$", message, re.M)]


def run_command(command):
    with pytest.raises(SystemExit) as stopped:
        main(command)
    assert not stopped.value.code, command


def follow_advice(data, out, match=None, **options):
    """`build` must refuse. Runs each command that it advises, and returns their folders."""
    with pytest.raises(DataError, match=match) as refusal:
        build(data, out, workers=1, **options)
    commands = commands_in(str(refusal.value))
    assert commands, refusal.value
    folders = [out.with_name(f"{out.name}-{number}") for number in range(len(commands))]
    for command, folder in zip(commands, folders, strict=True):
        run_command([str(folder) if word == str(out) else word for word in command])
        assert stored(folder)
    return folders
