"""Writing a file again with its pages turned, in the format and with the settings that it had."""

import io
from typing import IO, Any

from PIL import Image, ImageOps, JpegImagePlugin, TiffImagePlugin

from keras_buckets.formats import pdf, pillow, tiff
from keras_buckets.formats.headers import START_BYTES, identify

# A page that is turned so far anticlockwise is put right by turning it as far clockwise.
UNDO = {90: Image.Transpose.ROTATE_270, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_90}


def upright(page: Any, angle: int) -> tuple[Image.Image, dict[str, Any]]:
    """A page as displayed and then turned, and the settings that save it as it was saved."""
    if page.tile and ";16" in str(page.tile[0].args) and not page.mode.startswith("I"):
        raise ValueError("Pillow would lose half of its 16 bits of colour")
    settings = {
        key: page.info[key] for key in ("dpi", "icc_profile", "transparency", "compression") if key in page.info
    }
    if "dpi" in settings and (page.getexif().get(274, 1) > 4) != (angle in (90, 270)):
        settings["dpi"] = settings["dpi"][::-1]
    if page.format == "TIFF" and 282 not in page.tag_v2:
        settings.pop("dpi", None)  # Pillow reports 1 for none.
    if page.format in ("JPEG", "MPO"):
        sampling = JpegImagePlugin.get_sampling(page)
        settings.update(qtables=page.quantization, subsampling=sampling, progressive="progressive" in page.info)
    image = ImageOps.exif_transpose(page)
    if page.format != "TIFF" and image.getexif():
        settings["exif"] = image.getexif()
    return image.transpose(UNDO[angle]) if angle else image, settings


def _turned_pdf(file: IO[bytes], angles: list[int], out: IO[bytes]) -> None:
    with pdf.opened(file) as document:
        for page, angle in zip(document.pages, angles, strict=True):
            page.set_rotation((page.get_rotation() + angle) % 360)
        document.pages.save(out)


def _turned_tiff(file: IO[bytes], angles: list[int], out: IO[bytes]) -> None:
    with TiffImagePlugin.AppendingTiffWriter(out) as writer:
        for page, angle in zip(tiff.pages(file), angles, strict=True):
            with pillow.opened(tiff.from_page(file, page), "TIFF") as original:
                image, settings = upright(original, angle)
            image.save(writer, "TIFF", **settings)
            writer.newFrame()


def turned(data: bytes, angles: list[int]) -> bytes:
    """The file with each page turned back by its angle."""
    kind, file, out = identify(data[:START_BYTES]), io.BytesIO(data), io.BytesIO()
    if kind == "PDF":
        _turned_pdf(file, angles, out)
    elif kind == "TIFF":
        _turned_tiff(file, angles, out)
    else:
        with pillow.opened(file, kind) as original:
            if kind != "JPEG" and getattr(original, "n_frames", 1) > 1:
                raise ValueError("it is an animation")
            image, settings = upright(original, angles[0])
        quality = {"lossless": b"VP8L" in data[:1024], "quality": 95} if kind == "WEBP" else {}
        image.save(out, kind, **settings, **quality)
    return out.getvalue()
