"""Pages at four angles, shrunk beforehand to a long side or to a square."""

import functools
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import keras_buckets as kb
from keras_buckets.rotation.judge import split_pages

SQUASHED, PADDED = "squashed to a square", "padded to a square"
PAPER = 255

Fit = Callable[[np.ndarray, int], np.ndarray]


def _resized(image: np.ndarray, factor: float) -> np.ndarray:
    size = np.maximum(np.rint(np.array(image.shape[1::-1]) * factor), 1).astype(int)
    return cv2.resize(image, tuple(size), interpolation=cv2.INTER_AREA)


def to_long_side(image: np.ndarray, side: int) -> np.ndarray:
    return _resized(image, side / max(image.shape))


def _padded(image: np.ndarray, side: int) -> np.ndarray:
    small = to_long_side(image, side)
    spare = [side - length for length in small.shape]
    return np.pad(small, [(each // 2, each - each // 2) for each in spare], constant_values=PAPER)


FITS: dict[str, Fit] = {
    SQUASHED: lambda image, side: cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA),
    PADDED: _padded,
}


@functools.cache
def _large_copies(folder: Path, *, validate: bool) -> list[list[np.ndarray]]:
    found = []
    for pages in split_pages(folder, validate=validate):
        dataset = kb.ImageDataset(pages, label_mode=None, color_mode="grayscale", max_side=1024, verify=False)
        found.append([dataset[row] for row in range(len(dataset))])
    return found


@functools.cache
def tables(folder: Path, fit: Fit, side: int, *, validate: bool) -> list[pd.DataFrame]:
    """The pages to train on and those held out, at four angles. Every way shrinks them from the same larger copy."""
    sides = _large_copies(folder, validate=validate)
    return [kb.add_rotations(kb.build_index([fit(image, side) for image in images])) for images in sides]
