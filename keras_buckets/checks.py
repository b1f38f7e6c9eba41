"""Checks of arguments, optional packages and limits, with one wording for all of them."""

import contextvars
import importlib
import inspect
import math
import numbers
import operator
import os
from collections.abc import Collection
from typing import Any

from keras_buckets.errors import InputError

# The environment variable KERAS_BUCKETS_<NAME> changes a limit. Worker processes inherit it.
_LIMITS = {
    "MAX_PIXELS": 1_000_000_000,
    "MAX_UPLOAD_PIXELS": 64_000_000,
    "MAX_ENLARGED_PIXELS": 32_000_000,
    "MAX_EXPANSION": 1000,
    "MAX_PAGES": 100_000,
    "MAX_MEMBER_BYTES": 512 * 2**20,
    "MAX_BATCH_BYTES": 8 * 2**30,
    "MAX_REPEATS": 200_000_000,
}
_ANY_FILE_MAY_HOLD = 128 * 2**20
SERVING = contextvars.ContextVar("serving", default=False)  # While it is set, every image counts as an upload.


def whole_number(name: str, value: object, *, minimum: int = 1, maximum: int | None = None) -> int:
    """`value` as a Python integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {value!r}.")
    return int(value)


def finite_number(name: str, value: object) -> float:
    """`value` as a finite float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def height_and_width(name: str, value: Any) -> tuple[int, int]:
    """`value` as a pair of positive integers."""
    try:
        height, width = value
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair (height, width), not {value!r}.") from None
    return whole_number(f"The height in {name}", height), whole_number(f"The width in {name}", width)


def column_names(argument: str, value: Any) -> list[str]:
    """One name, several or `None`, as a list."""
    names = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} must be a list of column names, not {value!r}.")
    return list(names)


def takes_rng(name: str, function: Any) -> bool:
    """Whether `function`, the argument `name`, has a parameter `rng`."""
    if not callable(function):
        raise InputError(f"{name} must be callable, not {type(function).__name__}. Wrap a list in A.Compose.")
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def batch_index(index: int, batches: int) -> int:
    """Check the number of a batch, and turn a negative one, which counts from the end, into one from 0."""
    if not -batches <= operator.index(index) < batches:
        raise IndexError(f"There is no batch {index}: an epoch has {batches}.")
    return operator.index(index) % batches


def optional_module(module: str, *, extra: str) -> Any:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        problem = f"This needs {module.partition('.')[0]}, which comes with the extra '{extra}'."
        raise ImportError(f'{problem} In the keras_buckets checkout, run: pip install ".[{extra}]"') from error


def limit(name: str) -> int:
    """The current value of one of the limits."""
    text = os.environ.get(f"KERAS_BUCKETS_{name}")
    if text is None:
        return _LIMITS[name]
    try:
        return int(float(text))
    except (ValueError, OverflowError):
        raise InputError(f"KERAS_BUCKETS_{name} must be a number, not {text!r}.") from None


def within_limit(name: str, value: int, what: str) -> None:
    """Refuse a `value` over the limit `name`; `what` says what was counted."""
    if name == "MAX_PIXELS" and SERVING.get():
        within_limit("MAX_UPLOAD_PIXELS", value, what)
    if value > limit(name):
        way_out = f"To raise it, set the environment variable KERAS_BUCKETS_{name}."
        raise InputError(f"{value:,} {what} is over the limit of {limit(name):,}. {way_out}")


def check_expansion(unpacked: int, stored: int) -> None:
    """Refuse a file of `stored` bytes that unpacks to far more."""
    if unpacked > _ANY_FILE_MAY_HOLD:
        within_limit("MAX_EXPANSION", unpacked // max(stored, 1), "unpacked bytes for each byte of the file")
