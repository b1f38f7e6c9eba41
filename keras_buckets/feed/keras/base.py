"""What the package's Keras sequences share, and the plainest of them, which gives the rows of arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_buckets.arrays import is_text, mapped
from keras_buckets.errors import InputError, batch_index
from keras_buckets.feed import keras_internals
from keras_buckets.feed.compiled import make_room, refuse_too_many_programs
from keras_buckets.feed.keras.clock import Consumer, EpochClock, pass_beginning_at
from keras_buckets.feed.keras.supervision import Supervision, TrueReports, refuse_what_keras_gets_wrong, unknown_keras
from keras_buckets.feed.ranks import Engine, keras_engine
from keras_buckets.load.items.arrays import Arrays, named_arrays
from keras_buckets.load.transforms import is_random
from keras_buckets.options import PlanOptions
from keras_buckets.plan.base import Plan
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.state import Resumable, fingerprint


class EpochSequence(Resumable, keras.utils.Sequence):
    """The base of the Keras sequences. It tells Keras of one worker, because Keras's own pool repeats batches."""

    _engine: Engine
    _clock: EpochClock
    _agreed = _has_cure_callback = False

    def _batch_at(self, consumer: Consumer, epoch: int, index: int, upcoming: Sequence[int]) -> Any:
        raise NotImplementedError

    def _in_table_order(self, model: Any) -> Any:
        """What gives `model.predict` each row once and in order, in as many batches as an epoch has; or an error."""
        raise NotImplementedError

    def _reports(self) -> TrueReports | None:
        """What keeps Keras's losses and metrics true, if some rows or pixels must not count."""
        raise NotImplementedError

    def _misleads_batch_norm(self) -> bool:
        return False

    def _refuse_faults(self) -> None:
        """Refuse now what would fail at the first batch."""

    def _begin_at_epoch(self, epoch: int) -> None:
        self._clock, self._agreed, self._has_cure_callback = EpochClock(len(self._plan), epoch), False, False
        self._cursor = self._clock.cursor

    def _plan_for(self, engine: Engine) -> None:
        """Plan again, for an engine that was not running at construction."""
        raise NotImplementedError

    def _own_engine(self, found: Engine) -> Engine:
        """The engine that was found, unless the user has given a rank."""
        return found

    def _set_workers(self, **changes: Any) -> None:
        """Change the options of the workers. A sequence without workers ignores this."""

    def _for_keras(self, batch: Any) -> Any:
        """Convert a batch for Keras's loops. Under MirroredStrategy they average it, so it cannot hold booleans."""
        if self._engine.name != "mirrored":
            return batch
        return mapped(lambda x: x.astype(np.float32) if getattr(x, "dtype", None) == np.bool_ else x, batch)

    def __getitem__(self, index: int) -> Any:
        index = batch_index(index, len(self._plan))
        consumer, epoch, upcoming = self._clock.request(index)
        batch = self._batch_at(consumer, epoch, index, upcoming)
        make_room()
        self._clock.handed_out(consumer, epoch, index)
        return self._for_keras(batch) if consumer.is_keras else batch

    def __iter__(self) -> Iterator[Any]:
        """This epoch's batches, or after `load_state_dict` the rest of them. A finished loop ends the epoch."""
        self._agree()
        return self._loop_as(*self._clock.loop())

    def _loop_as(self, consumer: Consumer, start: int) -> Iterator[Any]:
        for index in range(start, len(self)):
            batch = self._read_as(consumer, index)
            if index == len(self) - 1:
                self._clock.loop_ends(consumer)
            yield batch
        self._clock.after_a_loop(consumer)

    def _read_as(self, consumer: Consumer, index: int) -> Any:
        with self._clock.reading_as(consumer):
            return self[index]

    def _peek(self, indices: Iterable[int]) -> list[Any]:
        """Batches of this epoch, without counting them as handed out."""
        consumer = Consumer(len(self._plan), guest=True)
        return [self._read_as(consumer, index) for index in indices]

    def _agree(self) -> None:
        if self._engine.gather is not None and not self._agreed:
            self._engine.check_agreement(self._fingerprint(), self._cursor.epoch)
            self._agreed = True

    def _keras_starts(self, call: keras_internals.KerasCall) -> None:
        if not self._clock.fit_is_running():
            engine = self._own_engine(keras_engine(getattr(call.model, "distribute_strategy", None)))
            refuse_what_keras_gets_wrong(engine, call)
            if engine.ranks != self._engine.ranks:
                self._plan_for(engine)
            self._engine = engine
            self._agree()
        if call.kind == "fit":
            self._check_fit(call.validation if isinstance(call.validation, EpochSequence) else None)
        consumer = self._clock.keras_starts(call)
        if call.kind == "predict":
            consumer.ordered = self._in_table_order(call.model)
        elif call.kind is not None:
            self._refuse_faults()
            misleading = self._misleads_batch_norm()
            consumer.supervision = Supervision(call, self._engine, self._reports(), misleading=misleading)

    def _check_fit(self, validation: "EpochSequence | None") -> None:
        """Keras first looks at the validation data after a whole epoch, which is too late for an error."""
        if validation is not None:
            validation._refuse_faults()
        if keras.backend.backend() == "jax":
            refuse_too_many_programs(*(each._plan.compiled_shapes() for each in (self, validation) if each is not None))

    @property
    def workers(self) -> int:
        """This always reads 1, so that Keras starts no pool. Setting it changes the package's own pool."""
        if (call := keras_internals.starting_call()) is not None:
            self._keras_starts(call)
        return 1

    @workers.setter
    def workers(self, value: int | None) -> None:
        self._set_workers(workers=value)

    @property
    def use_multiprocessing(self) -> bool:
        """This always reads False, so that Keras starts no pool. Setting it changes the package's own pool."""
        return False

    @use_multiprocessing.setter
    def use_multiprocessing(self, value: bool | None) -> None:
        self._set_workers(use_multiprocessing=value)

    def on_epoch_begin(self) -> None:
        """Keras calls this before each pass. Your own loop need not call it."""
        consumer = self._clock.pass_begins()
        if consumer.supervision is not None:
            consumer.supervision.begin()
        elif self._misleads_batch_norm() and not (self._has_cure_callback or self._clock.fit_is_running()):
            model = keras_internals.calling_model()
            if model is not None and keras_internals.batch_norm_layers(model) and consumer.ordered is None:
                raise unknown_keras()

    def on_epoch_end(self) -> None:
        """Go on to the next epoch, if every batch of this one has been read. After a `for` loop it does nothing."""
        self._clock.pass_ends()

    def set_epoch(self, epoch: int) -> None:
        self._clock.set_epoch(epoch)

    def epoch_callback(self) -> Any:
        """Return a callback that gives the sequence the epochs of a `fit` that reads it through `to_tf_dataset`.

        A `fit` on the sequence itself needs none. With it, a second such `fit` starts again from epoch 0.
        """
        return _EpochCallback(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._clock.loaded()

    def to_tf_dataset(self) -> Any:
        """Return the batches as a `tf.data.Dataset`. Each full pass over it is the next epoch.

        In its signature, an axis is `None` only if it differs between batches.
        """
        import tensorflow as tf

        def spec(*arrays: Any) -> Any:
            if arrays[0] is None:  # A batch may have weights and no targets.
                return tf.NoneTensorSpec()
            sides = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*map(np.shape, arrays), strict=True)]
            rows = sides[0] if len(np.unique(self._plan.batch_length)) == 1 else None
            return tf.TensorSpec([rows, *sides[1:]], tf.as_dtype(np.asarray(arrays[0]).dtype))

        self._agree()
        samples = self._peek(range(min(len(self), 2)))  # Batches 0 and 1 differ on every image axis that varies.
        signature, options = tf.nest.map_structure(spec, *samples), tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = tf.data.Dataset.from_generator(self.__iter__, output_signature=signature).with_options(options)
        half_read = self._cursor.resuming and self._cursor.next_batch
        return dataset if half_read else dataset.apply(tf.data.experimental.assert_cardinality(len(self)))


class _EpochCallback(keras.callbacks.Callback):
    def __init__(self, sequence: EpochSequence) -> None:
        super().__init__()
        self._sequence, self._first = sequence, 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._first = -1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        batches, together = len(self._sequence), getattr(self.model, "steps_per_execution", None) or 1
        progress = keras_internals.Progress(epoch, self.params.get("steps") or batches, together)
        self._first = epoch if self._first < 0 else self._first
        if (number := pass_beginning_at(progress, self._first, batches)) is not None:
            self._sequence.set_epoch(number)


def with_text_as_tensors(batch: Any) -> Any:
    """The batch as Keras takes it. Text that it cannot take is an error that names the array."""
    on_tensorflow, found = keras.backend.backend() == "tensorflow", False
    for part, data in zip(("x", "y"), batch if isinstance(batch, tuple) else (batch,), strict=False):
        for name, array in named_arrays(data, part):
            usable, found = on_tensorflow and part == "x", found or is_text(array)
            if is_text(array) and not (usable and all(isinstance(cell, str | bytes) for cell in array.flat)):
                way_out = "Keras takes text only as an input, and only on TensorFlow. Convert it with pd.factorize."
                raise InputError(f"{name} holds text or other objects, such as {array.flat[0]!r}. {way_out}")
    if not found:
        return batch
    import tensorflow as tf

    return mapped(lambda array: tf.constant(array.tolist()) if is_text(array) else array, batch)


class ArraySequence(EpochSequence):
    """Batches of rows from arrays in memory, for Keras.

    It has no workers, because taking the rows is quicker than handing them over. If several devices train together, the
    batches are divided among them and carry weights, as those of `BucketSequence` do.

    Args:
        x: The inputs, as an array, a memory-mapped array, a DataFrame, or a tuple or dict of those.
        y: The targets in the same form, if there are any.
        batch_size: The most rows in a batch, for each process.
        shuffle: Whether each epoch mixes the rows. `model.predict` always gets them in order.
        seed: Together with the epoch, it decides the order and the transform's `rng`.
        transform: A function that takes a whole batch's `x` and returns the new `x`. It may have a parameter `rng`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 0,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self._arrays = Arrays(x, y, transform)
        if not len(self._arrays):
            raise InputError("x has no rows, so there is no batch to give.")
        self._has_text = any(is_text(array) for array in self._arrays.named().values())
        self._options = PlanOptions(batch_size=batch_size, shuffle=shuffle, seed=seed)
        self._set_plan(keras_engine(), 0)

    def _set_plan(self, engine: Engine, epoch: int) -> None:
        self._plan, self._engine = BucketPlan.of_rows(len(self._arrays), self._options, engine.ranks), engine
        self._begin_at_epoch(epoch)

    def _plan_for(self, engine: Engine) -> None:
        self._set_plan(engine, self._cursor.epoch)

    def _fingerprint(self, plan: Plan | None = None) -> str:
        return fingerprint(*(plan or self._plan).identity(), self._arrays.identity())

    def _in_table_order(self, model: Any) -> Plan:
        plan, transform = self._plan.every_row_once(self._engine.ranks, full=False, crop=False), self._arrays.transform
        if plan.weight > 1 or plan.ranks.world_size > 1:
            problem = "These rows are divided among devices, so model.predict would not give each once and in order."
            raise InputError(f"{problem} Give model.predict the arrays themselves.")
        if transform is not None and is_random(transform, self._arrays.trials):
            raise InputError("The transform is random, so the predictions would be too. Leave it out.")
        return plan

    def _reports(self) -> TrueReports | None:
        return TrueReports(self._plan.weight, per_pixel=False) if self._plan.weight > 1 else None

    def _batch_at(self, consumer: Consumer, epoch: int, index: int, upcoming: Sequence[int]) -> Any:
        step = (consumer.ordered or self._cursor.plan_in(epoch) or self._plan).step(epoch, index)
        batch = self._arrays.batch(step.rows, self._options.seed, (epoch, index, self._engine.ranks.rank))
        if self._arrays.y is None:
            return (batch,)
        if not self._plan.may_fill:
            return batch
        x, y = batch
        weights = self._plan.weights(len(step.rows), np.arange(len(step.rows)) < step.real)
        if isinstance(y, dict):
            return x, y, dict.fromkeys(y, weights)
        return x, y, (weights,) * len(y) if isinstance(y, tuple) else weights

    def _for_keras(self, batch: Any) -> Any:
        batch = super()._for_keras(batch)
        return with_text_as_tensors(batch) if self._has_text else batch
