"""Trains with one trainer as its docs show, and writes down what each rank was given.

trainer_probe.py TRAINER RUN...

A run is `whole`, `killed` (in the middle of the second epoch), or `after_N`, which resumes a killed run of N processes.
"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch

import keras_buckets as kb

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIZES, EPOCHS = [(8, 8)] * 13 + [(8, 12)] * 9 + [(12, 8)], 3


def marked(image, rng):
    """The first channel stays the row's number, and the second shows the augmentation."""
    return {"image": np.dstack([image[:, :, 0], np.full_like(image[:, :, :2], rng.integers(256))])}


def loaders(**options):
    table = kb.build_index([np.full((*size, 3), row, np.uint8) for row, size in enumerate(SIZES)])
    table = table.assign(label=np.arange(len(table)) % 3)
    train = kb.BucketLoader(table, framework="torch", batch_size=2, rescale=1, transform=marked, **options)
    return train, train.like(table, transform=None)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(1, 3)

    def forward(self, pixel_values, labels=None):
        logits = self.head(pixel_values[:, :1, 0, 0] / 8)
        return {"logits": logits} | ({} if labels is None else {"loss": losses(logits, labels).mean()})


def losses(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


class Record:
    def __init__(self, run):
        self.run, self.found = run, {"steps": []}
        self.folder = Path(f"saved_{run.removeprefix('after_') if run.startswith('after') else WORLD}")
        self.resumes, self.is_killed = run.startswith("after"), run == "killed"

    def step(self, epoch, images, weights=None):
        shown = images[:, :2, 0, 0] if weights is None else images[weights > 0, :2, 0, 0]
        self.found["steps"].append([epoch, shown.int().tolist()])

    def has_saved(self):
        if self.is_killed:
            self.write()
            if WORLD > 1:
                torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def write(self, net=None, **found):
        if net is not None:
            rows = torch.arange(len(SIZES))
            found["true_loss"] = net(rows.float().view(-1, 1, 1, 1), rows % 3)["loss"].item()
            found["weights"] = net.head.weight.ravel().tolist()
        Path(f"{self.run}_on_{WORLD}_{RANK}.json").write_text(json.dumps(self.found | found))


def with_lightning(record):
    import lightning

    train, validation = loaders()  # Lightning starts the process group later.

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def loss(self, images, labels, weights=1):
            return (losses(self.net(images)["logits"], labels) * weights).mean()

        def training_step(self, batch):
            record.step(self.current_epoch, batch[0], *batch[2:])
            return self.loss(*batch)

        def validation_step(self, batch):
            self.log("loss", self.loss(*batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    class Saver(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, number):
            if record.is_killed and (trainer.current_epoch, number) == (1, 3):
                trainer.save_checkpoint(record.folder / "last.ckpt")
                record.has_saved()

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=WORLD, max_epochs=EPOCHS, callbacks=[Saver()], **quiet)
    trainer.fit(
        module := Module(), train, validation, ckpt_path=record.folder / "last.ckpt" if record.resumes else None
    )
    record.write(module.net, loss=trainer.callback_metrics["loss"].item())


def with_accelerate(record):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    (train, validation), net = loaders(), Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * -(-len(train) // 2))
    model, optimizer, train, validation, schedule = accelerator.prepare(net, optimizer, train, validation, schedule)
    if record.resumes:
        accelerator.load_state(record.folder)
    rates = []
    for epoch in range(record.resumes, EPOCHS):
        skipped = 4 if record.resumes and epoch == 1 else 0
        batches = accelerator.skip_first_batches(train, skipped) if skipped else train
        for number, (images, labels, *weights) in enumerate(batches, skipped):
            record.step(epoch, images, *weights)
            with accelerator.accumulate(model):
                rates.append(schedule.get_last_lr()[0])
                accelerator.backward((losses(model(images)["logits"], labels) * (weights or [1])[0]).mean())
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            if record.is_killed and (epoch, number) == (1, 3):
                accelerator.save_state(record.folder)
                record.has_saved()
        assert accelerator.sync_gradients, "The last batch of an epoch makes a step."
    each, rows = [], []
    for images, labels, *_ in validation:
        with torch.no_grad():
            each += accelerator.gather_for_metrics({"loss": losses(net(images)["logits"], labels)})["loss"].tolist()
        rows += accelerator.gather_for_metrics(images[:, 0, 0, 0].int().tolist())
    record.write(net, loss=np.mean(each), rows=sorted(rows), rates=[min(rates), schedule.get_last_lr()[0]])


def with_transformers(record):
    import transformers

    train, validation = loaders(batch_format="transformers", max_shapes=2)
    epochs = []

    class Trainer(kb.hf.Trainer):
        def training_step(self, model, inputs, *more):
            record.step(epochs[-1], inputs["pixel_values"])
            return super().training_step(model, inputs, *more)

    class Saver(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, **more):
            epochs.append(epochs[-1] + 1 if epochs else int(record.resumes))

        def on_step_end(self, args, state, control, **more):
            control.should_save = record.is_killed and [epoch for epoch, _ in record.found["steps"]].count(1) == 4

        def on_save(self, args, state, control, **more):
            record.has_saved()

    def metrics(given):
        return {"rows": len(given.label_ids), "in_order": given.label_ids.tolist() == [row % 3 for row in range(23)]}

    settings = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": 2, "learning_rate": 0.1, "use_cpu": True}
    arguments = transformers.TrainingArguments(str(record.folder), save_strategy="no", disable_tqdm=True, **settings)
    trainer = Trainer(net := Net(), arguments, None, train, validation, compute_metrics=metrics, callbacks=[Saver()])
    trainer.train(resume_from_checkpoint=record.resumes or None)
    found = trainer.evaluate()
    assert found["eval_in_order"] and trainer.lr_scheduler.get_last_lr()[0] == 0
    record.write(net, loss=found["eval_loss"], rows=list(range(found["eval_rows"])))


def refusals(record):
    """What the sampler and JaxDataLoader say on several ranks."""
    import accelerate
    import jax
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            raise AssertionError("It was not refused.")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(batches):
        lightning.Trainer(accelerator="cpu", devices=WORLD, max_epochs=1, barebones=True).fit(Module(), batches)

    dataset, said = kb.ImageDataset(loaders()[0].table), []
    for use in (fit, lambda batches: list(accelerate.Accelerator(cpu=True).prepare(batches))):
        sampled = torch.utils.data.DataLoader(dataset, batch_sampler=kb.BucketBatchSampler(dataset, remainder="fill"))
        for batches in (sampled, kb.jax.JaxDataLoader(dataset, jax.random.key(0))):
            try:
                use(batches)
            except kb.InputError as error:
                said.append(str(error))
    loader, calls = loaders()[1], []
    parts = loader.predict(lambda x: calls.append(x) or x[:, 0, 0, 0], out="parts")
    record.write(
        said=said,
        predicted=parts.read().tolist(),
        share=len(calls) / len(loader.like(loader.table, rank=0, world_size=1)),
    )


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[sys.argv[1]](Record(name))
