"""Random crops of a page, with the faults of old paper and poor scanners. This module runs in worker processes."""

import cv2
import numpy as np

from keras_buckets.rotation.scoring import PLACES, TILE

PAPER = 255
WINDOW = 480  # The loader cuts a window of this side from each page, and the crops are taken from it.
CROPS_IN_A_WINDOW = 4  # Reading a page costs more than a crop, so each reading gives several.
_CELL = 32
# Ranges of scale, with their shares. Print that is too small or too large to read teaches the model to be unsure of it.
_ZOOMS, _SHARES = [(0.36, 0.55), (0.55, 1.4), (1.4, 3.5)], [0.13, 0.77, 0.1]


def worn(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A grey image, with its ink, paper, sharpness and noise changed at random."""
    ink: np.ndarray = 1 - image.astype(np.float32) / PAPER
    if rng.random() < 0.25:
        ink = cv2.GaussianBlur(ink, (5, 5), rng.uniform(0.4, 1))
    if rng.random() < 0.2:  # The ink took unevenly.
        ink = ink * _clouds(ink.shape, 0.45, 1.2, int(rng.integers(4, 24)), rng)
    if rng.random() < 0.1:  # The scanner made it nearly black and white.
        level = ink.mean() + (ink.max() - ink.mean()) * rng.uniform(0.1, 0.45) + 0.02
        ink = np.clip((ink - level) * rng.uniform(3, 12) + 0.5, 0, 1)
    ink = np.clip(ink, 0, 1)
    ink += np.float32(rng.uniform(-0.6, 0.6)) * ink * (1 - ink)  # The strokes get thinner or bolder.
    grey = 1 - ink * np.float32(rng.uniform(0.35, 1) if rng.random() < 0.5 else 1)
    if rng.random() < 0.5:
        grey *= _clouds(grey.shape, 1 - rng.uniform(0, 0.2), 1, 4, rng) * np.float32(rng.uniform(0.6, 1))
    if rng.random() < 0.4:
        grey += (rng.random(grey.shape, np.float32) - 0.5) * np.float32(rng.uniform(0, 0.12))
    result: np.ndarray = np.clip(grey * PAPER + 0.5, 0, PAPER).astype(np.uint8)
    if rng.random() < 0.15:
        _, data = cv2.imencode(".jpg", result, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 80))])
        return np.asarray(cv2.imdecode(data, cv2.IMREAD_GRAYSCALE))
    return result


def _clouds(shape: tuple[int, ...], low: float, high: float, cells: int, rng: np.random.Generator) -> np.ndarray:
    """Smooth random values, with about `cells` of them along each side of a crop."""
    coarse = rng.uniform(low, high, [cells * side // TILE + 2 for side in shape])
    return cv2.resize(coarse.astype(np.float32), shape[::-1])


def _printed_places(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random points (x, y), most of them where there is print."""
    cells = WINDOW // _CELL
    changes = cv2.absdiff(window[1:, 1:], window[:-1, :-1])[::3, ::3]
    edges = cv2.resize(changes, (cells, cells), None, 0, 0, cv2.INTER_AREA)
    chances = np.minimum(edges.ravel(), 12.0) ** 2 + 0.1
    rows, columns = np.divmod(rng.choice(cells**2, CROPS_IN_A_WINDOW, p=chances / chances.sum()), cells)
    return np.asarray((np.stack([columns, rows], 1) + rng.random((CROPS_IN_A_WINDOW, 2))) * _CELL)


def _crop(window: np.ndarray, centre: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    zoom = scale * np.exp(rng.uniform(*np.log(_ZOOMS[rng.choice(len(_ZOOMS), p=_SHARES)])))
    stretch = np.exp(rng.normal(0, 0.06))
    skew = np.radians(rng.normal(0, 7 if rng.random() < 0.15 else 1))
    steps = np.array([[np.cos(skew), -np.sin(skew)], [np.sin(skew), np.cos(skew)]]) * [stretch, 1 / stretch] / zoom
    margin = min(0.5 * TILE / zoom, WINDOW / 2)
    matrix = np.column_stack([steps, np.clip(centre, margin, WINDOW - margin) - steps.sum(1) * TILE / 2])
    if zoom < 0.55:  # Sampling the window itself would skip pixels.
        window, matrix = cv2.resize(window, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), matrix / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(window, matrix, (TILE, TILE), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def stacked_crops(image: np.ndarray, rng: np.random.Generator, scale: float = 1) -> dict[str, np.ndarray]:
    """A transform that gives several crops of a window, one above the other, each at its own scale and skew."""
    window = np.ascontiguousarray(image[:, :, 0])
    crops = [_crop(window, centre, scale, rng) for centre in _printed_places(window, rng)]
    return {"image": worn(np.concatenate(crops), rng)[:, :, None]}


def label_each_place(x: np.ndarray, y: np.ndarray, info: object) -> tuple[np.ndarray, np.ndarray]:
    """A `map_batch` that repeats a page's label for each place of its stacked crops."""
    return x, np.repeat(y[:, None], CROPS_IN_A_WINDOW * PLACES, axis=1)
