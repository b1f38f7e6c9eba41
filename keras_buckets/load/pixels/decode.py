"""A file to pixels: check it against the index, decode it, and give it its colour mode, orientation and size."""

import io
from typing import IO

import numpy as np

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.formats import pillow
from keras_buckets.formats import tiff as tiff_format
from keras_buckets.formats.header import Header
from keras_buckets.formats.headers import START_BYTES, HeaderReader, identify
from keras_buckets.load.pixels import colour, geometry, jpeg, other_formats, pdf, png, tiff
from keras_buckets.load.pixels.resize import resize, resize_window
from keras_buckets.load.spec import Box, Decoded, ImageRef, PixelOptions, Pixels

_READ_WHOLE = 16 * 2**20
_ROUGH_COLOUR_FROM = 1.4
_REBUILD = "Rebuild the index: keras-buckets index --update"


class Decoder:
    """Reads images under one set of options. `may_hold_gil` admits the fastest PNG decoder, which does."""

    def __init__(self, options: PixelOptions, storage_options: files.StorageOptions = None) -> None:
        self.options = options
        self.may_hold_gil = False
        self._storage = storage_options
        self._headers = HeaderReader()

    def read(self, source: ImageRef, out: Pixels | None = None) -> Pixels:
        """The image, before `turn`. It may or may not be decoded into `out`, which must have its shape."""
        try:
            decoded = files.retrying(source.name, lambda: self._read(source, out))
        except ImageChangedError as error:
            raise ImageChangedError(f"{source} {error}.\n{_REBUILD}") from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            raise ImageError(
                f"{source} cannot be read: {files.reason(error).rstrip('.')}.\n"
                'List all such files with keras-buckets verify, or train past them with on_error="skip".'
            ) from error
        return decoded.pixels if decoded.pixels is out else self._finished(decoded, source)

    def _read(self, source: ImageRef, out: Pixels | None) -> Decoded:
        with self._open(source) as file:
            if source.file_size not in (-1, size := file.seek(0, 2)):
                raise ImageChangedError(f"has {size:,} bytes, but the index says {source.file_size:,}")
            start = _start(file)
            kind = identify(start)
            if kind != "PDF":
                return self._decode(file, start, kind, source, out)
            version = source.name, files.stat(source.name, self._storage)
            grey, fast = self.options.channels == 1, self.options.interpolation == "fast"
            return pdf.decode(file, version, source, grey=grey, fast=fast)

    def _open(self, source: ImageRef) -> IO[bytes]:
        if source.page or source.file_size >= _READ_WHOLE:
            return files.open_ranges(source.name, self._storage)
        return io.BytesIO(files.read_bytes(source.name, self._storage, size=source.file_size))

    def _decode(self, file: IO[bytes], start: bytes, kind: str, source: ImageRef, out: Pixels | None) -> Decoded:
        options = self.options
        file, header = self._page(file, start, kind, source.name, source.page)
        orientation = source.orientation or header.orientation
        height, width = geometry.oriented_size(header[:2], orientation)
        if (height, width) != (source.height, source.width):
            raise ImageChangedError(f"is {width}x{height}, but the index says {source.width}x{source.height}")

        reduction = 1
        if kind == "JPEG":
            wanted = geometry.oriented_size((source.out_height, source.out_width), orientation)
            as_it_is = wanted == header[:2]
            if not as_it_is and options.interpolation != "nearest":
                reduction = jpeg.reduction_for(header, *wanted)
            grey = options.channels == 1 or (header.channels == 1 and (options.channels == 4 or not as_it_is))
            rough = options.interpolation == "fast" and header.width >= _ROUGH_COLOUR_FROM * wanted[1]
            out = out if as_it_is and orientation == 1 else None
            pixels = jpeg.decode(_all(file), header, grey=grey, reduction=reduction, rough_colour=rough, out=out)
        elif kind == "PNG":
            pixels = png.decode(_all(file), header, options.dtype, may_hold_gil=self.may_hold_gil)
        elif kind == "TIFF":
            pixels = tiff.decode(file, header, options.dtype)
        else:
            pixels = other_formats.decode(file, kind, options.dtype)
        if reduction > 1:
            return Decoded(pixels, orientation, (header.height / reduction, header.width / reduction))
        if pixels.shape[:2] != header[:2]:
            raise ImageError(f"it decodes to {pixels.shape[1]}x{pixels.shape[0]}, against its own header")
        return Decoded(pixels, orientation)

    def _page(self, file: IO[bytes], start: bytes, kind: str, name: str, number: int) -> tuple[IO[bytes], Header]:
        """The file, seeming to begin with one of its pages, and that page's header."""
        pages = _tiff_pages(file, name, number, self._storage) if kind == "TIFF" else None
        if number >= (len(pages) if pages else 1):
            raise ImageChangedError(f"has no page {number} (pages count from 0)")
        if pages:
            return tiff_format.from_page(file, pages[number]), self._headers.checked(pages[number].header)
        return file, self._headers.single(file, start, kind)

    def _finished(self, decoded: Decoded, source: ImageRef) -> Pixels:
        pixels, orientation, extent = decoded
        options, size = self.options, (source.out_height, source.out_width)
        if options.interpolation != "fast":
            pixels = geometry.orient(colour.convert(pixels, options.channels, options.dtype), orientation)
            return resize(pixels, size, options.interpolation)
        # Channels are added and the image is turned once it is small.
        size, window = geometry.oriented_size(size, orientation), Box(0, 0, *(extent or pixels.shape[:2]))
        if window[2:] != size:
            channels = options.channels if pixels.shape[2] in (2, 4) else min(options.channels, pixels.shape[2])
            pixels = colour.convert(pixels, channels, options.dtype)
            pixels = resize_window(pixels, window, size, "fast", reduced=extent is not None)
        return geometry.orient(colour.convert(pixels, options.channels, options.dtype), orientation)

    def read_mask(self, source: ImageRef) -> Pixels:
        """A row's mask after `max_side`: the stored values, which for a palette are its indices."""
        name = str(source.mask)
        try:
            data = files.read_bytes(name, self._storage)
            kind = identify(data)
            file, header = self._page(io.BytesIO(data), data, kind, name, 0)
            height, width = geometry.oriented_size(header[:2], header.orientation)
            values = _mask_values(file, kind, header) if (height, width) == (source.height, source.width) else None
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise ImageError(
                f"{source}: its mask {source.mask} cannot be read: {files.reason(error)}. "
                "Relative names of masks resolve against directory=, or else the index's folder."
            ) from error
        if values is None:
            raise ImageError(
                f"{source} is {source.width}x{source.height}, but its mask {source.mask} is {width}x{height}. "
                "A mask must have its image's size as displayed."
            )
        if values.shape[2] > 2 and (values[:, :, 1:3] != values[:, :, :1]).any():
            raise ImageError(f"{source}: its mask {source.mask} is in colour. Save class numbers, as grey or palette.")
        values = geometry.orient(values[:, :, :1].astype(np.int32), header.orientation)
        return resize(values, (source.out_height, source.out_width), "nearest")


def _mask_values(file: IO[bytes], kind: str, header: Header) -> Pixels:
    if kind == "TIFF":
        return tiff.stored_values(file, header)
    with pillow.opened(file, kind) as image:
        return colour.with_channels(np.asarray(image))


def _start(file: IO[bytes]) -> bytes:
    """The first bytes; all of them if they are in memory, which copies nothing."""
    file.seek(0)
    return file.read(-1 if isinstance(file, io.BytesIO) else START_BYTES)


def _all(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _tiff_pages(file: IO[bytes], name: str, number: int, storage: files.StorageOptions) -> list[tiff_format.Page]:
    """The file's pages. Those of long files are remembered, so that a late page costs what an early one does."""
    if not number:
        return tiff_format.pages(file, most=1)
    key = name, files.stat(name, storage)
    pages = _known_pages.get(key)
    if pages is None:
        pages = tiff_format.pages(file)
        if len(pages) > 8:
            if len(_known_pages) >= 256:
                _known_pages.clear()
            _known_pages[key] = pages
    return pages


_known_pages: dict[tuple[str, tuple[int, float]], list[tiff_format.Page]] = {}
