"""Files that say, in a place that is easy to miss, how they are to be shown."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import wdsloader as wl
from tests.media.faults import read_all, read_member, recorded
from tests.media.made import (
    clip,
    exif,
    four_colours,
    frame_numbers,
    numbered_frames,
    png_chunk,
    save,
    stored_as,
    texture,
)
from tests.samples import psnr, write_tar
from wdsloader.media.video.containers import mov_boxes

XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
PICTURE = texture(48, 72)


def upright(found):
    return found.pixels[:, 0].permute(1, 2, 0).numpy()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "name", ["image-orientation-in-text", "video-container-crop", "video-left-crop"]
)
def test_recorded_shapes(name):
    data, truth = recorded(name)
    (sample,) = read_all(data, target="tgt")
    (batch,) = wl.Loader(data, fields={"target": "tgt"}, batch_size=1, dtype="uint8")
    for pixels in (sample["target"].pixels, batch["target"][0]):
        assert list(pixels.shape[2:]) == truth["size"]
        for y, x, expected in truth["points"]:
            np.testing.assert_allclose(pixels[:, 0, y, x], expected, atol=6)


def png_with_text(keyword, text, add="add_text", zip=False):
    info = PngImagePlugin.PngInfo()
    getattr(info, add)(keyword, text, zip=zip)
    return save(PICTURE, "PNG", pnginfo=info)


RAW_EXIF = f"\nexif\n{len(exif(8)):8}\n{exif(8).hex()}\n"
LATE_XMP = png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP.encode())
TURNED = {
    "compressed XMP": png_with_text("XML:com.adobe.xmp", XMP, "add_itxt", zip=True),
    "XMP element": png_with_text("XML:com.adobe.xmp", "<tiff:Orientation>3</", "add_itxt"),
    "XMP after the pixels": save(PICTURE, "PNG")[:-12] + LATE_XMP + png_chunk(b"IEND", b""),
    "raw EXIF": png_with_text("Raw profile type exif", RAW_EXIF, zip=True),
    "EXIF as text": png_with_text("exif", exif(6)),
    "JPEG": save(PICTURE, "JPEG", xmp=XMP.encode()),
    "WebP": save(PICTURE, "WEBP", xmp=XMP.encode()),
    "TIFF": save(PICTURE, "TIFF", tiffinfo={700: XMP.encode()}),
    "EXIF outranks XMP": save(PICTURE, "JPEG", xmp=XMP.encode(), exif=exif(1)),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", TURNED)
def test_orientation_outside_exif_is_followed_as_by_pillow(tmp_path, name):
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(TURNED[name]))))
    tar = write_tar(tmp_path / "a.tar", {"0.tgt.png": TURNED[name]})
    (batch,) = wl.Loader(tar, fields={"target": "tgt"}, batch_size=1, dtype="uint8")
    np.testing.assert_array_equal(batch["target"][0, :, 0].permute(1, 2, 0), expected)


def test_the_only_frame_of_an_animated_png_is_shown_and_not_its_poster(tmp_path):
    frames = {"save_all": True, "append_images": [Image.fromarray(PICTURE)]}
    data = save(255 - PICTURE, "PNG", default_image=True, **frames)
    np.testing.assert_array_equal(upright(read_member(tmp_path, "png", data)), PICTURE)


@pytest.mark.parametrize("packed", [zlib.compress(b"junk" * 50), b"junk that won't inflate"])
def test_a_junk_colour_profile_makes_a_bad_sample(tmp_path, packed):
    plain = save(PICTURE, "PNG")
    data = plain[:33] + png_chunk(b"iCCP", b"icc\0\0" + packed) + plain[33:]
    with pytest.raises(wl.DataError, match="has a damaged colour profile"):
        read_member(tmp_path, "png", data)


def with_clean_aperture(data, *ratios):
    box = struct.pack(">I4s8i", 40, b"clap", *ratios)
    data, at = bytearray(data), data.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(kind, at)
        size = int.from_bytes(data[at - 4 : at])
        data[at - 4 : at] = (size + len(box)).to_bytes(4)
    return bytes(data[: at - 4 + size] + box + data[at - 4 + size :])


def with_pixel_crop(data, top, left):
    """Overwrites the track's Colour element, so that no size changes."""
    at = data.index(b"\x55\xb0", data.index(b"V_MPEG4"))
    room = 3 + (data[at + 2] & 0x7F) - 10
    crop = b"\x54\xbb\x81%c\x54\xcc\x81%c\xec%c" % (top, left, 0x80 | room) + bytes(room)
    return data[:at] + crop + data[at + len(crop) :]


FRAMES = [texture(64, 96)] * 2
TAGS = {"colorspace": 5, "color_primaries": 1, "color_trc": 1}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("data", "window"),
    [
        (with_clean_aperture(clip(FRAMES), 60, 1, 80, 2, 10, 1, -4, 1), np.s_[8:48, 28:88]),
        (with_clean_aperture(clip(FRAMES), 960, 1, 40, 1, 0, 1, 0, 1), np.s_[:]),
        (with_clean_aperture(clip(FRAMES), 60, 0, 40, 0, 0, 0, 0, 0), np.s_[:]),
        (with_pixel_crop(clip(FRAMES, "matroska", **TAGS), 6, 20), np.s_[6:, 20:]),
        (clip(FRAMES, options={"x264-params": "crop-rect=6,4,2,0"}), np.s_[4:, 6:-2]),
    ],
    ids=["off-centre", "larger than the frame", "blank", "Matroska", "stream"],
)
def test_crops(tmp_path, data, window):
    expected = FRAMES[0][window]
    assert psnr(upright(read_member(tmp_path, "mp4", data)), expected) > 28
    tar = write_tar(tmp_path / "a.tar", {"0.tgt.mp4": data})
    options = {"resize": wl.Stretch(32, 32), "batch_size": 1, "dtype": "uint8"}
    (batch,) = wl.Loader(tar, fields={"target": "tgt"}, **options)
    scaled = np.asarray(Image.fromarray(expected).resize((32, 32)))
    assert psnr(batch["target"][0, :, 0].permute(1, 2, 0).numpy(), scaled) > 28


def test_a_crop_applies_before_rotation(tmp_path):
    turned = clip(FRAMES, prepare=lambda stream: stream.set_display_rotation(90))
    data = with_clean_aperture(turned, 60, 1, 40, 1, 10, 1, -4, 1)
    assert psnr(upright(read_member(tmp_path, "mp4", data)), np.rot90(FRAMES[0][8:48, 28:88])) > 28


def cropped_avif(picture, orientation, *ratios):
    """The crop takes the place of a colour profile of its size, so that nothing moves."""
    data = save(picture, "AVIF", quality=95, exif=exif(orientation), icc_profile=b"?" * 28)
    data = bytearray(data.replace(b"colrprof" + b"?" * 28, b"clap" + struct.pack(">8i", *ratios)))
    number = [kind for kind, _ in mov_boxes(data[data.index(b"ipco") + 4 :])].index(b"clap") + 1
    data[data.index(number, data.index(b"ipma") + 15)] |= 0x80  # a crop is marked as essential
    return bytes(data)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("orientation", "channels"), [(1, 3), (6, 3), (1, 4)])
def test_an_avif_is_cropped_and_then_turned(tmp_path, orientation, channels):
    stored = np.dstack([FRAMES[0], np.full((64, 96), 254, np.uint8)])[..., :channels]
    data = cropped_avif(stored, orientation, 60, 1, 80, 2, 10, 1, -4, 1)
    tar = write_tar(tmp_path / "a.tar", {"0.tgt.avif": data})
    (batch,) = wl.Loader(tar, fields={"target": "tgt"}, batch_size=1, dtype="uint8")
    for pixels in (batch["target"][0], read_all(tar, target="tgt")[0]["target"].pixels):
        found = stored_as(pixels[:, 0].permute(1, 2, 0).numpy(), orientation)
        assert psnr(found, FRAMES[0][8:48, 28:88]) > 35


def test_an_animated_avif_is_cropped(tmp_path):
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - FRAMES[0])], "duration": 50}
    data = save(FRAMES[0], "AVIF", quality=95, icc_profile=b"?" * 28, **frames)
    crop = b"clap" + struct.pack(">8i", 60, 1, 80, 2, 10, 1, -4, 1)
    found = read_member(tmp_path, "avif", data.replace(b"colrprof" + b"?" * 28, crop))
    assert found.fps == 20 and psnr(upright(found), FRAMES[0][8:48, 28:88]) > 28


def test_recorded_joined_segments():
    data, truth = recorded("video-joined-ts")
    pixels = read_all(data, target="tgt")[0]["target"].pixels.numpy()
    _, count, height, width = pixels.shape
    bars = pixels[1, :, height // 2, width // 16 :: width // 8] > 127
    assert (bars @ (1 << np.arange(8))).tolist() == list(range(truth["frames"])) and count == 20


@pytest.mark.mostly_slow
@pytest.mark.parametrize("offsets", [(0, 0, 0), (0, 0.53, 0.01), (900, 0, 4000)])
@pytest.mark.parametrize("muxer", [{}, {"mpegts_m2ts_mode": "1"}])
def test_joined_files_with_clocks_of_their_own(tmp_path, offsets, muxer):
    parts = np.split(numbered_frames(30), [11, 20])
    data = b"".join(
        clip(part, "mpegts", muxer=muxer | {"output_ts_offset": str(offset)})
        for part, offset in zip(parts, offsets, strict=True)
    )
    found = read_member(tmp_path, "ts", data)
    assert frame_numbers(found.pixels.numpy()) == list(range(30))
    assert found.fps == pytest.approx(16, rel=0.05)


def test_a_packet_lost_from_a_transport_stream_is_no_join(tmp_path):
    data = clip([texture(64, 96, seed) for seed in range(12)], "mpegts")
    at = len(data) // 376 * 188
    with pytest.raises(wl.DataError, match="a packet is incomplete"):
        read_member(tmp_path, "ts", data[:at] + data[at + 564 :])


def test_a_title_that_is_not_utf8_is_harmless(tmp_path):
    data = clip(FRAMES, "matroska", prepare=lambda stream: stream.metadata.update(title="cafe"))
    assert read_member(tmp_path, "mkv", data.replace(b"cafe", b"caf\xe9")).pixels.shape[1] == 2


def test_a_sound_clip_logs_no_error_where_pyav_logs(tmp_path, caplog):
    data, level = clip(FRAMES), av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)  # as importing an older torchvision does
    try:
        read_member(tmp_path, "mp4", data)
    finally:
        av.logging.set_level(level)
    assert not [record for record in caplog.records if record.name.startswith("libav")]


COUNT, SIDE = 20_000, 4000


def vast_gif():
    frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02\x44\x01\0"
    return (
        b"GIF89a" + struct.pack("<HH3B", SIDE, SIDE, 0x80, 0, 0) + bytes(6) + frame * COUNT + b";"
    )


def vast_png():
    head = png_chunk(b"IHDR", struct.pack(">II5B", SIDE, SIDE, 8, 0, 0, 0, 0))
    head += png_chunk(b"acTL", struct.pack(">II", COUNT, 0))
    frame = png_chunk(b"fcTL", struct.pack(">5I2H2B", 0, 1, 1, 0, 0, 1, 10, 0, 0))
    frame += png_chunk(b"IDAT", zlib.compress(b"\0\0"))
    return b"\x89PNG\r\n\x1a\n" + head + frame * COUNT + png_chunk(b"IEND", b"")


def vast_webp():
    body = b"WEBPVP8X" + struct.pack("<II", 10, 2) + (SIDE - 1).to_bytes(3, "little") * 2
    body += (b"ANMF" + struct.pack("<I", 16) + bytes(16)) * COUNT
    return b"RIFF" + struct.pack("<I", len(body)) + body


def vast_mp4():
    """One key frame, and one frame that changes nothing, many times over."""
    file, black = io.BytesIO(), [np.zeros((SIDE, SIDE, 3), np.uint8)] * 2
    two = clip(black, options={"preset": "superfast", "tune": "zerolatency"})
    with av.open(io.BytesIO(two)) as source, av.open(file, "w", "mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        first, second = [bytes(packet) for packet in source.demux() if packet.size]
        for number in range(COUNT):
            packet = av.Packet(second if number else first)
            packet.stream, packet.is_keyframe = stream, not number
            packet.time_base, packet.pts, packet.dts = source.streams[0].time_base, number, number
            container.mux(packet)
    return file.getvalue()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "make", [vast_gif, vast_png, vast_webp, pytest.param(vast_mp4, marks=pytest.mark.slow)]
)
def test_a_tiny_file_of_vast_frames_is_refused_when_it_is_indexed(tmp_path, make):
    members = {"0.tgt.gif": make(), "1.tgt.png": save(four_colours(), "PNG")}
    tar = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(wl.DataError, match="is too large: 20,000 frames of 4000x4000"):
        read_all(tar, target="tgt")
    assert len(wl.Loader(tar, fields={"target": "tgt"}, batch_size=1)) == 1
