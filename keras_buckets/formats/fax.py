"""The CCITT codings of black-and-white scans. libtiff decodes them five times as fast as tifffile's own codec."""

import itertools
import logging
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError

GROUP_4 = 4
COMPRESSIONS = (2, 3, GROUP_4)
# The tags that a decoder needs: FillOrder, RowsPerStrip, T4Options, T6Options, TileWidth and TileLength.
LAYOUT_TAGS = (266, 278, 292, 293, 322, 323)
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _TILE_WIDTH = 256, 257, 258, 259, 262, 322
_STRIP_TAGS, _TILE_TAGS = (273, 279), (324, 325)  # Offsets and lengths.
_LONG = 4
_decoding, _logger = threading.local(), logging.getLogger("imagecodecs")


def _note_or_log(message: Any, *more: Any, log: Any = _logger.warning, **named: Any) -> None:
    """libtiff only warns of damaged rows. Its warnings are taken before logging's settings can drop them."""
    if (faults := getattr(_decoding, "faults", None)) is None:
        return log(message, *more, **named)  # type: ignore[no-any-return]
    faults.append(message)


_logger.warning = _note_or_log  # type: ignore[assignment]


def decode(parts: Sequence[bytes], size: tuple[int, int], compression: int, layout: Mapping[int, int]) -> Array:
    """A page's strips or tiles as a boolean (height, width, 1), true in the runs that the coding calls black.
    libtiff takes only whole files, so the parts are put into a small one."""
    import imagecodecs

    height, width = size
    *starts, end = itertools.accumulate(lengths := [len(part) for part in parts], initial=8)
    tables = struct.pack(f"<{2 * len(parts)}I", *starts, *lengths)
    single = {_WIDTH: width, _HEIGHT: height, _BITS: 1, _COMPRESSION: compression, _PHOTOMETRIC: 0, **layout}
    entries = [(tag, _LONG, 1, value) for tag, value in single.items()]
    places = (starts[0], lengths[0]) if len(parts) == 1 else (end, end + 4 * len(parts))
    for tag, place in zip(_TILE_TAGS if _TILE_WIDTH in layout else _STRIP_TAGS, places, strict=True):
        entries.append((tag, _LONG, len(parts), place))
    directory = [struct.pack("<H", len(entries)), *(struct.pack("<HHII", *entry) for entry in sorted(entries))]
    data = b"".join([b"II*\0", struct.pack("<I", end + len(tables)), *parts, tables, *directory, bytes(4)])
    _decoding.faults = faults = list[object]()
    try:
        black: Array = imagecodecs.tiff_decode(data, verbose=True)
    except imagecodecs.TiffError as error:
        faults.append(error)
    finally:
        del _decoding.faults
    if faults:
        raise ImageError(f"its fax-coded pixels are damaged ({faults[0]})")
    return black.reshape(height, width, 1)
