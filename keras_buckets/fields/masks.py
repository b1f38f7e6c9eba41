"""Targets and inputs that hold a number for each pixel: classes, or maps such as depth, flow and density."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import Array, object_column
from keras_buckets.errors import ImageError, InputError, one_of, whole_number
from keras_buckets.fields.base import BatchContext, Columns, FieldSpec, Geometry, TransformCall, TransformError, Weights
from keras_buckets.fields.objects import digest, draw
from keras_buckets.fields.raster import Companion, OpenedFile, Raster
from keras_buckets.fields.restoring import Outputs, Restorer
from keras_buckets.options import Options
from keras_buckets.pixels.geometry import PixelForm
from keras_buckets.plan.warp import Warp

_WHITE = 255
_FEW_MASKS, _MANY_MASKS = 64, 1024  # The survey goes on to the second number while it finds only 0 and 255.
_ADVICE = "Masks hold class numbers, from 0. If 255 marks pixels that have no class, pass ignore_class=255."
_MEASURED_IN_PIXELS = re.compile(r"flow|densit|dispar|displace|(?<![a-z])disp(?![a-z])", re.IGNORECASE)


class Mask(Companion):
    """`"segmentation"`. Until it is finished, a mask has a channel axis of length one.

    What 255 means is settled by a survey of the files: `black_and_white` ones are two classes, and otherwise it is the
    `void` if `class_names` has no such class.
    """

    form, noun, own_options, holds_class_numbers = PixelForm(1, "int32"), "mask", ("ignore_class",), True

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self.ignored = self.own("ignore_class")
        if self.ignored is not None:
            self.ignored = whole_number("ignore_class", self.ignored, minimum=-(2**31), maximum=2**31 - 1)
        self._adopt_survey()

    def _adopt_survey(self) -> None:
        self._black_and_white = self.settled.get("black_and_white", False) and self.own("ignore_class") != _WHITE
        self.ignored = _WHITE if self.ignored is None and self.settled.get("void") else self.ignored
        self.needs_weights = self.ignored is not None and not self.is_input

    def read_table(self, columns: Columns) -> None:
        super().read_table(columns)
        seen, names = set[float](), len(self.class_names or ())
        for count, values in enumerate(self.survey(_classes_in) if self.ignored != _WHITE else (), 1):
            seen |= _distinct(values) - {0, self.ignored}
            if seen and count >= (_MANY_MASKS if seen == {_WHITE} else _FEW_MASKS if 0 < names <= _WHITE else 1):
                break
        decided = self.settled.get("black_and_white")
        self.settled["black_and_white"] = seen == {_WHITE} and names in (0, 2) if decided is None else decided
        could_be_void = not self.settled["black_and_white"] and (len(seen) > 1 or decided is not None)
        self.settled["void"] = self.settled.get("void") or (could_be_void and _WHITE in seen and 0 < names <= _WHITE)
        self._adopt_survey()

    def decode(self, file: OpenedFile, *_: Any) -> Array:
        values = _classes_in(file)
        if self._black_and_white and (others := _distinct(values) - {0, _WHITE, self.ignored}):
            raise InputError(f"it holds {min(others)}, but other masks hold only 0 and 255, for two classes. {_ADVICE}")
        return np.where(values == _WHITE, values.dtype.type(1), values) if self._black_and_white else values

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        small = 0 <= value.min() <= value.max() < 256
        return {self.keywords[0]: np.array(value[:, :, 0], np.uint8 if small else np.int32, order="C")}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        mask = super().from_transform(result, value, call)
        if (blend := _blended_value(value, mask)) is not None:
            way_out = "Pass the mask as a mask, not as an image, and resample it with nearest interpolation."
            raise TransformError(f"blended the classes of the mask into the value {blend:g}. {way_out}")
        return mask

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        y = values["pixels"].squeeze(1 if self.planar else 3)
        ignored = y == self.ignored if self.needs_weights else None
        y, weights = y if ignored is None else y * ~ignored, self.pixel_weights(batch, ignored)
        if self.class_names is not None and y.max() >= len(self.class_names):
            row = batch.rows[np.argmax(y.max(axis=(1, 2)))]
            problem = f"row {row}: the mask {self.cells[row]} holds the value {y.max()},"
            raise InputError(f"{problem} but class_names has {len(self.class_names)} classes. {_ADVICE}")
        if weights is not None and self.class_weights is not None:
            weights = weights._replace(values=weights.values * self.class_weights[y])
        return y, weights


class DrawnMask(Mask):
    """`"segmentation"` from the column `outlines`. Later objects lie on top, and crowds are ignored."""

    take, read, names_files = Raster.take, Raster.read, False  # It has no files.

    def read_table(self, columns: Columns) -> None:
        (counts, parts), crowds, given = columns.outlines(self.column), columns.crowds(), self.class_names or []
        first = given[:1] if given and str(given[0]).strip("_").lower() in ("background", "bg") else []
        labels, names = columns.classes_of_objects("label", given[len(first) :] or None, counts)
        self.class_names, ends = [*(first or ["background"]), *names], np.cumsum(counts)[:-1]
        if self.ignored is None and any(map(len, crowds)):
            self.ignored = _WHITE if len(names) < _WHITE else 2**16 - 1
        self.needs_weights = self.ignored is not None
        rows = zip(crowds, np.split(parts["outlines"], ends), np.split(labels + 1, ends), strict=True)
        self.cells = object_column([([*under, *own], [self.ignored] * len(under) + list(y)) for under, own, y in rows])

    def identity(self) -> tuple[Any, ...]:
        return digest([each for cell in self.cells for each in cell[0]]), np.concatenate([y for _, y in self.cells])

    def warp(self, value: Any, warp: Warp) -> Any:
        self.write(value, warp, out := {"pixels": np.empty((*warp.canvas, 1), np.int32)})
        return out["pixels"]

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        if isinstance(value, np.ndarray):  # It was drawn for a transform.
            return super().write(value, warp, out)
        out["pixels"][...] = 0
        for outline, number in zip(*value, strict=True):
            draw(outline, warp, out["pixels"][:, :, 0], number)


def _classes_in(file: OpenedFile) -> Array:
    values = file.values()
    if values.dtype.kind == "f" and (values % 1).any():
        raise ImageError("it holds fractions, which are no class numbers")
    if values.shape[2] > 2 and (values[:, :, 1:3] != values[:, :, :1]).any():
        raise ImageError("it is in colour. Save class numbers, as grey or palette")
    if values.shape[2] in (2, 4) and np.ptp(alpha := values[:, :, -1:]):
        values = values if np.ptp(values[:, :, 0]) else (alpha > 0) * np.uint8(_WHITE)  # One paint on a clear layer.
        if len(_distinct(alpha)) > 2 or ((values[:, :, :1] > 0) != (alpha > 0)).any():
            raise ImageError("its alpha channel holds a drawing of its own. Save class numbers, as grey or palette")
    return values[:, :, :1].astype(np.uint8 if values.dtype in (np.uint8, np.bool_) else np.int32)


def _blended_value(before: Array, after: Array) -> float | None:
    """A value that shows that classes were interpolated, if there is one.

    A transform may renumber classes, or fill an area with a new one. A blend is a fraction, or else a new value
    between two old ones that forms only thin seams, while all old ones remain.
    """
    if after.dtype.kind == "f" and (fractions := after[np.abs(after - np.rint(after)) > 1e-3]).size:
        return float(fractions[0])
    old, new = _distinct(before), _distinct(after)
    if old <= new:
        for value in new - old:
            if min(old) < value < max(old) and not cv2.erode((after == value).astype(np.uint8), np.ones((3, 3))).any():
                return value
    return None


def _distinct(mask: Array) -> set[float]:
    """Looks only where the value changes, which is far quicker than sorting a whole mask."""
    flat = mask.ravel()
    return {flat[0].item(), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}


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
