"""Opens a clip's video stream with FFmpeg, and lists its packets and the frames that they show."""

import contextlib
import io
import itertools
from typing import Any

import av
import av.logging
import numpy as np
from av.stream import Disposition

from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import Size
from wdsloader.limits import MAX_PIXELS
from wdsloader.media.ffmpeg import LENIENT_METADATA, ffmpeg_faults, new_packet
from wdsloader.media.formats import Data, NoVideo, check_frames, check_size
from wdsloader.media.gamut import HDR_TRANSFERS
from wdsloader.media.orientation import UPRIGHT, matrix_orientation, upright_size
from wdsloader.media.video.aperture import Margins, container_margins
from wdsloader.media.video.containers import check_complete
from wdsloader.media.video.demuxing import join_clocks, read_packets
from wdsloader.media.video.timeline import from_timestamps
from wdsloader.media.video.track import DECODER_OPTIONS, Track

_SLICE_HEADER_BYTES = 96
_READ_BYTES = 2**18
# A clip past both is a tiny file that takes minutes to decode. Footage has under 1,000 a byte.
_MAX_CLIP_PIXELS, _MAX_PIXELS_PER_BYTE = 2**37, 10_000
_BT709 = 1  # a code of ITU-T H.273
_BLANK_TAGS = {"colorspace": 2, "color_primaries": 2, "color_trc": 2, "color_range": 0}
# These codecs can't state the tag, and their decoders overwrite the container's with a constant.
_CONSTANT_TAGS = {"vp8": ("colorspace", "color_range"), "mjpeg": ("colorspace",)}


class ContainerTrack(Track):
    """The main video stream of a whole file, from its first key frame."""

    def __init__(self, format: str, data: Data) -> None:
        check_complete(format, data)
        self._format, self._data = format, bytes(data)
        with ffmpeg_faults(), self._open() as container:
            stream = _main_stream(container)
            self.stream_index, self.codec = stream.index, stream.codec_context.name
            self.extradata = stream.codec_context.extradata or b""
            self.reorder_depth = stream.codec_context.reorder_depth
            self.demuxed = read_packets(format, self._data, container, stream)
            self.segments = join_clocks(format, self.demuxed)
            self.stamps = [packet.pts for packet in self.demuxed]
            self.keys = [
                at for at, packet in enumerate(self.demuxed) if packet.is_keyframe or not at
            ]
            stamps = [packet.pts for packet in self.demuxed if not packet.is_discard]
            # AVI stores no presentation times, and FFmpeg's guesses at them are often wrong.
            self._timed = (
                format != "avi"
                and all(packet.pts is not None for packet in self.demuxed)
                and len(set(stamps)) == len(stamps)
            )
            self.stamped = self._timed and not self._stamps_may_hide_order(stream)
            self.shown = self._shown()
            rates = (float(rate or 0) for rate in (stream.average_rate, stream.guessed_rate))
            self.tick, self.rates = float(stream.time_base or 0), [r for r in rates if r > 0]
            times = self._times()
            self.timeline = from_timestamps(times, self.tick, self.rates)
            # When the first frame is shown, by the clock that the file's sound has too.
            self.start = float(times[0])
            if not times.any():  # Its packets have no times.
                self.start = (stream.start_time or 0) * self.tick
            self.tags = {tag: getattr(stream.codec_context, tag) for tag in _BLANK_TAGS}
            frame = self._first_frame(stream.codec_context)
            self.stored_size: Size = frame.height, frame.width
            self._check_work()
            # FFmpeg counts cover art, and an AVIF's still, among an MP4's streams.
            track = stream.id if format == "mov" else stream.index
            self.margins = container_margins(format, self._data, track, self.stored_size)
            self.loses_alpha = data[8:12] == b"avis" and b"auxiliary:alpha" in self._data[:4096]
            self.size, self.orientation = _shape(stream, frame, self.margins)
            self.lost_tags = _lost_tags(self.codec, self.tags, frame)

    def packets(self, places: range) -> list[Any]:
        return self.demuxed[places.start : places.stop]

    def bare_decoder(self) -> Any:
        with self._open() as container:
            stream = _main_stream(container)
            decoder = stream.codec_context
            if "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE")):
                # FFmpeg's own VP8 and VP9 decoders drop the alpha plane.
                name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(self.codec)
                if name:
                    decoder = av.CodecContext.create(name, "r")
        decoder.options = {}
        return decoder

    def _open(self) -> Any:
        # The demuxer is named, so FFmpeg does not guess; and it may open nothing else.
        return av.open(
            _ForgivingFile(self._data),
            "r",
            format=self._format,
            options={
                "format_whitelist": self._format,
                "protocol_whitelist": "none",
                "skip_frame": "all",
                "max_pixels": str(MAX_PIXELS),
            },
            buffer_size=_READ_BYTES,
            **LENIENT_METADATA,
        )

    def _stamps_may_hide_order(self, stream: Any) -> bool:
        """Frames copied from AVI or a raw stream are stamped in decoding order, B-frames too."""
        if not stream.codec_context.has_b_frames:
            return False
        if self._format == "mov" and any(p.dts != p.pts for p in self.demuxed):  # the muxer knew
            return False
        return all(a.pts < b.pts for a, b in itertools.pairwise(self.demuxed))

    def _shown(self) -> np.ndarray:
        places = [
            place
            for place, packet in enumerate(self.demuxed)
            if not packet.is_discard  # hidden by an edit list
            and not (self.codec == "vp8" and not memoryview(packet)[0] & 0x10)  # only a reference
            and not (self.stamped and packet.pts < self.demuxed[0].pts)  # its reference was cut off
        ]
        if not places:
            raise SampleFault("has no frames")
        if self.stamped:
            places.sort(key=lambda place: self.demuxed[place].pts)
        return np.array(places)

    def _times(self) -> np.ndarray:
        packets = [self.demuxed[place] for place in self.shown]
        stamps, is_known = [packet.pts for packet in packets], self._timed
        if self._format == "avi":
            stamps = [packet.dts for packet in packets]
            is_known = None not in stamps
        if not is_known:
            return np.zeros(len(stamps))
        return np.sort(np.array(stamps, np.float64)) * self.tick

    def _check_work(self) -> None:
        count, (height, width) = len(self.demuxed), self.stored_size
        if count * height * width > max(_MAX_CLIP_PIXELS, _MAX_PIXELS_PER_BYTE * len(self._data)):
            raise SampleFault(
                f"is too large: {count:,} frames of {height}x{width} in {len(self._data):,} bytes, "
                f"the limit is {_MAX_CLIP_PIXELS:,} pixels for so small a file"
            )

    def _first_frame(self, decoder: Any) -> Any:
        if decoder.width and decoder.height:
            check_size(decoder.height, decoder.width)
        decoder.thread_count = 1
        decoder.options = DECODER_OPTIONS | {"ec": "0", "flags2": "showall"}
        payload = bytes(self.demuxed[0])
        # Given only the start of a slice, H.264 yields a blank frame with all of its metadata.
        if self.codec == "h264":
            payload = _cut_slice(payload, decoder.extradata)
        # It also complains, which is logged if another library has turned PyAV's log on.
        with av.logging.Capture(), contextlib.suppress(av.FFmpegError):
            for frame in decoder.decode(new_packet(payload)) or decoder.decode(None):
                return frame
        decoder.flush_buffers()
        for packet in (*self.demuxed, None):
            for frame in decoder.decode(packet):
                return frame
        raise SampleFault("is corrupt: no frame decodes")


class _ForgivingFile(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        # A damaged index points anywhere, and an exception can't pass through FFmpeg.
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


def _shape(stream: Any, frame: Any, margins: Margins | None) -> tuple[Size, int]:
    """Only a decoded frame tells the size, pixel aspect and orientation for certain."""
    side_data = frame.side_data
    if side_data.get("DOVI_RPU_BUFFER") and frame.color_trc not in (_BT709, *HDR_TRANSFERS):
        raise SampleFault("is HDR that can't be converted: Dolby Vision with no base layer")
    matrix = side_data.get("DISPLAYMATRIX")
    orientation = matrix_orientation(bytes(matrix)) if matrix else UPRIGHT
    aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    height, width = frame.height, frame.width
    if margins:
        height, width = margins.inside((height, width))
    size = height, max(1, round(width * aspect))
    check_size(*size)
    return upright_size(size, orientation), orientation


def _lost_tags(codec: str, stated: dict[str, int], frame: Any) -> dict[str, int]:
    """The container's colour tags that the decoder replaces: ProRes's does so with blanks."""
    return {
        tag: code
        for tag, code in stated.items()
        if code not in (_BLANK_TAGS[tag], getattr(frame, tag))
        and (getattr(frame, tag) == _BLANK_TAGS[tag] or tag in _CONSTANT_TAGS.get(codec, ()))
    }


def video_streams(container: Any) -> list[Any]:
    """Without cover art and thumbnails."""
    stills = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & stills]


def _main_stream(container: Any) -> Any:
    streams = video_streams(container)
    if not streams:
        raise NoVideo("has no video stream")
    stream = min(streams, key=lambda stream: stream.frames == 1)  # the first that is no poster
    if stream.codec_context is None:
        raise SampleFault("has an unsupported codec")
    check_frames(len(stream.index_entries))
    return stream


def _cut_slice(packet: bytes, extradata: bytes | None) -> bytes:
    """An H.264 packet up to the start of its first slice's data."""
    if not extradata or extradata[0] != 1 or len(extradata) < 5:  # start codes, not lengths
        return packet
    at, width = 0, (extradata[4] & 3) + 1
    while at + width < len(packet):
        length, body = int.from_bytes(packet[at : at + width]), at + width
        if packet[body] & 0x1F in (1, 5):
            kept = packet[body : body + min(length, _SLICE_HEADER_BYTES)]
            return packet[:at] + len(kept).to_bytes(width) + kept
        at = body + length
    return packet
