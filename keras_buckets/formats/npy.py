"""NumPy's `.npy` files, which hold one array as (height, width) or (height, width, channels)."""

import functools
import io
import math
import tokenize
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError, InputError
from keras_buckets.formats.base import Decoded, Format, Header, Request, all_bytes, read_at
from keras_buckets.options import PixelOptions

_LONGEST_HEADER = 4096


class Stored(NamedTuple):
    """How a file holds its array. `shape` is (height, width, channels), and the values begin at `offset`."""

    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int

    def is_picture(self) -> bool:
        """Whether it can only be meant as a picture, so that `color_mode` applies to it."""
        return self.dtype in (np.uint8, np.bool_) and self.shape[2] in (1, 3, 4)


def stored(file: IO[bytes]) -> Stored:
    """What the file's header says, once the file has proved long enough for it."""
    start = read_at(file, 0, _LONGEST_HEADER)
    end = 10 + int.from_bytes(start[8:10], "little") + (0 if start[6:7] == b"\1" else 2)
    found = _parsed(start[:end])
    if file.seek(0, 2) < found.offset + math.prod(found.shape) * found.dtype.itemsize:
        raise ImageError("the NPY file is cut short")
    return found


@functools.lru_cache(maxsize=1024)
def _parsed(start: bytes) -> Stored:
    file = io.BytesIO(start)
    try:
        first_version = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if first_version else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError) as error:
        raise ImageError(f"its NPY header cannot be read: {error}") from None
    if dtype.kind not in "buif":
        raise ImageError(f"the array holds {dtype}, but only whole numbers and floats are read")
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise ImageError(
            f"the array has the shape {shape}, but an image is (height, width) or (height, width, channels). "
            'To use each entry of a stack as an image, pass list(numpy.load(path, mmap_mode="r"))'
        )
    return Stored((shape[0], shape[1], (*shape, 1)[2]), dtype, fortran_order, len(start))


class Npy(Format):
    name, signature, suffixes, holds_numbers = "NPY", rb"\x93NUMPY", (".npy",), True

    def header(self, file: IO[bytes], start: bytes) -> Header:
        height, width, _ = stored(file).shape
        return Header(height, width)

    def values(self, file: IO[bytes], header: Header) -> Array:
        """The array in the machine's byte order. It may be a view of the file's bytes."""
        shape, dtype, fortran_order, offset = stored(file)
        array = np.ndarray(shape, dtype, all_bytes(file), offset, order="F" if fortran_order else "C")
        return np.require(array, dtype.newbyteorder("="), ["C", "A"])

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        """The values are only ever converted to a wider type, so none of them changes."""
        values, options = self.values(file, header), request.options
        found = f"it is an array of {values.dtype} with {values.shape[2]} channels"
        if not options.keeps_values:
            if values.dtype not in (np.uint8, np.uint16, np.bool_) or values.shape[2] > 4:
                raise ImageError(f"{found}, among pictures. Give all rows one kind, or convert it to uint8")
            return Decoded(values * np.uint8(255) if values.dtype == np.bool_ else values)
        if values.shape[2] != options.channels:
            raise ImageError(f"{found}, where the batches have {options.channels}. Channels are the last axis")
        if not np.can_cast(values.dtype, options.dtype):
            wider = np.result_type(values.dtype, options.dtype).name
            raise ImageError(f"{found}, whose values do not fit the batches' {options.dtype}. Pass dtype={wider!r}")
        return Decoded(values.astype(options.dtype, copy=False))


def options_for(options: PixelOptions, first: Stored | None) -> PixelOptions:
    """The options as they suit a table's `first` image, which may or may not be an array of numbers."""
    pictures = options.dtype in ("uint8", "uint16")
    if first is None or (first.is_picture() and pictures):
        if not pictures and not options.keeps_values:
            raise InputError(f"dtype must be one of 'uint8', 'uint16' for pictures, not {options.dtype!r}.")
        return options
    own = np.dtype(np.uint8 if first.dtype == np.bool_ else first.dtype).name
    channels = options.color_mode if options.keeps_values else first.shape[2]
    return replace(options, color_mode=channels, dtype=own if options.dtype == "uint8" else options.dtype)


def file_parts(array: NDArray[Any]) -> list[Any]:
    """The bytes of the file that would hold `array`, as its header and a view of its values."""
    array, start = np.ascontiguousarray(array), io.BytesIO()
    npy_format.write_array_header_1_0(start, npy_format.header_data_from_array_1_0(array))
    return [start.getvalue(), array.reshape(-1).view(np.uint8).data]
