"""How `make gpu` runs steps and reports them."""

import os
import runpy
import subprocess
import sys

import psutil
import pytest
import torch

from tests.paths import ROOT

SCRIPT = runpy.run_path(str(ROOT / ".ci/gpu.py"))
Step, run_all = SCRIPT["Step"], SCRIPT["run_all"]
HANG = """
import subprocess, sys
rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"], process_group=0)
print(rank.pid, flush=True)
rank.wait()
"""


def test_a_failed_step_is_reported_and_the_next_still_runs(tmp_path):
    report, good = tmp_path / "report.md", Step("good", 1, ["-c", "print(6 * 7)"])
    assert run_all([good], 60, report, "# Title")
    assert not run_all([Step("bad", 1, ["-c", "1 / 0"]), good], 60, report, "# Title")
    for expected in ("# Title", "| bad | failed |", "ZeroDivision", "| good | passed |", "    42"):
        assert expected in report.read_text()


def test_a_step_whose_package_is_absent_is_skipped_and_fails_nothing(tmp_path):
    step = Step("extra", 1, ["-c", "1 / 0"], ("torch", "no_such_package"))
    assert run_all([step], 60, tmp_path / "report.md", "")
    assert "| extra | skipped without no_such_package |" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_optional_packages():
    absent = ["torchdata", "lightning", "accelerate", "hypothesis", "moto", "diffusers"]
    hiding = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); pytest.main()"
    _, _, *arguments = map(str, SCRIPT["gpu_tests"]().arguments)
    command = [sys.executable, "-c", hiding, "--collect-only", *arguments]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=ROOT, env=alone, capture_output=True, text=True).stdout
    assert "[cuda]" in output and "error" not in output, output


@pytest.mark.slow
def test_a_hung_step_ends_with_its_ranks_and_the_time_is_kept(tmp_path):
    report = tmp_path / "report.md"
    assert not run_all([Step("hung", 1, ["-c", HANG]), Step("late", 1, ["-V"])], 3, report, "")
    text = report.read_text()
    assert "| hung | timed out |" in text
    assert "| late | no time left |" in text
    (pid,) = (int(line) for line in text.splitlines() if line.strip().isdecimal())
    ranks = [process for process in psutil.process_iter() if process.pid == pid]
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in psutil.wait_procs(ranks, 5)[1])


def test_without_a_gpu_it_refuses_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit, match="no CUDA device"):
        SCRIPT["main"]()
