"""The workers' part in packing and verifying."""

import functools

import xxhash

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.load.pixels.decode import Decoder
from keras_buckets.load.pool.threads import Buffer
from keras_buckets.load.spec import ImageRef
from keras_buckets.load.store import codec


def file_checksum(name: str) -> int:
    """The checksum of a local file's bytes."""
    return _file_checksum(name, files.stat(name, None))


@functools.lru_cache(maxsize=8)  # The pages of one file come in a row.
def _file_checksum(name: str, version: tuple[int, float]) -> int:
    digest = xxhash.xxh3_64()
    with open(name, "rb", buffering=0) as file:
        while block := file.read(2**20):
            digest.update(block)
    return int.from_bytes(digest.digest(), "big", signed=True)


class _DecodingJob:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def start(self, *, own_process: bool) -> None:
        self._decoder.may_hold_gil = own_process


class PackJob(_DecodingJob):
    """Gives each image's codec, its bytes, and its file's checksum."""

    def __call__(self, sources: list[ImageRef], buffer: Buffer) -> list[tuple[int, bytes, int]]:
        return [
            (
                *codec.encode(self._decoder.read(source)),
                0 if files.is_url(source.name) else file_checksum(source.name),
            )
            for source in sources
        ]


class VerifyJob(_DecodingJob):
    """Gives for each image `"ok"` and a digest of its pixels, or the kind of fault and its message."""

    def __call__(self, sources: list[ImageRef], buffer: Buffer) -> list[tuple[str, str]]:
        return [self._verify(source) for source in sources]

    def _verify(self, source: ImageRef) -> tuple[str, str]:
        try:
            pixels = self._decoder.read(source)
        except ImageError as error:
            missing = isinstance(error.__cause__, FileNotFoundError)
            kind = "changed" if isinstance(error, ImageChangedError) else "missing" if missing else "unreadable"
            return kind, str(error).partition("\n")[0]
        return "ok", f"{pixels.shape}{xxhash.xxh3_128_hexdigest(pixels.tobytes())}"
