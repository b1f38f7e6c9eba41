"""Same-shape batches of row numbers, for PyTorch's own `DataLoader`. It needs nothing from PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.errors import InputError, counted, warn
from keras_buckets.feed.ranks import torch_engine
from keras_buckets.feed.state import Resumable, fingerprint
from keras_buckets.index.build import IndexLike
from keras_buckets.index.columns import stored_batches
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.rows import Rows
from keras_buckets.plan.advice import advise
from keras_buckets.plan.buckets import Plan, PlanOptions


class BucketBatchSampler(Resumable):
    """`DataLoader(dataset, batch_sampler=BucketBatchSampler(index))`, where item i is the index's row i.

    Call `set_epoch` before each epoch, as with PyTorch's `DistributedSampler`. Options are those of
    `BucketSequence`. With `max_shapes` or `shapes`, the `collate_fn` has to pad: see `shape`. With several
    ranks or `remainder="fill"`, batches may end in repeated rows: see `weights`.
    """

    def __init__(
        self,
        index: IndexLike,
        *,
        batch_size: int | None = None,
        directory: files.PathLike | None = None,
        shuffle: bool = True,
        seed: int = 0,
        max_shapes: int | None = None,
        shapes: Sequence[tuple[int, int]] | None = None,
        multiple_of: int = 1,
        pixels_per_batch: int | None = None,
        remainder: str = "keep",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._engine = engine = torch_engine().overridden(rank, world_size)
        options = PlanOptions(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            max_shapes=max_shapes,
            shapes=shapes,
            multiple_of=multiple_of,
            pixels_per_batch=pixels_per_batch,
            remainder=remainder,
            rank=engine.rank,
            world_size=engine.world_size,
        )
        table, _ = open_index(index, x_col="filename", directory=directory, options=ScanOptions())
        if table.empty:
            raise InputError("The table has no rows, so there is no batch to give.")
        sources = Rows(table, "filename", None)
        self._plan = Plan(sources.heights, sources.widths, options, stored=stored_batches(table))
        self._names = sources.identity()
        self._agreed = False
        advise(self._plan, compiling=False)
        if self._plan.filler and remainder != "fill":
            warn(
                f"{counted(self._plan.filler, 'row')} will repeat in each epoch to keep the ranks in step. "
                "Weigh the loss by sampler.weights(step)."
            )

    def __len__(self) -> int:
        return len(self._plan)

    def _fingerprint(self) -> str:
        return fingerprint(*self._plan.identity(), self._names)

    def __iter__(self) -> Iterator[list[int]]:
        if not self._agreed:
            self._engine.check_agreement(self._fingerprint(), self._epoch)
            self._agreed = True
        epoch, start, self._resuming = self._epoch, self._batch if self._resuming else 0, False
        for index in range(start, len(self)):
            self._batch = index + 1
            yield self._plan.batch(epoch, index).rows.tolist()

    def state_dict(self, *, batch: int | None = None) -> dict[str, Any]:
        """The epoch and the next batch, as JSON values.

        A `DataLoader` with workers draws batches ahead of the loop. Then pass as `batch` how many of this
        epoch's batches have been trained on.
        """
        return {**super().state_dict(), **({} if batch is None else {"batch": int(batch)})}

    def shape(self, row: int) -> tuple[int, int]:
        """The (height, width) that the batches of `row` are planned for."""
        height, width = self._plan.shapes[self._plan.shape_ids[row]].tolist()
        return height, width

    def weights(self, step: int) -> list[float]:
        """A weight for each row of this epoch's batch `step`: zero for the repeats that fill it."""
        rows, real, _, _ = self._plan.batch(self._epoch, step)
        weights: list[float] = self._plan.weights(len(rows), np.arange(len(rows)) < real).tolist()
        return weights
