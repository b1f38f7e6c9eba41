"""From loaded pixels to a finished batch: filler, skipped rows, targets, weights and the batch transform."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, BoolArray, FloatArray, IntArray, Size, leaves, mapped, oriented_size, to_numpy
from keras_buckets.errors import InputError, listing, takes_rng, warn
from keras_buckets.fields.base import BatchContext, Field, Weights, WorkerField
from keras_buckets.fields.collection import Fields
from keras_buckets.fields.raster import Image, Raster
from keras_buckets.load.sample import packed_inputs
from keras_buckets.load.transforms import TRIALS, has_moved, marked
from keras_buckets.options import IMAGE_KEY, MASK_KEY, TRANSFORMERS, Options
from keras_buckets.patching import patched
from keras_buckets.plan.base import Plan, Slots, Step
from keras_buckets.plan.placement import Warps
from keras_buckets.plan.streams import Stream, generator
from keras_buckets.plan.warp import Warp

_MIXING = {"MixUp", "CutMix", "Mosaic"}


@dataclass
class Contents:
    rasters: dict[Raster, Array]  # The pixels of each raster, the image first.
    labels: dict[Field, Array]  # The targets that do not lie on the pixels.
    weights: Array | None  # The weights that the user gave to the rows, if any.
    inside: Array | None  # (rows, height, width) and false on padding, if that is needed.


def _from_keras(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def _keras_kinds(step: Any) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__ if _from_keras(kind)}


def _is_image_layer(step: Any) -> bool:
    """Whether it takes a dict of images and targets. A subclass with a `call` of its own may not."""
    kinds = _keras_kinds(step)
    return bool(kinds & _MIXING) or ("BaseImagePreprocessingLayer" in kinds and _from_keras(type(step).call))


def _steps_of(transform: Any) -> list[Any]:
    """The layers of a `Pipeline` or `Sequential`, since not all of them take the same arguments."""
    if _keras_kinds(transform) & {"Pipeline", "Sequential"} and _from_keras(type(transform).call):
        steps = [step for layer in transform.layers for step in _steps_of(layer)]
        if any(map(_is_image_layer, steps)):
            return steps
    return [transform]


class BatchTransform:
    """It sees images in the batch's data format, unless it is a Keras layer that states another."""

    def __init__(self, options: Options, fields: Fields) -> None:
        self._transform = transform = options.batch.batch_transform
        self._steps, self._takes_rng = _steps_of(transform), takes_rng("batch_transform", transform)
        self._axis, self._image = 1 if options.batch.channels_first else -1, fields.image
        self._rasters = [field for field in fields.in_workers if isinstance(field, Raster)]
        mixing = sorted({kind for step in self._steps for kind in _keras_kinds(step) & _MIXING})
        for field in fields.all[1:]:
            follows = isinstance(field, Raster) and field.factor == 1
            if isinstance(field, WorkerField) and field.keywords and not follows:
                problem = "batch_transform would move the pixels, but not boxes, keypoints or a target of another size."
                raise InputError(f"{problem} Augment with transform=, or change both with map_batch=.")
            if field.per_pixel and "MixUp" in mixing:
                raise InputError("MixUp blends whole images, which would blend the classes of masks. Use CutMix.")
            if mixing and not (field.per_pixel or field.mixable or field.is_input):
                problem = f"{mixing[0]} mixes the labels of several images, which class numbers cannot express."
                raise InputError(f'{problem} Pass label_mode="categorical", with a loss that suits it.')

    def _moving_trials(self, canvas: Size, rows: int) -> Iterator[list[bool]]:
        """For each trial in which a mark on the image moved, whether each further raster stayed as it was."""
        blacks = {each: np.zeros((*canvas, each.form.channels), each.form.dtype) for each in self._rasters}
        marks = {field: marked(black, None if field.is_picture else 1) for field, black in blacks.items()}
        for number in range(TRIALS):
            results = []
            for images in (marks, blacks):
                batches = {key: np.moveaxis(np.stack([x] * rows), -1, self._axis) for key, x in images.items()}
                with np.errstate(all="ignore"):
                    self(contents := Contents(batches, {}, None, None), 0, (number,))
                results.append([np.moveaxis(each, self._axis, -1)[0] for each in contents.rasters.values()])
            if results[0][0].ndim == 3 and has_moved(canvas, results[0][0], results[1][0]):
                yield list(map(np.array_equal, list(marks.values())[1:], results[0][1:]))

    def moves_pixels(self, canvas: Size) -> bool:
        """An image layer does so if it touches masks, however rarely it acts. Any other step has to be tried."""
        blank = np.zeros((1, *canvas, self._image.form.channels), np.float32)
        layers = [step for step in self._steps if _is_image_layer(step) and not _keras_kinds(step) & _MIXING]
        declared = any(_touches_masks(layer, blank) for layer in layers)
        return declared or next(self._moving_trials(canvas, 1), None) is not None

    def check(self, canvas: Size, rows: int, *, marks_padding: bool) -> None:
        """Refuse a function that moves the images, if it leaves a raster or the marks of the padding behind."""
        doubtful = (marks_padding or len(self._rasters) > 1) and not any(map(_is_image_layer, self._steps))
        for stayed in self._moving_trials(canvas, rows) if doubtful else ():
            if marks_padding or any(stayed):
                what = "the padding that return_mask or the weights mark" if marks_padding else "their masks"
                raise InputError(f"batch_transform moves the images, but not {what}. Use transform= or a Keras layer.")

    def __call__(self, contents: Contents, seed: int, draw: tuple[int, ...]) -> None:
        """Change the `contents`. Every raster but the image keeps its dtype."""
        extra = {"rng": generator(seed, Stream.BATCH, *draw)} if self._takes_rng else {}
        for step in self._steps:
            stated = getattr(step, "data_format", None)
            axis = 1 if stated == "channels_first" else -1 if stated == "channels_last" else self._axis
            images, *others = (np.moveaxis(pixels, self._axis, axis) for pixels in contents.rasters.values())
            inside = None if contents.inside is None else np.expand_dims(contents.inside, axis)
            if _is_image_layer(step):
                moved, others, inside = _through_layer(step, contents, images, others, inside)
            elif step is self._transform and others:
                returned = step({"images": images, "segmentation_masks": np.concatenate(others, axis)}, **extra)
                moved = to_numpy(returned["images"])
                ends = np.cumsum([each.shape[axis] for each in others[:-1]], dtype=int)
                others = np.split(to_numpy(returned["segmentation_masks"]), ends, axis)
            else:
                moved = to_numpy(step(images, **extra))
            size = slice(2, 4) if axis == 1 else slice(1, 3)
            if moved.shape[:1] != images.shape[:1] or (inside is not None and moved.shape[size] != images.shape[size]):
                problem = f"batch_transform turned a batch of shape {images.shape} into {moved.shape}."
                raise InputError(f"{problem} It must keep the rows, and with return_mask or masks their size.")
            contents.inside = None if inside is None else inside.squeeze(axis)
            for (field, before), after in zip(contents.rasters.items(), (moved, *others), strict=True):
                after = after if axis == self._axis else np.ascontiguousarray(np.moveaxis(after, axis, self._axis))
                contents.rasters[field] = after if field is self._image else _like(before, after, field)


def _touches_masks(layer: Any, blank: Array) -> bool:
    images = np.moveaxis(blank, -1, 1) if layer.data_format == "channels_first" else blank
    images = sys.modules["keras"].ops.convert_to_tensor(images)
    drawn = layer.get_random_transformation(images, training=True)
    return layer.transform_segmentation_masks(images, drawn, training=True) is not images


def _through_layer(
    layer: Any, contents: Contents, images: Array, others: list[Array], inside: Array | None
) -> tuple[Array, list[Array], Array | None]:
    """Apply one draw of a Keras image layer to the images, the `others` and the padding, and mix the labels.
    The layer's own call would resample masks as it does images, and before Keras 3.16 it overwrites its draw."""
    keras, mixing = sys.modules["keras"], bool(_keras_kinds(layer) & _MIXING)
    drawn = layer.get_random_transformation(keras.ops.convert_to_tensor(images), training=True)

    def through(method: Any, array: Array, *, nearest: bool = False, fill: float | None = None) -> Array:
        given = keras.ops.convert_to_tensor(array if array is images else array.astype(np.float32))
        own = mapped(lambda part: keras.ops.copy(part) if keras.ops.is_tensor(part) else part, drawn)
        settings = [(layer, "interpolation", "nearest")] * nearest + [(layer, "fill_value", fill)] * (fill is not None)
        with patched(settings):
            return array if (result := method(given, own, training=True)) is given else to_numpy(result)

    def followed(plane: Array, fill: float | None, *, is_picture: bool = False) -> Array:
        """A change of colour leaves the plane alone."""
        moved = through(layer.transform_segmentation_masks, plane, nearest=True, fill=fill)
        return through(layer.transform_images, plane) if is_picture and moved is not plane else moved

    labels = contents.labels
    if mixing and labels:  # All labels and the weights are the columns of one matrix, so they are mixed alike.
        arrays = [*labels.values(), *([] if contents.weights is None else [contents.weights])]
        matrix = np.concatenate([each.reshape(len(each), -1) for each in arrays], axis=1)
        ends = np.cumsum([y[0].size for y in labels.values()])
        *columns, rest = np.split(through(layer.transform_labels, matrix).astype(np.float32), ends, 1)
        labels.update({key: new.reshape(labels[key].shape).copy() for key, new in zip(labels, columns, strict=True)})
        contents.weights = None if contents.weights is None else rest[:, 0]
    elif len(labels) == 1 and not _from_keras(type(layer).transform_labels):
        labels.update({key: through(layer.transform_labels, y).astype(y.dtype) for key, y in labels.items()})
    pairs = zip(others, list(contents.rasters)[1:], strict=True)
    others = [followed(plane, field.no_value, is_picture=field.is_picture) for plane, field in pairs]
    if inside is not None and not _keras_kinds(layer) & {"MixUp"}:
        inside = np.abs(followed(inside, 0.0) - 1.0) < 0.5
    return through(layer.transform_images, images), others, inside


def _like(before: Array, after: Array, field: Raster) -> Array:
    whole = np.rint(after) if after.dtype.kind == "f" and before.dtype.kind != "f" else after
    if field.holds_class_numbers and (np.abs(after - whole) > 1e-3).any():
        problem = "batch_transform blended the classes of the masks into fractions."
        raise InputError(f"{problem} It must resample masks with nearest interpolation. Or augment with transform=.")
    return whole.astype(before.dtype, order="C")


@dataclass(frozen=True)
class BatchInfo:
    """What `map_batch` is told. Each field can be read as `info.rows` or as `info["rows"]`."""

    rows: IntArray  # The table position of each image. Filler has that of the row which it repeats.
    original_size: IntArray  # (n, 2): each image's height and width in the table.
    # (n, 2), as (x, y). A point of the image, after `turn`, lies at `point * scale + offset` in the batch.
    scale: FloatArray
    offset: FloatArray  # (n, 2), as (x, y). It is negative where the image was cut.
    rng: np.random.Generator  # A generator that depends only on the seed, the epoch, the batch and the rank.

    @classmethod
    def of(cls, rows: IntArray, warps: Sequence[Warp], rng: np.random.Generator) -> "BatchInfo":
        sizes = np.array([oriented_size(warp.size, warp.orientation) for warp in warps], np.int64).reshape(-1, 2)
        both = np.array([warp.scale_and_offset() for warp in warps], np.float32).reshape(-1, 2, 2)
        return cls(rows.copy(), sizes, both[:, 0].copy(), both[:, 1].copy(), rng)

    def in_slots(self, slots: Slots) -> "BatchInfo":
        """Under patch packing each array begins with (n, slots). An empty slot has the row -1, and zeros."""
        size, scale, offset = slots.spread(self.original_size), slots.spread(self.scale), slots.spread(self.offset)
        return BatchInfo(slots.spread(self.rows, -1), size, scale, offset, self.rng)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass
class Batch:
    """Each field is an array, or a dict of arrays such as boxes and their labels."""

    inputs: dict[str, Any]  # The image or its patches, the mask of its padding, and the further inputs.
    targets: dict[str, Any]  # The targets, if the table has any.
    weights: dict[str, Weights]  # Those of each target, if the batches carry weights.
    row_weights: Weights | None  # Those of the rows or slots, if the batches carry weights.
    real: BoolArray  # For each image, whether it is neither filler nor skipped.
    inside: BoolArray | None  # It is false on the padding, if anything needs to know.
    info: Callable[[], BatchInfo]  # Gives what `map_batch` is told.


class Loaded(NamedTuple):
    """A step, each field's filled arrays, the positions that failed with their reasons, and where the rows lie."""

    step: Step
    arrays: list[dict[str, Array]]
    failed: list[tuple[int, str]]
    warps: Callable[[], list[Warps]]


class Assembler:
    """Every batch gets the same structure: if any can need weights, all carry them.

    `skipped` maps the rows that could not be read to the reason. It is shared by all plans over one table.

    Attributes:
        per_pixel: Whether any target lies on the pixels.
        has_gaps: Whether some rows, slots or pixels of the batches must not count.
    """

    def __init__(self, options: Options, fields: Fields, plan: Plan, skipped: dict[int, str]) -> None:
        self._options, self._fields, self._plan, self._skipped = options, fields, plan, skipped
        if options.plan.patch_size is not None and len(fields.in_workers) > 1:
            raise InputError("Patch packing takes no further files, and no targets on the pixels. Use max_shapes.")
        self.transform = None if options.batch.batch_transform is None else BatchTransform(options, fields)
        targets, self._checked = fields.targets.values(), False
        self.per_pixel = any(field.per_pixel for field in targets)
        needed = options.sample.on_error == "skip" or any(field.needs_weights for field in targets)
        self.has_gaps = bool(targets) and (needed or plan.weight > 1 or (self.per_pixel and plan.may_pad))
        asked = fields.row_weights is not None or any(field.class_weights is not None for field in targets)
        self._weighted = plan.may_fill or asked or self.has_gaps
        has_mask = options.batch.return_mask or (options.plan.batch_format == TRANSFORMERS and plan.may_pad)
        self._needs_inside = has_mask or (self.per_pixel and self._weighted)

    def __call__(self, loaded: Loaded, index: int, served: Mapping[Field, Array] | None = None) -> Batch:
        """Batch `index`. `served` holds the values of the inputs that come from a client, and not from a table."""
        options, fields, step = self._options, self._fields, loaded.step
        self._note_skipped(loaded)
        shown, real = self._fill_gaps(loaded)
        rows, draw = step.rows.take(shown), (step.epoch, index, self._plan.ranks.rank)

        def warps() -> list[Warps]:
            return list(map(loaded.warps().__getitem__, shown.tolist()))

        def info() -> BatchInfo:
            rng = generator(options.plan.seed, Stream.MAP_BATCH, *draw)
            found = BatchInfo.of(rows, [each.both() for each in warps()], rng)
            return found if step.slots is None else found.in_slots(step.slots)

        values: dict[Field, Any] = dict(zip(fields.in_workers, loaded.arrays, strict=True))
        values |= served or {field: field.take(rows) for field in fields.all if field not in values}
        of_rows, inside = None if fields.row_weights is None else fields.row_weights[rows], None
        if self._needs_inside:
            inside = np.zeros((len(rows), *step.canvas), bool)
            for flags, each in zip(inside, warps(), strict=True):
                flags[each.after.target.slices()] = True
        if self.transform is not None:
            if not self._checked:
                self.transform.check(step.canvas, len(rows), marks_padding=self._needs_inside and self._plan.may_pad)
                self._checked = True
            of_rows, inside = self._transformed(self.transform, values, of_rows, inside, draw)
        factors = 1 if of_rows is None else of_rows
        weights = Weights(self._plan.weights(len(rows), real) * factors, real) if self._weighted else None
        batch = Batch({}, {}, {}, weights, real, inside, info)
        context = BatchContext(rows, step.canvas, weights, inside)
        for field in fields.all:
            (batch.inputs if field.is_input else batch.targets)[field.name], own = field.finish(values[field], context)
            if own is not None and not field.is_input:
                batch.weights[field.name] = own
            if field is fields.image and options.batch.return_mask and inside is not None:
                batch.inputs[MASK_KEY] = np.expand_dims(inside, 1 if options.batch.channels_first else -1)
        return batch if step.slots is None else self._in_slots(batch, step.slots, np.flatnonzero(~real))

    def _transformed(
        self, transform: BatchTransform, values: dict[Field, Any], of_rows: Any, inside: Any, draw: tuple[int, ...]
    ) -> tuple[Any, Any]:
        """Pass the `values` through the batch transform, and rescale them. Return the weights and the padding too."""
        rasters = {field: each["pixels"] for field, each in values.items() if isinstance(field, Raster)}
        labels = {field: values[field] for field in self._fields.targets.values() if field not in rasters}
        transform(contents := Contents(rasters, labels, of_rows, inside), self._options.plan.seed, draw)
        for field, pixels in contents.rasters.items():
            if isinstance(field, Image) and field.scaling is not None:
                given, pixels = pixels, np.empty(pixels.shape, np.float32)
                axes = (0, 2, 3, 1) if field.planar else (0, 1, 2, 3)
                field.scaling.apply(given.transpose(axes), pixels.transpose(axes))
            values[field] = {"pixels": pixels}
        values |= contents.labels
        return contents.weights, contents.inside

    def _in_slots(self, batch: Batch, slots: Slots, failed: IntArray) -> Batch:
        """A slot that is empty, or whose image is unreadable, has no tokens and weight zero."""
        patches = packed_inputs(batch.inputs.pop(IMAGE_KEY), slots, self._options.plan.patch_size or 1, failed)
        weights = batch.row_weights and Weights(*map(slots.spread, batch.row_weights[:2]))
        inputs, targets = mapped(slots.spread, (batch.inputs, batch.targets))
        return Batch(patches | inputs, targets, {}, weights, batch.real, None, batch.info)

    def _note_skipped(self, loaded: Loaded) -> None:
        step, failed = loaded.step, loaded.failed
        if self._skipped:  # A row that failed earlier may have been read this time.
            for row in np.delete(step.rows[: step.real], [at for at, _ in failed if at < step.real]).tolist():
                self._skipped.pop(row, None)
        fresh = {int(step.rows[at]): message for at, message in failed if step.rows[at] not in self._skipped}
        self._skipped.update(fresh)
        if fresh:
            warn(f"Skipped, with weight zero (see summary().skipped_rows):{listing(list(fresh.values()))}")

    def _fill_gaps(self, loaded: Loaded) -> tuple[IntArray, BoolArray]:
        """Put repeats in place of filler and of unreadable rows. Return what each position shows, and which count."""
        step, shown = loaded.step, np.arange(len(loaded.step.rows))
        if step.real == len(shown) and not loaded.failed:
            return shown, shown >= 0
        read = shown < (step.real or 1)
        read[[position for position, _ in loaded.failed]] = False
        if step.slots is None and not read.all():
            good, gaps = np.flatnonzero(read), np.flatnonzero(~read)
            shown[gaps] = np.resize(good, len(gaps)) if len(good) else gaps
            for array, gap in itertools.product(leaves(loaded.arrays), gaps):
                array[gap] = array[shown[gap]] if len(good) else 0
        return shown, read & (step.real > 0)
