"""Reads a stream's packets, and mends the stamps that cutting or joining files has spoilt."""

import itertools
from typing import Any, NamedTuple

from wdsloader.errors import SampleFault
from wdsloader.media.formats import check_frames
from wdsloader.media.video.containers import ts_packet_bytes

_MAX_PAUSE_SECONDS = 60  # a longer one before a key frame is taken for another recording's clock


class JoinedPart(NamedTuple):
    """One of several files that were joined."""

    first_byte: int
    shift: float  # the seconds that were added to its timestamps


def read_packets(format: str, data: bytes, container: Any, stream: Any) -> list[Any]:
    """In decoding order, from the first key frame."""
    packets: list[Any] = []
    broken = []
    for packet in container.demux(stream):
        if packet.is_corrupt:
            broken.append(len(packets))
        if packet.size:
            packets.append(packet)
            check_frames(len(packets))
        elif packet.pos is None:  # the end
            break
    for place in broken:
        # FFmpeg's parser lags by a packet, so the mark may be two before the join.
        following = packets[place + 1 : place + 3]
        if format != "mpegts" or not any(_starts_segment(data, p) for p in following):
            raise SampleFault("is truncated: a packet is incomplete")
        packets[place].is_corrupt = False
    if format == "mov" and len(packets) < len(stream.index_entries):
        listed = sum(entry.size > 0 for entry in stream.index_entries)
        if len(packets) < listed:
            raise SampleFault(f"is truncated: it holds {len(packets)} of {listed} frames")
    first_key = next((place for place, packet in enumerate(packets) if packet.is_keyframe), 0)
    packets = packets[first_key:]
    if format == "matroska" and stream.codec_context.name in ("h264", "hevc"):
        # A cut at an open group leaves frames before time zero, which come with no stamp.
        for place, packet in enumerate(packets[1:], 1):
            if packet.pts is not None or packets[0].pts is None:
                break
            packet.pts = -place
    return packets


def _starts_segment(data: bytes, packet: Any) -> bool:
    """Whether a new MPEG-TS file begins here: a key frame, with the continuity counter reset."""
    if not packet.is_keyframe or packet.pos is None:
        return False
    header = packet.pos + ts_packet_bytes(data) - 188
    return data[header + 3] & 0x0F == 0


def join_clocks(format: str, packets: list[Any]) -> list[JoinedPart]:
    """Each of several joined files may have a clock of its own. Make each follow the last."""
    segments = [JoinedPart(0, 0.0)]
    if format not in ("mpegts", "mpeg") or any(None in (p.pts, p.dts) for p in packets):
        return segments
    starts = [
        place
        for place, (before, packet) in enumerate(itertools.pairwise(packets), 1)
        if packet.is_keyframe
        and not 0 < (packet.dts - before.dts) * packet.time_base <= _MAX_PAUSE_SECONDS
    ]
    bounds = itertools.pairwise([0, *starts, len(packets)])
    for earlier, later in itertools.pairwise(packets[start:stop] for start, stop in bounds):
        stamps = sorted(packet.pts for packet in earlier)
        step = earlier[0].duration or 1
        if len(stamps) > 1:
            step = stamps[-1] - stamps[-2]
        shift = stamps[-1] + step - min(packet.pts for packet in later)
        for packet in later:
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        segments.append(JoinedPart(later[0].pos or 0, float(shift * later[0].time_base)))
    return segments
