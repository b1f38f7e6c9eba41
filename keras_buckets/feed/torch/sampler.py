"""Same-shape batches of row numbers, for PyTorch's own `DataLoader`. It needs nothing from PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets import files
from keras_buckets.errors import InputError, counted, warn
from keras_buckets.feed.ranks import Engine, torch_engine
from keras_buckets.feed.trainers import EpochSetter, caller
from keras_buckets.index.build import IndexLike
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.arrays import ImageDataset
from keras_buckets.load.items.job import Draw
from keras_buckets.options import PlanOptions, ProcessOptions
from keras_buckets.plan.base import Plan
from keras_buckets.rows import Rows
from keras_buckets.state import Cursor, Resumable, fingerprint


class BucketBatchSampler(Resumable):
    """A `batch_sampler` for PyTorch's `DataLoader` that gives batches of one shape.

    Item i of your dataset must be row i of the index. Each finished pass over the sampler is followed by the
    next epoch, unless `set_epoch` names another. Further options are as in `BucketSequence`.

    Args:
        index: An index, or an `ImageDataset`, whose readable rows and sizes are then used.
        max_shapes: The images are grouped into at most this many shapes. Your `collate_fn` must then pad each image to
            `shape(row)`. `"auto"` chooses their number, as in `BucketSequence`.
        remainder: What happens to the short last batch of each shape: `"keep"`, `"drop"` or `"fill"`. With `"fill"` or
            several processes, a batch may end in repeated rows, which `weights(step)` marks.
    """

    def __init__(
        self,
        index: IndexLike | ImageDataset,
        *,
        batch_size: int | None = None,
        directory: files.PathLike | None = None,
        shuffle: bool = True,
        seed: int = 0,
        max_shapes: int | str | None = None,
        shapes: Sequence[tuple[int, int]] | None = None,
        multiple_of: int = 1,
        pixels_per_batch: int | None = None,
        remainder: str = "keep",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = PlanOptions(**{name: value for name, value in locals().items() if name in vars(PlanOptions())})
        self._given = ProcessOptions(rank=rank, world_size=world_size)
        if isinstance(index, ImageDataset):
            rows = index._rows
        else:
            rows = Rows(open_index(index, x_col="filename", directory=directory, options=ScanOptions())[0])
        self._rows, self._options, self._cursor, self._is_ahead = rows, options, Cursor(), False
        self._plan_for(torch_engine().overridden(self._given))
        self._plan.advise(compiling=False)

    def _plan_for(self, engine: Engine) -> None:
        self._engine, self._plan = engine, self._rows.make_plan(self._options, engine.ranks)
        self._cursor, self._passes, self._agreed = Cursor(self._cursor.epoch), 0, False
        if (filler := self._plan.rows_and_filler(0)[1]) and self._options.remainder != "fill":
            way_out = "Weigh the loss by sampler.weights(step)."
            warn(f"{counted(filler, 'row')} will repeat in each epoch to keep the ranks in step. {way_out}")

    def _fingerprint(self, plan: Plan | None = None) -> str:
        return fingerprint(*(plan or self._plan).identity(), self._rows.identity())

    def __len__(self) -> int:
        if (found := torch_engine()).name and (engine := found.overridden(self._given)).ranks != self._engine.ranks:
            state = super().state_dict() if self._cursor.resuming else None
            self._plan_for(engine)
            if state is not None:
                super().load_state_dict(state)
        return len(self._plan)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Trainers ask for `batch_size` when they divide the batches."""
            dividing = caller("accelerate.data_loader", "__init__") or caller(".connectors.data_connector")
            if name == "batch_size" and dividing is not None and torch_engine().ranks.world_size > 1:
                raise InputError("The trainer would divide these batches again. Give it a kb.BucketLoader instead.")
            return EpochSetter(self) if name == "sampler" else object.__getattribute__(self, name)

    def __iter__(self) -> Iterator[list[int]]:
        """The rows of each batch. They also tell an `ImageDataset` the seed and the epoch."""
        count, has_workers = len(self), caller("torch.utils.data.dataloader", "_try_put_index") is not None
        self._is_ahead = has_workers or caller("accelerate.data_loader") is not None
        if not self._agreed:
            self._engine.check_agreement(self._fingerprint(), self._cursor.epoch)
            self._agreed = True
        # Workers draw batches ahead of the loop, which still asks for `weights`. So the epoch moves only here.
        before, this = self._cursor.epoch, self._cursor.begin_pass(finished_at=count)
        repeat = self._passes if this.epoch == before else 0
        self._passes = repeat + 1
        about = self._plan.options.seed, this.epoch, repeat, len(self._plan.size_ids)
        plan = self._cursor.plan or self._plan
        steps = (plan.step(this.epoch, index) for index in range(this.start, count))
        batches: Iterator[list[int]] = ([Draw(row, *about) for row in step.rows.tolist()] for step in steps)
        yield from this.counted(batches)

    def set_epoch(self, epoch: int) -> None:
        if caller("accelerate.data_loader", "__iter__") is not None:  # Its own count knows of no saved state.
            return
        super().set_epoch(epoch)
        self._passes = 0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._passes = 0

    def state_dict(self, *, batch: int | None = None) -> dict[str, Any]:
        """Return the epoch and the next batch, as JSON values.

        Args:
            batch: The number of this epoch's batches that you have trained on. It is needed if your `DataLoader` has
                workers or is prepared by Accelerate, because those draw batches ahead of your loop.
        """
        if batch is None and self._is_ahead and self._cursor.next_batch and not self._cursor.resuming:
            raise InputError("The DataLoader or its workers draw ahead. Say with batch= how many you have used.")
        return {**super().state_dict(), **({} if batch is None else {"batch": int(batch)})}

    def shape(self, row: int) -> tuple[int, int]:
        """Return the (height, width) to which the image in `row` must be padded."""
        height, width = self._plan.shapes[self._plan.shape_ids[row]].tolist()
        return height, width

    def weights(self, step: int) -> list[float]:
        """Return a weight for each row of this epoch's batch `step`. Rows that only fill it up have zero."""
        _, rows, real, *_ = (self._cursor.plan or self._plan).step(self._cursor.epoch, step)
        return list(self._plan.weights(len(rows), np.arange(len(rows)) < real).tolist())
