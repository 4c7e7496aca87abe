"""What to tell a user who gives the loader pictures or a table in place of shards.

This is the one place where the loader calls the tools, which the test of layers names. Only `build`
knows which options such files need, and it is imported only for this error.
"""

import os
import shlex

from wdsloader.storage import file_name, is_remote, redact


def how_to_build(url: str) -> str:
    source = redact(url).rstrip("/")
    stem = file_name(source).partition(".")[0] or "data"
    out = f"{stem}-shards"
    if not is_remote(url):
        from shard_tools.build.advice.suggest import advice_on

        # Beside the input, and never inside a folder that is being read.
        out = os.path.join(os.path.dirname(source), out)
        if advice := advice_on(source, out):
            return f"Pack it into shards, and load {out}. First, {advice}"
    command = shlex.join(["wdsloader", "build", source, out])
    return f"To pack loose files or a table into shards, run `{command}`, and load {out}."
