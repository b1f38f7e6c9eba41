"""Training with a `BucketLoader` in Hugging Face's `transformers`, which comes with the extra `transformers`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_buckets.arrays import Array, IntArray, leaves, mapped, object_column, to_numpy
from keras_buckets.errors import InputError, optional_module
from keras_buckets.feed.arrange import model_inputs
from keras_buckets.feed.iterable import BucketLoader
from keras_buckets.options import TRANSFORMERS
from keras_buckets.patching import patched

__all__ = ["Trainer"]

transformers = optional_module("transformers", extra="transformers")
_STATE = "BucketLoader"  # The key of the loader's state in a checkpoint's trainer_state.json.
_USUAL_BATCH_SIZE = 8


class Trainer(transformers.Trainer):  # type: ignore[name-defined]
    """The `Trainer` of transformers, whose data sets may each be a `BucketLoader` with `batch_format="transformers"`.

    The loader decides the batch size and the workers, and checkpoints hold its position. The model gets the keys that
    its `forward` names. Evaluation counts each row once, and `predict` gives the table's order.
    """

    _has_loader = False
    _evaluating: tuple[BucketLoader, list[Any]] | None = None  # The loader, and what each of its batches gave.

    def _checked(self, loader: BucketLoader, batch_size: int) -> BucketLoader:
        if loader._options.plan.batch_format != TRANSFORMERS:
            raise InputError('kb.hf.Trainer needs a loader with batch_format="transformers".')
        if batch_size not in (_USUAL_BATCH_SIZE, loader._plan.batch_size):
            raise InputError(f"The loader decides the batch size. Give it batch_size={batch_size}.")
        if loader._options.fields.label_mode == "raw" and hasattr(self.model, "config"):  # It would take classes.
            self.model.config.problem_type = self.model.config.problem_type or "regression"
        self._has_loader = True
        return loader

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, BucketLoader):
            return super().get_train_dataloader()
        self.train_dataset._begin_at_epoch(0)
        return self._checked(self.train_dataset, self.args.per_device_train_batch_size)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        is_ours = isinstance(data, BucketLoader)
        return self.get_test_dataloader(data) if is_ours else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, BucketLoader):
            return super().get_test_dataloader(test_dataset)
        test_dataset._follow_ranks()
        (loader := copy.copy(test_dataset))._begin_at_epoch(0)  # It may be in the middle of a training pass.
        return self._checked(loader, self.args.per_device_eval_batch_size)

    def get_resumed_dataloader(self, loader: Any, batches: int) -> Any:
        return loader if isinstance(loader, BucketLoader) else super().get_resumed_dataloader(loader, batches)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if isinstance(self.train_dataset, BucketLoader):
            self.state.stateful_callbacks[_STATE] = self.train_dataset.state_dict()
        super()._save_checkpoint(*arguments, **options)

    def _init_training_state(self, max_steps: int, updates: int, epochs: int, *arguments: Any) -> Any:
        """The saved state tells the place. On other ranks than before, a run of so many epochs has other steps left."""
        place, loader = super()._init_training_state(max_steps, updates, epochs, *arguments), self.train_dataset
        state = self.state.stateful_callbacks.pop(_STATE, None)
        if not isinstance(loader, BucketLoader) or not self.state.global_step or self.args.ignore_data_skip:
            return place
        if state is None:
            raise InputError("The checkpoint holds no position of a loader. To go on, pass ignore_data_skip=True.")
        loader.load_state_dict(state)
        more, batch = divmod(loader._cursor.next_batch, len(loader))
        done = (state["epoch"] + more) * updates + batch // self.args.gradient_accumulation_steps
        if self.args.max_steps < 0:
            self.state.max_steps = max_steps + self.state.global_step - done
        return state["epoch"] + more, batch

    def create_scheduler(self, num_training_steps: int, *arguments: Any, **options: Any) -> Any:
        steps = self.state.max_steps if self.is_in_train else num_training_steps
        return super().create_scheduler(steps, *arguments, **options)

    def _prepare_inputs(self, inputs: Any) -> Any:
        has_boxes = isinstance(inputs.get("labels"), list)
        named = self._has_loader and model_inputs(self.model, inputs, has_boxes)
        return super()._prepare_inputs(named or inputs)

    def _get_num_items_in_batch(self, *arguments: Any) -> Any:
        """In evaluation, each loss is the mean of its own batch."""
        return None if self._evaluating else super()._get_num_items_in_batch(*arguments)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """The ranks' batches differ in size, so their results are kept, and gathered at the end."""
        loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
        if self._evaluating is None:
            return loss, logits, labels
        if logits is not None and self.preprocess_logits_for_metrics is not None:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        images = inputs["pixel_values"] if "inputs" in self.args.include_for_metrics else None
        rows = self._evaluating[0].rows(len(results := self._evaluating[1]))
        values = loss if loss is None else loss.repeat(len(rows)), logits, labels, images
        results.append((rows, *mapped(to_numpy, values)))
        return None, None, None

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        own, is_ours = list[Any](), isinstance(dataloader, BucketLoader)
        with patched([(self, "_evaluating", (dataloader, own) if is_ours else None)]):
            output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        if not is_ours:
            return output
        everyone = own if (gather := dataloader._engine.gather) is None else [x for part in gather(own) for x in part]
        rows, losses, *columns = zip(*(each for each in everyone if (each[0] >= 0).any()), strict=True)
        order = np.argsort(places := np.concatenate(rows), kind="stable")[np.count_nonzero(places < 0) :]
        losses, metrics = _joined(losses, order), {}
        if self.args.eval_do_concat_batches:
            logits, labels, inputs = (_joined(column, order) for column in columns)
        else:
            logits, labels, inputs = (None if x[0] is None else list(map(_real_rows, x, rows)) for x in columns)
        if self.compute_metrics is not None and logits is not None and labels is not None:
            asked = losses if "loss" in self.args.include_for_metrics else None
            given = transformers.EvalPrediction(logits, labels, inputs, asked)
            metrics = self.compute_metrics(given, **{"compute_result": True} if self.args.batch_eval_metrics else {})
        metrics |= {} if losses is None else {"loss": losses.mean(dtype=float)}
        prefix = f"{metric_key_prefix}_"
        metrics = output.metrics | {prefix + key.removeprefix(prefix): value for key, value in metrics.items()}
        metrics = transformers.trainer_utils.denumpify_detensorize(metrics)
        return output._replace(predictions=logits, label_ids=labels, metrics=metrics, num_samples=len(order))


def _real_rows(values: Any, rows: IntArray) -> Any:
    return values if (rows >= 0).all() else mapped(lambda each: each[rows >= 0] if each.ndim else each, values)


def _joined(batches: Sequence[Any], order: IntArray) -> Any:
    """The rows of all batches in this order, padded with -100 as transformers does. Objects stay a list of dicts."""
    if isinstance(batches[0], list) and "class_labels" in batches[0][0]:
        return list(object_column([each for batch in batches for each in batch])[order])

    def join(parts: Sequence[Array]) -> Array:
        if not parts[0].ndim:
            return np.array(parts)
        most = np.max([part.shape for part in parts], axis=0)
        widths = ([(0, 0), *((0, gap) for gap in (most - part.shape)[1:])] for part in parts)
        return np.concatenate([np.pad(*pair, constant_values=-100) for pair in zip(parts, widths, strict=True)])[order]

    columns = zip(*map(leaves, batches), strict=True)
    return mapped(lambda _: join(next(columns)), batches[0])
