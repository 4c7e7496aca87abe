"""One module a command, each with a `command` function that `main.py` lists.

They import their work inside that function, so that `--help` loads no heavy library.
"""
