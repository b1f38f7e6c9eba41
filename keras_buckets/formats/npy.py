"""NumPy's `.npy` files, which hold one array as (height, width) or (height, width, channels)."""

import functools
import io
import math
import tokenize
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError
from keras_buckets.formats.base import Header, NumbersFormat, Samples, all_bytes, read_at

_LONGEST_HEADER = 4096


class Stored(NamedTuple):
    """How a file holds its array. `shape` is (height, width, channels), and the values begin at `offset`."""

    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int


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
        problem = f"the array has the shape {shape}, but an image is (height, width) or (height, width, channels)."
        raise ImageError(f'{problem} For a stack of images, pass list(numpy.load(path, mmap_mode="r"))')
    return Stored((shape[0], shape[1], (*shape, 1)[2]), dtype, fortran_order, len(start))


class Npy(NumbersFormat):
    name, signature, suffixes = "NPY", rb"\x93NUMPY", (".npy",)

    def header(self, file: IO[bytes], start: bytes) -> Header:
        height, width, _ = stored(file).shape
        return Header(height, width)

    def values(self, file: IO[bytes], header: Header) -> Array:
        """The array in the machine's byte order. It may be a view of the file's bytes."""
        shape, dtype, fortran_order, offset = stored(file)
        array = np.ndarray(shape, dtype, all_bytes(file), offset, order="F" if fortran_order else "C")
        return np.require(array, dtype.newbyteorder("="), ["C", "A"])

    def samples(self, file: IO[bytes], header: Header) -> Samples:
        return Samples.of_array((found := stored(file)).shape[2], found.dtype)


def file_parts(array: Array) -> list[Any]:
    """The bytes of the file that would hold `array`, as its header and a view of its values."""
    array, start = np.ascontiguousarray(array), io.BytesIO()
    npy_format.write_array_header_1_0(start, npy_format.header_data_from_array_1_0(array))
    return [start.getvalue(), array.reshape(-1).view(np.uint8).data]
