"""The formats that are read, and images in memory as files of those. A new format is a module and an entry here."""

import contextlib
import io
import re
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from keras_buckets.errors import ImageError
from keras_buckets.formats import dicom, jpeg, npy, others, pdf, png, tiff
from keras_buckets.formats.base import Format, Header, NotAnImageError

# A DICOM file may begin as a TIFF file does, so it comes first.
_ALL = [dicom.Dicom(), png.Png(), jpeg.Jpeg(), tiff.Tiff(), pdf.Pdf(), *others.FORMATS, npy.Npy()]
FORMATS = {each.name: each for each in _ALL}
IMAGE_SUFFIXES = frozenset(suffix for each in _ALL for suffix in each.suffixes) - {".npy"}
START_BYTES = 1088  # Enough to identify any file.
_SIGNATURES = re.compile(b"|".join(b"(?P<%b>%b)" % (each.name.encode(), each.signature) for each in _ALL), re.DOTALL)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def identify(start: bytes) -> Format:
    if (match := _SIGNATURES.match(start, 0, 132)) is not None:
        return FORMATS[str(match.lastgroup)]
    if pdf.LATE_SIGNATURE.match(start, 0, START_BYTES):
        return FORMATS["PDF"]
    raise NotAnImageError("not an image in a known format" if start else "the file is empty")


def read_headers(file: IO[bytes], *, dpi: float) -> list[Header]:
    start = file.read(START_BYTES)
    return identify(start).headers(file, start, dpi)


def is_image(value: object) -> bool:
    if isinstance(value, Mapping):  # Hugging Face holds an image as such a dict.
        return value.get("bytes") is not None
    if isinstance(value, bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read"):
        return not isinstance(value, io.TextIOBase)
    return hasattr(value, "__array__") and len(getattr(value, "shape", ())) > 0


def file_parts(image: Any) -> list[Any]:
    """The bytes of a file with this image, in one or two parts."""
    if isinstance(image, Mapping):
        image = image["bytes"]
    if isinstance(image, bytes | bytearray | memoryview):
        return [bytes(image)]
    if isinstance(image, Image.Image):
        return _of_pillow(image)
    if hasattr(image, "read"):
        return [_whole(image)]
    array = np.asarray(image)
    if array.dtype.name == "bfloat16":  # NumPy's format lacks it, and float32 holds each of its values.
        array = array.astype(np.float32)
    if array.dtype.kind not in "buif" or not array.size:
        raise ImageError(f"an array of {array.dtype} and shape {array.shape} is no image")
    return npy.file_parts(array)


def suffix_for(start: bytes) -> str:
    """Return the usual suffix of a file that begins with these bytes, or an empty string if it is no image."""
    try:
        return identify(start).suffixes[0]
    except NotAnImageError:
        return ""


def _whole(file: Any) -> bytes:
    with contextlib.suppress(AttributeError, OSError):  # A stream from the network cannot be rewound.
        file.seek(0)
    return bytes(file.read())


def _of_pillow(image: Any) -> list[Any]:
    """An image that is opened but not yet decoded is still its file, and then gives exactly that file's pixels."""
    untouched = getattr(image, "tile", None) and image.fp and not image.decoderconfig
    if untouched and not getattr(image, "is_animated", False) and suffix_for((data := _whole(image.fp))[:START_BYTES]):
        return [data]
    image.load()
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    plain = image.mode in ("L", "RGB") and orientation == 1 and "transparency" not in image.info
    if plain or image.mode in ("F", "I"):
        return npy.file_parts(np.asarray(image))
    if image.mode not in _PNG_MODES:
        mode = "I;16" if image.mode.startswith("I") else "RGBA" if image.has_transparency_data else "RGB"
        image = image.convert(mode)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0, exif=tags)
    return [file.getvalue()]
