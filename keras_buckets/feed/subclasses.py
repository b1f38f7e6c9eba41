"""The user's subclasses: what they change, and what `like` must not take over from them."""

from collections.abc import Mapping, Sized
from typing import Any


def changing_batches(kind: type[Any]) -> list[str]:
    """The names of the user's classes, among `kind` and its bases, that have their own way to give batches."""
    own = (each for each in kind.__mro__ if not each.__module__.startswith(("keras_buckets.", "keras.")))
    return [each.__name__ for each in own if {"__getitem__", "__iter__"} & vars(each).keys()]


def has_one_for_each(value: Any, rows: int) -> bool:
    """Whether this is a collection with an entry for each row, or a dict or tuple of such."""
    if isinstance(value, str | bytes | type) or not isinstance(value, Sized):
        return False
    if not len(getattr(value, "shape", (1,))) or callable(value):  # A number, or a pipeline of steps.
        return False
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return len(value) == rows or any(has_one_for_each(part, rows) for part in parts)
