"""Images as rows of patches, with the position and the image number of each patch."""

import numpy as np

from keras_buckets.arrays import IntArray, places_in_runs
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.plan.step import Slots

PATCH_KEYS = ("patches", "positions", "segments")


def token_row(image: ArraySpec, tokens: int, patch_size: int) -> ArraySpec:
    """One row of tokens, for images with the channels and dtype of `image`."""
    return ArraySpec((tokens, patch_size**2 * image.shape[-1]), image.dtype)


def write_patches(pixels: Pixels, tokens: Pixels, patch_size: int) -> None:
    """Write an image of whole patches to the start of `tokens`, each patch by row, column and channel."""
    height, width, channels = pixels.shape
    down, across, line = height // patch_size, width // patch_size, patch_size * channels
    patches = pixels.reshape(down, patch_size, across, line).swapaxes(1, 2)
    tokens[: down * across].reshape(down, across, patch_size, line)[...] = patches


def packed_inputs(patches: Pixels, slots: Slots, patch_size: int, failed: IntArray | None = None) -> dict[str, Pixels]:
    """`x` for the `patches` that have been written. All other tokens become zeros, as do the `failed` images."""
    grids = slots.canvases // patch_size
    counts = grids.prod(axis=1)
    if failed is not None:
        counts[failed] = 0
    within = places_in_runs(counts)
    tokens = np.repeat(slots.token_rows, counts), np.repeat(slots.firsts, counts) + within
    positions, segments = np.zeros((*patches.shape[:2], 2), np.int32), np.zeros(patches.shape[:2], np.int32)
    positions[tokens] = np.column_stack(np.divmod(within, np.repeat(grids[:, 1], counts)))
    segments[tokens] = np.repeat(slots.slots + 1, counts)
    patches[segments == 0] = 0
    return dict(zip(PATCH_KEYS, (patches, positions, segments), strict=True))


def by_image(output: Pixels, slots: Slots, patch_size: int, tokens: int) -> list[Pixels] | None:
    """Each image's part of a model's output: its slot, or its tokens as a grid. `None` if the output has neither."""
    if output.ndim < 2 or len(output) < slots.shape[0] or output.shape[1] not in (slots.shape[1], tokens):
        return None
    if output.shape[1] == slots.shape[1]:
        return list(output[slots.token_rows, slots.slots])
    places = zip(slots.token_rows.tolist(), slots.firsts.tolist(), (slots.canvases // patch_size).tolist(), strict=True)
    return [
        output[row, first : first + down * across].reshape(down, across, *output.shape[2:])
        for row, first, (down, across) in places
    ]
