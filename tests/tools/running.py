"""Runs the commands that use a Loader, in this process."""

import json

import pytest

from shard_tools.cli.main import main


def call(capsys, *arguments):
    """The exit code, stdout and stderr."""
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, *capsys.readouterr()


def result(capsys, *arguments):
    code, out, error = call(capsys, *arguments, "--json")
    assert code == 0, error
    return json.loads(out)
