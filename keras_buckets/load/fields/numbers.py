"""Numbers as the table holds them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from keras_buckets.index.numbering import IntArray
from keras_buckets.load.fields.base import Field

if TYPE_CHECKING:
    from keras_buckets.load.fields.columns import Columns


class Numbers(Field):
    """`label_mode="raw"`."""

    def __init__(self, columns: "Columns", column: Any, class_names: Sequence[Any] | None) -> None:
        self._values = columns.numbers(column, "y_col")

    def take(self, rows: IntArray) -> Any:
        return self._values[rows]

    def identity(self) -> tuple[Any, ...]:
        return (self._values,)
