"""Makes small shards for tests."""

import io
import tarfile

import av
import numpy as np
import torch
from PIL import Image


def noise(height, width, seed=0):
    """Smooth enough to survive compression, and different for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))


def image_bytes(pixels, format="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format, quality=95)
    return stream.getvalue()


def clip_bytes(frames, fps=10):
    stream = io.BytesIO()
    with av.open(stream, "w", format="mp4") as container:
        video = container.add_stream("libx264", fps, {"crf": "10", "preset": "ultrafast", "g": "6"})
        video.height, video.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.array(frame), "rgb24")))
        container.mux(video.encode())
    return stream.getvalue()


def clock_clip(count, fps=10, size=(32, 48)):
    """A grey clip whose level is 20 + 100 * its time in seconds."""
    return clip_bytes(
        [np.full((*size, 3), round(20 + 100 * i / fps), np.uint8) for i in range(count)], fps
    )


def clock_times(clip):
    """The times that the frames of a uint8 (C, F, H, W) clock clip show."""
    return ((clip.float().mean((0, 2, 3)) - 20) / 100).tolist()


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def write_tar(path, members):
    """`members` maps names to bytes or text, or is a list of such pairs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def triple(key, size=(32, 48), frames=1, seed=0):
    source, target = noise(*size, seed), noise(*size, seed + 10_000)
    if frames == 1:
        media = {"src.jpg": image_bytes(source, "JPEG"), "tgt.png": image_bytes(target)}
    else:
        media = {
            name: clip_bytes([np.roll(picture, 2 * i, 1) for i in range(frames)])
            for name, picture in (("src.mp4", source), ("tgt.mp4", target))
        }
    return {f"{key}.{suffix}": data for suffix, data in (media | {"txt": f"edit {key}"}).items()}


def write_set(folder, counts=(7, 5, 9), shapes=((1, 32, 48), (1, 48, 32), (1, 40, 40)), prefix=""):
    """Shards of these sizes, whose samples take the (F, H, W) shapes in turn. Returns the keys."""
    keys = []
    for shard, count in enumerate(counts):
        members = {}
        for number in range(len(keys), len(keys) + count):
            frames, *size = shapes[number % len(shapes)]
            keys.append(f"{prefix}{number:04d}")
            members |= triple(keys[-1], size, frames, number)
        write_tar(folder / f"shard-{shard:03d}.tar", members)
    return keys


MIXED_SHAPES = ((1, 32, 48), (5, 32, 48), (1, 48, 32), (9, 48, 32), (1, 40, 40))


def valid_keys(batches):
    return [
        k for batch in batches for k, ok in zip(batch["key"], batch["valid"], strict=True) if ok
    ]


def drain(dataloader):
    """Its workers end even if it raises. The garbage collector would wait 5 s for each."""
    batches = iter(dataloader)
    try:
        list(batches)
    finally:
        if dataloader.num_workers:
            batches._shutdown_workers()


def assert_same_batches(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert type(one) is dict
        assert one.keys() == other.keys()
        for name, value in one.items():
            if isinstance(value, torch.Tensor):
                assert value.dtype == other[name].dtype, name
                assert torch.equal(value.cpu(), other[name].cpu()), name
            else:
                assert value == other[name], name


def psnr(found, expected):
    error = np.mean((np.asarray(found, float) - np.asarray(expected, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))
