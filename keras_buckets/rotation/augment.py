"""Random crops of a page, with the faults of old paper and poor scanners. This module runs in worker processes."""

from typing import Any

import cv2
import numpy as np

PAPER = 255
CROP = 96
WINDOW = 384  # The loader cuts a window of this side from each page, and the crops are taken from it.
CROPS_IN_A_WINDOW = 4  # Reading a page costs more than a crop, so each reading gives several.
_CELL = 32
# Ranges of scale, with their shares. Print that is too small or too large to read teaches the model to be unsure of it.
_ZOOMS, _SHARES = [(0.26, 0.5), (0.5, 1.5), (1.5, 3)], [0.17, 0.79, 0.04]


def worn(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A grey image, with its ink, paper, sharpness and noise changed at random."""
    ink: np.ndarray = 1 - image.astype(np.float32) / PAPER
    if rng.random() < 0.3:
        ink = cv2.GaussianBlur(ink, (5, 5), rng.uniform(0.4, 1.1))
    if rng.random() < 0.15:  # The other side shows through.
        ink = np.maximum(ink, rng.uniform(0.1, 0.35) * cv2.blur(np.roll(ink[:, ::-1], rng.integers(9), 0), (3, 3)))
    if rng.random() < 0.3:  # The ink took unevenly.
        ink = ink * _clouds(ink.shape, 0.45, 1.2, int(rng.integers(4, 24)), rng)
    if rng.random() < 0.2:  # The scanner made it nearly black and white.
        level = ink.mean() + (ink.max() - ink.mean()) * rng.uniform(0.1, 0.45) + 0.02
        ink = np.clip((ink - level) * rng.uniform(3, 12) + 0.5, 0, 1)
    ink = np.clip(ink, 0, 1)
    ink += np.float32(rng.uniform(-0.6, 0.6)) * ink * (1 - ink)  # The strokes get thinner or bolder.
    grey = 1 - ink * np.float32(rng.uniform(0.35, 1) if rng.random() < 0.5 else 1)
    if rng.random() < 0.5:
        grey *= _clouds(grey.shape, 1 - rng.uniform(0, 0.2), 1, 4, rng) * np.float32(rng.uniform(0.6, 1))
    if rng.random() < 0.4:
        grey += (rng.random(grey.shape, np.float32) - 0.5) * np.float32(rng.uniform(0, 0.12))
    if rng.random() < 0.03:
        grey = 1 - grey
    result: np.ndarray = np.clip(grey * PAPER + 0.5, 0, PAPER).astype(np.uint8)
    if rng.random() < 0.15:
        _, data = cv2.imencode(".jpg", result, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 80))])
        return np.asarray(cv2.imdecode(data, cv2.IMREAD_GRAYSCALE))
    return result


def _clouds(shape: tuple[int, ...], low: float, high: float, cells: int, rng: np.random.Generator) -> np.ndarray:
    """Smooth random values, with about `cells` of them along each side of a crop."""
    coarse = rng.uniform(low, high, [cells * side // CROP + 2 for side in shape])
    return cv2.resize(coarse.astype(np.float32), shape[::-1])


def _printed_places(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random points (x, y), most of them where there is print."""
    cells = WINDOW // _CELL
    edges = cv2.resize(
        cv2.absdiff(window[1:, 1:], window[:-1, :-1])[::3, ::3], (cells, cells), None, 0, 0, cv2.INTER_AREA
    )
    chances = np.minimum(edges.ravel(), 12.0) ** 2 + 0.1
    rows, columns = np.divmod(rng.choice(cells**2, CROPS_IN_A_WINDOW, p=chances / chances.sum()), cells)
    return np.asarray((np.stack([columns, rows], 1) + rng.random((CROPS_IN_A_WINDOW, 2))) * _CELL)


def _crop(window: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    zoom = np.exp(rng.uniform(*np.log(_ZOOMS[rng.choice(len(_ZOOMS), p=_SHARES)])))
    stretch = np.exp(rng.normal(0, 0.08))
    skew = np.radians(rng.normal(0, 6 if rng.random() < 0.15 else 1.2))
    steps = np.array([[np.cos(skew), -np.sin(skew)], [np.sin(skew), np.cos(skew)]]) * [stretch, 1 / stretch] / zoom
    centre = np.clip(centre, CROP / 2 / zoom, WINDOW - CROP / 2 / zoom)
    matrix = np.column_stack([steps, centre - steps.sum(1) * CROP / 2])
    if zoom < 0.6:  # Sampling the window itself would skip pixels.
        window, matrix = cv2.resize(window, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), matrix / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(window, matrix, (CROP, CROP), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def stacked_crops(image: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A transform that gives several crops of a window, one above the other, each at its own scale and skew."""
    window = np.ascontiguousarray(image[:, :, 0])
    crops = [_crop(window, centre, rng) for centre in _printed_places(window, rng)]
    return {"image": worn(np.concatenate(crops), rng)[:, :, None]}


def label_each_crop(x: np.ndarray, y: np.ndarray, info: Any) -> tuple[np.ndarray, np.ndarray]:
    """A `map_batch` that repeats a page's label for each of its stacked crops."""
    return x, np.repeat(y[:, None], CROPS_IN_A_WINDOW, axis=1)


def worn_page(image: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A transform for whole pages, which also moves them by a few pixels."""
    return {"image": worn(np.roll(image[:, :, 0], rng.integers(-12, 13, 2), (0, 1)), rng)[:, :, None]}
