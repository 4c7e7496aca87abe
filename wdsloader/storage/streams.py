"""Sources that can only be read from start to end, as chunks."""

import bz2
import gzip
import lzma
import os
import re
import selectors
import signal
import subprocess
import threading
import zlib
from collections.abc import Generator
from contextlib import suppress
from typing import Any, BinaryIO

from wdsloader.storage import faults

CHUNK_BYTES = 4 * 2**20
_POLL_SECONDS = 0.05
_MAGIC = re.compile(rb"(?P<gzip>\x1f\x8b\x08)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9]1AY&SY)")
_MODULES: dict[str, Any] = {"gzip": gzip, "xz": lzma, "bzip2": bz2}


def compression_of(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def decompress(url: str, source: BinaryIO) -> Generator[bytes, None, None]:
    name = compression_of(source.read(16)) or "gzip"
    source.seek(0)
    try:
        with _MODULES[name].open(source) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except EOFError:
        raise faults.fault(url, f"is truncated: its {name} stream is cut short") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the disk's, not the stream's
            raise
        raise faults.fault(url, f"is corrupt: its {name} stream is damaged ({error})") from None


def command_output(
    url: str, timeout: float, closing: threading.Event
) -> Generator[bytes, None, None]:
    """Run a `pipe:` command. What it writes to stderr goes to ours, and into no message."""
    process = subprocess.Popen(
        url.removeprefix("pipe:"),
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # so that a whole pipeline can be ended
    )
    with process, selectors.PollSelector() as selector:
        try:
            output = selector.register(process.stdout or -1, selectors.EVENT_READ).fd
            gathered = bytearray()
            silence, ended = 0.0, False
            while not ended or process.poll() is None:
                if closing.is_set():
                    raise faults.closed(url)
                if silence > timeout:
                    raise faults.fault(url, f"timed out: it wrote nothing for {timeout:g} s")
                if ended:
                    closing.wait(0.002)
                    silence += 0.002
                elif selector.select(_POLL_SECONDS):
                    data = os.read(output, 2**16)
                    gathered += data
                    silence, ended = 0.0, not data
                else:
                    silence += _POLL_SECONDS
                if gathered and (ended or silence or len(gathered) >= CHUNK_BYTES):
                    yield bytes(gathered)
                    gathered.clear()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise faults.fault(url, f"failed: the command's exit status is {process.returncode}")
