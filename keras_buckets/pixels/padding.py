"""Filling the part of a canvas that its image leaves free."""

import numpy as np

from keras_buckets.pixels.arrays import Pixels

REPEAT, BACKGROUND = FILLS = ("repeat", "background")
# One of the FILLS, a number, or a number for each channel.
Padding = str | float | tuple[float, ...]
_EDGE_SAMPLES = 64


def pad(canvas: Pixels, rows: slice, columns: slice, fill: Padding, rescale: float | None = None) -> None:
    """Fill the `canvas` around the image that lies in these `rows` and `columns`. Numbers are multiplied by `rescale`.

    >>> line = np.array([0, 0, 0, 1, 2, 0, 0, 0]).reshape(1, 8, 1)
    >>> pad(line, slice(0, 1), slice(3, 5), REPEAT)
    >>> line.ravel().tolist()
    [2, 1, 2, 1, 2, 1, 2, 1]
    """
    if fill == REPEAT:
        _repeat(canvas[rows].swapaxes(0, 1), columns)
        _repeat(canvas, rows)
        return
    value = _background(canvas[rows, columns]) if fill == BACKGROUND else np.asarray(fill)
    if rescale is not None and fill != BACKGROUND:
        value = value.astype(np.float32) * np.float32(rescale)
    # NumPy copies whole lines several times as fast as it broadcasts a few channels.
    line = np.empty_like(canvas[0])
    line[...] = value
    canvas[: rows.start] = canvas[rows.stop :] = line
    canvas[rows, : columns.start], canvas[rows, columns.stop :] = line[: columns.start], line[columns.stop :]


def _repeat(canvas: Pixels, filled: slice) -> None:
    """Continue the `filled` part of the first axis periodically to both ends."""
    start, stop, period = filled.start, filled.stop, filled.stop - filled.start
    while start or stop < len(canvas):
        periods = (stop - start) // period * period
        before, after = min(start, periods), min(len(canvas) - stop, periods)
        canvas[start - before : start] = canvas[start + periods - before : start + periods]
        canvas[stop : stop + after] = canvas[stop - periods : stop - periods + after]
        start, stop = start - before, stop + after


def _background(image: Pixels) -> Pixels:
    """For each channel, the median of the pixels along the image's four edges."""
    down, across = (-(-side // _EDGE_SAMPLES) for side in image.shape[:2])
    edges = np.concatenate([image[0, ::across], image[-1, ::across], image[::down, 0], image[::down, -1]])
    median: Pixels = np.partition(edges, len(edges) // 2, axis=0)[len(edges) // 2]
    return median
