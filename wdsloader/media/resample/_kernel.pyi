from collections.abc import Sequence

import numpy as np

def paths() -> tuple[str, ...]: ...
def collect_seconds() -> float: ...
def resample(
    path: str,
    planes: tuple[tuple[np.ndarray, Sequence[float], Sequence[float]], ...],
    out: np.ndarray,
    resized: tuple[int, int],
    offset: tuple[int, int],
    filter: str,
    flip: bool,
    mix: bytes,
    encoding: tuple[str, bytes, bytes],
    /,
) -> None: ...
def draw_files(
    path: str,
    decoder: object,
    # Each is the data, its size, the reduction and the windows.
    files: tuple[tuple[bytes | memoryview, tuple[int, int], int, tuple[object, ...]], ...],
    /,
) -> list[bool]: ...
