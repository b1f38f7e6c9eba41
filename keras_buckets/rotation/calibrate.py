"""Making a model's confidence mean what it says."""

from collections.abc import Iterator

import cv2
import numpy as np

from keras_buckets.rotation import THRESHOLD
from keras_buckets.rotation.augment import worn
from keras_buckets.rotation.scoring import softmax

MOST_WRONG = 0.01


def harder_copies(page: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """A grey page, and three copies that are harder to judge: worn, a strip of a few lines, and shrunk.

    Validation pages resemble the training pages, so on them alone a model would be made too sure of other collections.
    """
    yield page
    yield worn(page, rng)
    height = max(int(len(page) * rng.uniform(0.05, 0.15)), 1)
    top = rng.integers(len(page) - height + 1)
    yield worn(page[top : top + height], rng)
    size = np.ceil(np.array(page.shape[::-1]) * rng.uniform(0.3, 0.6)).astype(int)
    yield worn(cv2.resize(page, size.tolist(), interpolation=cv2.INTER_AREA), rng)


def best_sharpness(scores: np.ndarray, *, most: float) -> float:
    """The greatest factor on the `scores` of upright pages, up to `most`, with which fewer than `MOST_WRONG` of the
    answers that reach `THRESHOLD` are wrong. A few easy pages thus never make a model surer than it came."""
    factors = np.linspace(most, 0, 50)
    sure = softmax(factors[:, None, None] * scores).max(axis=2) >= THRESHOLD
    wrong = (sure & (scores.argmax(axis=1) != 0)).sum(axis=1) / np.maximum(sure.sum(axis=1), 1)
    return float(factors[np.argmax(wrong < MOST_WRONG)])
