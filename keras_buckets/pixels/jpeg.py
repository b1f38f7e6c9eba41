"""JPEG files. simplejpeg decodes the plain ones; the others go to Pillow or imagecodecs."""

import io

import imagecodecs
import numpy as np
import simplejpeg

from keras_buckets.errors import ImageError
from keras_buckets.formats import jpeg, pillow
from keras_buckets.formats.header import Header
from keras_buckets.pixels import colour
from keras_buckets.pixels.arrays import Pixels

# libjpeg only warns of these, and fills the rest of the page with grey. Lesser faults, such as stray bytes, do no harm.
_LOST_PIXELS = ("premature end", "bad huffman", "instead of rst")


def reduction_for(header: Header, height: int, width: int) -> int:
    """By how much the decoder may shrink the file, 1, 2, 4 or 8, and still give at least this stored size."""
    if header.lossless or header.bits != 8:
        return 1
    return min(1 << (max(min(header.height // height, header.width // width), 1).bit_length() - 1), 8)


def decode(
    data: bytes, header: Header, *, grey: bool, reduction: int, rough_colour: bool = False, out: Pixels | None = None
) -> Pixels:
    """The pixels as stored. They may or may not be written to `out`.

    With `grey`, a colour file gives its Y plane. `rough_colour` repeats the colour samples where they would be
    interpolated, which is faster, and does not show once the image has been shrunk.
    """
    if header.height_at:
        data = jpeg.with_height(data, header)
    if header.lossless or header.bits != 8:
        return _unusual(jpeg.repaired(data), header)
    try:
        return _plain(data, header, grey, reduction, rough_colour, out)
    except ValueError:
        data = jpeg.repaired(data)
    try:
        return _plain(data, header, grey, reduction, rough_colour, out)
    except ValueError as error:
        _refuse_if_pixels_are_lost(error)
    return _through_pillow(data, header, grey, reduction)


def _plain(data: bytes, header: Header, grey: bool, reduction: int, rough_colour: bool, out: Pixels | None) -> Pixels:
    """Raises `ValueError` for any fault in the file."""
    size = {"min_height": -(-header.height // reduction), "min_width": -(-header.width // reduction)}
    if not header.channels:
        # This decodes the file only to check that it is whole, which Pillow does not do.
        simplejpeg.decode_jpeg(data, "CMYK", **size)
        return _through_pillow(jpeg.repaired(data), header, grey, reduction)
    if out is not None and out.dtype == np.uint8 and out.shape[2] == (1 if grey else 3):
        simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", buffer=out)
        return out
    pixels: Pixels = simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", fastupsample=rough_colour, **size)
    return pixels


def _refuse_if_pixels_are_lost(error: ValueError) -> None:
    if any(fault in str(error).lower() for fault in _LOST_PIXELS):
        raise ImageError(f"the JPEG file is truncated or damaged ({error})") from None


def _through_pillow(data: bytes, header: Header, grey: bool, reduction: int) -> Pixels:
    with pillow.opened(io.BytesIO(data), "JPEG") as image:
        image.draft("L" if grey else None, (max(header.width // reduction, 1), max(header.height // reduction, 1)))
        return colour.from_pillow(image)


def _unusual(data: bytes, header: Header) -> Pixels:
    """Lossless JPEG, and JPEG of 12 bits."""
    kind = f"{header.bits}-bit {'lossless ' * header.lossless}JPEG"
    if not header.channels:
        raise ImageError(f"{kind} is read only in grey or RGB. Convert it to PNG")
    try:
        pixels = colour.with_channels(imagecodecs.jpeg8_decode(data))
    except imagecodecs.Jpeg8Error as error:
        raise ImageError(f"this variant of {kind} is not read ({error}). Convert it to PNG") from error
    return colour.stretched(pixels, header.bits)
