"""The field for each `label_mode`. A new kind of target is one module beside this one, and one line here."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from keras_buckets.load.fields.base import Field
from keras_buckets.load.fields.classes import Binary, ClassNumbers, OneHot
from keras_buckets.load.fields.masks import Masks
from keras_buckets.load.fields.numbers import Numbers

if TYPE_CHECKING:
    from keras_buckets.load.fields.columns import Columns

LABEL_MODES: dict[str, Callable[["Columns", Any, Sequence[Any] | None], Field]] = {
    "int": ClassNumbers,
    "categorical": OneHot,
    "binary": Binary,
    "raw": Numbers,
    "segmentation": Masks,
}
