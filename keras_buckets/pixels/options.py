"""The options that decide an image's stored pixels."""

import numbers
from dataclasses import dataclass, replace

import numpy as np

from keras_buckets.checks import limit, one_of, option, whole_number
from keras_buckets.errors import InputError
from keras_buckets.formats.npy import Stored
from keras_buckets.plan.sizing import MaxSide, Measure, Sizing

_CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}
_INTERPOLATIONS = ("fast", "nearest", "box", "bilinear", "bicubic", "lanczos")
_DTYPES = "uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()
MEASURES = ("height", "min_side", "area")


@dataclass(frozen=True)
class PixelOptions:
    """All that a cache or pack depends on. An `interpolation` of `None` has not been chosen.

    A number as `color_mode` stands for arrays with that many channels, whose values pass through as `dtype`.
    """

    color_mode: str | int = option("rgb", saved=True)
    max_side: int | None = option(None, saved=True)
    interpolation: str | None = option(None, saved=True)
    dtype: str = option("uint8", saved=True)
    height: int | None = option(None, saved=True)
    min_side: int | None = option(None, saved=True)
    area: int | None = option(None, saved=True)

    def __post_init__(self) -> None:
        if isinstance(self.color_mode, numbers.Integral):
            object.__setattr__(self, "color_mode", whole_number("color_mode", self.color_mode))
        else:
            one_of("color_mode", self.color_mode, _CHANNELS)
        one_of("interpolation", self.interpolation, (*_INTERPOLATIONS, None))
        one_of("dtype", self.dtype, _DTYPES)
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        if self.max_side is not None:
            object.__setattr__(self, "max_side", whole_number("max_side", self.max_side))
        for name, value in self.measures().items():
            object.__setattr__(self, name, whole_number(name, value, maximum=limit("MAX_PIXELS")))
        if len(self.measures()) > 1:
            raise InputError(f"Give only one of {' and '.join(self.measures())}: each of them decides the size.")

    def measures(self) -> dict[str, int]:
        """Those of `height`, `min_side` and `area` that are given."""
        return {name: getattr(self, name) for name in MEASURES if getattr(self, name) is not None}

    @property
    def channels(self) -> int:
        return _CHANNELS[self.color_mode] if isinstance(self.color_mode, str) else self.color_mode

    @property
    def keeps_values(self) -> bool:
        """Whether the images are arrays of numbers, and not pictures."""
        return not isinstance(self.color_mode, str)

    def for_arrays(self, first: Stored | None) -> "PixelOptions":
        """Return these options adapted to the table's `first` image, which may or may not be an array of numbers."""
        pictures = self.dtype in ("uint8", "uint16")
        if first is None or (first.is_picture() and pictures):
            if not pictures and not self.keeps_values:
                raise InputError(
                    f"dtype must be one of 'uint8', 'uint16' for pictures, not {self.dtype!r}. "
                    "For floats, pass rescale=."
                )
            return self
        own = np.dtype(np.uint8 if first.dtype == np.bool_ else first.dtype).name
        channels = self.color_mode if self.keeps_values else first.shape[2]
        return replace(self, color_mode=channels, dtype=own if self.dtype == "uint8" else self.dtype)

    @property
    def filter(self) -> str:
        """The filter that is used."""
        return self.interpolation or "fast"

    @property
    def sizing(self) -> Sizing:
        """The sizing rule that these options ask for."""
        if not self.measures():
            return MaxSide(self.max_side)
        ((kind, value),) = self.measures().items()
        return Measure(kind, value, self.max_side)
