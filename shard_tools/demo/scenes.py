"""Draws pictures and clips of shapes, and edits them as a prompt says."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

_RED, _GREEN, _BLUE, _YELLOW = (220, 50, 45), (50, 170, 70), (45, 90, 220), (245, 205, 40)
_SIZES = ((128, 128), (112, 160), (160, 112), (96, 176))
_CLIP_LENGTHS, _FPS = (5, 9), 8
_OVERSAMPLING = 2  # for smooth edges


def _repaint(old: tuple[int, ...], new: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda rgb: np.where((rgb == old).all(-1, keepdims=True), new, rgb)


# Any scene may get any edit, so only the prompt tells a model what to do.
EDITS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "turn the red shape blue": _repaint(_RED, _BLUE),
    "turn the green shape yellow": _repaint(_GREEN, _YELLOW),
    "make it night": lambda rgb: rgb * (0.25, 0.3, 0.5),
    "make it black and white": lambda rgb: (rgb @ (0.299, 0.587, 0.114))[..., None].repeat(3, -1),
    "invert the colours": lambda rgb: 255 - rgb,
}


def edits(
    count: int,
    clip_every: int,
    seed: int,
    sizes: Sequence[tuple[int, int]] = _SIZES,
    clip_lengths: Sequence[int] = _CLIP_LENGTHS,
) -> Iterator[dict[str, Any]]:
    """Samples for `shard_tools.build`."""
    random, prompts = np.random.default_rng(seed), list(EDITS)
    for number in range(count):
        length = 1
        if number % clip_every == 0:
            length = int(random.choice(clip_lengths))
        frames = _scene(random, length, *sizes[int(random.integers(len(sizes)))])
        prompt = prompts[number % len(prompts)]
        yield {
            "key": f"{number:04d}",
            "source": _encode(frames),
            "target": _encode([EDITS[prompt](frame).astype(np.uint8) for frame in frames]),
            "prompt": prompt,
        }


def _scene(random: np.random.Generator, length: int, height: int, width: int) -> list[np.ndarray]:
    height, width = height * _OVERSAMPLING, width * _OVERSAMPLING
    sky = np.linspace(random.uniform(150, 230, 3), random.uniform(190, 255, 3), height)
    background = Image.fromarray(sky.astype(np.uint8)[:, None]).resize((width, height))
    centres = random.uniform(0.2, 0.8, (3, 2)) * (width, height)
    speeds = random.uniform(-0.03, 0.03, (3, 2)) * (width, height)
    radii = random.uniform(0.18, 0.3, 3) * min(height, width)
    corners = random.choice([3, 4, 6, 48], 3)
    turns = random.uniform(0, 360, 3)
    frames = []
    for time in range(length):
        picture = background.copy()
        for shape, colour in enumerate((_BLUE, _GREEN, _RED)):
            circle = (*(centres[shape] + time * speeds[shape]).tolist(), float(radii[shape]))
            ImageDraw.Draw(picture).regular_polygon(
                circle, int(corners[shape]), float(turns[shape] + 5 * time), colour
            )
        frames.append(np.asarray(picture))
    return frames


def _encode(frames: list[np.ndarray]) -> bytes:
    pictures = [Image.fromarray(frame).reduce(_OVERSAMPLING) for frame in frames]
    file = io.BytesIO()
    if len(pictures) == 1:
        pictures[0].save(file, "JPEG", quality=95)
        return file.getvalue()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", _FPS, {"crf": "14", "threads": "1"})
        stream.width, stream.height = pictures[0].size
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(picture), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
