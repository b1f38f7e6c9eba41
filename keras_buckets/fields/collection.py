"""The kinds of field, and all the fields of a loader, as its options and its table give them."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keras_buckets.arrays import Array
from keras_buckets.errors import InputError, one_of
from keras_buckets.fields import classes, masks, objects, raster, text
from keras_buckets.fields.base import Columns, Field, FieldSpec, WorkerField
from keras_buckets.fields.raster import Image
from keras_buckets.options import IMAGE_KEY, OF_EACH_PICTURE, FieldOptions, Options

LABEL_MODES: dict[str, type[Field]] = {
    "int": classes.ClassNumbers,
    "categorical": classes.OneHot,
    "binary": classes.Binary,
    "multi": classes.MultiHot,
    "raw": classes.Numbers,
    "text": text.Text,
    "boxes": objects.Boxes,
    "keypoints": objects.Keypoints,
    "instances": objects.Instances,
    "map": masks.Map,
    "segmentation": masks.Mask,
    "image": raster.Picture,
}
INPUT_MODES: dict[str, type[Field]] = {"column": classes.InputColumn, "array": classes.InputArray}
INPUT_MODES |= {mode: LABEL_MODES[mode] for mode in ("image", "map", "segmentation")}
SINGLE = "y"  # The name of the only output.


def make_field(spec: FieldSpec, options: Options) -> Field:
    if (spec.mode, spec.column, spec.is_input) == ("segmentation", "outlines", False):
        return masks.DrawnMask(spec, options)
    return (INPUT_MODES if spec.is_input else LABEL_MODES)[spec.mode](spec, options)


def output_specs(options: FieldOptions) -> list[FieldSpec]:
    """The outputs that the options describe."""
    if options.y_col is None or options.label_mode is None:
        return []
    specs = [FieldSpec(SINGLE, options.label_mode, options.y_col, options.class_names)]
    if options.several:
        given = options.label_mode, options.class_names
        modes, names = (each if isinstance(each, Mapping) else dict.fromkeys(options.y_col, each) for each in given)
        specs = [FieldSpec(name, modes[name], column, names.get(name)) for name, column in options.y_col.items()]
    for spec in specs:
        one_of("label_mode", spec.mode, LABEL_MODES if options.several else (*LABEL_MODES, None))
        if isinstance(spec.class_names, Mapping | set if spec.mode == "text" else str | Mapping | set):
            raise InputError(f"class_names must be a list of classes in their order, not {spec.class_names!r}.")
    return specs


def label_columns(options: FieldOptions, *, verbatim_only: bool = False) -> list[Any]:
    """The label columns that a table may have, or only those that must be read from a file as text."""
    names: list[Any] = []
    for spec in output_specs(options):
        if (kind := LABEL_MODES[spec.mode]).verbatim or not verbatim_only:
            names += spec.column if isinstance(spec.column, list | tuple) else [spec.column]
            names += [kind.usual_column] if spec.column == "label" and kind.usual_column else []
    return names


class Fields:
    """The fields by name. A table that is not `labelled` gives no targets, and serves for predicting.

    Attributes:
        inputs: The image, and the further inputs.
        outputs: What the options say of the model's outputs.
        targets: The outputs, if the table holds them.
        in_workers: Those of the inputs and targets that the workers load, the image first.
        class_names: The classes; a dict of them for several outputs; or `None`.
        row_weights: Each row's weight, if the user gave any.
    """

    def __init__(self, options: Options, columns: Columns | None = None, *, labelled: bool = True) -> None:
        given, self.image = options.fields, Image(FieldSpec(IMAGE_KEY, "image", is_input=True), options)
        self.inputs: dict[str, Field] = {IMAGE_KEY: self.image}
        for name, mode in (given.inputs or {}).items():
            one_of(f"inputs[{name!r}]", mode, INPUT_MODES)
            self.inputs[name] = make_field(FieldSpec(name, mode, name, is_input=True), options)
        self.outputs = {spec.name: make_field(spec, options) for spec in output_specs(given)}
        self.targets = self.outputs if labelled else {}
        self.all = [*self.inputs.values(), *self.targets.values()]
        self.in_workers = [field for field in self.all if isinstance(field, WorkerField)]
        self._refuse_unused_options(given)
        self.row_weights: Array | None = None
        if columns is not None:
            self._read_table(columns, given if labelled else replace(given, weight_col=None, class_weight=None))
        names = {name: field.class_names for name, field in self.outputs.items()}
        self.class_names: Any = names if given.several and names else names.get(SINGLE) or given.class_names

    def _refuse_unused_options(self, given: FieldOptions) -> None:
        used = {name for field in (*self.inputs.values(), *self.outputs.values()) for name in field.own_options}
        pictures = [field for field in (*self.inputs.values(), *self.outputs.values()) if isinstance(field, Image)]
        names = {str(name) for field in pictures for name in (field.name, field.column or IMAGE_KEY)}
        for name, own in (given.settled or {}).items():
            if name not in names and own.keys() <= {*OF_EACH_PICTURE} and self.outputs:
                raise InputError(f"{min(own)} has the key {name!r}, but the pictures are {sorted(names)}.")
        for mode, kind in LABEL_MODES.items() if self.outputs else ():
            for name in set(kind.own_options) - used:
                if getattr(given, name) != getattr(FieldOptions(), name):
                    raise InputError(f'{name} goes with label_mode="{mode}", not {given.label_mode!r}. Leave it out.')

    def _read_table(self, columns: Columns, given: FieldOptions) -> None:
        for field in self.all[1:]:
            if field.column == "label" and field.usual_column is not None and not columns.has(field.column):
                field.column = field.usual_column
            field.read_table(columns)
            if field.one_for_each_image and not (given.inputs or given.weight_col):  # These may tell the rows apart.
                columns.refuse_two_labels(field.column, field.take)
        only = self.targets.get(SINGLE)
        names = only.class_names if only is not None and (only.classes is not None or only.per_pixel) else None
        self.row_weights, of_classes = columns.weights(given, names)
        if only is not None and of_classes is not None:
            only.class_weights = of_classes
            if only.classes is not None:
                self.row_weights = of_classes[only.classes] * (1 if self.row_weights is None else self.row_weights)

    def refuse_faults(self) -> None:
        for field in self.all:
            if field.fault is not None:
                raise InputError(field.fault)

    def identity(self) -> tuple[Any, ...]:
        parts = ((field.name, field.class_weights, *field.identity()) for field in self.all[1:])
        return self.row_weights, *itertools.chain(*parts)
