import json
import os
import pty
import subprocess

import pytest

from shard_tools.cli.flags import parse_storage_options
from shard_tools.cli.main import COMMANDS, main
from tests.tools.making import COMMAND, run, write_csv


def call(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, *capsys.readouterr()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name, capsys):
    code, out, _ = call(capsys, name, "--help")
    assert code == 0
    assert f"wdsloader {name}" in out.partition("Example")[2]


def test_help_cuts_no_summary_short(capsys):
    _, out, _ = call(capsys, "--help")
    assert "precompute" in out and "..." not in out.partition("Commands:")[2]


@pytest.mark.slow
def test_help_and_the_shard_tools_never_import_torch(tmp_path):
    table, out = write_csv(tmp_path, 2), tmp_path / "out"
    for arguments in (
        ["--help"],
        ["build", table, out, "--max-side=8"],
        ["verify", out, "--decode"],
    ):
        done = run(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0
        assert "typer" in imported
        assert "torch" not in imported


def test_results_as_text_and_as_json(tmp_path, capsys):
    table, out = write_csv(tmp_path, 3), tmp_path / "out"
    (tmp_path / "t.csv").write_text("target_path,task\nimg/0b.jpg,add\n")
    for arguments in (
        ["build", table, out],
        ["index", out],
        ["annotate", out, tmp_path / "t.csv", "--on=target_path"],
        ["verify", out],
        ["stats", out],
    ):
        code, text, _ = call(capsys, *arguments)
        assert code == 0
        assert "3 samples" in text
        assert json.loads(call(capsys, *arguments, "--json")[1])["samples"] == 3
    (out / "wds_data_0000.tar").unlink()
    assert call(capsys, "verify", out)[0] == 1


@pytest.mark.parametrize("name", ["build", "index", "verify", "stats", "annotate"])
def test_an_error_is_one_safe_line(name, tmp_path, capsys):
    more = [tmp_path / "x.csv"] if name in ("build", "annotate") else []
    code, out, error = call(capsys, name, tmp_path / "no\x1b[2Jwhere.json", *more)
    assert (code, error.count("\n")) == (1, 1)
    assert "\x1b" not in out + error


@pytest.mark.slow
def test_a_terminal_gets_progress_bars(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "build", write_csv(tmp_path, 2), tmp_path / "out"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert b"Writing" in shown


def test_storage_options_are_json_or_text():
    parsed = parse_storage_options(["anon=true", "token=a=b", 'client_kwargs={"a": 1}'])
    assert parsed == {"anon": True, "token": "a=b", "client_kwargs": {"a": 1}}
