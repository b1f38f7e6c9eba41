"""From the numbers that a file stores to the shades of a picture, or to values that pass through."""

from typing import IO, Any

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError, counted
from keras_buckets.formats.base import Decoded, Format, Header, Request, Samples
from keras_buckets.options import PixelOptions

# A table of the eight pixels of each byte, as one 64-bit number. OpenCV only copies it, so it may be a float.
_EIGHT_GREYS = (np.unpackbits(np.arange(256, dtype=np.uint8)) * np.uint8(255)).view(np.float64)


class NumbersFormat(Format):
    """A format that holds arrays, which need not be pictures. A subclass gives `samples` and `values`."""

    holds_numbers = True

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        values, options = self.values(file, header), request.options
        if options.keeps_values:
            return passed_through(values, options)
        samples = Samples.of_array(values.shape[2], values.dtype)
        if not (samples.is_picture or (values.dtype == options.dtype == "uint16" and samples.channels in (1, 3))):
            raise among_pictures(samples.channels, samples.dtype)
        values = values * np.uint8(255) if values.dtype == np.bool_ else values
        if samples.may_have_alpha and options.channels != 4 and values[:, :, 3].min() < 255:
            way_out = 'Pass color_mode=4 for bands, or "rgba" for opacity'
            raise ImageError(f"its fourth band may be opacity or not. {way_out}")
        return Decoded(values)


def among_pictures(channels: int, dtype: Any) -> ImageError:
    way_out = f"Give all rows one kind, or keep the values with color_mode={channels} and dtype={str(dtype)!r}"
    return ImageError(f"it holds {counted(channels, 'band')} of {dtype}, among pictures. {way_out}")


def passed_through(values: Array, options: PixelOptions) -> Decoded:
    """The values are only ever converted to a wider type, so none of them changes."""
    found = f"it is an array of {values.dtype} with {values.shape[2]} channels"
    if values.shape[2] != options.channels:
        raise ImageError(f"{found}, where the batches have {options.channels}. Channels are the last axis")
    if not np.can_cast(values.dtype, options.dtype):
        wider = np.result_type(values.dtype, options.dtype).name
        raise ImageError(f"{found}, whose values do not fit the batches' {options.dtype}. Pass dtype={wider!r}")
    return Decoded(values.astype(options.dtype, copy=False))


def from_flags(flags: Array, *, set_is_white: bool) -> Array:
    """Zeros and ones as black and white. `flags` is overwritten."""
    values = flags.view(np.uint8)  # In uint8, -1 is 255.
    return np.negative(values, out=values) if set_is_white else np.subtract(values, np.uint8(1), out=values)


def from_bits(rows: Array, width: int) -> Array:
    """Rows of packed bits, in which a set bit is white."""
    import cv2

    return cv2.LUT(rows, _EIGHT_GREYS).view(np.uint8)[:, :width, None]


def stretched(samples: Array, bits: int) -> Array:
    """Unsigned samples of any depth, on the full scale of uint8 if they fit there, or else of uint16."""
    dtype, white = (np.uint8, 255) if bits <= 8 else (np.uint16, 65535)
    if bits in (8, 16):
        return samples.astype(dtype, copy=False)
    return np.asarray(np.rint(samples * (white / (2**bits - 1))), dtype)
