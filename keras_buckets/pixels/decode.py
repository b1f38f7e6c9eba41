"""A file to pixels: check it against the index, decode it, and give it its colour mode, orientation and size."""

import io
from collections.abc import Hashable
from typing import IO, NamedTuple

import numpy as np

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.formats import npy as npy_format
from keras_buckets.formats import others as other_formats
from keras_buckets.formats import pillow
from keras_buckets.formats import tiff as tiff_format
from keras_buckets.formats.header import Header
from keras_buckets.formats.headers import START_BYTES, HeaderReader, identify
from keras_buckets.index.names import NameFinder
from keras_buckets.pixels import colour, geometry, jpeg, npy, pdf, png, tiff
from keras_buckets.pixels.arrays import Decoded, Pixels
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.options import PixelOptions
from keras_buckets.pixels.resize import resize, resize_window
from keras_buckets.plan.warp import Box, Size, oriented_size
from keras_buckets.sources import Source, source_for

_READ_WHOLE = 16 * 2**20
_ROUGH_COLOUR_FROM = 1.4
_REBUILD = "Rebuild the index: keras-buckets index --update"


class Decoder:
    """Reads images under one set of options.

    `may_hold_gil` allows the fastest PNG decoder, which keeps other threads waiting while it runs.
    """

    def __init__(self, options: PixelOptions, storage_options: files.StorageOptions = None) -> None:
        self.options = options
        self.may_hold_gil = False
        self._storage = storage_options
        self._headers, self._finder = HeaderReader(), NameFinder(storage_options)

    def read(self, ref: ImageRef, out: Pixels | None = None) -> Pixels:
        """The image, before `turn`. It may or may not be decoded into `out`, which must have its shape."""
        source = source_for(ref.name, self._storage)
        try:
            decoded = source.retrying(lambda: self._read(source, ref, out))
        except ImageChangedError as error:
            raise ImageChangedError(f"{ref} {error}.\n{_REBUILD}") from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            raise ImageError(
                f"{ref} cannot be read: {files.reason(error).rstrip('.')}.\n"
                'List all such files with keras-buckets verify, or train past them with on_error="skip".'
            ) from error
        return decoded.pixels if decoded.pixels is out else self._finished(decoded, ref)

    def read_bytes(self, data: bytes, ref: ImageRef) -> Pixels:
        """Do what `read` does, for the bytes of a file in memory. The decoders' errors are left to the caller."""
        kind = identify(data)
        if kind == "PDF":
            decoded = self._pdf_page(io.BytesIO(data), None, ref)
        else:
            decoded = self._decode(None, io.BytesIO(data), data, kind, ref, None)
        return self._finished(decoded, ref)

    def _read(self, source: Source, ref: ImageRef, out: Pixels | None) -> Decoded:
        with _open(source, ref) as file:
            if ref.file_size not in (-1, size := file.seek(0, 2)):
                raise ImageChangedError(f"has {size:,} bytes, but the index says {ref.file_size:,}")
            start = _start(file)
            kind = identify(start)
            if kind != "PDF":
                return self._decode(source, file, start, kind, ref, out)
            return self._pdf_page(file, (ref.name, source.stat(ref.name)), ref)

    def _pdf_page(self, file: IO[bytes], version: Hashable, ref: ImageRef) -> Decoded:
        self._check_kind("PDF")
        return pdf.decode(file, version, ref, grey=self.options.channels == 1, fast=self.options.filter == "fast")

    def _check_kind(self, kind: str) -> None:
        if kind != "NPY" and self.options.keeps_values:
            raise ImageError(f"it is a {kind} picture, among arrays of {self.options.dtype}. Give all rows one kind")

    def _decode(
        self, source: Source | None, file: IO[bytes], start: bytes, kind: str, ref: ImageRef, out: Pixels | None
    ) -> Decoded:
        options = self.options
        self._check_kind(kind)
        file, header = self._page(source, file, start, kind, ref.name, ref.page)
        orientation = ref.orientation or header.orientation
        height, width = oriented_size(header[:2], orientation)
        if (height, width) != (ref.height, ref.width):
            raise ImageChangedError(f"is {width}x{height}, but the index says {ref.width}x{ref.height}")

        reduction = 1
        if kind == "JPEG":
            wanted = oriented_size((ref.out_height, ref.out_width), orientation)
            as_it_is = wanted == header[:2]
            if not as_it_is and options.filter != "nearest":
                reduction = jpeg.reduction_for(header, *wanted)
            grey = options.channels == 1 or (header.channels == 1 and (options.channels == 4 or not as_it_is))
            rough = options.filter == "fast" and header.width >= _ROUGH_COLOUR_FROM * wanted[1]
            out = out if as_it_is and orientation == 1 else None
            pixels = jpeg.decode(_all(file), header, grey=grey, reduction=reduction, rough_colour=rough, out=out)
        elif kind == "PNG":
            pixels = png.decode(_all(file), header, options.dtype, may_hold_gil=self.may_hold_gil)
        elif kind == "TIFF":
            pixels = tiff.decode(file, header, options.dtype)
        elif kind == "NPY":
            pixels = npy.decode(_all(file), options)
        else:
            pixels = other_formats.decode(file, kind, options.dtype)
        if reduction > 1:
            return Decoded(pixels, orientation, (header.height / reduction, header.width / reduction))
        if pixels.shape[:2] != header[:2]:
            raise ImageError(f"it decodes to {pixels.shape[1]}x{pixels.shape[0]}, against its own header")
        return Decoded(pixels, orientation)

    def _page(
        self, source: Source | None, file: IO[bytes], start: bytes, kind: str, name: str, number: int
    ) -> tuple[IO[bytes], Header]:
        """Return a view of the file in which this page is the first, and the page's header."""
        pages = _tiff_pages(source, file, name, number) if kind == "TIFF" else None
        if number >= (len(pages) if pages else 1):
            raise ImageChangedError(f"has no page {number} (pages count from 0)")
        if pages:
            return tiff_format.from_page(file, pages[number]), self._headers.checked(pages[number].header)
        return file, self._headers.single(file, start, kind)

    def _finished(self, decoded: Decoded, ref: ImageRef) -> Pixels:
        pixels, orientation, extent = decoded
        options, size = self.options, (ref.out_height, ref.out_width)
        if options.filter != "fast" or options.keeps_values:
            pixels = geometry.orient(colour.convert(pixels, options.channels, options.dtype), orientation)
            return resize(pixels, size, options.filter)
        # Channels are added and the image is turned once it is small.
        size, window = oriented_size(size, orientation), Box(0, 0, *(extent or pixels.shape[:2]))
        if window[2:] != size:
            channels = options.channels if pixels.shape[2] in (2, 4) else min(options.channels, pixels.shape[2])
            pixels = colour.convert(pixels, channels, options.dtype)
            pixels = resize_window(pixels, window, size, "fast", reduced=extent is not None)
        return geometry.orient(colour.convert(pixels, options.channels, options.dtype), orientation)

    def companion(self, name: str, image: ImageRef) -> "Companion":
        """A file that goes with `image`, such as its mask, opened as far as its header.

        Of several pages it has the image's. Its orientation tag counts, unless that of the image was ignored.
        """
        source = source_for(name, self._storage)
        try:
            data = source.read(name)
        except FileNotFoundError:  # The index has found the images by the same rule.
            data = source.read(name := self._finder.find(name))
        file, kind = io.BytesIO(data), identify(data)
        if kind == "PDF":
            raise ImageError("a PDF cannot be a target. Save its pages as images")
        paged = image.page and kind == "TIFF" and len(tiff_format.pages(file, most=2)) > 1
        page = image.page if paged else 0
        opened, header = self._page(source, file, data, kind, name, page)
        ignored = header.orientation != 1 and image.orientation == 1 and self._has_orientation_tag(image)
        orientation = 1 if ignored else header.orientation
        size = oriented_size(header[:2], orientation)
        return Companion(ImageRef(image.row, name, *size, *size, len(data), orientation, page, 0), data, opened, header)

    def _has_orientation_tag(self, ref: ImageRef) -> bool:
        try:
            with source_for(ref.name, self._storage).open(ref.name) as file:
                return self._headers.pages(file, dpi=72)[ref.page].orientation != 1
        except FileNotFoundError:  # It is read from a pack. A companion's tag is nearly always a copy of the image's.
            return True

    def companion_pixels(self, companion: "Companion", size: Size) -> Pixels:
        """A companion as a picture of this (height, width), in the colour mode and depth of the images."""
        ref, data = companion.ref._replace(out_height=size[0], out_width=size[1]), companion.data
        source = source_for(ref.name, self._storage)
        return self._finished(self._decode(source, io.BytesIO(data), data, identify(data), ref, None), ref)


class Companion(NamedTuple):
    """A file that goes with an image. `ref` has its size as displayed, and `page` seems to begin with its page."""

    ref: ImageRef
    data: bytes
    page: IO[bytes]
    header: Header

    def values(self) -> Pixels:
        """Its numbers as int32, as displayed. Those of a palette image are its indices."""
        stored = _stored_values(self.page, identify(self.data), self.header)
        return geometry.orient(stored[:, :, :4].astype(np.int32), self.ref.orientation)


def _stored_values(file: IO[bytes], kind: str, header: Header) -> Pixels:
    if kind == "TIFF":
        return tiff.stored_values(file, header)
    if kind == "NPY":
        values = npy_format.values(_all(file))
        if values.dtype.kind == "f" and (values % 1).any():
            raise ImageError("it holds fractions, which are no class numbers")
        return values
    with pillow.opened(file, kind) as image:
        return colour.with_channels(np.asarray(image))


def _open(source: Source, ref: ImageRef) -> IO[bytes]:
    if ref.page or ref.file_size >= _READ_WHOLE:
        return source.open(ref.name)
    return io.BytesIO(source.read(ref.name, size=ref.file_size))


def _start(file: IO[bytes]) -> bytes:
    """The first bytes; all of them if they are in memory, which copies nothing."""
    file.seek(0)
    return file.read(-1 if isinstance(file, io.BytesIO) else START_BYTES)


def _all(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _tiff_pages(source: Source | None, file: IO[bytes], name: str, number: int) -> list[tiff_format.Page]:
    """The file's pages. Those of long files are remembered, so that a late page costs what an early one does."""
    if not number or source is None:
        return tiff_format.pages(file, most=number + 1)
    key = name, source.stat(name)
    pages = _known_pages.get(key)
    if pages is None:
        pages = tiff_format.pages(file)
        if len(pages) > 8:
            if len(_known_pages) >= 256:
                _known_pages.clear()
            _known_pages[key] = pages
    return pages


_known_pages: dict[tuple[str, tuple[int, float]], list[tiff_format.Page]] = {}
