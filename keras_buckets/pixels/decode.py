"""A file to pixels: what kind a table has, what a worker is told of a row, and decoding, converting and sizing it."""

import collections
import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image

from keras_buckets import files
from keras_buckets.arrays import Array, oriented_size, with_channels
from keras_buckets.errors import ImageChangedError, ImageError, InputError
from keras_buckets.formats.base import Decoded, Request, Samples, Version
from keras_buckets.formats.registry import START_BYTES, identify
from keras_buckets.options import PixelOptions
from keras_buckets.pixels import geometry
from keras_buckets.pixels.geometry import resize
from keras_buckets.plan.warp import Box
from keras_buckets.progress import map_files
from keras_buckets.sources import read_file, source_for

# A row's pixels come from its file, from its file with a copy for the cache, or from a cache or pack.
FILE, WANTED, RAW, LZ4 = 0, -1, 1, 2
# ITU-R 601 luma, in Pillow's own fixed point, so that every path gives the same grey.
_LUMA = np.array([19595, 38470, 7471], np.uint64)
_REBUILD = "Rebuild the index: keras-buckets index --update"
_PLAIN = {*".jpg .jpeg .pdf .gif .bmp .webp .heic .heif .avif".split()}  # These always use their range.
_AT_FIRST, _MOST_CHANNELS_FIRST, _TOP_BITS = 4, 16, 2**14


class ImageRef(NamedTuple):
    """All that is needed to load one row, so that no worker holds the table.

    `height` and `width` are as displayed, and `out_height` and `out_width` as stored; both are before `turn`.
    A `file_size` of -1 is unknown, and an `orientation` of 0 is the file's own.
    """

    row: int
    name: str
    height: int
    width: int
    out_height: int
    out_width: int
    file_size: int
    orientation: int
    page: int
    turn: int
    codec: int = FILE
    offset: int = 0
    length: int = 0
    checksum: int = 0

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.out_height, self.out_width

    @property
    def is_read_whole(self) -> bool:
        return not self.page and self.file_size < 16 * 2**20

    def __str__(self) -> str:
        return f"row {self.row}, {self.name}" + (f", page {self.page}" if self.page else "")


class RefBlock(NamedTuple):
    """Some `ImageRef`s as plain lists, which are quick to pickle. `stored` are their places in a cache or pack."""

    rows: list[int]
    names: list[str]
    numbers: list[list[int]]
    stored: list[list[int]] | None

    def refs(self) -> list[ImageRef]:
        columns = zip(self.rows, self.names, self.numbers, self.stored or [[]] * len(self.rows), strict=True)
        return [ImageRef(row, name, *numbers, *stored) for row, name, numbers, stored in columns]


def convert(pixels: Array, channels: int, dtype: str) -> Array:
    """Scale the depth, composite on white unless alpha is wanted, and add or merge channels."""
    if pixels.dtype != dtype:
        if dtype == "uint16":
            pixels = pixels * np.uint16(257)
        else:
            pixels = with_channels(cv2.convertScaleAbs(pixels, alpha=1 / 257))
    if pixels.shape[2] == channels:
        return pixels
    white = np.iinfo(pixels.dtype).max
    alpha = None
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[:, :, :-1], pixels[:, :, -1:]
        if channels != 4:
            ink = (white - pixels).astype(np.uint32) * alpha
            pixels = (white - (ink + white // 2) // white).astype(pixels.dtype)
    if channels == 1:
        return pixels if pixels.shape[2] == 1 else _grey(pixels)
    if pixels.shape[2] == 1:
        pixels = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB)
    if channels == 3:
        return pixels
    return np.dstack([pixels, np.full_like(pixels[:, :, :1], white) if alpha is None else alpha])


def _grey(rgb: Array) -> Array:
    if rgb.dtype == np.uint8:
        return np.asarray(Image.fromarray(rgb).convert("L"))[:, :, None]
    return np.asarray((rgb @ _LUMA + 0x8000) >> 16, rgb.dtype)[:, :, None]


@contextlib.contextmanager
def as_image_error(what: str, advice: str = "") -> Iterator[None]:
    """Within this, whatever a decoder raises becomes an `ImageError` that names the file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ImageError(f"{what} cannot be read: {files.reason(error).rstrip('.')}.{advice}") from error


class Decoder:
    """Reads images under one set of options. `may_hold_gil` allows decoders that keep other threads waiting."""

    def __init__(self, options: PixelOptions, storage_options: files.StorageOptions = None) -> None:
        self.options, self.storage_options, self.may_hold_gil = options, storage_options, False

    def read(self, ref: ImageRef, out: Array | None = None) -> Array:
        """The image, before `turn`. It may or may not be decoded into `out`, which must have its shape."""
        name, storage = ref.name, self.storage_options
        try:
            whole = io.BytesIO(read_file(name, storage, ref.file_size)) if ref.is_read_whole else None
            with whole or source_for(name, storage).open(name) as file:
                if ref.file_size not in (-1, size := file.seek(0, 2)):
                    raise ImageChangedError(f"has {size:,} bytes, but the index says {ref.file_size:,}")
                decoded = self.decode(file, ref, lambda: (name, source_for(name, storage).stat(name)), out)
        except ImageChangedError as error:
            raise ImageChangedError(f"{ref} {error}.\n{_REBUILD}") from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            way_out = 'List all such files with keras-buckets verify, or train past them with on_error="skip".'
            raise ImageError(f"{ref} cannot be read: {files.reason(error).rstrip('.')}.\n{way_out}") from error
        return decoded.pixels if decoded.pixels is out else self.finished(decoded, ref)

    def decode(self, file: IO[bytes], ref: ImageRef, version: Version = None, out: Array | None = None) -> Decoded:
        """The page of an open file as its format gives it; see `Request`. Errors are left to the caller."""
        file.seek(0)
        start, options = file.read(-1 if isinstance(file, io.BytesIO) else START_BYTES), self.options  # No copy.
        if not (kind := identify(start)).holds_numbers and options.keeps_values:
            raise ImageError(f"it is a {kind.name} picture, among arrays of {options.dtype}. Give all rows one kind")
        sizes = ref.size, ref.orientation, ref.stored_size
        request = Request(ref.page, *sizes, options, version, self.may_hold_gil, out)
        return kind.read(file, start, request)

    def finished(self, decoded: Decoded, ref: ImageRef) -> Array:
        """A page in the wanted channels and depth, oriented, at its stored size. Colour comes once it is small."""
        (pixels, orientation, extent), options = decoded, self.options
        size, (height, width) = oriented_size(ref.stored_size, orientation), extent or pixels.shape[:2]
        if (height, width) != size:
            channels = options.channels if pixels.shape[2] in (2, 4) else min(options.channels, pixels.shape[2])
            pixels = convert(pixels, channels, options.dtype)
            how = options.filter if options.resizes else "nearest"  # A fax is stretched alike under all filters.
            window, alpha = Box(0, 0, height, width), not options.keeps_values
            pixels = resize(pixels, window, size, how, reduced=extent is not None, alpha=alpha)
        return geometry.orient(convert(pixels, options.channels, options.dtype), orientation)


def options_for(options: PixelOptions, found: Sequence[Samples] = ()) -> PixelOptions:
    """The options with the channels and the dtype of the files, if those hold numbers."""
    arrays, pictures = [each for each in found if each.has_values], options.dtype in ("uint8", "uint16")
    numbers = arrays if options.keeps_values or not pictures else [each for each in arrays if not each.is_picture]
    if not numbers or len(numbers) * 2 < len(found):
        if not pictures and not options.keeps_values:
            raise InputError(f"dtype must be one of 'uint8', 'uint16' for pictures, not {options.dtype!r}.")
        return options
    usual = collections.Counter(each.channels for each in numbers).most_common(1)[0][0]
    dtype = np.result_type(*(each.dtype for each in arrays)).name.replace("bool", "uint8")
    options = replace(options, dtype=dtype) if options.dtype == "uint8" else options
    return options if options.keeps_values else replace(options, color_mode=usual)


class Survey:
    """A file that cannot be read is passed over here, and reported when its batch comes.
    Once `options` has been called, `is_deep` tells whether the files have 16 bits and use them."""

    def __init__(self, refs: list[ImageRef], storage: files.StorageOptions) -> None:
        self._storage = storage
        for some in (refs[:: len(refs) // _AT_FIRST + 1], refs):  # A few suffice if all are ordinary pictures.
            by_name = {ref.name: ref for ref in some}
            found = map_files(self._samples, list(by_name), "Looking at the samples")
            self._found = {ref: samples for ref, samples in zip(by_name.values(), found, strict=True) if samples}
            if all(each and each.is_picture and each.dtype.itemsize == 1 and not each.may_have_alpha for each in found):
                break

    def _samples(self, name: str) -> Samples | None:
        if files.suffix(name) in _PLAIN:
            return Samples(3, np.dtype(np.uint8))
        with contextlib.suppress(ImageError), as_image_error(""), source_for(name, self._storage).open(name) as file:
            kind = identify(start := file.read(START_BYTES))
            return kind.samples(*kind.page(file, start, 0))
        return None

    def loosely(self) -> list[Samples]:
        """The samples, in which a band that may be opacity is taken for numbers, so that every file can be decoded."""
        return [each._replace(is_picture=each.is_picture and not each.may_have_alpha) for each in self._found.values()]

    def options(self, given: PixelOptions, *, may_be_dark: bool = False) -> PixelOptions:
        """See `options_for`. What could be meant in two ways is refused, and so is what would lose most shades."""
        shapes = [(*ref.size, each.channels) for ref, each in self._found.items() if files.suffix(ref.name) == ".npy"]
        firsts, rest = {shape[0] for shape in shapes}, [side for shape in shapes for side in shape[1:]]
        is_thin = len(firsts) == 1 and (first := max(firsts)) <= _MOST_CHANNELS_FIRST and not given.keeps_values
        if is_thin and min(rest) >= min(max(2 * first, 5), _MOST_CHANNELS_FIRST + 1):
            way_out = f"Move them last, whatever the data_format. If they are right, pass color_mode={shapes[0][2]}."
            raise InputError(f"Arrays are (height, width, channels), but {shapes[0]} has its channels first. {way_out}")
        options = options_for(given, list(self._found.values()))
        for ref, each in self._found.items():
            if each.may_have_alpha and not options.keeps_values:
                Decoder(options, self._storage).read(ref)
        self.is_deep = not may_be_dark and self._uses_deep_range(options)
        return options

    def _uses_deep_range(self, options: PixelOptions) -> bool:
        """Whether the files have 16 bits that are scaled to 8. They are refused if that would leave few shades."""
        deep = [ref for ref, each in self._found.items() if each.is_picture and each.dtype.itemsize > 1]
        if options.keeps_values or options.dtype != "uint8" or not deep or len(deep) * 2 < len(self._found):
            return False
        decoder, highest = Decoder(PixelOptions(color_mode="rgba", dtype="uint16"), self._storage), -1
        for ref in deep:
            with contextlib.suppress(ImageError):
                pixels = decoder.read(ref._replace(out_height=ref.height, out_width=ref.width))
                if (highest := max(highest, int(pixels[:, :, :3].max()))) >= _TOP_BITS:
                    return True
        if highest > 0 or (highest == 0 and self._found[deep[0]].dtype.itemsize > 2):
            problem = f"reach only {highest:,} of 65,535, which would leave {highest // 257 + 1} shades in 8 bits"
            way_out = 'Pass dtype="uint16", or for a TIFF the number of its bands as color_mode, and then rescale.'
            raise InputError(f"Files such as {deep[0].name} {problem}. {way_out}")
        return False
