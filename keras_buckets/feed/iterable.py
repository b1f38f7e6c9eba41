"""The loader without Keras."""

import copy
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError, batch_index, one_of
from keras_buckets.feed.arrange import Framework, arrange
from keras_buckets.feed.base import BaseLoader
from keras_buckets.feed.compiled import make_room, refuse_too_many_programs
from keras_buckets.index.build import IndexLike
from keras_buckets.load.old_states import migrated
from keras_buckets.options import Options
from keras_buckets.state import Cursor

_thread = threading.local()  # While a pass reads a batch, `reading` holds the loader and the epoch of that pass.


def _framework(name: str, sharding: Any) -> Framework:
    one_of("framework", name, ("numpy", "jax", "torch"))
    if name == "jax":
        from keras_buckets.feed.jax.device import DeviceArrays

        return DeviceArrays(sharding)
    if sharding is not None:
        raise InputError(f'sharding places JAX arrays, so it needs framework="jax", not {name!r}.')
    if name == "torch":
        from keras_buckets.feed.torch.tensors import Tensors

        return Tensors()
    return Framework()


class BucketLoader(BaseLoader):
    """Batches in which all images have one shape, for your own loop. It imports neither Keras nor TensorFlow.

    Each pass over the loader is the next epoch. Its batches hold the same values as those of a `BucketSequence` with
    the same options.

    Args:
        index: An index file or DataFrame, or anything else that `build_index` takes.
        framework: With `"numpy"`, batches hold NumPy arrays. With `"jax"`, they are put on the device a step ahead.
            With `"torch"`, they hold tensors with the channels first and int64 classes, in pinned memory if there is
            CUDA.
        sharding: For JAX, a device, or a sharding whose first axis splits the rows. It also decides each process's
            rank.
        options: Any option of `BucketSequence` except `batch_norm`, which needs `fit`.
    """

    def __init__(self, index: IndexLike, *, framework: str = "numpy", sharding: Any = None, **options: Any) -> None:
        if options.get("batch_norm", "auto") != "auto":
            raise InputError("batch_norm is an option of BucketSequence. A loader never changes your model's layers.")
        self._choose(framework, sharding)
        self._open(index, Options.from_keywords(**options))

    def _choose(self, framework: str, sharding: Any) -> None:
        self._chosen, self._framework = (framework, sharding), _framework(framework, sharding)

    def _begin_at_epoch(self, epoch: int) -> None:
        self._cursor, self._agreed = Cursor(epoch), False

    def _current_epoch(self) -> int:
        return self._cursor.epoch

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Any:
        """Batch `index` of the current epoch. It does not move the loader."""
        index, loader = batch_index(index, len(self._plan)), self._bucket_loader
        batch = loader.batch(self._epoch(), index, upcoming=range(index + 1, len(self._plan)))
        make_room()
        return self._framework.convert(arrange(batch, loader.options), loader.fields)

    def _epoch(self) -> int:
        reader, epoch = getattr(_thread, "reading", None) or (None, 0)
        return epoch if reader is self else self._cursor.epoch

    def _read(self, epoch: int, index: int) -> Any:
        """A batch of a pass. It goes through `__getitem__`, in which a subclass may change it."""
        before, _thread.reading = getattr(_thread, "reading", None), (self, epoch)
        try:
            return self[index]
        finally:
            _thread.reading = before

    def __iter__(self) -> Iterator[Any]:
        """The next epoch's batches, or after `load_state_dict` the rest of the saved epoch."""
        if self._framework.compiles_each_shape and self._plan.options.shuffle:
            refuse_too_many_programs(self._plan.compiled_shapes())
        if not self._agreed and self._engine.gather is not None:
            self._engine.check_agreement(self._bucket_loader.fingerprint, self._cursor.epoch)
        self._agreed = True
        this = self._cursor.begin_pass()
        batches = (self._read(this.epoch, index) for index in range(this.start, len(self)))
        return this.to_the_next_epoch(self._framework.ahead(batches))

    def rows(self, index: int) -> IntArray:
        """Return the positions in the table of the rows in batch `index` of this epoch.

        A row that only fills up the batch, or that was skipped, has the position -1.
        """
        return self._bucket_loader.rows(self._epoch(), batch_index(index, len(self)))

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass. If `load_state_dict` set a position in that epoch, it is kept."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, the next batch, and a fingerprint of the table and options, as JSON values."""
        return self._cursor.state(self._bucket_loader.fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, without reading the batches before it."""
        self._cursor.load(state, self._bucket_loader.fingerprint, len(self), partial(migrated, self._bucket_loader))

    def predict(self, model: Any, *, original_size: bool = False) -> Any:
        """Return one prediction for each row of the table, in its order, as NumPy arrays.

        Args:
            model: Any function that takes a batch's `x`. A PyTorch module runs in evaluation mode, on its own device
                and without gradients.
            original_size: Whether masks, images, boxes and keypoints come back in the pixels of the image files.
        """
        framework = self._framework.alone()
        view = self._predicting(framework.engine(), model)
        view._framework = framework
        run = getattr(model, "predict_on_batch", None) or partial(framework.call, model)
        return view._outputs(run, model, original_size)

    def like(self, index: IndexLike, **overrides: Any) -> Self:
        """Return a loader for `index`, as `BucketSequence.like` does.

        It also keeps `framework` and `sharding`, unless `overrides` gives them again.
        """
        name, sharding = self._chosen
        other = copy.copy(self)
        framework = overrides.pop("framework", name)
        other._choose(framework, overrides.pop("sharding", sharding if framework == name else None))
        return BaseLoader.like(other, index, **overrides)
