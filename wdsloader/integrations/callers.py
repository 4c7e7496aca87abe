"""Who called the loader. Frameworks say nothing of themselves, so they are known by the stack."""

import sys
import traceback
from types import FrameType


def callers() -> list[FrameType]:
    """The frames outside this package, nearest first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if module_of(frame).partition(".")[0] != "wdsloader"]


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
