"""All the targets of a table, and the weight of each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray, first_true
from keras_buckets.checks import finite_number
from keras_buckets.errors import InputError, warn
from keras_buckets.fields.base import Field, Given, Weights
from keras_buckets.fields.columns import Columns
from keras_buckets.fields.options import FieldOptions
from keras_buckets.fields.raster import ImagePixels
from keras_buckets.fields.registry import LABEL_MODES
from keras_buckets.index.classes import class_key, class_name, class_numbers


class Targets:
    """The field of each output, under the key `None` if there is only one.

    Attributes:
        class_names: The classes; a dict of them for several outputs; or `None`.
        inputs: The columns that join the image in `x`.
        of_rows: Each row's weight, if the user gave any.
        of_classes: Each class's weight, if the user gave any.
    """

    def __init__(self, columns: Columns, options: FieldOptions, image: ImagePixels | None = None) -> None:
        self.fields: dict[str | None, Field] = {}
        for key, (column, mode, names) in options.outputs().items():
            if mode is not None:
                kind = LABEL_MODES[mode]
                if column == "label" and kind.usual_column is not None and not columns.has(column):
                    column = kind.usual_column
                self.fields[key] = kind(Given(columns, column, names, options, image))
        self.inputs = {name: columns.numbers_or_texts(name, "inputs") for name in options.inputs or ()}
        single = self.fields.get(None)
        self.class_names: Any = options.class_names
        if single is not None:
            self.class_names = single.class_names or options.class_names
        elif self.fields:
            self.class_names = {key: field.class_names for key, field in self.fields.items()}
            if spatial := [key for key, field in self.fields.items() if field.spatial is not None]:
                raise InputError(f"The label_mode of {spatial[0]!r} cannot be one of several outputs. Use it alone.")

        self.of_rows: Weights | None = None
        if options.weight_col is not None:
            self.of_rows = columns.numbers(options.weight_col, "weight_col").astype(np.float32)
            if self.of_rows.ndim != 1:
                raise InputError("weight_col must be one column with one number in each row.")
            if (row := first_true(self.of_rows < 0)) is not None:
                raise InputError(f"row {row}: the weight {self.of_rows[row]} is negative.")
        self.of_classes: Weights | None = None
        if options.class_weight is not None:
            if single is None or single.class_names is None or (single.classes is None and not single.per_pixel):
                raise InputError(
                    "class_weight needs classes, one for each row or pixel: a label_mode that has them, or class_names "
                    "for masks. Otherwise put the weights in a column, as weight_col."
                )
            self.of_classes = _class_weights(options.class_weight, single.class_names)
            if single.classes is not None:
                by_class = self.of_classes[single.classes]
                self.of_rows = by_class if self.of_rows is None else by_class * self.of_rows

    def refuse_faults(self) -> None:
        """Refuse targets that serve only for predicting."""
        for field in self.fields.values():
            if field.fault is not None:
                raise InputError(field.fault)

    def take(self, rows: IntArray) -> Any:
        """`y` for these rows, if no field is spatial: an array, a dict of arrays, or `None`."""
        taken = {key: field.take(rows) for key, field in self.fields.items()}
        return taken.get(None, taken or None)

    def identity(self) -> tuple[Any, ...]:
        """What the targets add to the fingerprint of saved states."""
        return (*(part for field in self.fields.values() for part in field.identity()), self.of_rows, *self.inputs)


def _class_weights(given: Mapping[Any, float], names: list[Any]) -> Weights:
    """Keys are class numbers, as in Keras; if they cannot be, class names. Other classes weigh 1."""
    keys, values = list(given), [finite_number(f"class_weight[{class_name(key)!r}]", given[key]) for key in given]
    if values and min(values) < 0:
        raise InputError(f"class_weight[{keys[values.index(min(values))]!r}] is {min(values)}. A weight is 0 or more.")

    def weights_at(numbers: list[Any]) -> Weights:
        weights = np.ones(len(names), np.float32)
        weights[numbers] = values
        return weights

    if not all(not isinstance(key, str) and key in range(len(names)) for key in keys):
        if None in (by_name := class_numbers(keys, names)):
            raise InputError(
                f"class_weight has the key {keys[by_name.index(None)]!r}. Use the class numbers, or the names {names}."
            )
        return weights_at(by_name)
    weights, numbers = weights_at([int(key) for key in keys]), {class_key(name): at for at, name in enumerate(names)}
    if all(key in numbers for key in keys) and (weights_at([numbers[key] for key in keys]) != weights).any():
        warn(
            f"The keys of class_weight are read as class numbers, as in Keras, so {keys} mean the labels "
            f"{[names[int(key)] for key in keys]}. To mean the labels themselves, write the keys as text, such as "
            f"{str(keys[0])!r}."
        )
    return weights
