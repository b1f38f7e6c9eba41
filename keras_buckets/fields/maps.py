"""Maps such as depth, flow and density: numbers for each pixel, read from a file as they are."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError, InputError, one_of
from keras_buckets.fields.base import BatchContext, Columns, FieldSpec, Geometry, Weights
from keras_buckets.fields.raster import Companion, OpenedFile
from keras_buckets.fields.restoring import Outputs, Restorer
from keras_buckets.options import Options
from keras_buckets.pixels.geometry import PixelForm
from keras_buckets.plan.warp import Warp

_MEASURED_IN_PIXELS = re.compile(r"flow|densit|dispar|displace|(?<![a-z])disp(?![a-z])", re.IGNORECASE)


class Map(Companion):
    """`"map"`. Until it is finished, a pixel that has no value is NaN."""

    noun, own_options, needs_weights, no_value = "map", ("ignore_value", "map_kind"), True, np.nan

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self.kind, self.ignored = self.own("map_kind"), self.own("ignore_value")
        one_of("map_kind", self.kind, ("values", "flow", "density", None))
        if not isinstance(self.ignored, numbers.Real | None):
            raise InputError(f"ignore_value must be a number, not {self.ignored!r}.")
        self.form = PixelForm(self.settled.get("channels", 1), "float32", "nearest")
        self.form = self.form._replace(filter="area") if self.kind == "density" else self.form

    def read_table(self, columns: Columns) -> None:
        super().read_table(columns)
        channels = (values.shape[2] for values in self.survey(OpenedFile.values))
        self.settled["channels"] = self.settled.get("channels") or next(channels, 1)
        self.form = self.form._replace(channels=self.settled["channels"])
        self._doubtful = self.form.channels > 1 or _MEASURED_IN_PIXELS.search(f"{self.name} {self.column}")

    def check(self, geometry: Geometry) -> None:
        what = f"The map {self.column!r}"
        way_out = 'If its values stay true wherever they are moved, pass map_kind="values".'
        if self.kind is None and self._doubtful and (geometry.resizes or geometry.turns or geometry.transform_moves()):
            self.fault = (
                f"{what} may hold directions or counts, which change as these options resize, turn or mirror it. "
                f'Pass map_kind="flow" for distances in pixels, or map_kind="density". {way_out}'
            )
        elif self.kind == "flow" and self.form.channels == 1 and geometry.turns:
            self.fault = f"{what} has one channel, which holds distances across. It cannot be turned."
        elif self.kind in ("flow", "density") and geometry.transform_moves():
            self.fault = f"{what} holds {self.kind}, which the transform makes untrue. Use crop or scales. {way_out}"

    def decode(self, file: OpenedFile, *_: Any) -> Array:
        stored = file.values()
        if stored.shape[2] != self.form.channels:
            raise ImageError(f"it has {stored.shape[2]} channels, but the other maps have {self.form.channels}")
        values = stored.astype(np.float32)
        if self.ignored is not None:  # A single zero in a vector is a value.
            values[np.all(stored == self.ignored, axis=2)] = np.nan
        return values

    def warp(self, value: Any, warp: Warp) -> Any:
        return super().warp(self._in_units_of(value, warp), warp)

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        super().write(self._in_units_of(value, warp), warp, out)

    def _in_units_of(self, values: Array, warp: Warp) -> Array:
        """Flow is turned and scaled with the pixels, and a density keeps its sum. The channels are the last axis."""
        if self.kind not in ("flow", "density"):
            return values
        matrix = (warp.points(np.eye(2)) - warp.points(np.zeros(2))).astype(np.float32)
        if self.kind == "density":
            return np.asarray(values / abs(np.linalg.det(matrix)))
        count = min(values.shape[-1], 2)
        return np.concatenate([values[..., :count] @ matrix[:count, :count], values[..., count:]], axis=-1)

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        y = values["pixels"]
        ignored = ~np.isfinite(y).all(axis=1 if self.planar else 3, keepdims=True)
        np.copyto(y, 0, where=ignored)
        return y, self.pixel_weights(batch, ignored.squeeze(1 if self.planar else 3))

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        return restorer.unmatched(outputs, channels=False, convert=self._in_units_of)
