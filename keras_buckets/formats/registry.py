"""The formats that are read. A new one is a module beside this one, and one entry here."""

import re
from typing import IO

from keras_buckets.formats import dicom, jpeg, npy, others, pdf, png, tiff
from keras_buckets.formats.base import Format, Header, NotAnImageError

# A DICOM file may begin as a TIFF file does, so it comes first.
_ALL = [dicom.Dicom(), png.Png(), jpeg.Jpeg(), tiff.Tiff(), pdf.Pdf(), *others.FORMATS, npy.Npy()]
FORMATS = {each.name: each for each in _ALL}
IMAGE_SUFFIXES = frozenset(suffix for each in _ALL for suffix in each.suffixes) - {".npy"}
START_BYTES = 1088  # Enough to identify any file.
_SIGNATURES = re.compile(b"|".join(b"(?P<%b>%b)" % (each.name.encode(), each.signature) for each in _ALL), re.DOTALL)


def identify(start: bytes) -> Format:
    if (match := _SIGNATURES.match(start, 0, 132)) is not None:
        return FORMATS[str(match.lastgroup)]
    if pdf.LATE_SIGNATURE.match(start, 0, START_BYTES):
        return FORMATS["PDF"]
    raise NotAnImageError("not an image in a known format" if start else "the file is empty")


def read_headers(file: IO[bytes], *, dpi: float) -> list[Header]:
    start = file.read(START_BYTES)
    return identify(start).headers(file, start, dpi)
