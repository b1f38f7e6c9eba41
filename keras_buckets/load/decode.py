"""A file to pixels: decode and orient, colour mode, `max_side`.

Pillow is the general path. Faster decoders take the plain PNG and JPEG files that the header identifies, and
give the same bytes; a file that they refuse goes to Pillow.
"""

import contextlib
import functools
import io
from typing import IO, Any

import cv2
import numpy as np
import simplejpeg

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.formats import pdf, pillow, tiff
from keras_buckets.formats.headers import Header, HeaderReader, identify
from keras_buckets.load import colour, geometry
from keras_buckets.load.spec import ImageOptions, Pixels, Source

_READ_WHOLE = 16 * 2**20
_REBUILD = "Rebuild the index: keras-buckets index --update"


class Decoder:
    """Reads images under one set of options. `may_hold_gil` admits the fastest PNG decoder, which does."""

    def __init__(self, options: ImageOptions, storage_options: files.StorageOptions = None) -> None:
        self.options = options
        self.may_hold_gil = False
        self._storage = storage_options
        self._headers = HeaderReader()

    def read(self, source: Source, out: Pixels | None = None) -> Pixels:
        """The image, before `turn`. It may or may not be decoded into `out`, which must have its shape."""
        try:
            return files.retrying(source.name, lambda: self._read(source, out))
        except ImageChangedError as error:
            raise ImageChangedError(f"{source} {error}.\n{_REBUILD}") from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            raise ImageError(
                f"{source} cannot be read: {files.reason(error).rstrip('.')}.\n"
                'List all such files with keras-buckets verify, or train past them with on_error="skip".'
            ) from error

    def _read(self, source: Source, out: Pixels | None) -> Pixels:
        with self._open(source) as file:
            if source.file_size not in (-1, size := file.seek(0, 2)):
                raise ImageChangedError(f"has {size:,} bytes, but the index says {source.file_size:,}")
            start = _start(file)
            kind = identify(start)
            if kind == "PDF":
                pixels, orientation = pdf.render(file, source.page, (source.height, source.width)), 1
            else:
                pixels, orientation = self._decode(file, start, kind, source, out)
        pixels = geometry.orient(colour.convert(pixels, self.options), orientation)
        return geometry.resize(pixels, (source.out_height, source.out_width), self.options.interpolation)

    def _open(self, source: Source) -> IO[bytes]:
        if source.page or source.file_size >= _READ_WHOLE:
            return files.open_ranges(source.name, self._storage)
        return io.BytesIO(files.read_bytes(source.name, self._storage, size=source.file_size))

    def _decode(
        self, file: IO[bytes], start: bytes, kind: str, source: Source, out: Pixels | None
    ) -> tuple[Pixels, int]:
        """The pixels as stored, and the orientation to apply."""
        pages = _tiff_pages(file, source, self._storage) if kind == "TIFF" else None
        if source.page >= (len(pages) if pages else 1):
            raise ImageChangedError(f"has no page {source.page} (pages count from 0)")
        if pages:
            header = Header(*pages[source.page][:3])
            file = tiff.from_page(file, pages[source.page])
        else:
            header = self._headers.single(file, start, kind)
        orientation = source.orientation or header.orientation
        height, width = (header.width, header.height) if orientation > 4 else (header.height, header.width)
        if (height, width) != (source.height, source.width):
            raise ImageChangedError(f"is {width}x{height}, but the index says {source.width}x{source.height}")

        # A JPEG is decoded at a half, quarter or eighth of its size, if that is no less than is needed.
        shrink = min(height // source.out_height, width // source.out_width) if kind == "JPEG" else 1
        reduction = 1 if self.options.interpolation == "nearest" else min(2 ** (shrink.bit_length() - 1), 8)
        pixels = None
        if kind == "JPEG" and header.bits == 8:
            direct = orientation == 1 and (height, width) == (source.out_height, source.out_width)
            pixels = self._jpeg(_all(file), header, reduction, out if direct else None)
        elif kind == "PNG" and header.channels:
            pixels = self._png(_all(file), header)
        return self._general(file, kind, header, reduction) if pixels is None else pixels, orientation

    def _jpeg(self, data: bytes, header: Header, reduction: int, out: Pixels | None) -> Pixels | None:
        grey = self.options.channels == 1 or (header.channels == 1 and self.options.channels == 4)
        fits = out is not None and out.dtype == np.uint8 and out.shape[2] == (1 if grey else 3) and header.channels
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(
                data,
                "CMYK" if not header.channels else "GRAY" if grey else "RGB",  # CMYK only to see that it is whole.
                min_height=-(-header.height // reduction),
                min_width=-(-header.width // reduction),
                buffer=out if fits else None,
            )
        except ValueError as error:
            # Other decoders fill the rest of such a page with grey. Lesser faults, as stray bytes, do no harm.
            if any(fault in str(error).lower() for fault in ("premature end", "bad huffman", "instead of rst")):
                raise ImageError(f"the JPEG file is truncated or damaged ({error})") from None
            return None
        return None if not header.channels else out if fits else pixels

    def _png(self, data: bytes, header: Header) -> Pixels | None:
        if header.bits == 8 and self.may_hold_gil:
            with contextlib.suppress(Exception):  # It raises a bare Exception.
                pixels: Pixels = _kornia()(data, header[:2], "mono" if header.channels == 1 else "rgb")
                return pixels
        elif header.bits <= 8:
            flags = cv2.IMREAD_GRAYSCALE if header.channels == 1 else cv2.IMREAD_COLOR_RGB
            with contextlib.suppress(cv2.error):
                found = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
                return None if found is None else colour.with_channels(found)
        return None

    def _general(self, file: IO[bytes], kind: str, header: Header, reduction: int) -> Pixels:
        with pillow.opened(file, kind) as image:
            if kind == "JPEG":
                size = max(header.width // reduction, 1), max(header.height // reduction, 1)
                image.draft("L" if self.options.channels == 1 else None, size)
            applied = pillow.orientation(image) if kind == "TIFF" else 1  # Pillow turns only these itself.
            pixels = geometry.unorient(colour.from_pillow(image, kind, file, self.options), applied)
        if reduction == 1 and pixels.shape[:2] != header[:2]:
            raise ImageError(f"it decodes to {pixels.shape[1]}x{pixels.shape[0]}, against its own header")
        return pixels

    def read_mask(self, source: Source) -> Pixels:
        """A row's mask after `max_side`: the stored values, which for a palette are its indices."""
        try:
            file = io.BytesIO(files.read_bytes(str(source.mask), self._storage))
            with pillow.opened(file, identify(file.getvalue())) as image:
                values = colour.with_channels(np.asarray(image)).astype(np.int32)
                values = geometry.orient(values, pillow.orientation(image))  # Gone by now from a TIFF.
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise ImageError(
                f"{source}: its mask {source.mask} cannot be read: {files.reason(error)}. "
                "Relative names of masks resolve against directory=, or else the index's folder."
            ) from error
        if values.shape[2] > 2 and (values[:, :, 1:3] != values[:, :, :1]).any():
            raise ImageError(f"{source}: its mask {source.mask} is in colour. Save class numbers, as grey or palette.")
        if values.shape[:2] != (source.height, source.width):
            raise ImageError(
                f"{source} is {source.width}x{source.height}, but its mask {source.mask} is "
                f"{values.shape[1]}x{values.shape[0]}. A mask must have its image's size as displayed."
            )
        return geometry.resize(values[:, :, :1], (source.out_height, source.out_width), "nearest")


def _start(file: IO[bytes]) -> bytes:
    """The first bytes; all of them if they are in memory, which copies nothing."""
    file.seek(0)
    return file.read(-1 if isinstance(file, io.BytesIO) else 1024)


def _all(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


@functools.cache
def _kornia() -> Any:
    import kornia_rs

    return kornia_rs.io.decode_image_png_u8


def _tiff_pages(file: IO[bytes], source: Source, storage: files.StorageOptions) -> list[tiff.Page]:
    """The file's pages. Those of long files are remembered, so that a late page costs what an early one does."""
    if not source.page:
        return tiff.pages(file, most=1)
    key = source.name, files.stat(source.name, storage)
    pages = _known_pages.get(key)
    if pages is None:
        pages = tiff.pages(file)
        if len(pages) > 8:
            if len(_known_pages) >= 256:
                _known_pages.clear()
            _known_pages[key] = pages
    return pages


_known_pages: dict[tuple[str, tuple[int, float]], list[tiff.Page]] = {}
