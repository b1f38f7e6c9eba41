"""The workers' part in packing and verifying. It is apart from those modules, so that workers need no pandas."""

from collections.abc import Callable
from typing import Any

import xxhash

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.pixels.decode import Decoder, ImageRef, RefBlock
from keras_buckets.sources.locations import is_member
from keras_buckets.store import codec
from keras_buckets.store.codec import file_checksum
from keras_buckets.workers.process import Buffer, RunsIn


class DecodeJob:
    """Gives `function(decoder, ref)` for each row of a task."""

    def __init__(self, function: Callable[[Decoder, ImageRef], Any], decoder: Decoder) -> None:
        self._function, self._decoder = function, decoder

    def start(self, runs_in: RunsIn) -> None:
        self._decoder.may_hold_gil = runs_in is not RunsIn.THREAD

    def __call__(self, block: RefBlock, buffer: Buffer) -> list[Any]:
        return [self._function(self._decoder, ref) for ref in block.refs()]


def encoded(decoder: Decoder, ref: ImageRef) -> tuple[int, bytes, int]:
    """An image's codec, its bytes, and its file's checksum."""
    is_plain_file = not files.is_url(ref.name) and not is_member(ref.name)
    return *codec.encode(decoder.read(ref)), file_checksum(ref.name) if is_plain_file else 0


def verdict(decoder: Decoder, ref: ImageRef) -> tuple[str, str]:
    """`"ok"` and a digest of an image's pixels, or the kind of fault and its message."""
    try:
        pixels = decoder.read(ref)
    except ImageError as error:
        missing = isinstance(error.__cause__, FileNotFoundError)
        kind = "changed" if isinstance(error, ImageChangedError) else "missing" if missing else "unreadable"
        return kind, str(error).partition("\n")[0]
    return "ok", f"{pixels.shape}{xxhash.xxh3_128_hexdigest(pixels.tobytes())}"
