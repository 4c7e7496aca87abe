"""Lightning: the example on two ranks, then the many ways to stop and resume, in this process."""

import functools
import itertools
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import wdsloader as wl
from tests.integrations.launch import FOR_RANKS, after, keys_of, run_command, run_ranks, steps
from tests.samples import image_bytes, noise, valid_keys, write_set, write_tar

pytestmark = pytest.mark.slow
PRELOAD = [*FOR_RANKS, "lightning"]

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
MODES = {
    "finite": {},
    "resampled": {"resampled": True, "batches_per_epoch": 5},
    "endless": {"resampled": True},
}


@pytest.mark.parametrize(
    ("flags", "launcher"), [((), "lightning"), (("--batches-per-epoch", 7), "torchrun")]
)
def test_the_example_resumes_on_two_ranks(data, tmp_path, flags, launcher):
    def run(name, save_every, **options):
        command = "train_lightning.py", data[0], tmp_path / name, "--save-every", save_every
        return steps(run_ranks(*command, *flags, launcher=launcher, **options))

    whole = run("whole", 0)
    assert list(whole) == [(step, rank) for step in range(1, 15) for rank in range(2)]
    assert all(whole[step, 0] != whole[step, 1] for step in range(1, 15))
    assert flags or sorted(keys_of(whole)) == sorted(data[1] * 2)
    run("middle", 3, kill_at=5)
    assert run("middle", 0) == after(whole, 3)
    run("end", 0, kill_at=10)
    assert run("end", 0) == after(whole, 7)
    expected, *others = (
        torch.load(tmp_path / name / "last.ckpt")["state_dict"]
        for name in ("whole", "middle", "end")
    )
    torch.testing.assert_close(others, [expected] * 2, rtol=0, atol=0)


def test_the_example_under_lightnings_own_launcher(data, tmp_path):
    taken = steps(run_command("train_lightning.py", data[0], tmp_path, "--epochs", 1))
    assert list(taken) == [(step, rank) for step in range(1, 8) for rank in range(2)]
    assert sorted(keys_of(taken)) == data[1]


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make_loader, self.seen, self.validations = make_loader, [], []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.seen.append(batch["key"])
        return self.weight * batch["loss_weight"]

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += itertools.compress(batch["key"], batch["valid"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """27 samples and their keys. They are loaded hundreds of times, so none is a clip."""
    folder = tmp_path_factory.mktemp("images")
    return folder, write_set(folder, (17, 0, 1, 9))


def make(folder, **options):
    options = {"batch_size": 6} | options  # five batches an epoch
    return wl.Loader(folder, resize=wl.Area(32, 32), fields={"target": "src"}, **options)


def planned(loader, count):
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return [batch["key"] for batch in itertools.islice(epochs, count)]


def fit(model, *loaders, resume=None, saver=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saver, enable_checkpointing=bool(saver), **QUIET, **options
    )
    trainer.fit(model, *loaders, ckpt_path=resume)
    return trainer


def keep_all(folder, **when):
    return ModelCheckpoint(folder, filename="{step}", save_top_k=-1, **when)


@pytest.mark.parametrize(("mode", "from_hook"), [*zip(MODES, [False, True, False], strict=True)])
def test_resuming_from_a_checkpoint_of_any_step(images, tmp_path, mode, from_hook):
    def run(**options):
        model = Recorder(lambda: make(images[0], **MODES[mode]))
        fit(model, None if from_hook else model.make_loader(), max_steps=12, **options)
        return model.seen

    expected = planned(make(images[0], **MODES[mode]), 12)
    assert run(saver=keep_all(tmp_path, every_n_train_steps=1)) == expected
    for step in range(1, 12):
        assert run(resume=tmp_path / f"step={step}.ckpt") == expected[step:], step


@pytest.mark.parametrize("mode", ["finite", "resampled"])
@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("when", ["epoch end", "validation end"])
def test_resuming_from_the_end_of_an_epoch(images, tmp_path, mode, reload, when):
    def run(**options):
        model = Recorder(lambda: make(images[0], **MODES[mode]))
        validation = make(images[0], batch_size=14) if when == "validation end" else None
        options |= {"max_epochs": 3, "reload_dataloaders_every_n_epochs": reload}
        fit(model, None, validation, **options)
        return model.seen

    expected = planned(make(images[0], **MODES[mode]), 15)
    assert run(saver=keep_all(tmp_path, save_on_train_epoch_end=when == "epoch end")) == expected
    for step in (5, 10):
        assert run(resume=tmp_path / f"step={step}.ckpt") == expected[step:], step


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("by_hand", [False, True])
def test_stopping_by_max_steps_again_and_again_loses_nothing(images, tmp_path, mode, by_hand):
    seen, last = [], None
    for stop in (2, 3, 5, 8, 17):
        model, saver = Recorder(), None if by_hand else keep_all(tmp_path)
        trainer = fit(
            model, make(images[0], **MODES[mode]), resume=last, saver=saver, max_steps=stop
        )
        last = tmp_path / f"step={stop}.ckpt"
        if by_hand:
            trainer.save_checkpoint(last)
        seen += model.seen
    assert seen == planned(make(images[0], **MODES[mode]), 17)


@pytest.mark.parametrize("world_size", [1, 3])
def test_an_epoch_resumed_on_other_ranks_is_finished_as_one_of_lightnings(
    images, tmp_path, world_size
):
    def loader(world_size):
        return make(images[0], batch_size=1, rank=0, world_size=world_size)

    fit(Recorder(), loader(2), saver=keep_all(tmp_path, every_n_train_steps=5), max_steps=5)
    model, direct = Recorder(), loader(world_size)
    fit(model, loader(world_size), resume=tmp_path / "step=5.ckpt", max_epochs=2)
    direct.load_state_dict({"state": list(loader(2).plan())[4]["state"]})
    assert model.seen == [batch["key"] for _ in range(2) for batch in direct]


@pytest.mark.parametrize("mode", MODES)
def test_epochs_cut_by_limit_train_batches_resume_exactly(images, tmp_path, mode):
    def run(**options):
        model = Recorder()
        fit(model, make(images[0], **MODES[mode]), limit_train_batches=3, max_epochs=3, **options)
        return model.seen

    whole = run(saver=keep_all(tmp_path, every_n_train_steps=1))
    assert len({tuple(keys) for keys in whole}) == 9
    for step in range(1, 9):
        assert run(resume=tmp_path / f"step={step}.ckpt") == whole[step:], step


def test_a_new_mix_is_refused_unless_the_loader_accepts_it(images, tmp_path):
    fit(Recorder(), make(images[0]), saver=keep_all(tmp_path, every_n_train_steps=2), max_steps=2)
    model, loader = Recorder(), make(images[0], batch_size=3)
    with pytest.raises(ValueError, match="batch_size was 6"):
        fit(model, loader, resume=tmp_path / "step=2.ckpt", max_steps=4)
    loader.load_state_dict = functools.partial(loader.load_state_dict, new_mix=True)
    fit(model, loader, resume=tmp_path / "step=2.ckpt", max_steps=4)
    assert [len(keys) for keys in model.seen] == [3, 3]


def test_every_validation_is_whole_despite_the_sanity_check(images):
    model = Recorder()
    fit(model, make(images[0]), make(images[0], shuffle=False), max_epochs=2, val_check_interval=2)
    sanity, *validations = model.validations
    assert len(sanity) == 12
    assert [sorted(keys) for keys in validations] == [images[1]] * 4


def wrap(loader, workers):
    return loader if workers is None else DataLoader(loader, batch_size=None, num_workers=workers)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Makes loaders whose epochs differ in length."""
    folder = tmp_path_factory.mktemp("uneven")
    write_tar(folder / "all.tar", {f"{n}.png": image_bytes(noise(16, 16)) for n in range(12)})
    resize = wl.OneOf([wl.Cover(16, 16), wl.Cover(64, 64)])
    return lambda: wl.Loader(folder, fields={"target": "png"}, max_tokens=16, resize=resize)


@pytest.mark.parametrize(("workers", "reload"), [(None, 0), (None, 1), (0, 0), (1, 1)])
def test_epochs_of_differing_length_are_whole(uneven, tmp_path, workers, reload):
    def run(**options):
        model = Recorder(lambda: wrap(uneven(), workers))
        options |= {"max_epochs": 4, "reload_dataloaders_every_n_epochs": reload}
        fit(model, None, wrap(uneven(), workers), num_sanity_val_steps=0, **options)
        assert [len(keys) for keys in model.validations] == [12] * len(model.validations)
        return model.seen, len(model.validations)

    direct = uneven()
    epochs = [[batch["key"] for batch in direct] for _ in range(4)]
    ends, expected = list(itertools.accumulate(map(len, epochs))), [*itertools.chain(*epochs)]
    assert max(map(len, epochs)) > len(epochs[0])
    assert run(saver=keep_all(tmp_path, every_n_train_steps=1)) == (expected, 4)
    for step in (ends[0] - 1, ends[0], ends[1] + 1):
        assert run(resume=tmp_path / f"step={step}.ckpt")[0] == expected[step:], step


@pytest.mark.parametrize(
    ("mode", "kind"),
    [*((mode, DataLoader) for mode in MODES), ("finite", StatefulDataLoader)],
)
def test_a_dataloader_with_workers_resumes_like_the_loader_itself(images, tmp_path, mode, kind):
    def run(**options):
        model = Recorder()
        wrapped = kind(make(images[0], **MODES[mode]), batch_size=None, num_workers=2)
        fit(model, wrapped, max_steps=12, **options)
        return model.seen

    expected = planned(make(images[0], **MODES[mode]), 12)
    assert run(saver=keep_all(tmp_path, every_n_train_steps=1)) == expected
    for step in (5, 7):
        assert run(resume=tmp_path / f"step={step}.ckpt") == expected[step:], step


def test_a_loader_that_counts_steps_must_accumulate_as_lightning_does(images):
    options = {"max_steps": 1, "accumulate_grad_batches": 2}
    fit(Recorder(), make(images[0], accumulate=2), **options)
    with pytest.raises(ValueError, match="pass accumulate=2 to the loader"):
        fit(Recorder(), make(images[0], stages=[wl.Stage(4, batch_size=1)]), **options)


def test_the_deepspeed_strategy_finds_a_batch_size(images):
    for loader, expected in [
        (make(images[0]), 6),
        (make(images[0], batch_size=None, max_tokens=8), 1),
    ]:
        source = SimpleNamespace(is_defined=lambda: True, dataloader=lambda loader=loader: loader)
        trainer = SimpleNamespace(fit_loop=SimpleNamespace(_data_source=source))
        strategy = SimpleNamespace(lightning_module=SimpleNamespace(trainer=trainer))
        assert DeepSpeedStrategy._auto_select_batch_size(strategy) == expected


@pytest.mark.parametrize("workers", [None, 1])
def test_a_checkpoint_of_an_epochs_end_is_resumed_from_its_state(images, tmp_path, workers):
    def loader(world_size):
        return make(images[0], batch_size=1, rank=0, world_size=world_size, **MODES["resampled"])

    fit(Recorder(), wrap(loader(2), workers), saver=keep_all(tmp_path), max_epochs=1)
    model, direct = Recorder(), loader(1)
    fit(model, wrap(loader(1), workers), resume=tmp_path / "step=5.ckpt", max_epochs=2)
    direct.load_state_dict({"state": list(loader(2).plan())[-1]["state"]})
    assert model.seen == planned(direct, 5)


@pytest.mark.parametrize("mode", MODES)
def test_so_is_one_of_an_epoch_that_was_cut_short(images, tmp_path, mode):
    def run(**options):
        model = Recorder()
        fit(model, make(images[0], **MODES[mode]), **options)
        return model.seen

    whole = run(saver=keep_all(tmp_path / "a"), limit_train_batches=3, max_epochs=3)
    assert run(resume=tmp_path / "a/step=3.ckpt", limit_train_batches=3, max_epochs=3) == whole[3:]
    if mode != "endless":
        seen = run(saver=keep_all(tmp_path / "b"), max_steps=3)
        seen += run(resume=tmp_path / "b/step=3.ckpt", max_epochs=3)
        assert seen == planned(make(images[0], **MODES[mode]), len(seen))
        assert len(seen) >= 10


def test_every_kind_of_loop_is_whole_after_training(uneven):
    model, loader = Recorder(), uneven()
    model.predict_step = lambda batch: valid_keys([batch])
    for epochs in range(1, 4):
        trainer = fit(model, loader, max_epochs=epochs)
        trainer.validate(model, loader, verbose=False)
        trainer.validate(model, loader, verbose=False)
        for other in (loader, uneven()):
            assert sum(map(len, trainer.predict(model, other))) == 12
    assert [len(keys) for keys in model.validations] == [12] * 6


def test_a_loader_beside_a_longer_one_never_repeats_an_epoch(images):
    model = Recorder()
    model.on_before_batch_transfer = lambda batch, _: batch["short"]
    fit(model, {"short": make(images[0], batch_size=14), "long": make(images[0])}, max_epochs=3)
    assert len({tuple(keys) for keys in model.seen}) == len(model.seen) == 15


def test_one_loader_for_training_and_validation_is_refused(images):
    loader = make(images[0])
    with pytest.raises(ValueError, match=r"make a second wl\.Loader"):
        fit(Recorder(), loader, loader, max_epochs=1, num_sanity_val_steps=0)


def test_a_trainer_of_one_device_gets_all_the_data_in_a_job_of_several(images, monkeypatch):
    """As when rank 0 tests the model by itself after training."""
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    model, loader = Recorder(), make(images[0])
    assert len(loader) == 3
    lightning.Trainer(accelerator="cpu", devices=1, **QUIET).validate(model, loader, verbose=False)
    assert sorted(model.validations[0]) == images[1]


@pytest.mark.parametrize("mode", ["finite", "endless"])
def test_resuming_from_a_validation_within_an_epoch(images, tmp_path, mode):
    def run(**options):
        model, validation = Recorder(), make(images[0], batch_size=14)
        options |= {"max_steps": 8, "val_check_interval": 2, "num_sanity_val_steps": 0}
        fit(model, make(images[0], **MODES[mode]), validation, **options)
        return model.seen

    expected = planned(make(images[0], **MODES[mode]), 8)
    assert run(saver=keep_all(tmp_path)) == expected
    assert run(resume=tmp_path / "step=2.ckpt") == expected[2:]
