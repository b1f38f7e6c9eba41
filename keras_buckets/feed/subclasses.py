"""The user's subclasses: what they change, and what `like` may take over from them."""

import functools
import inspect
import os
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from keras_buckets.errors import InputError
from keras_buckets.options import is_option

_RECORD = "_construction"
# The attributes that the package sets anew for each table.
_OURS = frozenset(
    """
    _construction _options _bucket_loader _plan _engine _table_copy _from_config _labels_optional
    _left_behind _has_cure_callback _imposed _clock _cursor _agreed _chosen _framework data_map batch_size
    """.split()
)


@dataclass
class _Construction:
    """How an object was made.

    Attributes:
        arguments: By position or keyword. The one that is the index is kept as `None`.
        index_at: Which of them is the index, if that is known.
        attributes: The object's attributes as the constructor left them, or `None` while it is running.
    """

    arguments: dict[int | str, Any]
    index_at: int | str | None = None
    index_was_table: bool = False
    attributes: dict[str, Any] | None = field(default=None, repr=False)


def changing_batches(kind: type[Any]) -> list[str]:
    """The names of the user's classes, among `kind` and its bases, that have their own way to give batches."""
    own = (each for each in kind.__mro__ if not each.__module__.startswith(("keras_buckets.", "keras.")))
    return [each.__name__ for each in own if {"__getitem__", "__iter__"} & vars(each).keys()]


def remember_construction(kind: type[Any]) -> None:
    """Make the constructor of a user's subclass record its arguments."""
    if "__init__" not in vars(kind) or kind.__module__.startswith("keras_buckets."):
        return
    constructor = kind.__init__

    @functools.wraps(constructor)
    def recording(self: Any, *arguments: Any, **keywords: Any) -> None:
        outer = vars(self).get(_RECORD)
        if outer is not None and outer.attributes is None:  # A subclass of this class is being constructed.
            return constructor(self, *arguments, **keywords)  # type: ignore[no-any-return]
        record = vars(self)[_RECORD] = _Construction(dict([*enumerate(arguments), *keywords.items()]))
        try:
            constructor(self, *arguments, **keywords)
        finally:
            record.attributes = {name: value for name, value in vars(self).items() if name not in _OURS}
            if record.index_at is not None:
                record.arguments[record.index_at] = None

    kind.__init__ = recording


def note_index(face: Any, index: Any) -> None:
    """Find the argument that became `index`: the same object, or else a first argument that is a table or a path."""
    record = vars(face).get(_RECORD)
    if record is None or record.attributes is not None or not record.arguments:
        return
    first, value = next(iter(record.arguments.items()))
    could_be = isinstance(value, pd.DataFrame) or (isinstance(value, str | os.PathLike) and os.path.exists(value))
    same = [key for key, argument in record.arguments.items() if argument is index]
    record.index_at = same[0] if same else first if could_be else None
    record.index_was_table = isinstance(
        record.arguments.get(-1 if record.index_at is None else record.index_at), pd.DataFrame
    )


def _parameters(face: Any, record: _Construction) -> dict[str, int | str]:
    """The subclass's own parameters that are no options, each with its position if it was given by position."""
    listed = list(inspect.signature(type(face).__init__).parameters.values())[1:]
    named = [each.name for each in listed if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    places: dict[str, int | str] = {name: at if at in record.arguments else name for at, name in enumerate(named)}
    places |= {key: key for key in record.arguments if isinstance(key, str)}
    return {name: at for name, at in places.items() if at != record.index_at and not is_option(name)}


def take_own_arguments(face: Any, overrides: dict[str, Any]) -> dict[int | str, Any]:
    """Remove from the `overrides` of `like` those that are for the subclass's constructor, and return them."""
    record = vars(face).get(_RECORD)
    places = {} if record is None or record.index_at is None else _parameters(face, record)
    return {at: overrides.pop(name) for name, at in places.items() if name in overrides}


def construct_again(
    face: Any, index: Any, table: pd.DataFrame, arguments: dict[int | str, Any], old_rows: int | None
) -> bool:
    """Run the subclass's constructor on a copy of the object, with a new `index`, which opens as `table`.

    Attributes that were changed after construction keep their values, unless they have one for each of the `old_rows`.
    That is `None` if the rows are the same. Returns whether the constructor ran.
    """
    record, before = vars(face).get(_RECORD), dict(vars(face))
    kept, ran = {name: value for name, value in before.items() if name not in _OURS}, False
    if record is not None and record.index_at is not None:
        for name, at in _parameters(face, record).items():
            if at not in arguments and _has_one_for_each(record.arguments.get(at), old_rows):
                raise InputError(
                    f"{type(face).__name__}'s argument {name!r} seems to hold a value for each row of the old table. "
                    f"Give the one for the new table: like(table, {name}=...)."
                )
        is_path = isinstance(index, str | os.PathLike) and not record.index_was_table
        given = {**record.arguments, **arguments, record.index_at: index if is_path else table.copy()}
        try:
            by_position = [value for key, value in given.items() if isinstance(key, int)]
            type(face).__init__(face, *by_position, **{key: given[key] for key in given if isinstance(key, str)})
        except Exception:  # It may need a column that the new table lacks.
            if arguments:
                raise
            vars(face).clear()
            vars(face).update(before)
        else:
            kept = {name: value for name, value in kept.items() if record.attributes.get(name, record) is not value}
            ran = True
    stale = {name for name, value in kept.items() if _has_one_for_each(value, old_rows)}
    vars(face).update(kept, _left_behind={*face._left_behind, *stale})
    for name in stale:
        del vars(face)[name]
    return ran


def _has_one_for_each(value: Any, rows: int | None) -> bool:
    """Whether this is a collection with an entry for each row, or a dict or tuple of such."""
    if rows is None or isinstance(value, str | bytes | type) or not isinstance(value, Sized):
        return False
    if not len(getattr(value, "shape", (1,))) or callable(value):  # A number, or a pipeline of steps.
        return False
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return len(value) == rows or any(_has_one_for_each(part, rows) for part in parts)
