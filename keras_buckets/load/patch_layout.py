"""Images as rows of patches, with the position and the image number of each patch."""

import math
from collections.abc import Sequence

import numpy as np

from keras_buckets.arrays import Array, IntArray, places_in_runs
from keras_buckets.errors import InputError
from keras_buckets.fields.base import ArraySpec, Layout, WorkerField
from keras_buckets.options import PATCH_KEYS
from keras_buckets.plan.base import Slots, Step


def layout_of(step: Step, fields: Sequence[WorkerField], patch_size: int | None) -> Layout:
    """A step's buffer. Under patch packing it holds rows of tokens."""
    if step.slots is None or patch_size is None:
        return Layout(len(step.rows), [field.specs(step.canvas) for field in fields])
    patch = fields[0].specs((patch_size, patch_size))["pixels"]
    return Layout(step.slots.shape[0], [{"pixels": ArraySpec((step.canvas[0], math.prod(patch.shape)), patch.dtype)}])


def write_patches(pixels: Array, tokens: Array, patch_size: int) -> None:
    """Write an image of whole patches to the start of `tokens`, each patch by row, column and channel."""
    height, width, channels = pixels.shape
    down, across, line = height // patch_size, width // patch_size, patch_size * channels
    patches = pixels.reshape(down, patch_size, across, line).swapaxes(1, 2)
    tokens[: down * across].reshape(down, across, patch_size, line)[...] = patches


def packed_inputs(patches: Array, slots: Slots, patch_size: int, failed: IntArray) -> dict[str, Array]:
    """`x` for the `patches` that have been written. All other tokens become zeros, as do the `failed` images."""
    grids = slots.canvases // patch_size
    counts = grids.prod(axis=1)
    counts[failed] = 0
    within = places_in_runs(counts)
    tokens = np.repeat(slots.token_rows, counts), np.repeat(slots.firsts, counts) + within
    positions, segments = np.zeros((*patches.shape[:2], 2), np.int32), np.zeros(patches.shape[:2], np.int32)
    positions[tokens] = np.column_stack(np.divmod(within, np.repeat(grids[:, 1], counts)))
    segments[tokens] = np.repeat(slots.slots + 1, counts)
    patches[segments == 0] = 0
    return dict(zip(PATCH_KEYS, (patches, positions, segments), strict=True))


def by_image(output: Array, slots: Slots, patch_size: int, tokens: int) -> list[Array]:
    """Each image's part of a model's output: its slot, or its tokens as a grid."""
    if output.ndim < 2 or len(output) < slots.shape[0] or output.shape[1] not in (slots.shape[1], tokens):
        raise InputError(
            f"The model gave an output of shape {output.shape}. Under patch packing it must begin with {slots.shape} "
            f"for the slots, as SegmentPooling({slots.shape[1]}) gives, or {(slots.shape[0], tokens)} for the tokens."
        )
    if output.shape[1] == slots.shape[1]:
        return list(output[slots.token_rows, slots.slots])
    places = zip(slots.token_rows.tolist(), slots.firsts.tolist(), (slots.canvases // patch_size).tolist(), strict=True)
    return [output[row, at : at + h * w].reshape(h, w, *output.shape[2:]) for row, at, (h, w) in places]
