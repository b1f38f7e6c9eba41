"""A row's pixels, from wherever they are: a cache, a pack or the file."""

import io
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.pixels.decode import Decoder, as_image_error
from keras_buckets.pixels.image_ref import FILE, WANTED, ImageRef
from keras_buckets.store import codec

Offer = tuple[int, int, bytes]  # A row, and its image's codec and bytes, for the cache.


class Store(Protocol):
    """Decoded images in a cache or pack."""

    def read(self, ref: ImageRef, out: Array) -> None:
        """Fill the contiguous `out` with the image."""


class ImageReader:
    """Serves one task, and collects `offers` for the cache. `given` holds the files that a client has sent."""

    def __init__(self, decoder: Decoder, store: Store | None = None, given: Mapping[str, bytes] | None = None) -> None:
        self.decoder, self._store, self.given = decoder, store, given or {}
        self.offers: list[Offer] = []

    def image(self, ref: ImageRef, out: Array | None = None) -> Array:
        """The image at its stored size. It may or may not be written to `out`, which must be contiguous."""
        if ref.codec > FILE and self._store is not None:
            if out is None:
                options = self.decoder.options
                out = np.empty((ref.out_height, ref.out_width, options.channels), options.dtype)
            self._store.read(ref, out)
            return out
        if ref.name in self.given:
            with as_image_error(ref.name):
                return self.decoder.finished(self.decoder.decode(io.BytesIO(self.given[ref.name]), ref, out=out), ref)
        pixels = self.decoder.read(ref, out)
        if ref.codec == WANTED:
            self.offers.append((ref.row, *codec.encode(pixels)))
        return pixels
