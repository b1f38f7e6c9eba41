"""A row's pixels, from wherever they are: a cache, a pack or the file."""

from typing import Protocol

import numpy as np

from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.decode import Decoder
from keras_buckets.pixels.image_ref import FILE, WANTED, ImageRef
from keras_buckets.store import codec

Offer = tuple[int, int, bytes]  # A row, and its image's codec and bytes, for the cache.


class Store(Protocol):
    """Decoded images in a cache or pack."""

    def read(self, ref: ImageRef, out: Pixels) -> None:
        """Fill the contiguous `out` with the image."""


class Reader:
    """Serves one task. What it decodes for the cache collects in `offers`."""

    def __init__(self, decoder: Decoder, store: Store | None = None) -> None:
        self.decoder, self._store = decoder, store
        self.offers: list[Offer] = []

    def image(self, ref: ImageRef, out: Pixels | None = None) -> Pixels:
        """The image at its stored size. It may or may not be written to `out`, which must be contiguous."""
        if ref.codec > FILE and self._store is not None:
            if out is None:
                options = self.decoder.options
                out = np.empty((ref.out_height, ref.out_width, options.channels), options.dtype)
            self._store.read(ref, out)
            return out
        pixels = self.decoder.read(ref, out)
        if ref.codec == WANTED:
            self.offers.append((ref.row, *codec.encode(pixels)))
        return pixels
