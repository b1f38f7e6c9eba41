"""Arrays: as pictures, or with their values as they are."""

import numpy as np

from keras_buckets.errors import ImageError
from keras_buckets.formats import npy
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.options import PixelOptions


def decode(data: bytes, options: PixelOptions) -> Pixels:
    """Return the array's values. They are only ever converted to a wider type, so none of them changes."""
    values = npy.values(data)
    found = f"it is an array of {values.dtype} with {values.shape[2]} channels"
    if not options.keeps_values:
        if values.dtype not in (np.uint8, np.uint16, np.bool_) or values.shape[2] > 4:
            raise ImageError(f"{found}, among pictures. Give all rows one kind, or convert it to uint8")
        return values * np.uint8(255) if values.dtype == np.bool_ else values
    if values.shape[2] != options.channels:
        raise ImageError(f"{found}, where the batches have {options.channels}. Arrays are (height, width, channels)")
    if not np.can_cast(values.dtype, options.dtype):
        wider = np.result_type(values.dtype, options.dtype).name
        raise ImageError(f"{found}, whose values do not fit the batches' {options.dtype}. Pass dtype={wider!r}")
    return values.astype(options.dtype, copy=False)
