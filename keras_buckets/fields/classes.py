"""One class for each row, with the shapes and dtypes of Keras's own image loaders."""

from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError, warn
from keras_buckets.fields.base import Field, Given

_NEARLY_ALL = 0.8
_ENOUGH_ROWS = 50


def combination_in(class_names: list[Any]) -> tuple[str, str] | None:
    """A class that seems to be a list of classes, and what separates them.

    >>> combination_in(["rust", "scab", "rust scab"]), combination_in(["dog", "hot dog"])
    (('rust scab', ' '), None)
    """
    names = dict.fromkeys(map(str, class_names))
    for separator in ",;|+ ":
        split = {name: [part.strip() for part in name.split(separator)] for name in names}
        few_parts = separator != " " and len({part for parts in split.values() for part in parts}) < len(names)
        for name, parts in split.items():
            if len(parts) > 1 and all(parts) and (few_parts or all(part in names for part in parts)):
                return name, separator
    return None


class ClassNumbers(Field):
    """`label_mode="int"`."""

    holds_class_numbers = True
    class_names: list[Any]

    def __init__(self, given: Given) -> None:
        numbers, self.class_names = given.columns.classes(given.column, given.class_names)
        self.classes = self._numbers = numbers.astype(np.int32)
        if given.class_names is not None:
            return
        if len(numbers) >= _ENOUGH_ROWS and len(self.class_names) >= _NEARLY_ALL * len(numbers):
            warn(
                f"The {len(numbers):,} rows have {len(self.class_names):,} different classes in {given.column!r}. For "
                'transcripts pass label_mode="text", and for numbers label_mode="raw". If they are classes, list them '
                "as class_names."
            )
        elif found := combination_in(self.class_names):
            warn(
                f'The class {found[0]!r} looks like a combination of classes. If it is, pass label_mode="multi" and '
                f"label_separator={found[1]!r}. If not, list the classes as class_names."
            )

    def take(self, rows: IntArray) -> Any:
        return self._numbers[rows]

    def identity(self) -> tuple[Any, ...]:
        return (self._numbers,)


class OneHot(ClassNumbers):
    """`label_mode="categorical"`."""

    holds_class_numbers, mixable = False, True

    def take(self, rows: IntArray) -> Any:
        return np.asarray(self._numbers[rows][:, None] == np.arange(len(self.class_names)), np.float32)


class Binary(ClassNumbers):
    """`label_mode="binary"`."""

    holds_class_numbers, mixable = False, True

    def __init__(self, given: Given) -> None:
        super().__init__(given)
        if len(self.class_names) != 2:
            raise InputError(
                f'label_mode="binary" needs two classes, but there are {self.class_names}. '
                "If this table lacks one, give both as class_names."
            )

    def take(self, rows: IntArray) -> Any:
        return self._numbers[rows].astype(np.float32)[:, None]
