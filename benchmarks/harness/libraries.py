"""Peers that are only decoders, each in the leanest loader that we could write around it.

A thread on each core makes whole batches. It knows where each member lies and which frames to take,
has no bytes to copy, since the shards are mapped, and checks nothing. glibc keeps freed memory.
"""

import warnings
from functools import partial

import numpy as np
import torch

from harness.floor import on_all_cores, planned_samples
from harness.timing import Unavailable
from harness.tuned import collate, lanczos
from harness.workloads import PICTURES


def _on_white(planes):
    """From uint8 (3 or 4, 1, H, W)."""
    if len(planes) == 3:
        return planes
    return (planes[:3] - 255.0).mul_(planes[3] / 255).add_(255.5).to(torch.uint8)


def _cropped(pixels, geometry):
    (y, x), (height, width) = geometry.offset, geometry.size
    return torch.from_numpy(pixels).permute(2, 0, 1)[:, None, y : y + height, x : x + width]


def torchcodec(workload, data, frames):
    from torchcodec import ffmpeg_major_version
    from torchcodec.decoders import VideoDecoder, decode_image
    from torchcodec.transforms import Resize

    data = torch.frombuffer(data, dtype=torch.uint8)
    if not frames:
        return _on_white(lanczos(workload, decode_image(data, mode="UNCHANGED")))
    if not ffmpeg_major_version:
        raise Unavailable("it finds no FFmpeg; see --ffmpeg")
    geometry = workload.resize.geometry(*frames.size)
    decoder = VideoDecoder(data, seek_mode="approximate", transforms=[Resize(geometry.resized)])
    height, width = geometry.size
    return decoder.get_frames_at(frames.numbers).data.transpose(0, 1)[..., :height, :width]


def kornia(workload, data, _):
    from kornia_rs.image import Image

    has_alpha = workload.format == "png" and data[25] == 6  # its colour type
    mode = "RGBA" if has_alpha else "RGB"
    picture = Image.decode(bytes(data), mode)
    # torch's filter is quicker than its own.
    return _on_white(lanczos(workload, torch.from_numpy(np.asarray(picture)).permute(2, 0, 1)))


def opencv(workload, data, _):
    import cv2

    cv2.setNumThreads(0)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    geometry = workload.resize.geometry(*pixels.shape[:2])
    if geometry.resized != pixels.shape[:2]:  # Its only filter that does not alias.
        pixels = cv2.resize(pixels, geometry.resized[::-1], interpolation=cv2.INTER_AREA)
    blue, green, red = _on_white(_cropped(pixels, geometry))
    return [red, green, blue]


def _pictures(decode, workload, rows):
    def decoded(row):
        pictures = {field: decode(workload, row[field], row["frames"]) for field in PICTURES}
        return row | pictures | {"prompt": bytes(row["prompt"]).decode()}

    return collate(bool(workload.frames), list(map(decoded, rows)))


def batches(decode, workload, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given (buffer|NumPy array) is not writable")
    make = partial(_pictures, decode, workload)
    yield from on_all_cores(make, planned_samples(workload, folder), workload.batch_size)
