"""DICOM files, through pydicom. Only the elements that describe the pixels are read, and each frame is a page."""

from typing import IO, Any

import numpy as np

from keras_buckets.arrays import Array, with_channels
from keras_buckets.errors import optional_module, within_limit
from keras_buckets.formats.base import Header, NotAnImageError, NumbersFormat, Samples, Version, no_such_page

_SIZE = ["Rows", "Columns", "NumberOfFrames"]
_SAMPLES = ["SamplesPerPixel", "BitsAllocated", "PixelRepresentation", "PhotometricInterpretation"]


class Dicom(NumbersFormat):
    name, signature, suffixes = "DICOM", rb".{128}DICM", (".dcm",)

    def headers(self, file: IO[bytes], start: bytes, dpi: float) -> list[Header]:
        if "Rows" not in (elements := _elements(file, _SIZE)):
            raise NotAnImageError("the DICOM file holds no image")
        within_limit("MAX_PAGES", frames := int(elements.get("NumberOfFrames") or 1), "pages")
        return [Header(elements.Rows, elements.Columns).checked()._replace(frame=frame) for frame in range(frames)]

    def page(self, file: IO[bytes], start: bytes, number: int, version: Version = None) -> tuple[IO[bytes], Header]:
        if number >= int((elements := _elements(file, _SIZE)).get("NumberOfFrames") or 1):
            raise no_such_page(number)
        return file, Header(elements.Rows, elements.Columns, frame=number).checked()

    def samples(self, file: IO[bytes], header: Header) -> Samples:
        channels, bits, signed, model = map(_elements(file, _SAMPLES).get, _SAMPLES)
        dtype = np.dtype(f"{'f' if signed is None else 'i' if signed else 'u'}{max(bits // 8, 1)}")
        return Samples(3, np.dtype(np.uint8)) if model == "PALETTE COLOR" else Samples.of_array(channels, dtype)

    def values(self, file: IO[bytes], header: Header) -> Array:
        """The stored values. Where the least is white, as under MONOCHROME1, they are mirrored within their range."""
        pixels, elements = optional_module("pydicom.pixels", extra="dicom"), _elements(file, None)
        file.seek(0)
        source = _elements(file, None, pixels=True) if elements.file_meta.TransferSyntaxUID.is_deflated else file
        values: Array = pixels.pixel_array(source, index=header.frame)
        if elements.PhotometricInterpretation == "PALETTE COLOR":
            values = pixels.apply_color_lut(values, elements)
            values = (values >> 8 if values.dtype == np.uint16 else values).astype(np.uint8)
        elif elements.PhotometricInterpretation == "MONOCHROME1":
            values = 2**elements.BitsStored - 1 - values if values.dtype.kind == "u" else -1 - values
        return with_channels(values.astype(values.dtype.newbyteorder("="), copy=False))


def _elements(file: IO[bytes], keywords: list[str] | None, *, pixels: bool = False) -> Any:
    file.seek(0)
    read = optional_module("pydicom", extra="dicom").dcmread
    return read(file, stop_before_pixels=not pixels, specific_tags=keywords)
