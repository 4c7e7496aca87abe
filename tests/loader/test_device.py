"""The device path gives the host path's batches, bit for bit."""

import pytest
import torch

import wdsloader as wl
from tests.samples import assert_same_batches, image_bytes, noise, triple, write_tar
from wdsloader.runtime.device import DeviceStage

FIELDS = {
    "source": "src",
    "target": "tgt",
    "prompt": "txt",
    "refs": "ref*",
    "region": wl.Field("mask", optional=True),
}


@pytest.fixture
def tar(tmp_path):
    members = {}
    for n in range(11):
        members |= triple(str(n), (96, 128 - 16 * (n % 3)), frames=1 + 4 * (n % 2), seed=n)
        members |= {f"{n}.ref{i}.png": image_bytes(noise(16 + i, 24, n)) for i in range(n % 3)}
    members["0.mask.png"] = image_bytes(noise(96, 128)[..., 0])
    members["4.src.jpg"] = members["4.src.jpg"][:-300]
    return write_tar(tmp_path / "a.tar", members)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8])
def test_staged_batches_equal_the_hosts(tar, monkeypatch, device, dtype):
    normalize = None if dtype == torch.uint8 else ((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    options = {
        "fields": FIELDS,
        "batch_size": 3,
        "bucket": False,
        "dtype": dtype,
        "normalize": normalize,
    }
    expected = list(wl.Loader(tar, **options))
    if (
        device == "cpu"
    ):  # The loader stages nothing for the CPU, so send another device's work there.
        monkeypatch.setattr(
            "wdsloader.runtime.feed.DeviceStage", lambda _: DeviceStage(torch.device("cpu"))
        )
    found = list(wl.Loader(tar, device="meta" if device == "cpu" else device, **options))
    assert {v.device.type for b in found for v in b.values() if torch.is_tensor(v)} == {device}
    assert_same_batches(found, expected)


def test_every_tensor_lands_on_the_device(tar):
    for batch in wl.Loader(tar, fields=FIELDS, batch_size=3, device="meta"):
        assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {"meta"}


@pytest.mark.gpu
def test_buffers_survive_a_trainer_that_runs_far_behind(tar):
    options = {"batch_size": 2, "resampled": True, "batches_per_epoch": 100}
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in wl.Loader(tar, device="cuda", **options):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["source"].double().sum())
    torch.cuda.synchronize()
    expected = [float(batch["source"].double().sum()) for batch in wl.Loader(tar, **options)]
    assert [float(value) for value in sums] == pytest.approx(expected, rel=1e-9)
