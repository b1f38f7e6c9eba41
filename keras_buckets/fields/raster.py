"""Fields with a value for each pixel: the image, and the files that lie on it."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import Array, IntArray, Size, oriented_size, with_channels
from keras_buckets.errors import ImageError, InputError
from keras_buckets.fields import base
from keras_buckets.fields.base import ArraySpec, BatchContext, Columns, FieldSpec, TransformCall, Weights
from keras_buckets.fields.restoring import Outputs, Restorer
from keras_buckets.formats.base import Format, Header
from keras_buckets.formats.registry import identify, read_headers
from keras_buckets.index.names import NameFinder
from keras_buckets.options import MEAN, OF_EACH_PICTURE, Options
from keras_buckets.pixels.decode import Decoder, ImageRef, as_image_error, options_for
from keras_buckets.pixels.geometry import STRETCHING, PixelForm, Scaling, orient, warped
from keras_buckets.plan.warp import Warp
from keras_buckets.sources import read_file, source_for
from keras_buckets.store.cache import ImageReader

_T = TypeVar("_T")
_MOST_FAULTS = 32  # After so many unreadable files in a row, a survey gives up.


class Raster(base.WorkerField):
    """Its value is (height, width, channels), and is `factor` times as high and wide as the image.

    Attributes:
        is_picture: Whether it holds shades, which can be blended and rescaled.
    """

    form: PixelForm
    no_value: float | None = None  # What marks a pixel that has no value, if anything does.
    factor, is_picture, per_pixel, pads_unasked = 1, False, True, False

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self.keywords, self.planar = (self.name,), options.batch.channels_first and options.plan.patch_size is None

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        shape = canvas[0] * self.factor, canvas[1] * self.factor, self.form.channels
        return {"pixels": ArraySpec(shape, self.form.dtype if self.form.rescale is None else "float32", self.planar)}

    def warp(self, value: Any, warp: Warp) -> Any:
        return warped(value, warp.scaled(self.factor), self.form._replace(padding=0, rescale=None))

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        warped(value, warp if self.factor == 1 else warp.scaled(self.factor), self.form, out["pixels"])

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        return {self.keywords[0]: np.require(value, requirements=["C", "W"])}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        (keyword,) = self.keywords
        if np.ndim(result.get(keyword, 0)) not in (2, 3):
            raise base.TransformError(f"must return a dict with an array under {keyword!r}, as albumentations does.")
        pixels = with_channels(np.asarray(result[keyword]))
        if pixels.shape[:2] != call.after:
            raise base.TransformError(
                f"turned (height, width) {call.before} into {pixels.shape[:2]} for the {keyword}, but the batch was "
                f"planned for {call.after}. A transform must keep each image's size, or give all images one size, "
                "declared as output_size=(height, width). To size images, use max_side, min_side, height, area or crop."
            )
        return pixels

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        return values["pixels"], self.pixel_weights(batch)

    def pixel_weights(self, batch: BatchContext, ignored: Array | None = None) -> Weights | None:
        """A loss is the mean over the canvas. So a padded image's own pixels weigh more, as if it had no padding."""
        if batch.weights is None or batch.inside is None or self.is_input:
            return None
        inside = batch.inside if self.factor == 1 else batch.inside.repeat(self.factor, 1).repeat(self.factor, 2)
        of_rows = batch.weights.values * inside[0].size / np.maximum(np.count_nonzero(inside, axis=(1, 2)), 1)
        values, real = of_rows.astype(np.float32)[:, None, None] * inside, batch.weights.real[:, None, None] & inside
        return Weights(values, real) if ignored is None else Weights(values * ~ignored, real, ignored & real)

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        return restorer.unmatched(outputs, channels=False)


class Image(Raster):
    """The image itself. With a batch transform, rescaling has to wait until after that."""

    is_picture = True

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        own = {name: value for name, value in self.settled.items() if name in OF_EACH_PICTURE}
        self.pixels = pixels = options_for(replace(options.pixels, **own)) if own else options.pixels
        sample, kind, pad_value = options.sample, np.dtype(pixels.dtype), options.sample.pad_value
        limits = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
        self.scaling = rescale = Scaling.of(sample)
        padding, has_alpha = sample.padding, pixels.color_mode == "rgba"
        if options.batch.batch_transform is not None:
            shade = np.divide(sample.mean, sample.rescale or 1) if padding == MEAN else None
            rescale, padding = None, padding if shade is None else tuple(shade if kind.kind == "f" else shade.round())
        how = STRETCHING if (options.plan.shape_mode, pixels.filter) == ("stretch", "fast") else pixels.filter
        self.form = PixelForm(pixels.channels, pixels.dtype, how, has_alpha, padding, rescale)
        if self.scaling is not None and sample.normalises and sample.transform is None:
            self.scaling.apply(blank := np.zeros((1, pixels.channels), np.float32), blank)  # It checks the channels.
            white = float(limits.max) * (sample.rescale or 1)
            are_shares = sample.rescale is None and not pixels.keeps_values and 0 < max(sample.std) < 1
            if are_shares or max(sample.mean) > white:
                problem = f"mean and std apply after rescale, where white is {white:g}, so they cannot be so"
                way_out = f"pass rescale=1 / {limits.max}" if are_shares else "leave out rescale"
                raise InputError(f"{problem} {'small' if are_shares else 'large'}. If they are right, {way_out}.")
        if options.sample.pads_in_file_units:
            scaled = isinstance(pad_value, float) and 0 < pad_value <= 1 and options.sample.transform is not None
            if not float(limits.min) <= pad_value <= float(limits.max) or (scaled and kind.kind != "f"):
                problem = f"pad_value is in the files' units, {limits.min} to {limits.max}, before any transform"
                raise InputError(f"{problem} or rescale. It cannot be {pad_value}.")

    def take(self, rows: IntArray) -> Any:
        return [None] * len(rows)

    def read(self, cell: Any, ref: ImageRef, reader: ImageReader, /) -> Any:
        return reader.image(ref)


class OpenedFile(NamedTuple):
    """`ref` has the file's size as displayed, and `page` is a view of `data` that begins with the page of `header`."""

    ref: ImageRef
    data: bytes
    kind: Format
    page: IO[bytes]
    header: Header

    def values(self) -> Array:
        """The numbers that it stores, as displayed."""
        return orient(self.kind.values(self.page, self.header), self.ref.orientation)


class Companion(Raster):
    """Its cells are the names of the files. `noun` is what messages call one.
    A worker gets each name with a flag that says whether the file serves several pages of one image."""

    noun, names_files = "target", True

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self._finder = NameFinder(self.storage)

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.file_names(self.column, "inputs" if self.is_input else "y_col")
        self._paged = columns.serves_several_pages(self.cells)

    def take(self, rows: IntArray) -> Any:
        return list(zip(self.cells[rows].tolist(), self._paged[rows].tolist(), strict=True))

    def survey(self, look: Callable[[OpenedFile], _T]) -> Iterator[_T]:
        """What `look` finds in each file, in an order that soon covers the whole table. Faults wait for their batch."""
        faults = 0
        for row in np.random.default_rng(0).permutation(len(self.cells)).tolist():
            if (faults := faults + 1) > _MOST_FAULTS:
                return
            with contextlib.suppress(ImageError), as_image_error(""):
                found, faults = look(self.open(self.cells[row])), 0
                yield found

    def identity(self) -> tuple[Any, ...]:
        return (["/".join(files.own_path(name).split("/")[-2:]) for name in self.cells],)

    def open(self, name: str, page: int = 0, data: bytes | None = None, *, paged: bool = False) -> OpenedFile:
        """The file as far as its header. If it has several pages, this one is taken."""
        try:
            data = data or read_file(name, self.storage)
        except FileNotFoundError:  # The index has found the images by the same rule.
            data = read_file(name := self._finder.find(name), self.storage)
        file, kind = io.BytesIO(data), identify(data)
        if kind.name == "PDF":
            raise ImageError(f"a PDF cannot be a {self.noun}. Save its pages as images")
        if (page or paged) and len(kind.headers(file, data, 72)) == 1:
            if paged:
                raise ImageError(f"it has one page, but is to serve several pages. Give each its own {self.noun}")
            page = 0
        view, header = kind.page(file, data, page)
        size = oriented_size(header.size, header.orientation)
        ref = ImageRef(0, name, *size, *size, len(data), header.orientation, page, 0)
        return OpenedFile(ref, data, kind, view, header)

    def decode(self, file: OpenedFile, image: ImageRef, reader: ImageReader) -> Array:
        raise NotImplementedError

    def read(self, cell: Any, image: ImageRef, reader: ImageReader, /) -> Any:
        name, paged = cell
        advice = f" Relative names of {self.noun}s resolve against directory=, or else the index's folder."
        with as_image_error(what := f"{image}: its {self.noun} {name}", advice):
            file = self.open(name, image.page, reader.given.get(name), paged=paged)
            if file.ref.orientation != 1 and image.orientation == 1 and self._has_orientation_tag(image):
                as_stored = ImageRef(0, file.ref.name, *file.header.size * 2, len(file.data), 1, file.ref.page, 0)
                file = file._replace(ref=as_stored)
        wanted = image.height * self.factor, image.width * self.factor
        if oriented_size(file.header.shown_size, file.ref.orientation) == wanted and file.header.aspect != 1:
            file = file._replace(ref=file.ref._replace(height=wanted[0], width=wanted[1]))
        if file.ref.size != wanted:
            size = f"{self.factor} times its image's size, as the first has," if self.factor > 1 else "its image's size"
            hint = ", or all the same whole multiple of it" if self.is_picture and self.factor == 1 else ""
            if file.ref.size == wanted[::-1] or ".tif" in files.suffix(image.name):
                hint = '. If it was drawn on the pixels as they are stored, index with exif="ignore"'
            raise ImageError(
                f"{image} is {image.width}x{image.height}, but its {self.noun} {name} is "
                f"{file.ref.width}x{file.ref.height}. A {self.noun} must have {size} as displayed{hint}."
            )
        with as_image_error(what):
            return self.decode(file, image, reader)

    def _has_orientation_tag(self, image: ImageRef) -> bool:
        """If the image has a tag that the index ignores, the companion's is ignored too."""
        try:
            with source_for(image.name, self.storage).open(image.name) as file:
                return read_headers(file, dpi=72)[image.page].orientation != 1
        except FileNotFoundError:  # It is read from a pack. A companion's tag is nearly always a copy of the image's.
            return True


class Picture(Companion, Image):
    """`"image"`: a clean page, a second view, or a sharper picture at a whole multiple of the size."""

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self.factor = self.settled.get("factor", 1)

    def read_table(self, columns: Columns) -> None:
        super().read_table(columns)
        self.factor = self.settled["factor"] = columns.whole_multiple(self.cells.tolist())
        if self.pixels.dtype != "uint8" or self.pixels.keeps_values or "dtype" in self.settled:
            return
        decoder = Decoder(replace(self.pixels, dtype="uint16"))
        first = next(self.survey(lambda file: decoder.decode(io.BytesIO(file.data), file.ref).pixels), np.zeros(0))
        self.settled["deep"] = first.dtype == np.uint16
        if self.settled["deep"] and first.shape[2] == 1 < self.pixels.channels and self.form.rescale is None:
            self.fault = (
                f"The files in {self.column!r} are grey with 16 bits, which would be cut to 8. For depth and other "
                f'measurements, use the mode "map". For pictures, pass dtype={{{self.name!r}: "uint16"}} or "uint8".'
            )

    def decode(self, file: OpenedFile, image: ImageRef, reader: ImageReader) -> Array:
        """In a batch of floats, a file of 16 bits keeps its levels, on the scale of 8."""
        own = file.ref._replace(out_height=image.out_height * self.factor, out_width=image.out_width * self.factor)
        keeps_levels = self.form.rescale is not None and self.pixels.dtype == "uint8" and self.settled.get("deep")
        decoder = Decoder(replace(self.pixels, dtype="uint16") if keeps_levels else self.pixels)
        decoder.may_hold_gil = reader.decoder.may_hold_gil
        pixels = decoder.finished(decoder.decode(io.BytesIO(file.data), own), own)
        return pixels / np.float32(257) if keeps_levels else pixels
