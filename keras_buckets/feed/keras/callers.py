"""Finding out from the call stack who is reading a sequence and why, since Keras does not say."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_ADAPTER_MODULE = "keras.src.trainers.data_adapters.py_dataset_adapter"


def _in_keras(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("keras.")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_adapter() -> Any:
    """Return the adapter of the calling `fit`, validation, `evaluate` or `predict`, if one is the caller.

    An adapter is the object through which Keras reads the data for one such call.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == _ADAPTER_MODULE and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def starting_adapter() -> Any:
    """Return the adapter whose constructor is the caller, or `None`. Each Keras call begins by making one."""
    for frame in _outwards(sys._getframe(1)):
        if frame.f_globals.get("__name__") == _ADAPTER_MODULE:
            return frame.f_locals["self"] if frame.f_code.co_name == "__init__" else None
    return None


def is_training(adapter: Any) -> bool:
    """Whether a `fit` that is running now, in any thread, takes its training batches from `adapter`."""
    for innermost in sys._current_frames().values():
        for frame in _outwards(innermost):
            if frame.f_code.co_name == "fit" and _in_keras(frame):
                iterator = frame.f_locals.get("epoch_iterator")
                if adapter is not None and getattr(iterator, "data_adapter", None) is adapter:
                    return True
    return False


def callers_argument(name: str) -> Any:
    """Return an argument of the Keras code that is starting to read.

    This is how the model's `distribute_strategy` is found, since `fit` does not enter its scope.
    """
    for frame in _outwards(sys._getframe(1)):
        if name in frame.f_code.co_varnames and _in_keras(frame):
            return frame.f_locals.get(name)
    return None
