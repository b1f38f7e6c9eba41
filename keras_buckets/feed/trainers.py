"""All that the package needs of the internals of Lightning and Accelerate. Neither is imported here.

They treat a loader well only if it looks like PyTorch's `DataLoader`, and tell it little. So it gets the attributes
that they look for, and reads from the call stack who is calling.
"""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from keras_buckets.arrays import BoolArray, leaves, mapped
from keras_buckets.patching import outwards


def caller(module: str, function: str | None = None) -> Any:
    """The `self` of the innermost running method, of this name or any, in a module whose name ends so."""
    frames = (each for each in outwards(sys._getframe(1)) if str(each.f_globals.get("__name__")).endswith(module))
    methods = (each for each in frames if function in (None, each.f_code.co_name) and "self" in each.f_code.co_varnames)
    return next((each.f_locals["self"] for each in methods), None)


@dataclass
class EpochSetter:
    """The `sampler` of a loader or batch sampler, since Lightning tells the epoch to nothing else."""

    owner: Any

    def set_epoch(self, epoch: int) -> None:
        self.owner.set_epoch(epoch)
        if (loop := caller(".loops.fit_loop", "on_advance_start")) is None or not loop.is_resuming:
            return
        if loop.restarted_on_epoch_end:  # With `max_steps`, Lightning would cut the next epoch to one batch.
            loop.epoch_progress.increment_completed()
            for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                each.on_iteration_done()
        elif not self.owner._cursor.resuming:  # It saves no batch sampler's state, and workers have drawn ahead.
            done = loop.epoch_loop.batch_progress.current.ready % len(self.owner) if loop.restarting else 0
            self.owner._cursor.jump(epoch, done, resuming=True)
            iter(loop._data_fetcher)


def move_lightnings_count(steps: int) -> None:
    """If Lightning is loading a state, make it count so many more batches of this epoch as done."""
    if steps and (loop := caller(".loops.fit_loop")) is not None:
        count = loop.epoch_loop.batch_progress.current
        vars(count).update({name: max(value + steps, 0) for name, value in vars(count).items()})


def is_under_a_trainer() -> bool:
    has_accelerator = "accelerate.state" in sys.modules and sys.modules["accelerate.state"].PartialState._shared_state
    return bool(has_accelerator) or caller(".trainer.trainer") is not None


def on_device(batch: Any, device: Any) -> Any:
    return mapped(lambda each: each.to(device, non_blocking=True) if hasattr(each, "to") else each, batch)


def as_data_loader(loader: Any) -> dict[str, Any]:
    """What trainers read of a `DataLoader`. Accelerate saves its state unless
    it serves validation, and skips batches by making a new one of `dataset`, `batch_sampler` and `collate_fn`."""
    return {
        "sampler": EpochSetter(loader),
        "batch_size": loader._plan.batch_size,
        "use_stateful_dataloader": loader._plan.options.shuffle or not loader._from_config,
        "dataset": _Dataset(loader),
        "batch_sampler": _Steps(len(loader._plan)),
        "collate_fn": lambda batch: batch,
        "prefetch_factor": None,
    }


@dataclass
class _Steps:
    """They have no end, since the rest of an epoch from other ranks may be longer than the user has worked out."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[int]]:
        return ([step] for step in itertools.count())


@dataclass
class _Dataset:
    """It gives one pass, from the first step that it is asked for, unless a loaded state knows better."""

    loader: Any
    batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader._bucket_loader.table)

    def __getitems__(self, steps: list[int]) -> Any:
        if self.batches is None:
            cursor = self.loader._cursor
            if not cursor.resuming:
                cursor.jump(cursor.next_epoch(), min(steps[0], len(self.loader)), resuming=True)
            if steps[0]:
                cursor.set_epoch(cursor.epoch)  # The user counts the batches of this epoch, even if it has none left.
            self.batches = iter(self.loader)
        return next(self.batches)


class Prepared:
    """What an accelerator takes for a loader that it has prepared. `counted` says that its length was known before."""

    end_of_dataloader, remainder = False, -1
    real: BoolArray

    def __init__(self, accelerator: Any, *, counted: bool) -> None:
        self._accelerator, self._counted = accelerator, counted
        accelerator.gather_for_metrics = functools.partial(_gather_real_rows, accelerator)

    def passing(self, loader: Any, batches: Iterable[Any], start: int) -> Iterator[Any]:
        accelerator = self._accelerator
        # A schedule is made of the steps of all processes, and so Accelerate steps it once for each.
        for scheduler in accelerator._schedulers if self._counted and accelerator.num_processes > 1 else ():
            if not scheduler.split_batches and accelerator.is_main_process:
                sys.stderr.write("keras_buckets: len(loader) is for one process, so a scheduler steps once per step.\n")
            scheduler.split_batches = True
        accelerator.gradient_state._add_dataloader(self)
        try:
            for index, batch in enumerate(batches, start):
                self.end_of_dataloader, self.real = index == len(loader) - 1, loader.rows(index) >= 0
                yield on_device(batch, accelerator.device) if accelerator.device_placement else batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)


def _gather_real_rows(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own method needs batches of one length, and knows of no filler but at the end of the last."""
    if not isinstance(active := accelerator.gradient_state.active_dataloader, Prepared):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    torch, gather, real = sys.modules["torch"], sys.modules["accelerate.utils"].gather_object, active.real
    if use_gather_object or not all(map(torch.is_tensor, leaves(input_data))):
        return gather(list(itertools.compress(input_data, real)) if len(input_data) == len(real) else input_data)
    own = [each.detach().cpu()[real if each.shape[:1] == real.shape else ...] for each in leaves(input_data)]
    parts = zip(*gather([torch.atleast_1d(own)]), strict=True)
    return mapped(lambda each: torch.cat(next(parts)).to(each.device), input_data)
