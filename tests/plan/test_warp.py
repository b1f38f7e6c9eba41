"""A painted dot and its coordinates must land in the same place."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_buckets.arrays import oriented_size
from keras_buckets.pixels.geometry import warped
from keras_buckets.plan.warp import Box, Warp, fit

SIZES = st.tuples(st.integers(60, 120), st.integers(60, 120))


@st.composite
def warps(draw):
    size, canvas = draw(SIZES), draw(SIZES)
    if draw(st.booleans()):
        return fit(size, canvas, draw(st.sampled_from(["pad", "crop", "resize"])))
    orientation = draw(st.integers(1, 8))
    height, width = oriented_size(size, orientation)
    top, left, cut = (draw(st.floats(0, 8)) for _ in range(3))
    down, across = draw(st.integers(0, 9)), draw(st.integers(0, 9))
    window = Box(top, left, height - top - cut, width - left - cut)
    return Warp(size, orientation, window, Box(down, across, canvas[0] - 10, canvas[1] - 10), canvas)


def centre(image):
    weights = image[:, :, 0].astype(float)
    return ((np.indices(weights.shape) + 0.5) * weights).sum(axis=(1, 2))[::-1] / weights.sum()


@given(warp=warps(), offset=st.tuples(st.floats(-6, 6), st.floats(-6, 6)), factor=st.integers(1, 2), data=st.data())
def test_pixels_and_points_move_together(warp, offset, factor, data):
    warp = warp.scaled(factor)
    point = np.array(warp.size[::-1]) / 2 + offset
    rows, columns = np.indices(warp.size) + 0.5
    dot = np.rint(255 * np.exp(-((columns - point[0]) ** 2 + (rows - point[1]) ** 2) / 18)).astype(np.uint8)
    interpolation = data.draw(st.sampled_from(["fast", "bilinear", "nearest"]))
    moved = warped(dot[:, :, None], warp, interpolation)
    assert moved.shape[:2] == warp.canvas
    assert np.abs(centre(moved) - warp.points(point)).max() < (0.6 if interpolation == "nearest" else 0.1)
    np.testing.assert_allclose(warp.inverse().points(warp.points(point)), point)
