"""Running a subclass's constructor again for `like`, so that what it derives from the table fits the new table."""

import functools
import os
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from keras_buckets.errors import warn

_RECORD = "_construction"
# The attributes that the package sets anew for each table.
_OURS = frozenset(
    """
    _construction _options _bucket_loader _plan _engine _table_copy _from_config _labels_optional
    _fill_was_asked _imposed _clock _cursor _agreed _chosen _framework data_map batch_size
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


def construct_again(face: Any, index: Any, table: pd.DataFrame, *, old_rows: int) -> bool:
    """Run the subclass's constructor on a copy of the object, with a new `index`, which opens as `table`.

    Attributes that were changed after construction keep their values. Returns whether the constructor ran.
    """
    record = vars(face).get(_RECORD)
    if record is None:
        return False
    before, reason = dict(vars(face)), "none of its arguments is the index"
    own = {name: value for name, value in before.items() if name not in _OURS}
    changed = {name: value for name, value in own.items() if record.attributes.get(name, record) is not value}
    if record.index_at is not None:
        is_path = isinstance(index, str | os.PathLike)
        given = {**record.arguments, record.index_at: index if is_path and not record.index_was_table else table.copy()}
        try:
            type(face).__init__(
                face,
                *(value for key, value in given.items() if isinstance(key, int)),
                **{key: value for key, value in given.items() if isinstance(key, str)},
            )
        except Exception as error:  # It may need a column that the new table lacks.
            reason = f"it raised {type(error).__name__}: {error}"
            vars(face).clear()
            vars(face).update(before)
        else:
            vars(face).update(changed)
            _warn_if_stale(face, changed, old_rows, "they were set after construction")
            return True
    _warn_if_stale(face, own, old_rows, f"the constructor could not run again: {reason}")
    return False


def _warn_if_stale(face: Any, attributes: dict[str, Any], rows: int, reason: str) -> None:
    sized = {
        name: value for name, value in attributes.items() if isinstance(value, Sized) and not isinstance(value, str)
    }
    if names := [name for name, value in sized.items() if getattr(value, "ndim", 1) and len(value) == rows]:
        warn(
            f"like() has kept {type(face).__name__}'s attributes {names}, which seem to describe the rows of the old "
            f"table, because {reason}. Set them for the new table, or use from_config."
        )
