"""Rasters that are files of their own, beside the image."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from keras_buckets import files
from keras_buckets.arrays import Array, oriented_size
from keras_buckets.errors import ImageError
from keras_buckets.fields.base import Columns, FieldSpec, WorkerField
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
    """Its cells are the names of the files. `noun` is what messages call one."""

    noun = "target"

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self._storage, self._finder = options.table.storage_options, NameFinder(options.table.storage_options)

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.file_names(self.column, "inputs" if self.is_input else "y_col")

    def identity(self) -> tuple[Any, ...]:
        return (["/".join(files.own_path(name).split("/")[-2:]) for name in self.cells],)

    def open(self, name: str, page: int = 0, data: bytes | None = None) -> OpenedFile:
        """The file as far as its header. If it has several pages, this one is taken."""
        source = source_for(name, self._storage)
        try:
            data = data or source.read(name)
        except FileNotFoundError:  # The index has found the images by the same rule.
            data = source.read(name := self._finder.find(name))
        file, kind = io.BytesIO(data), identify(data)
        if kind.name == "PDF":
            raise ImageError(f"a PDF cannot be a {self.noun}. Save its pages as images")
        page = page if page and len(kind.headers(file, data, 72)) > 1 else 0
        view, header = kind.page(file, data, page)
        size = oriented_size(header.size, header.orientation)
        ref = ImageRef(0, name, *size, *size, len(data), header.orientation, page, 0)
        return OpenedFile(ref, data, kind, view, header)

    @contextlib.contextmanager
    def opened(self, name: str, image: ImageRef, reader: ImageReader) -> Iterator[OpenedFile]:
        """The file that goes with `image`, once its size is right. Faults name both files."""
        advice = f" Relative names of {self.noun}s resolve against directory=, or else the index's folder."
        with as_image_error(what := f"{image}: its {self.noun} {name}", advice):
            file = self.open(name, image.page, reader.given.get(name))
            if file.ref.orientation != 1 and image.orientation == 1 and self._has_orientation_tag(image):
                as_stored = ImageRef(0, file.ref.name, *file.header.size * 2, len(file.data), 1, file.ref.page, 0)
                file = file._replace(ref=as_stored)
        if file.ref.size != (wanted := (image.height * self.factor, image.width * self.factor)):
            size = f"{self.factor} times its image's size, as the first has," if self.factor > 1 else "its image's size"
            hint = ", or all the same whole multiple of it" if self.is_picture and self.factor == 1 else ""
            if file.ref.size == wanted[::-1]:
                hint = '. If it was drawn on the pixels as they are stored, index with exif="ignore"'
            raise ImageError(
                f"{image} is {image.width}x{image.height}, but its {self.noun} {name} is "
                f"{file.ref.width}x{file.ref.height}. A {self.noun} must have {size} as displayed{hint}."
            )
        with as_image_error(what):
            yield file

    def _has_orientation_tag(self, image: ImageRef) -> bool:
        """If the image has a tag that the index ignores, the companion's is ignored too."""
        try:
            with source_for(image.name, self._storage).open(image.name) as file:
                return read_headers(file, dpi=72)[image.page].orientation != 1
        except FileNotFoundError:  # It is read from a pack. A companion's tag is nearly always a copy of the image's.
            return True


class Picture(Companion, Image):
    """`"image"`: a clean page, a second view, or a sharper picture at a whole multiple of the size."""

    take = WorkerField.take

    def read_table(self, columns: Columns) -> None:
        super().read_table(columns)
        self.factor = columns.whole_multiple(self.cells.tolist())

    def read(self, cell: Any, ref: ImageRef, reader: ImageReader) -> Any:
        with self.opened(cell, ref, reader) as file:
            own = file.ref._replace(out_height=ref.out_height * self.factor, out_width=ref.out_width * self.factor)
            decoder = Decoder(self.pixels)
            decoder.may_hold_gil = reader.decoder.may_hold_gil
            return decoder.finished(decoder.decode(io.BytesIO(file.data), own), own)
