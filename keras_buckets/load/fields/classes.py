"""One class for each row, with the shapes and dtypes of Keras's own image loaders."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.fields.base import Field

if TYPE_CHECKING:
    from keras_buckets.load.fields.columns import Columns


class ClassNumbers(Field):
    """`label_mode="int"`."""

    holds_class_numbers = True
    class_names: list[Any]

    def __init__(self, columns: "Columns", column: Any, class_names: Sequence[Any] | None) -> None:
        if isinstance(column, list | tuple):
            raise InputError('Several columns as y_col need label_mode="raw"; several outputs need a dict.')
        numbers, self.class_names = columns.classes(column, class_names)
        self.classes = self._numbers = numbers.astype(np.int32)

    def take(self, rows: IntArray) -> Any:
        return self._numbers[rows]

    def identity(self) -> tuple[Any, ...]:
        return (self._numbers,)


class OneHot(ClassNumbers):
    """`label_mode="categorical"`."""

    holds_class_numbers = False

    def take(self, rows: IntArray) -> Any:
        return np.asarray(self._numbers[rows][:, None] == np.arange(len(self.class_names)), np.float32)


class Binary(ClassNumbers):
    """`label_mode="binary"`."""

    holds_class_numbers = False

    def __init__(self, columns: "Columns", column: Any, class_names: Sequence[Any] | None) -> None:
        super().__init__(columns, column, class_names)
        if len(self.class_names) != 2:
            raise InputError(
                f'label_mode="binary" needs two classes, but there are {self.class_names}. '
                "If this table lacks one, give both as class_names."
            )

    def take(self, rows: IntArray) -> Any:
        return self._numbers[rows].astype(np.float32)[:, None]
