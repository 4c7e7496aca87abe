"""Audio, and members as plain bytes."""

import io
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.loader.test_fields import TRIPLE, one_batch
from tests.paths import ROOT
from tests.samples import clock_clip, clock_times, triple, write_tar

RATE = 48_000


def signal(times):
    """A rising tone, which matches itself at one lag only."""
    return 0.5 * np.sin(2 * np.pi * (200 * times + 300 * times**2))


def wav_bytes(seconds, channels=1):
    stream = io.BytesIO()
    with wave.open(stream, "wb") as file:
        file.setparams((channels, 2, RATE, 0, "NONE", ""))
        levels = np.rint(signal(np.arange(seconds * RATE) / RATE) * 32768).astype("<i2")
        file.writeframes(levels.repeat(channels).tobytes())
    return stream.getvalue()


def sounding_clip(format, codec, start=0, silent=()):
    """Two seconds of the clock at 10 fps. Both streams begin `start` seconds into the file."""
    stream = io.BytesIO()
    with av.open(stream, "w", format=format) as container:
        video = container.add_stream("libx264", 10, {"crf": "10", "g": "6"})
        video.height, video.width = 32, 48
        audio = container.add_stream(codec, RATE, layout="mono")
        for n in range(20):
            grey = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 20 + 10 * n, np.uint8), "rgb24")
            grey.pts, grey.time_base = 10 * start + n, Fraction(1, 10)
            times = n / 10 + np.arange(RATE // 10) / RATE
            sound = av.AudioFrame.from_ndarray(signal(times)[None].astype("f4"), "fltp", "mono")
            sound.sample_rate, sound.time_base = RATE, Fraction(1, RATE)
            sound.pts = start * RATE + n * RATE // 10
            container.mux(video.encode(grey))
            if n not in silent:
                container.mux(audio.encode(sound))
        container.mux([*video.encode(), *audio.encode()])
    return stream.getvalue()


def start_of(sound, rate):
    whole = signal(np.arange(-rate // 10, 3 * rate) / rate)
    return (np.correlate(whole, sound[: rate // 5].numpy()).argmax() - rate // 10) / rate


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "form",
    ["wav", ("mp4", "aac"), ("matroska", "libopus"), ("matroska", "flac", 3), ("mpegts", "aac", 1)],
)
@pytest.mark.parametrize(
    ("frames", "seconds"),
    [
        (wl.Frames(5), 0.5),
        (wl.Frames(9, pick="random_start"), 0.9),
        (wl.Frames(5, fps=4, pick="random_start"), 1.25),
        (wl.Frames(5, pick="uniform"), 2.0),
    ],
)
def test_audio_covers_the_time_of_the_frames(tmp_path, form, frames, seconds):
    own = {"tgt.mp4": clock_clip(20), "wav": wav_bytes(3)} if form == "wav" else None
    own = own or {"tgt.mp4": sounding_clip(*form)}
    members = {f"{n}.{suffix}": data for n in range(3) for suffix, data in own.items()}
    fields = {"target": "tgt", "sound": wl.Field("wav;tgt", kind="audio", sample_rate=8000)}
    batch = one_batch(tmp_path, members, 3, fields=fields, frames=frames, dtype=torch.uint8)
    assert batch["sound"].shape == batch["sound_mask"].shape == (3, 1, seconds * 8000)
    assert batch["sound"].dtype == torch.float32 and batch["sound_mask"].all()
    for clip, sound in zip(batch["target"], batch["sound"], strict=True):
        assert start_of(sound[0], 8000) == pytest.approx(round(clock_times(clip)[0], 1), abs=1e-3)


def test_a_clip_that_is_paired_by_frame_gives_the_sound_of_its_own_frames(tmp_path):
    members = {"0.src.mp4": clock_clip(20, 20), "0.tgt.mp4": sounding_clip("matroska", "flac")}
    fields = {"source": "src", "target": wl.Field("tgt", sync="frame")}
    fields["sound"] = wl.Field("tgt", kind="audio", sample_rate=8000)
    frames = wl.Frames(5, pick="random_start")
    batch = one_batch(tmp_path, members, 1, fields=fields, frames=frames, dtype="uint8", seed=3)
    start = round(clock_times(batch["target"][0])[0], 1)
    assert start > 0 and batch["sound"].shape == (1, 1, 4000)
    assert start_of(batch["sound"][0, 0], 8000) == pytest.approx(start, abs=1e-3)


def test_a_clip_without_a_track_is_reported_or_masked(tmp_path, caplog):
    members = {"0.tgt.mp4": sounding_clip("mp4", "aac"), "1.tgt.mp4": clock_clip(20)}
    for optional in (True, False):
        fields = {"target": "tgt", "sound": wl.Field("tgt", kind="audio", optional=optional)}
        batch = one_batch(tmp_path, members, 2, fields=fields, frames=wl.Frames(5))
        assert batch["valid"].tolist() == [True, optional]
        assert batch["sound_mask"].sum((1, 2)).tolist() == [8000, 0]
        assert ("sample 1: sound has no audio track" in caplog.text) != optional


def test_beside_stills_it_is_whole_and_mono_fills_both_channels(tmp_path):
    members = triple("0") | {"0.wav": wav_bytes(1)} | triple("1") | {"1.wav": wav_bytes(2, 2)}
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"sound": "wav"})
    assert batch["sound"].shape == (2, 2, 32_000)
    assert batch["sound_mask"].sum((1, 2)).tolist() == [16_000, 32_000]
    expected = signal(np.arange(100, 15_900) / 16_000)
    assert np.abs(batch["sound"][:, :, 100:15_900].numpy() - expected).max() < 0.01


def test_a_track_that_ends_early_is_masked_from_there(tmp_path):
    members = {"0.tgt.mp4": clock_clip(20), "0.wav": wav_bytes(1)}
    batch = one_batch(tmp_path, members, 1, fields={"target": "tgt", "sound": "wav"})
    assert batch["sound_mask"].sum() == 16_000


def stored_sound(name, rows=1, **settings):
    fields = {"target": "tgt", "sound": wl.Field("tgt", kind="audio", **settings)}
    folder = ROOT / f"tests/data/faults/audio-{name}/input"
    (batch,) = wl.Loader(folder, fields=fields, batch_size=rows, shuffle=False)
    assert batch["valid"].all()
    return batch["sound"].numpy()


@pytest.mark.parametrize(
    ("name", "beeps"),
    [("before-keyframe", [1.5]), ("default-track", [1.0]), ("joined-ts", [0.25, 1.5, 2.75])],
)
def test_the_sound_is_the_one_that_a_player_gives(name, beeps):
    loud = np.flatnonzero(np.abs(stored_sound(name)[0, 0]) > 0.1)
    onsets = loud[np.diff(loud, prepend=-16_000) > 1600] / 16_000
    assert onsets.tolist() == pytest.approx(beeps, abs=0.012)


def test_timestamps_that_wobble_leave_a_tone_unbroken():
    tone = stored_sound("jitter")[0, 0, 800:-800]
    following = 2 * np.cos(2 * np.pi * 440 / 16_000) * tone[1:-1] - tone[:-2]
    assert tone.max() > 0.1 and np.abs(tone[2:] - following).max() < 0.02


def test_sound_that_was_lost_leaves_a_gap(tmp_path):
    members = {"0.tgt.mp4": sounding_clip("matroska", "pcm_s16le", silent=[5])}
    fields = {"target": "tgt", "sound": wl.Field("tgt", kind="audio", sample_rate=RATE)}
    sound = one_batch(tmp_path, members, 1, fields=fields)["sound"][0, 0].numpy()
    expected = signal(np.arange(2 * RATE) / RATE)
    expected[RATE // 2 : RATE * 6 // 10] = 0
    assert np.abs(sound - expected).max() < 0.01


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("channels", "count"), [(None, 2), (2, 2), (1, 1)])
def test_surround_is_mixed_down(channels, count):
    sound = stored_sound("surround", 2, channels=channels)
    assert sound.shape[:2] == (2, count)
    assert 0.01 < np.abs(sound).max(axis=2).min() <= np.abs(sound).max() <= 1


@pytest.mark.parametrize(("stored", "channels"), [(1, 2), (2, 1)])
def test_channels_keep_the_loudness(tmp_path, stored, channels):
    fields = TRIPLE | {"sound": wl.Field("wav", channels=channels)}
    batch = one_batch(tmp_path, triple("0") | {"0.wav": wav_bytes(1, stored)}, 1, fields=fields)
    assert batch["sound"].abs().amax(2).tolist() == [pytest.approx([0.5] * channels, abs=0.02)]


@pytest.mark.parametrize("junk", [b"RIFF\0\0\0\0WAVE", b"ffconcat version 1.0\nfile a.wav\n\0"])
def test_what_is_no_audio_is_reported(tmp_path, caplog, junk):
    members = triple("0") | {"0.wav": junk} | triple("1") | {"1.wav": wav_bytes(1)}
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"sound": "wav"})
    assert batch["valid"].tolist() == [False, True]
    assert "sample 0: sound is not audio" in caplog.text


def test_bytes_are_the_members_own(tmp_path):
    members = triple("0") | {"0.bin": b"\1\2\3abc", "0.pt": b"\x80\4."}
    fields = TRIPLE | {"blob": "bin"} | {n: wl.Field(n, kind="bytes") for n in ("src", "pt", "txt")}
    fields["absent"] = wl.Field("none", kind="bytes", optional=True)
    batch = one_batch(tmp_path, members, 1, fields=fields)
    found = [batch[name][0] for name in ("blob", "src", "pt", "txt", "absent")]
    assert found == [b"\1\2\3abc", members["0.src.jpg"], b"\x80\4.", b"edit 0", None]
    assert next(wl.read(tmp_path / "a.tar", fields=fields))["blob"] == b"\1\2\3abc"


def test_a_binary_member_is_never_a_prompt(tmp_path):
    tar = write_tar(tmp_path / "a.tar", triple("0") | {"0.bin": b"\1\2\3abc"})
    with pytest.raises(wl.DataError, match="no sample has the fields prompt"):
        wl.Loader(tar, fields=TRIPLE | {"prompt": "bin"}, batch_size=1)


def test_read_gives_audio_in_the_fields_dtype(tmp_path):
    tar = write_tar(tmp_path / "a.tar", triple("a") | {"a.wav": wav_bytes(1)})
    (sample,) = wl.read(tar, fields=TRIPLE | {"sound": wl.Field("wav", dtype="float16")})
    assert sample["sound"].dtype == torch.float16 and sample["sound"].shape == (1, 16_000)
