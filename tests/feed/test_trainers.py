"""`BucketLoader` under Lightning, Accelerate and transformers, in one process and in two."""

import json
import os
import subprocess
import sys
import types

import accelerate
import jax
import lightning
import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, free_address, noisy, painted
from tiny_models import classifier, detector, objects
from torch.utils.data import DataLoader

import keras_buckets as kb

ROWS = list(range(23))
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|many workers|LeafSpec|pin_memory|resuming from a checkpoint)")


def launch(folder, world, *arguments):
    """Each process is started here, so that no launcher ends one before it has written its record."""
    host, port = free_address().split(":")
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    shared |= {"TORCHELASTIC_RUN_ID": "test"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"] if world == 2 else [{}]
    command = [sys.executable, ROOT / "tests/feed/trainer_probe.py", *arguments]
    with open(folder / "log", "w") as log:
        running = [subprocess.Popen(command, cwd=folder, env=os.environ | own, stdout=log, stderr=log) for own in ranks]
    try:
        for process in running:
            assert process.wait(200) == (-9 if "killed" in arguments else 0), (folder / "log").read_text()[-5000:]
    finally:
        for process in running:
            process.kill()


def records(folder, run, world):
    return [json.loads((folder / f"{run}_on_{world}_{rank}.json").read_text()) for rank in range(world)]


def images_by_epoch(*ranks):
    steps = [step for rank in ranks for step in rank["steps"]]
    return [sorted(image for number, images in steps if number == epoch for image in images) for epoch in range(3)]


@pytest.mark.parametrize("trainer", ["with_lightning", "with_accelerate", "with_transformers"])
def test_every_row_once_and_a_killed_run_resumes_on_any_number_of_processes(tmp_path, trainer):
    launch(tmp_path, 2, trainer, "whole", "killed")
    launch(tmp_path, 1, trainer, "after_2", "killed")
    launch(tmp_path, 2, trainer, "after_2", "after_1")
    whole = records(tmp_path, "whole", 2)
    assert [[row for row, _ in epoch] for epoch in images_by_epoch(*whole)] == [ROWS] * 3
    orders = {str([[row for row, _ in images] for at, images in whole[0]["steps"] if at == n]) for n in range(3)}
    assert len(orders) == 3
    runs = zip(whole, records(tmp_path, "killed", 2), records(tmp_path, "after_2", 2), strict=True)
    for unbroken, killed, resumed in runs:
        assert killed["steps"][-1][0] == resumed["steps"][0][0] == 1
        assert killed["steps"] + resumed["steps"] == unbroken["steps"]
        assert resumed["weights"] == pytest.approx(unbroken["weights"], abs=1e-6)
        assert unbroken["loss"] == pytest.approx(unbroken["true_loss"], rel=1e-5) and unbroken.get("rows", ROWS) == ROWS
        if trainer == "with_accelerate":
            assert unbroken["rates"][0] > unbroken["rates"][1] == 0, "The schedule ends with the last step."
    for before, after in ((2, 1), (1, 2)):
        both = *records(tmp_path, "killed", before), *records(tmp_path, f"after_{before}", after)
        assert images_by_epoch(*both) == images_by_epoch(*whole)


def test_on_two_ranks_other_loaders_point_to_this_one_and_predict_divides_the_rows(tmp_path):
    launch(tmp_path, 2, "refusals", "whole")
    for found in records(tmp_path, "whole", 2):
        assert ["kb.BucketLoader" in each for each in found["said"]] == [True] * 4
        assert found["predicted"] == ROWS and 0.5 <= found["share"] < 0.7


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.rows.append((self.current_epoch, np.asarray(batch[1]).tolist()))
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(batches, folder, start=None, **options):
    savers = [
        lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "callbacks": savers} | options
    lightning.Trainer(accelerator="cpu", **options, **quiet).fit(module := Module(), batches, ckpt_path=start)
    return module.rows


def sampled(table, workers=0):
    dataset = kb.ImageDataset(table)
    return DataLoader(dataset, batch_sampler=kb.BucketBatchSampler(dataset, batch_size=3), num_workers=workers)


ROUTES = {
    "loader": lambda table: kb.BucketLoader(table, framework="torch", batch_size=3, workers=0),
    "sampler": sampled,
    "jax": lambda table: kb.jax.JaxDataLoader(kb.ImageDataset(table), jax.random.key(0), 3, True, group_by_shape=True),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", [{}, {"reload_dataloaders_every_n_epochs": 1}, {"max_epochs": -1, "max_steps": 9}])
def test_lightning_resumes_from_every_checkpoint(tmp_path, route, options):
    table = painted(tmp_path, [(8, 8)] * 6 + [(8, 12)] * 2)
    whole, plain = fit(ROUTES[route](table), tmp_path, **options), ROUTES[route](table)
    assert whole == [(epoch, np.asarray(y).tolist()) for epoch in range(3) for _, y in plain]
    starts = {f"step={step}": step for step in range(1, 7)} | {"epoch=0": 3, "epoch=1": 6}
    for name, done in starts.items():
        assert fit(ROUTES[route](table), tmp_path / "again", tmp_path / f"{name}.ckpt", **options) == whole[done:], name


def test_a_sampler_whose_batches_are_drawn_ahead_reshuffles_and_resumes(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 8)
    whole = fit(sampled(table), tmp_path)
    assert fit(sampled(table, 1), tmp_path / "other") == whole
    for name, done in (("step=1", 1), ("step=3", 3), ("step=5", 5), ("epoch=0", 3)):
        assert fit(sampled(table, 1), tmp_path / "other", tmp_path / f"{name}.ckpt") == whole[done:]
    next(iter(batches := sampled(table, 1)))
    with pytest.raises(kb.InputError, match="batch="):
        batches.batch_sampler.state_dict()
    assert batches.batch_sampler.state_dict(batch=1)["batch"] == 1


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def labels(batches):
    return [y.tolist() for _, y in batches]


def test_accelerate_leaves_the_sampler_its_epoch_and_state(tmp_path, accelerator):
    table = painted(tmp_path)
    plain, batches = sampled(table), accelerator.prepare(sampled(table))
    plain.batch_sampler.set_epoch(4)
    batches.batch_sampler.load_state_dict(plain.batch_sampler.state_dict(batch=2))
    assert labels(batches) + labels(batches) == labels(plain)[2:] + labels(plain)


@pytest.mark.parametrize("skips", [False, True])
def test_accelerate_resumes_from_every_step_with_or_without_skipping(tmp_path, accelerator, skips):
    loader, whole = accelerator.prepare(ROUTES["loader"](painted(tmp_path))), []
    assert type(loader) is kb.BucketLoader and not isinstance(loader, DataLoader) and len(loader.dataset) == 11
    for _ in range(2):
        for _, y in loader:
            whole.append(y.tolist())
            accelerator.save_state(tmp_path / str(len(whole)))
    for done in range(1, len(whole)):
        accelerator.load_state(tmp_path / str(done))
        first, skipped = divmod(done, len(loader))
        found = labels(accelerator.skip_first_batches(loader, skipped) if skips else loader)
        assert found + (labels(loader) if first == 0 else []) == whole[done:]
    loader.set_epoch(1)
    assert labels(accelerator.skip_first_batches(loader, 3)) == whole[len(loader) + 3 :]


def arguments(folder, **options):
    return transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, num_train_epochs=1, **options)


FORMAT = {"batch_format": "transformers", "rescale": 1 / 255, "batch_size": 3, "workers": 0}


def test_a_vit_trains_and_is_scored_on_rows_and_not_on_batches(tmp_path, accelerator):
    table, model = noisy(tmp_path, [(20, 30), (40, 12)] * 2 + [(16, 16)] * 3), classifier(7)
    loader = kb.BucketLoader(table, shapes=[(16, 16)], shape_mode="stretch", **FORMAT)
    trainer = kb.hf.Trainer(model, arguments(tmp_path / "out"), train_dataset=loader, eval_dataset={"a": loader})
    assert trainer.train().global_step == 3
    found, logits = trainer.predict(loader), loader.predict(model)["logits"]
    np.testing.assert_allclose(found.predictions, logits, atol=1e-5)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.arange(7)).item()
    assert found.metrics["test_loss"] == trainer.evaluate()["eval_a_loss"] == pytest.approx(loss, rel=1e-5)
    assert found.label_ids.tolist() == list(range(7))


@pytest.mark.parametrize("joined", [True, False])
def test_detr_trains_and_its_metrics_get_each_images_objects(tmp_path, accelerator, joined):
    loader, seen = kb.BucketLoader(objects(tmp_path)[0], label_mode="boxes", max_shapes=2, **FORMAT), []
    settings = arguments(tmp_path / "out", eval_do_concat_batches=joined, eval_strategy="epoch")
    kb.hf.Trainer(
        detector(), settings, None, loader, loader.like(loader.table), compute_metrics=lambda x: seen.append(x) or {}
    ).train()
    images = seen[0].label_ids if joined else [image for batch in seen[0].label_ids for image in batch]
    assert (
        sorted(each["orig_size"].tolist() for each in images) == loader.table[["height", "width"]].to_numpy().tolist()
    )
    assert sum(len(batch[1]) for batch in ([seen[0].predictions] if joined else seen[0].predictions)) == 5


def test_the_trainer_refuses_what_it_would_get_wrong(tmp_path, accelerator):
    table = objects(tmp_path)[0]
    padded = kb.BucketLoader(table, label_mode="boxes", max_shapes=1, **FORMAT)
    cases = [
        (kb.hf.Trainer, kb.BucketLoader(table, label_mode="boxes"), {}, "batch_format="),
        (kb.hf.Trainer, padded, {"per_device_train_batch_size": 16}, "batch_size=16"),
        (kb.hf.Trainer, padded, {}, "takes no pixel_mask"),
        (transformers.Trainer, padded, {}, r"kb\.hf\.Trainer"),
    ]
    for kind, loader, options, words in cases:
        with pytest.raises(kb.InputError, match=words):
            kind(classifier(2), arguments(tmp_path / "out", **options), train_dataset=loader).train()


def test_a_checkpoint_of_another_table_is_refused(tmp_path, accelerator):
    table = noisy(tmp_path, [(16, 16)] * 6)
    settings = arguments(tmp_path / "out", save_steps=1)
    kb.hf.Trainer(classifier(6), settings, train_dataset=kb.BucketLoader(table, **FORMAT)).train()
    with pytest.raises(kb.InputError, match="another table"):
        other = kb.hf.Trainer(classifier(6), settings, train_dataset=kb.BucketLoader(table[::-1], **FORMAT))
        other.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-1"))


def test_cuda_is_not_started_and_the_device_is_set_before_a_collective_call(tmp_path, monkeypatch):
    """There is no GPU in the tests, so a stand-in for one notes the calls."""
    calls = []
    cuda = types.SimpleNamespace(is_initialized=lambda: False, device_count=lambda: 2, set_device=calls.append)
    monkeypatch.setattr(torch, "cuda", cuda)
    loader = kb.BucketLoader(painted(tmp_path), framework="torch", workers=0)
    assert len(list(loader)) == 3 and not calls  # Any other call would have been an AttributeError.

    def gather(everyone, own):
        calls.append("gather")
        everyone[:] = [np.array([rank, *own[1:]]) for rank in range(4)]

    group = {"is_initialized": True, "get_rank": 3, "get_world_size": 4, "get_backend": "nccl"}
    for name, value in group.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setenv("LOCAL_RANK", "1")
    cuda.current_device, cuda.memory_allocated = lambda: 0, lambda device: 0
    assert len(next(iter(loader))) == 3 and calls == [1, "gather"]
    cuda.memory_allocated = lambda device: 512
    assert next(iter(loader.like(loader.table))) and calls[2:] == ["gather"]
