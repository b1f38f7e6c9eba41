"""What a worker does with its share of a batch: each image goes from its source to its place in the buffer."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_buckets.checks import finite_number, height_and_width, one_of
from keras_buckets.errors import ImageError, InputError
from keras_buckets.load.pixels import geometry
from keras_buckets.load.pixels.decode import Decoder
from keras_buckets.load.pixels.resize import resize
from keras_buckets.load.pool.pool import ALIGNMENT
from keras_buckets.load.pool.threads import Buffer
from keras_buckets.load.spec import FILE, WANTED, Box, ImageRef, Pixels
from keras_buckets.load.store import codec
from keras_buckets.load.store.pack import Pack
from keras_buckets.load.transforms import SampleTransform


@dataclass(frozen=True)
class SampleOptions:
    """The steps after a cache or pack."""

    transform: Any = None
    output_size: Any = None
    shape_mode: str = "pad"
    pad_value: float = 0
    rescale: float | None = None
    on_error: str = "raise"
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("on_error", self.on_error, ("raise", "skip"))
        finite_number("pad_value", self.pad_value)
        if self.rescale is not None and finite_number("rescale", self.rescale) <= 0:
            raise InputError(f"rescale is a factor above 0, such as 1 / 255, not {self.rescale!r}.")
        if self.output_size is not None:
            object.__setattr__(self, "output_size", height_and_width("output_size", self.output_size))
            if self.transform is None:
                raise InputError(
                    "output_size declares the size that a transform gives, but there is no transform. "
                    'To resize, pass shapes=[(height, width)] and shape_mode="resize".'
                )


class Store(Protocol):
    """Decoded images in a cache or pack."""

    def read(self, source: ImageRef, out: Pixels) -> None:
        """Fill `out` with the image."""


class Layout(NamedTuple):
    """A batch in its buffer: the images, then the masks if there are any."""

    rows: int
    height: int
    width: int
    channels: int
    dtype: str
    masks: bool

    def _image_bytes(self) -> int:
        size = self.rows * self.height * self.width * self.channels * np.dtype(self.dtype).itemsize
        return -(-size // ALIGNMENT) * ALIGNMENT

    def size(self) -> int:
        """The bytes that the buffer needs."""
        return self._image_bytes() + self.masks * 4 * self.rows * self.height * self.width

    def arrays(self, buffer: Buffer) -> tuple[Pixels, Pixels | None]:
        """Views of the buffer."""
        images = np.ndarray(self[:4], self.dtype, buffer)
        return images, np.ndarray(self[:3], np.int32, buffer, self._image_bytes()) if self.masks else None


class Fill(NamedTuple):
    """The task to load `sources` into a batch from position `start` on.

    Without a `layout`, the task is to report the channels and dtype that the transform gives.
    """

    sources: list[ImageRef]
    start: int
    layout: Layout | None
    epoch: int
    copies: list[int] | None = None  # Which repeat of its row each one is, if rows come more than once.


class Report(NamedTuple):
    """Positions that could not be read, with the reason; and (row, codec, bytes) for the cache."""

    failed: list[tuple[int, str]]
    offered: list[tuple[int, int, bytes]]


class ImageJob:
    """Loads images. It knows the options but no row, so it is small."""

    def __init__(self, decoder: Decoder, options: SampleOptions, store: Store | None = None) -> None:
        self._decoder, self._options, self._store = decoder, options, store
        self._transform = None if options.transform is None else SampleTransform(options.transform)
        self._channels, self._dtype = decoder.options.channels, decoder.options.dtype

    def __setstate__(self, values: dict[str, Any]) -> None:
        """A job is unpickled only in a worker process."""
        vars(self).update(values)
        if isinstance(self._store, Pack):
            self._store.map()

    def start(self, *, own_process: bool) -> None:
        self._decoder.may_hold_gil = own_process

    def __call__(self, task: Fill, buffer: Buffer) -> Any:
        report = Report([], [])
        if task.layout is None:
            return self._probe(task, report)
        images, masks = task.layout.arrays(buffer)
        plain = self._transform is None and masks is None and task.layout.dtype == self._dtype
        shape = task.layout[1:3]
        for number, source in enumerate(task.sources):
            position = task.start + number
            try:
                if plain and not source.turn and (source.out_height, source.out_width) == shape:
                    out = images[position]
                    if (pixels := self._read(source, report, out)) is not out:
                        out[...] = pixels
                else:
                    place = (task.epoch, source.row, task.copies[number] if task.copies else 0)
                    image, mask = self.sample(source, self._options.seed, place, report)
                    self._check(source, image, mask, images)
                    self._place(image, images[position], mask, None if masks is None else masks[position])
            except ImageError as error:
                if self._options.on_error == "raise":
                    raise
                report.failed.append((position, str(error).partition("\n")[0]))
        return report

    def _probe(self, task: Fill, report: Report) -> tuple[int, str] | None:
        for source in task.sources:
            try:
                image, mask = self.sample(source, self._options.seed, (0, source.row, 0), report)
            except ImageError:
                continue  # It is reported when its batch comes.
            self._check(source, image, mask, None)
            return image.shape[2], image.dtype.name
        return None

    def _read(self, source: ImageRef, report: Report | None, out: Pixels | None = None) -> Pixels:
        if source.codec > FILE and self._store is not None:
            if out is None:
                out = np.empty((source.out_height, source.out_width, self._channels), self._dtype)
            self._store.read(source, out)
            return out
        pixels = self._decoder.read(source, out)
        if source.codec == WANTED and report is not None:
            report.offered.append((source.row, *codec.encode(pixels)))
        return pixels

    def items(self, sources: list[ImageRef], labels: Any, seed: int, epoch: int) -> list[Any]:
        """Images of any size, each with its part of a batch's `labels` if there are any."""
        images = [self.sample(source, seed, (epoch, source.row, 0))[0] for source in sources]
        if isinstance(labels, dict):
            labels = [dict(zip(labels, row, strict=True)) for row in zip(*labels.values(), strict=True)]
        return images if labels is None else list(zip(images, labels, strict=True))

    def sample(
        self, source: ImageRef, seed: int, place: tuple[int, ...], report: Report | None = None
    ) -> tuple[Pixels, Pixels | None]:
        """One image and its mask, turned and transformed."""
        turn = geometry.TURNS[source.turn]
        image = geometry.orient(self._read(source, report), turn)
        mask = None if source.mask is None else geometry.orient(self._decoder.read_mask(source), turn)
        if self._transform is None:
            return image, mask
        return self._transform(image, mask, source, seed, place)

    def _check(self, source: ImageRef, image: Pixels, mask: Pixels | None, images: Pixels | None) -> None:
        """A transform must give the size that the batch was planned for, and always the same kind of array."""
        if self._transform is None:
            return
        given = (source.out_width, source.out_height) if source.turn % 180 else (source.out_height, source.out_width)
        expected = self._options.output_size or given
        for name, result in (("image", image), ("mask", mask)):
            if result is not None and result.shape[:2] != expected:
                raise InputError(
                    f"{source}: the transform turned (height, width) {given} into {result.shape[:2]} for the {name}, "
                    f"but the batch was planned for {expected}. A transform must keep each image's size, or give all "
                    "images one size, declared as output_size=(height, width). To shrink images, use max_side."
                )
        if images is not None and (
            image.shape[2] != images.shape[3] or (self._options.rescale is None and image.dtype != images.dtype)
        ):
            raise InputError(
                f"{source}: the transform gave {image.shape[2]} channels of {image.dtype}, but for another image "
                f"{images.shape[3]} of {images.dtype}. Give the steps that change them a probability of 1."
            )

    def _place(self, image: Pixels, out: Pixels, mask: Pixels | None, mask_out: Pixels | None) -> None:
        options = self._options
        if options.shape_mode == "resize":
            size = geometry.covering(image.shape[:2], out.shape[:2])
            rows, columns = geometry.centred(out.shape, size)
            keep = Box(rows.start, columns.start, *out.shape[:2])
            image = resize(image, size, self._decoder.options.interpolation, keep=keep)
            mask = None if mask is None else resize(mask, size, "nearest", keep=keep)
        geometry.place(image, out, pad_value=options.pad_value, rescale=options.rescale)
        if mask is not None and mask_out is not None:
            geometry.place(mask, mask_out[:, :, None], pad_value=0, rescale=None)
