"""Making a model's confidence mean what it says."""

from collections.abc import Iterator

import cv2
import numpy as np

from keras_buckets.rotation import THRESHOLD
from keras_buckets.rotation.augment import worn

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


def best_sharpness(own: np.ndarray, rendered: np.ndarray) -> float:
    """The factor on a model's scores that best fits its probabilities for the user's `own` and for `rendered` pages.

    All those pages are upright. The factor is lowered, if need be, until fewer than `MOST_WRONG` of the answers that
    reach `THRESHOLD` are wrong on the user's pages.

    >>> sometimes_wrong = np.array([[0.7, 0.1, 0.1, 0.1]] * 9 + [[0.1, 0.7, 0.1, 0.1]])
    >>> right = sometimes_wrong[:9]
    >>> best_sharpness(sometimes_wrong, right) < 1.7 < best_sharpness(right, right)
    True
    """
    factors, probabilities = np.geomspace(0.02, 20, 200), np.concatenate([own, rendered])
    scores = factors[:, None, None] * np.log(np.maximum(probabilities, 1e-12, dtype=float))
    logs = scores - np.logaddexp.reduce(scores, axis=2, keepdims=True)
    doubt = 1 / (len(probabilities) + 2)  # A few pages without a mistake do not prove that there never is one.
    losses = -((1 - doubt) * logs[..., 0] + doubt * logs[..., 1:].mean(axis=2)).mean(axis=1)
    sure = logs[:, : len(own)].max(axis=2) >= np.log(THRESHOLD)
    wrong = (sure & (own.argmax(axis=1) != 0)).sum(axis=1) / np.maximum(sure.sum(axis=1), 1)
    return float(factors[np.where(wrong < MOST_WRONG, losses, np.inf).argmin()])
