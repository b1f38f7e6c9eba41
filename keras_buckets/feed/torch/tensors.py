"""Batches as PyTorch tensors."""

from typing import Any

import numpy as np

from keras_buckets.arrays import is_text, mapped
from keras_buckets.errors import optional_module
from keras_buckets.feed.arrange import Arranged, Framework
from keras_buckets.feed.ranks import Engine, torch_engine
from keras_buckets.feed.trainers import on_device
from keras_buckets.fields.collection import SINGLE, Fields

torch = optional_module("torch", extra="torch")


def _widened(array: Any) -> Any:
    """PyTorch's losses take class numbers only as int64."""
    return array.astype(np.int64) if array.dtype == np.int32 else array


class Tensors(Framework):
    data_format, compiles_each_shape = "channels_first", False

    def engine(self) -> Engine:
        return torch_engine()

    def convert(self, batch: Arranged, fields: Fields) -> Any:
        of_classes = {name for name, field in fields.targets.items() if field.holds_class_numbers}
        if of_classes == {SINGLE}:
            batch = batch._replace(y=mapped(_widened, batch.y))
        elif isinstance(batch.y, dict):
            widened = {key: mapped(_widened, y) if key in of_classes else y for key, y in batch.y.items()}
            batch = batch._replace(y=widened)
        return mapped(self._tensor, batch.as_tuple())

    def _tensor(self, array: Any) -> Any:
        """The tensor shares the array's memory and keeps it alive, so the loader does not write there again."""
        if is_text(array):  # A tensor cannot hold text, so it stays an array of strings.
            return array
        # A batch_transform may return such a view, which PyTorch cannot share.
        if not (array.flags.c_contiguous and array.flags.writeable):
            array = array.copy()
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if torch.cuda.is_initialized() else tensor  # Starting CUDA would forbid a fork.

    def call(self, function: Any, *x: Any, **named: Any) -> Any:
        modules = list(function.modules()) if isinstance(function, torch.nn.Module) else []
        modes = [module.training for module in modules]
        if modules:
            function.eval()
            if (weight := next(function.parameters(), None)) is not None:
                x, named = on_device((x, named), weight.device)
        try:
            with torch.no_grad():
                return function(*x, **named)
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
