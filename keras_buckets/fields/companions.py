"""Targets that are image files of their own."""

import contextlib
from collections.abc import Iterator

from keras_buckets import files
from keras_buckets.errors import ImageError
from keras_buckets.pixels.decode import Companion, Decoder
from keras_buckets.pixels.image_ref import ImageRef


@contextlib.contextmanager
def _reading(noun: str, name: str, ref: ImageRef) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Decoders raise many kinds.
        raise ImageError(
            f"{ref}: its {noun} {name} cannot be read: {files.reason(error)}. "
            f"Relative names of {noun}s resolve against directory=, or else the index's folder."
        ) from error


@contextlib.contextmanager
def opened(noun: str, name: str, ref: ImageRef, decoder: Decoder, *, factor: int = 1) -> Iterator[Companion]:
    """The file `name`, once its header shows `factor` times the size of the image. Faults name both files."""
    with _reading(noun, name, ref):
        companion = decoder.companion(name, ref)
    height, width = companion.ref.height, companion.ref.width
    if (height, width) != (ref.height * factor, ref.width * factor):
        wanted = "its image's size" if factor == 1 else f"{factor} times its image's size, as the first one has,"
        turned = (width, height) == (ref.height * factor, ref.width * factor)
        hint = ' If it was drawn on the pixels as they are stored, index with exif="ignore".' if turned else ""
        raise ImageError(
            f"{ref} is {ref.width}x{ref.height}, but its {noun} {name} is {width}x{height}. "
            f"A {noun} must have {wanted} as displayed.{hint}"
        )
    with _reading(noun, name, ref):
        yield companion
