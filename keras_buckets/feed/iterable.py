"""The loader without Keras."""

import copy
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError, batch_index, one_of
from keras_buckets.feed.arrange import Framework, arrange, check_batch_format, kept_rows, predict_in_format
from keras_buckets.feed.base import BaseLoader
from keras_buckets.feed.compiled import make_room, refuse_too_many_programs
from keras_buckets.feed.trainers import Prepared, as_data_loader, caller, move_lightnings_count
from keras_buckets.index.build import IndexLike
from keras_buckets.options import Options
from keras_buckets.plan.base import Plan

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
            With `"torch"`, they hold tensors with the channels first and int64 classes, in pinned memory once the
            process uses CUDA. The default is `"numpy"`, or `"torch"` with a `batch_format`.
        sharding: For JAX, a device, or a sharding whose first axis splits the rows. It also decides each process's
            rank.
        batch_format: With `"torchvision"`, a batch is the `(images, targets)` that its detectors take. With
            `"transformers"`, it is a dict of `pixel_values`, `labels`, any `pixel_mask` and the further inputs.
        options: Any option of `BucketSequence` except `batch_norm`, which needs `fit`.
    """

    _prepared: Prepared | None = None
    _counted = False

    def __init__(
        self,
        index: IndexLike,
        *,
        framework: str | None = None,
        sharding: Any = None,
        batch_format: str | None = None,
        **options: Any,
    ) -> None:
        if options.get("batch_norm", "auto") != "auto":
            raise InputError("batch_norm is an option of BucketSequence. A loader never changes your model's layers.")
        batch_format = batch_format or self._config_only.get("batch_format")
        self._choose(framework or ("torch" if batch_format else "numpy"), sharding)
        self._open(index, Options.from_keywords(**options, batch_format=batch_format))

    def _choose(self, framework: str, sharding: Any) -> None:
        self._chosen, self._framework = (framework, sharding), _framework(framework, sharding)
        self._prepared, self._counted = None, False

    def _options_for(self, table: pd.DataFrame) -> Options:
        if self._options.plan.batch_format is not None and self._chosen[0] != "torch":
            raise InputError('batch_format makes batches for PyTorch, so it needs framework="torch".')
        check_batch_format(self._options)
        return super()._options_for(table)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            found = as_data_loader(self) if name[0] != "_" and name not in self._left_behind else {}
            return found[name] if name in found else super().__getattr__(name)

        @property
        def __class__(self) -> type:
            """Accelerate prepares only a `DataLoader`, and leaves one as it is if that says that it is prepared."""
            if sys._getframe(1).f_globals.get("__name__") != "accelerate.accelerator":
                return type(self)
            if self._prepared is None:
                counted = self._counted and self._engine.ranks.world_size > 1
                self._prepared = Prepared(caller("accelerate.accelerator"), counted=counted)
            self._is_accelerate_prepared = True
            return sys.modules["torch"].utils.data.DataLoader

    def _follow_ranks(self) -> None:
        """A trainer starts its processes' group after the loader is built. When a group ends, the ranks stay."""
        if getattr(_thread, "reading", None) or not (found := self._framework.engine()).name:
            return
        if (engine := self._own_engine(found)).ranks != self._engine.ranks:
            state = super().state_dict() if self._cursor.resuming else None
            self._cursor.epoch = self._cursor.next_epoch()
            self._plan_for(engine)
            if state is not None:
                super().load_state_dict(state)
        self._engine = engine

    def __len__(self) -> int:
        self._follow_ranks()
        self._counted = True
        return len(self._plan)

    def __getitem__(self, index: int) -> Any:
        """Batch `index` of the current epoch. It does not move the loader."""
        if not getattr(_thread, "reading", None) and caller("torch.utils.data._utils.fetch") is not None:
            raise InputError("A BucketLoader takes the place of a DataLoader. For transformers, use kb.hf.Trainer.")
        self._follow_ranks()
        index, loader, epoch = batch_index(index, len(self._plan)), self._bucket_loader, self._epoch()
        upcoming, plan = range(index + 1, len(self._plan)), self._cursor.plan_in(epoch)
        batch = loader.batch(epoch, index, upcoming=upcoming, plan=plan)
        make_room()
        return self._framework.convert(arrange(batch, loader.options), loader.fields)

    def _epoch(self) -> int:
        reader, epoch = getattr(_thread, "reading", None) or (None, 0)
        return epoch if reader is self else self._cursor.epoch

    def _read(self, plan: Plan, epoch: int, index: int) -> Any:
        """A batch of a pass. It goes through `__getitem__`, in which a subclass may change it."""
        if plan is not self._plan:
            raise InputError("The process group began during this pass. Start it before the loop.")
        before, _thread.reading = getattr(_thread, "reading", None), (self, epoch)
        try:
            return self[index]
        finally:
            _thread.reading = before

    def __iter__(self) -> Iterator[Any]:
        """The next epoch's batches, or the rest of a saved one. Nothing happens before the first is asked for."""
        self._follow_ranks()
        if self._framework.compiles_each_shape and self._plan.options.shuffle:
            refuse_too_many_programs(self._plan.compiled_shapes())
        if not self._agreed and self._engine.gather is not None:
            self._engine.check_agreement(self._fingerprint(), self._cursor.epoch)
        self._agreed, plan, this = True, self._plan, self._cursor.begin_pass()
        batches = self._framework.ahead(self._read(plan, this.epoch, index) for index in range(this.start, len(plan)))
        batches = self._prepared.passing(self, batches, this.start) if self._prepared else batches
        yield from this.to_the_next_epoch(batches)

    def rows(self, index: int) -> IntArray:
        """Return the positions in the table of the rows in batch `index` of this epoch.

        A row that only fills up the batch, or that was skipped, has the position -1.
        """
        index, epoch = batch_index(index, len(self)), self._epoch()
        rows = self._bucket_loader.rows(epoch, index, self._cursor.plan_in(epoch))
        return np.asarray(rows[kept_rows(self._options, rows >= 0)])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        move_lightnings_count(self._cursor.next_batch - state["batch"])
        if self._prepared is not None and self._cursor.next_batch == len(self):  # Its users go on with the next epoch.
            self._cursor.finish(len(self))

    def _predictor(self, model: Any) -> tuple[Self, Callable[[Any], Any]]:
        framework = self._framework.alone()
        view = self._predicting(framework.engine(), model)
        view._framework = framework
        if self._options.plan.batch_format is not None:
            options = self._options.override(class_names=self.class_names)
            return view, partial(predict_in_format, framework.call, model, options)
        return view, getattr(model, "predict_on_batch", None) or partial(framework.call, model)

    def like(self, index: IndexLike, **overrides: Any) -> Self:
        """Return a loader for `index`, as `BucketSequence.like` does.

        It also keeps `framework` and `sharding`, unless `overrides` gives them again.
        """
        name, sharding = self._chosen
        other = copy.copy(self)
        framework = overrides.pop("framework", name)
        other._choose(framework, overrides.pop("sharding", sharding if framework == name else None))
        return BaseLoader.like(other, index, **overrides)
