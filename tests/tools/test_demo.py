import json
import os
import signal
import subprocess

import psutil
import pytest
from PIL import Image

from tests.tools.making import COMMAND

pytestmark = pytest.mark.slow


def test_the_model_learns_what_the_prompts_say_and_a_second_run_works(tmp_path):
    def run(*flags):
        done = subprocess.run([*COMMAND, "demo", *flags], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    found = json.loads(run("--steps=60", "--json"))
    error = found["test_error"]
    assert found["samples"] == 60 * 2 * 8
    assert found["losses"][-1]["loss"] < found["losses"][0]["loss"] / 5
    assert error["right_prompt"] < min(error["wrong_prompt"], error["unedited"]) / 5
    (tmp_path / found["picture"]).unlink()
    assert "samples/s" in run("--steps=1")
    with Image.open(tmp_path / "wdsloader-demo/batch.png") as picture:
        assert len(picture.getcolors(2**24)) > 1000


@pytest.mark.parametrize("event", ["interrupt", "rank killed", "parent killed"])
def test_nothing_is_left_running(event, tmp_path):
    with subprocess.Popen(
        [*COMMAND, "demo", "--steps=1000000"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as demo:
        try:
            assert any("Training" in line for line in demo.stdout)
            children = psutil.Process(demo.pid).children(recursive=True)
            if event == "interrupt":
                os.killpg(demo.pid, signal.SIGINT)
            elif event == "rank killed":
                max(children, key=lambda child: child.memory_info().rss).kill()
            else:
                demo.kill()
            # The pipes close only once every process that inherited them has ended.
            _, error = demo.communicate(timeout=60)
        finally:
            demo.kill()
    assert demo.returncode != 0
    assert "Traceback" not in error
    assert ("error: rank" in error) == (event == "rank killed")
