"""All the targets of a table, and the weight of each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.checks import finite_number, one_of, option
from keras_buckets.errors import InputError
from keras_buckets.index.classes import class_key, class_name
from keras_buckets.index.columns import find_column
from keras_buckets.index.numbering import IntArray, first_true
from keras_buckets.load.fields.base import Weights
from keras_buckets.load.fields.columns import Columns
from keras_buckets.load.fields.registry import LABEL_MODES
from keras_buckets.load.pixels.arrays import Pixels


@dataclass(frozen=True)
class FieldOptions:
    """Which columns are targets and weights. With a dict of outputs as `y_col`, `label_mode` and
    `class_names` may be dicts too."""

    y_col: Any = option("label", saved=True)
    weight_col: str | None = option(None, saved=True)
    class_weight: Mapping[Any, float] | None = None
    label_mode: Any = option("int", saved=True)
    class_names: Any = option(None, saved=True)

    def __post_init__(self) -> None:
        several = isinstance(self.y_col, Mapping)
        if isinstance(self.label_mode, Mapping) and (not several or set(self.label_mode) != set(self.y_col)):
            raise InputError("A dict as label_mode needs a dict with the same keys as y_col.")
        if several and self.class_weight is not None:
            raise InputError("class_weight needs a single output. Put the weights in a column, as weight_col.")
        for key, (_, mode, names) in self.outputs().items():
            one_of("label_mode", mode, (*LABEL_MODES, None) if key is None else LABEL_MODES)
            if mode is not None and isinstance(names, str | Mapping | set):
                raise InputError(f"class_names must be a list of classes in their order, not {names!r}.")

    def outputs(self) -> dict[str | None, tuple[Any, Any, Any]]:
        """The column, mode and classes of each output; a single output has the key `None`."""
        if not isinstance(self.y_col, Mapping):
            return {None: (self.y_col, None if self.y_col is None else self.label_mode, self.class_names)}
        if self.label_mode is None:
            return {None: (None, None, None)}

        def pick(option: Any, key: str) -> Any:
            return option.get(key) if isinstance(option, Mapping) else option

        return {
            key: (column, pick(self.label_mode, key), pick(self.class_names, key)) for key, column in self.y_col.items()
        }

    def has_targets(self) -> bool:
        return any(mode is not None for _, mode, _ in self.outputs().values())

    def present_in(self, table: pd.DataFrame) -> bool:
        """Whether the table has any of the label columns."""
        wanted = [column for column, _, _ in self.outputs().values()]
        names = [name for column in wanted for name in (column if isinstance(column, list | tuple) else [column])]
        return any(find_column(table, name) is not None for name in names)


class Targets:
    """The field of each output, under the key `None` if there is only one.

    Attributes:
        class_names: The classes; a dict of them for several outputs; or `None`.
    """

    def __init__(self, columns: Columns, options: FieldOptions) -> None:
        self.fields = {
            key: LABEL_MODES[mode](columns, column, names)
            for key, (column, mode, names) in options.outputs().items()
            if mode is not None
        }
        single = self.fields.get(None)
        self.class_names: Any = options.class_names
        if single is not None:
            self.class_names = single.class_names or options.class_names
        elif self.fields:
            self.class_names = {key: field.class_names for key, field in self.fields.items()}
            if spatial := [key for key, field in self.fields.items() if field.spatial is not None]:
                raise InputError(f"The label_mode of {spatial[0]!r} cannot be one of several outputs. Use it alone.")

        self._of_rows: Weights | None = None
        if options.weight_col is not None:
            self._of_rows = columns.numbers(options.weight_col, "weight_col").astype(np.float32)
            if self._of_rows.ndim != 1:
                raise InputError("weight_col must be one column with one number in each row.")
            if (row := first_true(self._of_rows < 0)) is not None:
                raise InputError(f"row {row}: the weight {self._of_rows[row]} is negative.")
        self._of_classes: Weights | None = None
        if options.class_weight is not None:
            if single is None or single.class_names is None:
                raise InputError("class_weight needs classes: a label_mode that has them, or class_names for masks.")
            self._of_classes = _class_weights(options.class_weight, single.class_names)
            if single.classes is not None:
                by_class = self._of_classes[single.classes]
                self._of_rows = by_class if self._of_rows is None else by_class * self._of_rows

    def take(self, rows: IntArray) -> Any:
        """`y` for these rows, if no field is spatial: an array, a dict of arrays, or `None`."""
        taken = {key: field.take(rows) for key, field in self.fields.items()}
        return taken.get(None, taken or None)

    def weights(self, targets: dict[Any, Pixels], rows: IntArray, planned: Weights, inside: Pixels | None) -> Weights:
        """The weights of a batch. `planned` are those of the plan, which are zero for filler."""
        weights = planned if self._of_rows is None else planned * self._of_rows[rows]
        if None in self.fields:
            return self.fields[None].weights(targets[None], weights, inside, self._of_classes)
        return weights

    def identity(self) -> tuple[Any, ...]:
        """What the targets add to the fingerprint of saved states."""
        return (*(part for field in self.fields.values() for part in field.identity()), self._of_rows)


def _class_weights(given: Mapping[Any, float], names: list[Any]) -> Weights:
    """Keys are class numbers, as in Keras; if they cannot be, class names. Other classes weigh 1."""
    numbers: dict[Any, int] = {number: number for number in range(len(names))}
    if not all(not isinstance(key, str) and key in numbers for key in given):
        numbers = {class_key(name): number for number, name in enumerate(names)}
    weights = np.ones(len(names), np.float32)
    for key, weight in given.items():
        if class_key(key) not in numbers:
            raise InputError(f"class_weight has the key {key!r}. Use the class numbers, or the names {names}.")
        weights[numbers[class_key(key)]] = finite_number(f"class_weight[{class_name(key)!r}]", weight)
    return weights
