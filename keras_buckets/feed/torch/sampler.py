"""Same-shape batches of row numbers, for PyTorch's own `DataLoader`. It needs nothing from PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.errors import counted, warn
from keras_buckets.feed.ranks import torch_engine
from keras_buckets.index.build import IndexLike
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.draws import Draw
from keras_buckets.load.items.images import ImageDataset
from keras_buckets.options import PlanOptions, ProcessOptions
from keras_buckets.rows import Rows
from keras_buckets.state import Cursor, fingerprint


class BucketBatchSampler:
    """A `batch_sampler` for PyTorch's `DataLoader` that gives batches of one shape.

    Item i of your dataset must be row i of the index. Each finished pass over the sampler is followed by the
    next epoch, unless `set_epoch` names another.

    Args:
        index: An index, or an `ImageDataset`, whose readable rows and sizes are then used.
        batch_size: The most rows in a batch, for each process. `None` keeps the index's `batch_idx`, or means 32.
        directory: The folder in which relative file names are looked up.
        shuffle: Whether each epoch mixes the rows of each shape, and the order of the batches.
        seed: Together with the epoch, it decides the order.
        max_shapes: The images are grouped into at most this many shapes. Your `collate_fn` must then pad each image to
            `shape(row)`. `"auto"` chooses their number, as in `BucketSequence`.
        shapes: The shapes to use, each as (height, width), if you want to choose them yourself.
        multiple_of: Both sides of every shape are multiples of this number.
        pixels_per_batch: The most pixels in a batch. Large shapes then get fewer images.
        remainder: What happens to the short last batch of each shape: `"keep"`, `"drop"` or `"fill"`. With `"fill"` or
            several processes, a batch may end in repeated rows, which `weights(step)` marks.
        rank: The number of this process, if several train together. By default the running framework is asked.
        world_size: The number of processes that train together. By default the running framework is asked.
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
        self._engine = torch_engine().overridden(ProcessOptions(rank=rank, world_size=world_size))
        if isinstance(index, ImageDataset):
            rows = index._rows
        else:
            rows = Rows(open_index(index, x_col="filename", directory=directory, options=ScanOptions())[0])
        self._plan = rows.make_plan(options, self._engine.ranks)
        self._fingerprint = fingerprint(*self._plan.identity(), rows.identity())
        self._cursor, self._passes, self._agreed = Cursor(), 0, False
        self._plan.advise(compiling=False)
        if (filler := self._plan.rows_and_filler(0)[1]) and remainder != "fill":
            way_out = "Weigh the loss by sampler.weights(step)."
            warn(f"{counted(filler, 'row')} will repeat in each epoch to keep the ranks in step. {way_out}")

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[list[int]]:
        """The rows of each batch. They also tell an `ImageDataset` the seed and the epoch."""
        if not self._agreed:
            self._engine.check_agreement(self._fingerprint, self._cursor.epoch)
            self._agreed = True
        # Workers draw batches ahead of the loop, which still asks for `weights`. So the epoch moves only here.
        before, this = self._cursor.epoch, self._cursor.begin_pass(finished_at=len(self))
        repeat = self._passes if this.epoch == before else 0
        self._passes = repeat + 1
        about = self._plan.options.seed, this.epoch, repeat, len(self._plan.size_ids)
        steps = (self._plan.step(this.epoch, index) for index in range(this.start, len(self)))
        batches: Iterator[list[int]] = ([Draw(row, *about) for row in step.rows.tolist()] for step in steps)
        yield from this.counted(batches)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass. If `load_state_dict` set a position in that epoch, it is kept."""
        self._cursor.set_epoch(epoch)
        self._passes = 0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        self._cursor.load(state, self._fingerprint, len(self))
        self._passes = 0

    def state_dict(self, *, batch: int | None = None) -> dict[str, Any]:
        """Return the epoch and the next batch, as JSON values.

        Args:
            batch: The number of this epoch's batches that you have trained on. Give it if your `DataLoader` has
                workers, because they draw batches ahead of your loop.
        """
        return {**self._cursor.state(self._fingerprint), **({} if batch is None else {"batch": int(batch)})}

    def shape(self, row: int) -> tuple[int, int]:
        """Return the (height, width) to which the image in `row` must be padded."""
        height, width = self._plan.shapes[self._plan.shape_ids[row]].tolist()
        return height, width

    def weights(self, step: int) -> list[float]:
        """Return a weight for each row of this epoch's batch `step`. Rows that only fill it up have zero."""
        _, rows, real, *_ = self._plan.step(self._cursor.epoch, step)
        return list(self._plan.weights(len(rows), np.arange(len(rows)) < real).tolist())
