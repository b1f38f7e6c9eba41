"""Telling from a sample of a table's files whether they are pictures or numbers, and whether the options suit them."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError
from keras_buckets.formats.base import Samples
from keras_buckets.formats.registry import START_BYTES, identify
from keras_buckets.options import PixelOptions
from keras_buckets.pixels.decode import Decoder, as_image_error
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for

_PLAIN = {*".jpg .jpeg .pdf .gif .bmp .webp .heic .heif .avif".split()}  # These always use their range.
_AT_FIRST, _MOST_CHANNELS_FIRST, _TOP_BITS = 4, 16, 2**14


def options_for(options: PixelOptions, found: Sequence[Samples] = ()) -> PixelOptions:
    """The options with the channels and the dtype of the files, if those hold numbers."""
    arrays, pictures = [each for each in found if each.has_values], options.dtype in ("uint8", "uint16")
    numbers = arrays if options.keeps_values or not pictures else [each for each in arrays if not each.is_picture]
    if not numbers or len(numbers) * 2 < len(found):
        if not pictures and not options.keeps_values:
            raise InputError(f"dtype must be one of 'uint8', 'uint16' for pictures, not {options.dtype!r}.")
        return options
    usual = collections.Counter(each.channels for each in numbers).most_common(1)[0][0]
    dtype = np.result_type(*(each.dtype for each in arrays)).name.replace("bool", "uint8")
    options = replace(options, dtype=dtype) if options.dtype == "uint8" else options
    return options if options.keeps_values else replace(options, color_mode=usual)


class Survey:
    """A file that cannot be read is passed over here, and reported when its batch comes.
    Once `options` has been called, `is_deep` tells whether the files have 16 bits and use them."""

    def __init__(self, refs: list[ImageRef], storage: files.StorageOptions) -> None:
        self._storage = storage
        for some in (refs[:: len(refs) // _AT_FIRST + 1], refs):  # A few suffice if all are ordinary pictures.
            by_name = {ref.name: ref for ref in some}
            found = map_files(self._samples, list(by_name), "Looking at the samples")
            self._found = {ref: samples for ref, samples in zip(by_name.values(), found, strict=True) if samples}
            if all(each and each.is_picture and each.dtype.itemsize == 1 and not each.may_have_alpha for each in found):
                break

    def _samples(self, name: str) -> Samples | None:
        if files.suffix(name) in _PLAIN:
            return Samples(3, np.dtype(np.uint8))
        with contextlib.suppress(ImageError), as_image_error(""), source_for(name, self._storage).open(name) as file:
            kind = identify(start := file.read(START_BYTES))
            return kind.samples(*kind.page(file, start, 0))
        return None

    def loosely(self) -> list[Samples]:
        """The samples, in which a band that may be opacity is taken for numbers, so that every file can be decoded."""
        return [each._replace(is_picture=each.is_picture and not each.may_have_alpha) for each in self._found.values()]

    def options(self, given: PixelOptions, *, may_be_dark: bool = False) -> PixelOptions:
        """See `options_for`. What could be meant in two ways is refused, and so is what would lose most shades."""
        shapes = [(*ref.size, each.channels) for ref, each in self._found.items() if files.suffix(ref.name) == ".npy"]
        firsts, rest = {shape[0] for shape in shapes}, [side for shape in shapes for side in shape[1:]]
        is_thin = len(firsts) == 1 and (first := max(firsts)) <= _MOST_CHANNELS_FIRST and not given.keeps_values
        if is_thin and min(rest) >= min(max(2 * first, 5), _MOST_CHANNELS_FIRST + 1):
            way_out = f"Move them last, whatever the data_format. If they are right, pass color_mode={shapes[0][2]}."
            raise InputError(f"Arrays are (height, width, channels), but {shapes[0]} has its channels first. {way_out}")
        options = options_for(given, list(self._found.values()))
        for ref, each in self._found.items():
            if each.may_have_alpha and not options.keeps_values:
                Decoder(options, self._storage).read(ref)
        self.is_deep = not may_be_dark and self._uses_deep_range(options)
        return options

    def _uses_deep_range(self, options: PixelOptions) -> bool:
        """Whether the files have 16 bits that are scaled to 8. They are refused if that would leave few shades."""
        deep = [ref for ref, each in self._found.items() if each.is_picture and each.dtype.itemsize > 1]
        if options.keeps_values or options.dtype != "uint8" or not deep or len(deep) * 2 < len(self._found):
            return False
        decoder, highest = Decoder(PixelOptions(color_mode="rgba", dtype="uint16"), self._storage), -1
        for ref in deep:
            with contextlib.suppress(ImageError):
                pixels = decoder.read(ref._replace(out_height=ref.height, out_width=ref.width))
                if (highest := max(highest, int(pixels[:, :, :3].max()))) >= _TOP_BITS:
                    return True
        if highest > 0 or (highest == 0 and self._found[deep[0]].dtype.itemsize > 2):
            problem = f"reach only {highest:,} of 65,535, which would leave {highest // 257 + 1} shades in 8 bits"
            way_out = 'Pass dtype="uint16", or for a TIFF the number of its bands as color_mode, and then rescale.'
            raise InputError(f"Files such as {deep[0].name} {problem}. {way_out}")
        return False
