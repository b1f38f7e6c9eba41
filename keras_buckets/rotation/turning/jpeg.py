"""JPEG files. Their blocks are turned without decoding them, if the picture has a whole number of those."""

import contextlib
import io
from typing import Any

from PIL import Image, JpegImagePlugin

from keras_buckets.errors import ImageError
from keras_buckets.formats import jpeg, others
from keras_buckets.rotation.turning.turn import ENCODED_AGAIN, Turn, Turned

_JFIF, _EXIF_OR_XMP, _MORE_PICTURES, _ADOBE, _END = 0xE0, 0xE1, 0xE2, 0xEE, 0xD9
_METADATA, _XMP = frozenset({*range(0xE0, 0xF0), 0xFE}), b"http://ns.adobe.com/xap/"


def encoded_like(original: Any, image: Image.Image, *, rgb: bool) -> bytes:
    """An image with the tables and the sampling of an opened JPEG file. With `rgb`, it is not converted to YCbCr."""
    file, sampling = io.BytesIO(), JpegImagePlugin.get_sampling(original)
    settings = {"qtables": original.quantization, "progressive": "progressive" in original.info, "keep_rgb": rgb}
    image.save(file, "JPEG", subsampling=max(sampling, 0), **settings)
    return file.getvalue()


def _turned_picture(data: bytes, turn: Turn) -> Turned:
    header = jpeg.Jpeg().header(io.BytesIO(data), data)
    data = jpeg.with_height(data, header)
    with contextlib.suppress(ImportError, RuntimeError):  # Some systems have no build of it, and some sizes do not fit.
        import turbojpeg

        progressive = any(marker in jpeg.PROGRESSIVE for marker, _, _ in jpeg.segments(data))
        operation = getattr(turbojpeg.OP, f"ROT{turn.angle}")
        return turbojpeg.transform(data, operation, perfect=True, progressive=progressive, optimize=True), ""
    if header.lossless or header.bits != 8:
        raise ImageError("a lossless or 12-bit JPEG file would lose some of its depth")
    with others.opened(io.BytesIO(data), "JPEG") as image:
        names = bytes(layer[0] for layer in image.layer)  # type: ignore[attr-defined]
        is_ycbcr = "jfif" in image.info or image.info.get("adobe_transform", names != b"RGB")
        rgb = image.mode == "RGB" and not is_ycbcr
        if not rgb:
            image.draft("YCbCr", None)
        return encoded_like(image, image.rotate(-turn.angle, expand=True), rgb=rgb), ENCODED_AGAIN


def _parts(data: bytes) -> tuple[list[tuple[int, bytes]], bytes, bytes]:
    """The marker and content of each segment of metadata, the picture without those, and whatever follows it."""
    metadata, picture, last, stop = [], [], 2, len(data)
    for marker, start, end in jpeg.segments(data):
        if marker in _METADATA:
            metadata.append((marker, data[start + 4 : end]))
            picture.append(data[last:start])
            last = end
        stop = end if marker == _END else stop
    return metadata, b"".join([*picture, data[last:stop]]), data[stop:]


def _exif_or_xmp(body: bytes, turn: Turn) -> bytes:
    return turn.exif(body) if body.startswith(b"Exif") else turn.xmp(body) if body.startswith(_XMP) else body


def turned(data: bytes, turn: Turn) -> Turned:
    (metadata, picture, trailer), note = _parts(data), turn.note
    if trailer and any(marker == _MORE_PICTURES and body.startswith(b"MPF\0") for marker, body in metadata):
        turn, new = turn if turn.orientation else Turn.of(1, turn.angle, by_tag=True), data
        for body in (body for marker, body in metadata if marker == _EXIF_OR_XMP):
            new = new.replace(body, _exif_or_xmp(body, turn), 1)
        if new == data:
            raise ImageError("it holds further pictures, and no orientation tag that would turn them all")
        return new, turn.note
    if turn.angle:
        new, note = _turned_picture(data, turn)
        picture = _parts(new)[1]
    parts = [data[:2]]
    for marker, body in metadata:
        if marker == _EXIF_OR_XMP:
            body = _exif_or_xmp(body, turn)
        elif marker == _JFIF and body.startswith(b"JFIF\0"):
            body = body[:8] + b"".join(turn.pair(body[8:10], body[10:12])) + body[12:]
        elif marker == _ADOBE and note == ENCODED_AGAIN and body[11:12] == b"\2":  # Pillow writes YCCK as CMYK.
            body = body[:11] + b"\0" + body[12:]
        parts += [bytes([0xFF, marker]), (len(body) + 2).to_bytes(2), body]
    return b"".join([*parts, picture, trailer]), note
