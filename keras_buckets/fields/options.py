"""The options that say which columns are targets, weights and further inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keras_buckets.checks import column_names, one_of, option, whole_number
from keras_buckets.errors import InputError
from keras_buckets.fields.registry import LABEL_MODES
from keras_buckets.plan.box_formats import BOX_FORMATS

# The options that mean something under one label_mode only.
_MODE_OF = {"label_separator": "multi", "ignore_class": "segmentation", "text_stride": "text"}
IMAGE_KEY, MASK_KEY = "image", "padding_mask"


@dataclass(frozen=True)
class FieldOptions:
    """Which columns are targets and weights. With a dict of outputs as `y_col`, `label_mode` and
    `class_names` may be dicts too."""

    y_col: Any = option("label", saved=True)
    weight_col: str | None = None
    class_weight: Mapping[Any, float] | None = None
    label_mode: Any = option("int", saved=True)
    class_names: Any = option(None, saved=True)
    label_separator: str | None = option(None, saved=True)
    bounding_box_format: str = option("xyxy", saved=True)
    ignore_class: int | None = option(None, saved=True)
    text_stride: int | None = option(None, saved=True)
    inputs: Any = option(None, saved=True)

    def __post_init__(self) -> None:
        several = isinstance(self.y_col, Mapping)
        if isinstance(self.label_mode, Mapping) and (not several or set(self.label_mode) != set(self.y_col)):
            raise InputError("A dict as label_mode needs a dict with the same keys as y_col.")
        if several and self.class_weight is not None:
            raise InputError("class_weight needs a single output. Put the weights in a column, as weight_col.")
        for key, (_, mode, names) in self.outputs().items():
            one_of("label_mode", mode, (*LABEL_MODES, None) if key is None else LABEL_MODES)
            if mode is not None and isinstance(names, Mapping | set if mode == "text" else str | Mapping | set):
                raise InputError(f"class_names must be a list of classes in their order, not {names!r}.")
        self._check_options_of_modes()
        if self.inputs is not None:
            self._check_inputs()

    def _check_options_of_modes(self) -> None:
        one_of("bounding_box_format", self.bounding_box_format, BOX_FORMATS)
        if self.label_separator is not None and not (isinstance(self.label_separator, str) and self.label_separator):
            raise InputError(f'label_separator must be text such as " " or ";", not {self.label_separator!r}.')
        if self.ignore_class is not None:
            whole_number("ignore_class", self.ignore_class, minimum=-(2**31), maximum=2**31 - 1)
        if self.text_stride is not None:
            whole_number("text_stride", self.text_stride)
        modes = [mode for _, mode, _ in self.outputs().values()]
        for name, mode in _MODE_OF.items():
            if getattr(self, name) is not None and self.has_targets() and mode not in modes:
                raise InputError(f'{name} goes with label_mode="{mode}", not {self.label_mode!r}. Pass {name}=None.')

    def _check_inputs(self) -> None:
        names = column_names("inputs", self.inputs)
        if {IMAGE_KEY, MASK_KEY} & set(names):
            raise InputError(f"x has the keys {IMAGE_KEY!r} and {MASK_KEY!r} already. Rename that column of inputs.")
        object.__setattr__(self, "inputs", tuple(names) or None)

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

    def pads_unasked(self) -> bool:
        """Whether `max_shapes="auto"` may pad the images."""
        return all(mode is not None and LABEL_MODES[mode].pads_unasked for _, mode, _ in self.outputs().values())

    def columns(self, *, verbatim_only: bool = False) -> list[Any]:
        """The label columns that a table may have, or only those that must be read from a file as text."""
        names: list[Any] = []
        for column, mode, _ in self.outputs().values():
            if mode is not None and (LABEL_MODES[mode].verbatim or not verbatim_only):
                names += column if isinstance(column, list | tuple) else [column]
                if column == "label" and (usual := LABEL_MODES[mode].usual_column):
                    names.append(usual)
        return names
