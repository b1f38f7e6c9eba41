"""Rasters that are files of their own, beside the image."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import Array, IntArray, oriented_size
from keras_buckets.errors import ImageError
from keras_buckets.fields.base import Columns, FieldSpec
from keras_buckets.fields.raster import Image, Raster
from keras_buckets.formats.base import Format, Header
from keras_buckets.formats.registry import identify, read_headers
from keras_buckets.index.names import NameFinder
from keras_buckets.options import Options
from keras_buckets.pixels.decode import Decoder, as_image_error
from keras_buckets.pixels.geometry import orient
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.sources import source_for
from keras_buckets.store.reader import ImageReader

_T = TypeVar("_T")
_MOST_FAULTS = 32  # After so many unreadable files in a row, a survey gives up.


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

    noun = "target"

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
        source = source_for(name, self.storage)
        try:
            data = data or source.read(name)
        except FileNotFoundError:  # The index has found the images by the same rule.
            data = source.read(name := self._finder.find(name))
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
        """The value that a file of the right size holds."""
        raise NotImplementedError

    def read(self, cell: Any, image: ImageRef, reader: ImageReader, /) -> Any:
        """Faults name both files."""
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
