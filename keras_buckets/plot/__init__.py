"""Pictures of sizes, batches, augmentation and mistakes. Each function returns a matplotlib figure.

The figures do not belong to pyplot, so they need no screen: show one as a notebook cell's value, or `savefig` it.
"""

from keras_buckets.plot.batches import batch
from keras_buckets.plot.grids import augmentations, errors, image_grid
from keras_buckets.plot.size_chart import sizes

__all__ = ["augmentations", "batch", "errors", "image_grid", "sizes"]
