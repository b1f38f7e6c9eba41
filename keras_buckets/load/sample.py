"""One row's path through a worker: read, size, transform, and fit into the batch or its row of patches."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, IntArray, Size, places_in_runs
from keras_buckets.errors import ImageError, InputError, WorkerError
from keras_buckets.fields.base import ArraySpec, Layout, WorkerField
from keras_buckets.fields.raster import Raster
from keras_buckets.load.transforms import SampleTransform, reseed_generators
from keras_buckets.options import PATCH_KEYS, Options
from keras_buckets.pixels.decode import Decoder, ImageRef, RefBlock
from keras_buckets.pixels.geometry import PixelForm, pad, write
from keras_buckets.plan.base import Slots, Step
from keras_buckets.plan.placement import Placement, Warps, fixed_place
from keras_buckets.plan.warp import Warp
from keras_buckets.sources import DOWNLOADS, Downloads
from keras_buckets.store.cache import ImageReader, Kept, Store
from keras_buckets.store.pack import Pack
from keras_buckets.workers.process import Buffer, RunsIn

_TRIALS = 15
Forms = dict[int, PixelForm]  # What a transform makes of some rasters, under their numbers among the fields.
Report = tuple[list[tuple[int, str]], list[Kept]]  # The positions that failed, and what was written to the cache.


def layout_of(step: Step, fields: Sequence[WorkerField], patch_size: int | None) -> Layout:
    """A step's buffer. Under patch packing it holds rows of tokens."""
    if step.slots is None or patch_size is None:
        return Layout(len(step.rows), [field.specs(step.canvas) for field in fields])
    patch = fields[0].specs((patch_size, patch_size))["pixels"]
    return Layout(step.slots.shape[0], [{"pixels": ArraySpec((step.canvas[0], math.prod(patch.shape)), patch.dtype)}])


def write_patches(pixels: Array, tokens: Array, patch_size: int) -> None:
    """Write an image of whole patches to the start of `tokens`, each patch by row, column and channel."""
    height, width, channels = pixels.shape
    down, across, line = height // patch_size, width // patch_size, patch_size * channels
    patches = pixels.reshape(down, patch_size, across, line).swapaxes(1, 2)
    tokens[: down * across].reshape(down, across, patch_size, line)[...] = patches


def packed_inputs(patches: Array, slots: Slots, patch_size: int, failed: IntArray) -> dict[str, Array]:
    """`x` for the `patches` that have been written. All other tokens become zeros, as do the `failed` images."""
    grids = slots.canvases // patch_size
    counts = grids.prod(axis=1)
    counts[failed] = 0
    within = places_in_runs(counts)
    tokens = np.repeat(slots.token_rows, counts), np.repeat(slots.firsts, counts) + within
    positions, segments = np.zeros((*patches.shape[:2], 2), np.int32), np.zeros(patches.shape[:2], np.int32)
    positions[tokens] = np.column_stack(np.divmod(within, np.repeat(grids[:, 1], counts)))
    segments[tokens] = np.repeat(slots.slots + 1, counts)
    patches[segments == 0] = 0
    return dict(zip(PATCH_KEYS, (patches, positions, segments), strict=True))


def by_image(output: Array, slots: Slots, patch_size: int, tokens: int) -> list[Array]:
    """Each image's part of a model's output: its slot, or its tokens as a grid."""
    if output.ndim < 2 or len(output) < slots.shape[0] or output.shape[1] not in (slots.shape[1], tokens):
        raise InputError(
            f"The model gave an output of shape {output.shape}. Under patch packing it must begin with {slots.shape} "
            f"for the slots, as SegmentPooling({slots.shape[1]}) gives, or {(slots.shape[0], tokens)} for the tokens."
        )
    if output.shape[1] == slots.shape[1]:
        return list(output[slots.token_rows, slots.slots])
    places = zip(slots.token_rows.tolist(), slots.firsts.tolist(), (slots.canvases // patch_size).tolist(), strict=True)
    return [output[row, at : at + h * w].reshape(h, w, *output.shape[2:]) for row, at, (h, w) in places]


class Task(NamedTuple):
    """Some rows of a `step`, from position `start` on. Without a step, they are rows to try the transform on. `cells`
    has a list for each field, and `planned` each row's size after the sizing rule, `turn` and the step's scale."""

    refs: RefBlock
    cells: list[list[Any]]
    planned: list[list[int]]
    placement: Placement
    step: Step | None = None
    start: int = 0
    layout: Layout | None = None
    forms: Forms | None = None
    downloads: Downloads | None = None

    def draw(self, number: int) -> tuple[int, ...]:
        """The epoch, the row and its repeat, which with the seed decide all that is random about a sample."""
        step, row = self.step, self.refs.rows[number]
        repeat = step.copies.item(self.start + number) if step and step.copies is not None else 0
        return step.epoch if step else 0, row, repeat

    def warps(self, number: int, ref: ImageRef) -> Warps:
        height, width = self.planned[number]
        canvas = self.step.canvas_of(self.start + number) if self.step else (height, width)
        return self.placement.warps(ref.size, ref.turn, (height, width), canvas, self.draw(number))


class Sample(NamedTuple):
    """A row that has been read, with a value for each field. The transform must give it the `size`, if there is one."""

    ref: ImageRef
    values: list[Any]
    before: Warp
    size: Size | None
    seed: int
    draw: tuple[int, ...]


def adopt(fields: Sequence[Any], forms: Forms) -> None:
    for number, form in forms.items():
        fields[number].form = form


class SampleJob:
    """Loads rows in a worker. It holds the options and no table, so it is small. The first field is the image."""

    def __init__(self, fields: Sequence[WorkerField], options: Options, store: Store | None = None) -> None:
        self.decoder, self._store = Decoder(options.pixels, options.table.storage_options), store
        self.fields, self._options = [field.for_workers() for field in fields], options.sample
        self._patch_size = options.plan.patch_size or 1
        self._rasters = {number: field for number, field in enumerate(self.fields) if isinstance(field, Raster)}
        transform = options.sample.transform
        self._transform = None if transform is None else SampleTransform(transform, self.fields)

    def start(self, runs_in: RunsIn) -> None:
        self.decoder.may_hold_gil = runs_in is not RunsIn.THREAD
        if runs_in is RunsIn.PROCESS and isinstance(self._store, Pack):
            self._store.map()
        if runs_in is RunsIn.PROCESS and self._transform is not None:
            reseed_generators(self._options.transform)

    def __call__(self, task: Task, buffer: Buffer) -> Report | Forms | None:
        try:
            DOWNLOADS.set(task.downloads)
            return self.probe(task) if task.step is None else self.fill(task, buffer)
        finally:
            DOWNLOADS.set(None)

    def fill(self, task: Task, buffer: Buffer, given: Mapping[str, bytes] | None = None) -> Report:
        """Write the task's rows into their batch. See `ImageReader` for `given`."""
        reader, step, failed = ImageReader(self.decoder, self._store, given), task.step, []
        assert step is not None and task.layout is not None
        adopt(self.fields, task.forms or {})
        arrays = task.layout.arrays(buffer, to_fill=True)
        images, only_reads = arrays[0]["pixels"], self._transform is None and len(arrays) == 1 and step.slots is None
        form, as_stored = (
            self._rasters[0].form,
            images.dtype == self.decoder.options.dtype and images[0].flags.c_contiguous,
        )
        for number, ref in enumerate(task.refs.refs()):
            position = task.start + number
            try:
                is_ready = only_reads and not ref.turn and ref.stored_size == tuple(task.planned[number])
                if is_ready and ref.stored_size == step.canvas:
                    out = images[position]
                    if (pixels := reader.image(ref, out if as_stored else None)) is not out:
                        write(pixels, out, form.rescale)
                elif is_ready and (place := fixed_place(task.placement, ref.stored_size, step.canvas)):
                    write(reader.image(ref), (out := images[position])[place], form.rescale)
                    pad(out, *place, form.padding, form.rescale)
                elif step.slots is None:
                    outs = [{name: array[position, ...] for name, array in each.items()} for each in arrays]
                    self._fill(task, number, ref, reader, outs)
                else:
                    out = np.empty((*step.canvas_of(position), images.shape[2] // self._patch_size**2), images.dtype)
                    self._fill(task, number, ref, reader, [{"pixels": out}])
                    tokens = images[step.slots.token_rows[position], step.slots.firsts[position] :]
                    write_patches(out, tokens, self._patch_size)
            except ImageError as error:
                if self._options.on_error == "raise":
                    raise
                failed.append((position, str(error).partition("\n")[0]))
        return failed, reader.kept

    def _warped(self, sample: Sample) -> list[Any]:
        return [field.warp(value, sample.before) for field, value in zip(self.fields, sample.values, strict=True)]

    def make_sample(self, sample: Sample) -> list[Any]:
        """Each field's value after the sample's warp and the transform."""
        values, transform = self._warped(sample), self._transform
        return values if transform is None else transform(values, sample.size, sample.ref, sample.seed, sample.draw)

    def _read(self, task: Task, number: int, ref: ImageRef, reader: ImageReader, warps: Warps) -> Sample:
        values = [field.read(cells[number], ref, reader) for field, cells in zip(self.fields, task.cells, strict=True)]
        return Sample(ref, values, warps.before, warps.after.size, task.placement.seed, task.draw(number))

    def _fill(self, task: Task, number: int, ref: ImageRef, reader: ImageReader, outs: list[dict[str, Array]]) -> None:
        sample = self._read(task, number, ref, reader, warps := task.warps(number, ref))
        values = sample.values if self._transform is None else self.make_sample(sample)
        warp = warps.both() if self._transform is None else warps.after
        for at, (channels, dtype, *_, rescale) in (task.forms or {}).items():
            if values[at].shape[2] != channels or (rescale is None and values[at].dtype != dtype):
                problem = f"{ref}: the transform gave {values[at].shape[2]} channels of {values[at].dtype}, but for"
                raise InputError(f"{problem} another image {channels} of {dtype}. Give such steps a probability of 1.")
        for field, value, out in zip(self.fields, values, outs, strict=True):
            field.write(value, warp, out)

    def first_readable(self, task: Task, given: Mapping[str, bytes] | None = None) -> Sample | None:
        """An unreadable image is reported later, when its batch is read."""
        reader = ImageReader(self.decoder, self._store, given)
        for number, ref in enumerate(task.refs.refs()):
            with contextlib.suppress(ImageError):
                return self._read(task, number, ref, reader, task.warps(number, ref))
        return None

    def trials(self, sample: Sample) -> Iterator[list[Any]]:
        """The sample under several seeds. Each trial gets copies, since a transform may work in place."""
        for epoch in range(_TRIALS):
            values = copy.deepcopy(sample.values)
            yield self.make_sample(sample._replace(values=values, draw=(epoch, sample.ref.row, 0)))

    def moves_pixels(self, sample: Sample) -> bool:
        return self._transform is not None and self._transform.moves_pixels(self._warped(sample))

    def probe(self, task: Task, given: Mapping[str, bytes] | None = None) -> Forms | None:
        """The channels and dtype that the transform gives to each picture, and the shade that it gives to `pad_value`.
        That shade is the median of what blank images of `pad_value` become, so that random steps do not count."""
        if (sample := self.first_readable(task, given)) is None:
            return None
        if self._transform is not None:
            self._transform.check(self._warped(sample))
        results, values, shade = next(self.trials(sample)), list(sample.values), self._options.padding
        forms, scaled = {}, []
        for number, field in self._rasters.items():
            before, after = values[number], results[number]
            if field.is_picture:
                forms[number] = field.form._replace(channels=after.shape[2], dtype=after.dtype.name)
                if self._options.pads_in_file_units and (after.dtype != before.dtype or after.dtype.kind == "f"):
                    values[number] = blank = np.full_like(before, shade)
                    blank[0, 0], blank[-1, -1] = np.nanmin(before), np.nanmax(before)  # For a stretch to a range.
                    scaled.append(number)
        try:
            trials = self.trials(sample._replace(values=values)) if scaled else ()
            shades = [{number: np.median(trial[number], axis=(0, 1)) for number in scaled} for trial in trials]
        except WorkerError as error:
            problem = f"The transform fails on a blank image, so the shade of pad_value={shade} after it is unknown."
            raise InputError(f'{problem} Pass pad_value="background".\n{error}') from error
        medians = {number: np.median([each[number] for each in shades], axis=0).tolist() for number in scaled}
        return forms | {number: forms[number]._replace(padding=tuple(each)) for number, each in medians.items()}
