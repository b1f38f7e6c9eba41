"""From loaded pixels to a finished batch: filler, skipped rows, targets, weights and the batch transform."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, BoolArray, FloatArray, IntArray, leaves, mapped, oriented_size
from keras_buckets.errors import InputError, listing, warn
from keras_buckets.fields.base import BatchContext, Field, Weights
from keras_buckets.fields.collection import Fields
from keras_buckets.fields.raster import Image, Raster
from keras_buckets.load.batch_transform import BatchTransform, Contents
from keras_buckets.load.patch_layout import packed_inputs
from keras_buckets.options import IMAGE_KEY, MASK_KEY, TRANSFORMERS, Options
from keras_buckets.plan.base import Plan, Slots, Step
from keras_buckets.plan.placement import Warps
from keras_buckets.plan.streams import Stream, generator
from keras_buckets.plan.warp import Warp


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
