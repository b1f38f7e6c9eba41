"""One row's path through a worker: read, size, transform, and fit into the batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.checks import finite_number, height_and_width, one_of, option
from keras_buckets.errors import ImageError, InputError, WorkerError
from keras_buckets.fields.base import Call, Spatial, TransformError
from keras_buckets.fields.layout import ArraySpec, Layout
from keras_buckets.fields.pairs import PairedPixels
from keras_buckets.fields.raster import ImagePixels
from keras_buckets.load.patch_layout import write_patches
from keras_buckets.load.transforms import SampleTransform, takes_rng
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.decode import Decoder
from keras_buckets.pixels.geometry import write
from keras_buckets.pixels.image_ref import ImageRef, RefBlock
from keras_buckets.pixels.padding import BACKGROUND, FILLS
from keras_buckets.pixels.reader import Offer, Reader, Store
from keras_buckets.plan.placement import Placement, Warps
from keras_buckets.plan.warp import TURNS, Size, Warp, oriented_size, whole
from keras_buckets.store.pack import Pack
from keras_buckets.workers.job import Buffer, Place

AFTER_TRANSFORM = "after_transform"  # As the key of a dict, it marks a pad_value that is in the transform's units.
_TRIALS = 15


@dataclass(frozen=True)
class SampleOptions:
    """What happens to each image after a cache or pack."""

    transform: Any = None
    output_size: Size | None = option(None, saved=True)
    pad_value: Any = option(BACKGROUND, saved=True)
    rescale: float | None = option(None, saved=True)
    on_error: str = "raise"

    def __post_init__(self) -> None:
        one_of("on_error", self.on_error, ("raise", "skip"))
        if isinstance(self.pad_value, str):
            one_of("pad_value, if it is no number,", self.pad_value, FILLS)
        else:
            finite_number("pad_value", self.padding)
        if self.rescale is not None and finite_number("rescale", self.rescale) <= 0:
            raise InputError(f"rescale is a factor above 0, such as 1 / 255, not {self.rescale!r}.")
        if self.transform is not None:
            takes_rng("transform", self.transform)
        if self.output_size is not None:
            object.__setattr__(self, "output_size", height_and_width("output_size", self.output_size))
            if self.transform is None:
                raise InputError(
                    "output_size declares the size that a transform gives, but there is no transform. "
                    'To resize, pass shapes=[(height, width)] and shape_mode="resize".'
                )

    @property
    def padding(self) -> Any:
        """`pad_value` as a number or the name of a fill."""
        return self.pad_value.get(AFTER_TRANSFORM) if isinstance(self.pad_value, Mapping) else self.pad_value

    @property
    def pads_in_file_units(self) -> bool:
        """Whether `pad_value` is a number that means a shade of the files."""
        return not isinstance(self.pad_value, str | Mapping)


class Fill(NamedTuple):
    """The task to load some rows into a batch of `length` rows, from position `start` on.

    `cells` has a list for each spatial field but the image. `copies` says which repeat of its row each one is.
    `planned` has each row's size after the sizing rule, `turn` and the step's scale. Under patch packing, `packed` has
    each image's row of tokens, its first token there, and its own canvas, which then take the place of `canvas`.
    `spatials` take the place of the job's own, once a `Probe` has adapted them to the transform.
    """

    refs: RefBlock
    cells: list[list[Any]]
    planned: list[list[int]]
    copies: list[int] | None
    epoch: int
    start: int
    length: int
    canvas: Size
    specs: tuple[ArraySpec, ...]
    placement: Placement
    spatials: Sequence[Spatial] | None = None
    packed: list[list[int]] | None = None


class Probe(NamedTuple):
    """The task to find out what the transform gives, from the first of these rows that can be read."""

    refs: RefBlock
    cells: list[list[Any]]
    planned: list[list[int]]
    placement: Placement


# The positions that could not be read, each with the reason, and what was decoded for the cache.
Report = tuple[list[tuple[int, str]], list[Offer]]


class _Sample(NamedTuple):
    """A row that has been read, on which the transform is tried."""

    ref: ImageRef
    values: list[Pixels]
    warps: Warps
    seed: int


class SampleJob:
    """Loads rows in a worker. It holds the options and no table, so it is small. `spatials[0]` is the image."""

    def __init__(
        self,
        decoder: Decoder,
        spatials: Sequence[Spatial],
        options: SampleOptions,
        *,
        store: Store | None = None,
        patch_size: int = 1,
    ) -> None:
        self._decoder, self._store, self._patch_size = decoder, store, patch_size
        self._spatials, self._options = spatials, options
        self._padded_alone: list[Spatial] = []
        keywords = [spatial.keyword for spatial in spatials if spatial.keyword is not None]
        self._transform = None if options.transform is None else SampleTransform(options.transform, keywords)

    def start(self, place: Place) -> None:
        self._decoder.may_hold_gil = place is not Place.THREAD
        if place is Place.PROCESS and isinstance(self._store, Pack):
            self._store.map()
        if place is Place.PROCESS and self._transform is not None:
            self._transform.enter_worker_process()

    def __call__(self, task: Fill | Probe, buffer: Buffer) -> Report | Sequence[Spatial] | None:
        reader = Reader(self._decoder, self._store)
        if isinstance(task, Probe):
            return self._probe(task)
        arrays = Layout(task.length, task.specs).rows_to_fill(buffer)
        images, failed = arrays[0], []
        only_reads = self._transform is None and len(arrays) == 1
        as_stored = images.dtype == self._decoder.options.dtype and images[0].flags.c_contiguous
        for number, ref in enumerate(task.refs.refs()):
            position, (height, width) = task.start + number, task.planned[number]
            place = (task.epoch, ref.row, task.copies[number] if task.copies else 0)
            try:
                if task.packed is not None:
                    row, first, down, across = task.packed[number]
                    warps = task.placement.warps(ref[2:4], ref.turn, (height, width), (down, across), place)
                    whole_image = np.empty((down, across, images.shape[2] // self._patch_size**2), images.dtype)
                    self._fill(task, ref, self._read(ref, [], reader), warps, place, [whole_image])
                    write_patches(whole_image, images[row, first:], self._patch_size)
                elif only_reads and not ref.turn and (ref.out_height, ref.out_width) == (height, width) == task.canvas:
                    out = images[position]
                    if (pixels := reader.image(ref, out if as_stored else None)) is not out:
                        write(pixels, out, self._options.rescale)
                else:
                    warps = task.placement.warps(ref[2:4], ref.turn, (height, width), task.canvas, place)
                    values = self._read(ref, [cells[number] for cells in task.cells], reader)
                    self._fill(task, ref, values, warps, place, [array[position] for array in arrays])
            except ImageError as error:
                if self._options.on_error == "raise":
                    raise
                failed.append((position, str(error).partition("\n")[0]))
        return failed, reader.offers

    def single(self, ref: ImageRef, seed: int, place: tuple[int, ...]) -> Pixels:
        """One image outside any batch, so that the transform may give it any size."""
        warp = whole(ref[2:4], TURNS[ref.turn], oriented_size((ref.out_height, ref.out_width), TURNS[ref.turn]))
        return self._transformed(ref, self._read(ref, [], Reader(self._decoder)), warp, None, seed, place)[0]

    def alone(self, ref: ImageRef, pixels: Pixels, warps: Warps, seed: int, place: tuple[int, ...]) -> Pixels:
        """One image that has been read, as it would lie in a batch, but with its channels last."""
        image, warp = self._spatials[0], warps.both()
        if self._transform is not None:
            sample, warp = _Sample(ref, [pixels], warps, seed), warps.after
            (pixels,) = self._transformed(ref, sample.values, warps.before, warp.size, seed, place)
            if warp.target.rounded_size() != warp.canvas:
                (image,) = self._padded_alone = self._padded_alone or self._with_transformed_padding(sample, [pixels])
        if isinstance(image, ImagePixels) and image.rescale is not None:
            return image.warp(pixels, warp, np.empty((*warp.canvas, pixels.shape[2]), np.float32))
        return image.warp(pixels, warp)

    def trials(self, task: Probe) -> Iterator[Pixels]:
        """What the transform makes of one image under several seeds. A little noise makes sure that flips show."""
        if (sample := self._first_readable(task)) is not None:
            image, *others = sample.values
            noise = np.random.default_rng(0).integers(2, size=image.shape).astype(image.dtype)
            noisy = image + noise / 1000 if image.dtype.kind == "f" else image ^ noise
            yield from (values[0] for values in self._trials(sample._replace(values=[noisy, *others])))

    def _read(self, ref: ImageRef, cells: list[Any], reader: Reader) -> list[Pixels]:
        return [spatial.read(cell, ref, reader) for spatial, cell in zip(self._spatials, [None, *cells], strict=True)]

    def _fill(
        self, task: Fill, ref: ImageRef, values: list[Pixels], warps: Warps, place: tuple[int, ...], outs: list[Pixels]
    ) -> None:
        if self._transform is None:
            warp = warps.both()
        else:
            warp = warps.after
            values = self._transformed(ref, values, warps.before, warp.size, task.placement.seed, place)
            image, out = values[0], outs[0]
            if image.shape[2] != out.shape[2] or (self._options.rescale is None and image.dtype != out.dtype):
                raise InputError(
                    f"{ref}: the transform gave {image.shape[2]} channels of {image.dtype}, but for another image "
                    f"{out.shape[2]} of {out.dtype}. Give the steps that change them a probability of 1."
                )
        for spatial, value, out in zip(task.spatials or self._spatials, values, outs, strict=True):
            spatial.warp(value, warp, out)

    def _transformed(
        self, ref: ImageRef, values: list[Pixels], warp: Warp, planned: Size | None, seed: int, place: tuple[int, ...]
    ) -> list[Pixels]:
        """Each spatial field after `warp` and the transform, which must give the `planned` size if there is one."""
        fields = [(spatial, spatial.warp(value, warp)) for spatial, value in zip(self._spatials, values, strict=True)]
        if self._transform is None:
            return [value for _, value in fields]
        call, given = Call(self._transform.style, warp.canvas, planned or warp.canvas), {}
        for spatial, value in fields:
            given.update(spatial.to_transform(value, call))
        result = self._transform(given, ref, seed, place)
        if planned is None:
            call = call._replace(after=np.shape(result["image"])[:2])
        try:
            return [spatial.from_transform(result, value, call) for spatial, value in fields]
        except TransformError as error:
            raise InputError(f"{ref}: the transform {error}") from None

    def _first_readable(self, task: Probe) -> _Sample | None:
        reader = Reader(self._decoder, self._store)
        for number, (ref, (height, width)) in enumerate(zip(task.refs.refs(), task.planned, strict=True)):
            try:
                values = self._read(ref, [cells[number] for cells in task.cells], reader)
            except ImageError:
                continue  # An unreadable image is reported later, when its batch is read.
            warps = task.placement.warps(ref[2:4], ref.turn, (height, width), (height, width), (0, ref.row, 0))
            return _Sample(ref, values, warps, task.placement.seed)
        return None

    def _trials(self, sample: _Sample) -> Iterator[list[Pixels]]:
        ref, values, (before, after), seed = sample
        for epoch in range(_TRIALS):  # Each gets copies, since a transform may work in place.
            copies = [value.copy() for value in values]
            yield self._transformed(ref, copies, before, after.size, seed, (epoch, ref.row, 0))

    def _probe(self, task: Probe) -> Sequence[Spatial] | None:
        """The spatial fields with the channels, dtype and padding that they have after the transform."""
        if (sample := self._first_readable(task)) is None:
            return None
        results = next(self._trials(sample))
        image, *others = self._with_transformed_padding(sample, results)
        assert isinstance(image, ImagePixels)
        return [replace(image, channels=results[0].shape[2], dtype=results[0].dtype.name), *others]

    def _with_transformed_padding(self, sample: _Sample, results: list[Pixels]) -> list[Spatial]:
        """The spatial fields, each with the shade that the transform gives to `pad_value`, if it may scale the pixels.

        That shade is the median of what blank images of `pad_value` become, so that random steps do not count.
        """
        spatials, values, shade = list(self._spatials), list(sample.values), self._options.padding
        scaled = {
            number: spatial
            for number, (spatial, before, after) in enumerate(zip(spatials, values, results, strict=True))
            if isinstance(spatial, ImagePixels | PairedPixels)
            and (after.dtype != before.dtype or after.dtype.kind == "f")
        }
        if not scaled or not self._options.pads_in_file_units:
            return spatials
        for number in scaled:
            blank = np.full_like(values[number], shade)
            # The image's extremes stay, for a transform that stretches them to a range.
            blank[0, 0], blank[-1, -1] = np.nanmin(values[number]), np.nanmax(values[number])
            values[number] = blank
        try:
            trials = [
                [np.median(trial[number], axis=(0, 1)) for number in scaled]
                for trial in self._trials(sample._replace(values=values))
            ]
        except WorkerError as error:
            raise InputError(
                f"The transform fails on a blank image, so the shade of pad_value={shade} after it is unknown. "
                f'Pass pad_value="background".\n{error}'
            ) from error
        for (number, spatial), shades in zip(scaled.items(), zip(*trials, strict=True), strict=True):
            spatials[number] = spatial.padded_with(tuple(np.median(shades, axis=0).tolist()))
        return spatials
