"""The options that decide an image's stored pixels."""

from dataclasses import dataclass

import numpy as np

from keras_buckets.checks import limit, one_of, option, whole_number
from keras_buckets.errors import InputError
from keras_buckets.plan.sizing.base import Sizing
from keras_buckets.plan.sizing.max_side import MaxSide
from keras_buckets.plan.sizing.measures import Measure

_CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}
_INTERPOLATIONS = ("fast", "nearest", "box", "bilinear", "bicubic", "lanczos")
MEASURES = ("height", "min_side", "area")


@dataclass(frozen=True)
class PixelOptions:
    """All that a cache or pack depends on. An `interpolation` of `None` has not been chosen."""

    color_mode: str = option("rgb", saved=True)
    max_side: int | None = option(None, saved=True)
    interpolation: str | None = option(None, saved=True)
    dtype: str = option("uint8", saved=True)
    height: int | None = option(None, saved=True)
    min_side: int | None = option(None, saved=True)
    area: int | None = option(None, saved=True)

    def __post_init__(self) -> None:
        one_of("color_mode", self.color_mode, _CHANNELS)
        one_of("interpolation", self.interpolation, (*_INTERPOLATIONS, None))
        one_of("dtype", self.dtype, ("uint8", "uint16"))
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
        return _CHANNELS[self.color_mode]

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
