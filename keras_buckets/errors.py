"""Refusing bad input: what the package raises and warns, and the checks of arguments and limits.

Every error carries one message, so it survives pickling.
"""

import contextvars
import importlib
import inspect
import math
import numbers
import operator
import os
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any

_LISTED = 20
_LONGEST_LINE, _LONGEST_MESSAGE = 700, 4000
_CREDENTIALS = re.compile(r"(?<=://)[^/\s:]*:(?!\d+[?#])[^/\s]*@")
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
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


def without_passwords(text: str) -> str:
    """Remove the user name and the password from each URL that has a password."""
    return _CREDENTIALS.sub("", text)


def printable(text: str) -> str:
    """Text without passwords, in which the characters that could steer a terminal are spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], without_passwords(text))


def shortened(message: str) -> str:
    """A `printable` message, without its middle if it is long. Its start names the problem and its end the remedy."""

    def cut(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]} ... {text[5 - most // 2 :]}"

    return cut("\n".join(cut(line, _LONGEST_LINE) for line in printable(message).split("\n")), _LONGEST_MESSAGE)


class InputError(ValueError):
    """An argument, table or file cannot be used. The message says which, and what to do about it."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(shortened(each) if isinstance(each, str) else each for each in arguments))


class ImageError(InputError):
    """An image is missing, unreadable or over a limit."""


class ImageChangedError(ImageError):
    """An image file has changed since it was indexed."""


class PackError(InputError):
    """A pack is unfinished, damaged, or was built from other files or options."""


class WorkerError(RuntimeError):
    """A worker process died, or your transform or dataset raised an exception, which is then the `__cause__`."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(printable(each) if isinstance(each, str) else each for each in arguments))


class BucketsWarning(UserWarning):
    """Something deserves your attention: rows were left out or repeated, or training is likely to suffer."""


def warn(message: str) -> None:
    """Give a `BucketsWarning` that points at the first caller outside the package."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(shortened(message), BucketsWarning, stacklevel=level)


def listing(items: Sequence[object]) -> str:
    """The first twenty items, each on an indented line of its own, and a count of the rest."""
    rest = [f"... and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else []
    return "".join("\n  " + str(item).replace("\n", "\\n") for item in [*items[:_LISTED], *rest])


def counted(number: int, noun: str) -> str:
    """A number with its noun."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def whole_number(name: str, value: object, *, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {value!r}.")
    return int(value)


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def height_and_width(name: str, value: Any) -> tuple[int, int]:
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
    if unpacked > _ANY_FILE_MAY_HOLD:
        within_limit("MAX_EXPANSION", unpacked // max(stored, 1), "unpacked bytes for each byte of the file")
