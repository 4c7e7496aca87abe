"""A clip's video stream: its packets, the frames that they show, and a decoder for them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from wdsloader.geometry.geometry import Size
from wdsloader.limits import MAX_PIXELS
from wdsloader.media.video.aperture import Margins
from wdsloader.media.video.timeline import Timeline

# Unless told to leave its rows unaligned, a decoder skips the stream's crop on the left.
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS), "flags": "+unaligned"}
_MAX_REORDER = 16
# HEVC's video parameter set, up to its reserved ones, with `vps_max_sub_layers_minus1` at 0.
_ONE_TEMPORAL_LAYER = re.compile(rb"\x40\x01.\x01\xff\xff", re.DOTALL)


class Track(ABC):
    """It holds no open file, decoder or thread. A place counts packets in decoding order."""

    codec: str
    extradata: bytes
    stamps: Sequence[int]  # by place, when the packet's frame is shown
    keys: Sequence[int]  # the places of key frames; the first is 0
    shown: np.ndarray  # for each frame that is shown, in order, its place
    # Whether stamps give the frames' order. If not, `shown` is right only in its length, and a
    # frame is found by counting from the start.
    stamped: bool
    timeline: Timeline
    stored_size: Size
    margins: Margins | None  # what the container crops from a decoded frame
    size: Size  # cropped and upright, with square pixels
    orientation: int
    lost_tags: dict[str, int]  # the container's colour tags that the decoder replaces
    loses_alpha = False  # an animated AVIF keeps it in another stream

    @abstractmethod
    def packets(self, places: range) -> Iterable[Any]: ...

    @abstractmethod
    def bare_decoder(self) -> Any:
        """A decoder that knows what the container states."""

    def decoder(self, threads: int) -> Any:
        """A fresh decoder. Its threads end with the last reference to it."""
        decoder = self.bare_decoder()
        decoder.thread_count, decoder.thread_type = threads, "FRAME"
        decoder.options = decoder.options | DECODER_OPTIONS
        if self.codec == "h264":
            # Left to find this out, it drops a frame where the stream does not state it.
            lag = np.argsort(self.shown) - np.arange(len(self.shown))
            decoder.reorder_depth = min(max(decoder.reorder_depth, -int(lag.min())), _MAX_REORDER)
        else:  # H.264 marks the frames that it patches up; the others do so in silence
            decoder.options["err_detect"] = "explode"
        return decoder

    @property
    def may_skip(self) -> bool:
        """Whether no other frame needs those that the decoder takes for non-reference frames.

        HEVC's mark holds only within a temporal layer: a higher one may still refer to the frame.
        """
        if self.codec == "hevc":
            return _ONE_TEMPORAL_LAYER.search(self.extradata) is not None
        return self.codec == "h264"

    @property
    def times(self) -> np.ndarray:
        return self.timeline.times

    @property
    def key_frames(self) -> np.ndarray:
        """The numbers of the frames at which decoding can start."""
        if not self.stamped:
            return np.zeros(0, np.int64)
        return np.flatnonzero(np.isin(self.shown, self.keys))

    def runs(self, frames: Sequence[int]) -> list[tuple[int, list[int]]]:
        """For strictly ascending frames: each place to start decoding at, and the places taken."""
        places, keys = self.shown[list(frames)].tolist(), self.keys
        runs: list[tuple[int, list[int]]] = []
        reached = -2
        for place, key in zip(places, np.searchsorted(keys, places, "right") - 1, strict=True):
            while key and self.stamps[keys[key]] > self.stamps[place]:  # an open group's lead-in
                key -= 1
            if keys[key] > reached + 1:
                runs.append((keys[key], []))
            runs[-1][1].append(place)
            reached = max(reached, place)
        return runs
