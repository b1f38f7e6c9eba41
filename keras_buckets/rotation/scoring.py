"""The rotation network in NumPy: its weights, and its verdict on the tiles of a page that hold the most print.

Every filter exists in four turned copies that share their weights. Turning a page therefore only moves the four scores
round by one place. So the network can learn from upright pages alone, what it learns of one angle holds for all four,
and blank paper gets four equal scores.
"""

from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SHIPPED = Path(__file__).with_name("weights.npz")
TURNS, MAX_SIDE = 4, 1600
# The filters (before they are turned), the kernel's side and the stride. Together they see 72 pixels at a time.
CONVOLUTIONS = [(8, 6, 3), (16, 3, 2), (32, 3, 2), (32, 3, 1), (96, 3, 2), (64, 1, 1), (1, 1, 1)]
TILE, PLACES = 120, 9  # The side of the squares that the network reads, and the places in one that it scores.
FAINTEST = 6.0  # The contrast of each tile is made equal, unless it is as low as this many shades of grey.
TILES = (32, 24, 12, 4)  # So many tiles are read at the page's size, at half of it, and so on.
STEP = 96  # A tile is a square of a grid, with some more pixels on each side.
SAMPLED = 4  # To find the print, one pixel in so many is looked at, across and down.
CLEAR_EDGE = 40  # A greater difference between neighbouring pixels counts for no more than this one.
POWER = 6  # The weight of a place is this power of how far its likeliest angle is above chance.
DOUBT = 0.5  # This much weight is given to no answer at all, so that a few specks cannot decide a page.
# A tile of a picture has this weight, contrast and, at most, skewness. Print has a little ink on much paper.
PICTURE, CONTRAST, SKEWNESS = 0.8, 20.0, 2.0
_FIRST_TILES, _CERTAIN = (4, 3, 2, 1), 0.99  # If so few tiles give this confidence, the others are not read.


def turned_copies(shape: tuple[int, ...], side: int) -> np.ndarray:
    """For each weight of a whole kernel, its place in the flattened kernel of `shape`, which has a column for each
    filter. A turned filter reads the channels that are turned as far."""
    places = np.arange(np.prod(shape)).reshape(side, side, -1, shape[1])
    shift = places.shape[2] // TURNS
    return np.concatenate([np.roll(np.rot90(places, turn), turn * shift, axis=2) for turn in range(TURNS)], axis=3)


class Weights(NamedTuple):
    """Each convolution's kernel and bias, the factor from scores to probabilities, and the pages' longest side."""

    arrays: list[np.ndarray]
    sharpness: float
    max_side: int = MAX_SIDE

    @classmethod
    def read(cls, file: Path | IO[bytes] = SHIPPED) -> "Weights":
        with np.load(file) as stored:
            *arrays, sharpness, max_side = stored.values()
        return cls(arrays, float(sharpness), int(max_side))

    def write(self, file: IO[bytes]) -> None:
        np.savez(file, *self.arrays, self.sharpness, self.max_side)

    def layers(self) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """The whole kernel, the whole bias and the stride of each convolution."""
        return [
            (kernel.ravel()[turned_copies(kernel.shape, side)], np.tile(bias, TURNS), stride)
            for kernel, bias, (_, side, stride) in zip(self.arrays[::2], self.arrays[1::2], CONVOLUTIONS, strict=True)
        ]


def _busiest_tiles(page: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` tiles of a grey page, beginning with the one in which most pixels differ from their neighbours."""
    differences = page[:-1:SAMPLED, :-1:SAMPLED].astype(np.float32) - page[1::SAMPLED, 1::SAMPLED]
    edges = np.pad(np.minimum(np.square(differences), CLEAR_EDGE**2), (0, side := STEP // SAMPLED))
    rows, columns = (each // side for each in edges.shape)
    amounts = edges[: rows * side, : columns * side].reshape(rows, side, columns, side).sum((1, 3)).ravel()
    squares = np.argsort(-amounts, kind="stable")[: min(count, np.count_nonzero(amounts))]
    if min(page.shape) < TILE:
        page = np.pad(page, [(0, max(TILE - each, 0)) for each in page.shape], "edge")
    corners = np.stack(np.divmod(squares, columns), 1) * STEP - (TILE - STEP) // 2
    tops, lefts = np.clip(corners, 0, np.array(page.shape) - TILE).T
    return np.asarray(sliding_window_view(page, (TILE, TILE))[tops, lefts], np.float32)


def tiles_of(page: np.ndarray) -> list[np.ndarray]:
    """The busiest tiles of a grey page at each of its scales."""
    tiles = []
    for count in TILES:
        tiles.append(_busiest_tiles(page, count))
        even = cv2.copyMakeBorder(page, 0, len(page) % 2, 0, page.shape[1] % 2, cv2.BORDER_REPLICATE)
        page = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return tiles


def softmax(scores: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)))


def _weight_of_pictures(tiles: list[np.ndarray]) -> float:
    """The print must outweigh this, so that a date stamp or a caption does not turn a photo."""
    samples = np.concatenate([each[:, ::3, ::3] for each in tiles])
    offsets = samples - samples.mean((1, 2), keepdims=True)
    spreads = np.sqrt(np.square(offsets).mean((1, 2)))
    skews = np.abs((offsets * np.square(offsets)).mean((1, 2))) / (spreads**3 + 1e-3)
    return float(PICTURE * np.minimum(spreads / CONTRAST, 1) @ np.maximum(1 - skews / SKEWNESS, 0))


def _mean_of_the_surest(places: np.ndarray, pictures: float) -> np.ndarray:
    chances = softmax(places)
    weights = (chances.max(axis=1) - 1 / TURNS) ** POWER
    return np.asarray(weights @ chances / max(weights.sum() + DOUBT, pictures))


class Scorer:
    """The network with its `weights`. Several threads may use it."""

    def __init__(self, weights: Weights) -> None:
        self._layers, self._sharpness = weights.layers(), weights.sharpness

    def places(self, tiles: np.ndarray) -> np.ndarray:
        """The four scores of each place of each tile."""
        offsets = (tiles - tiles.mean((1, 2), keepdims=True))[..., None]
        squares = np.square(offsets)
        side = np.sign((squares * offsets).mean((1, 2), keepdims=True))
        x = offsets * (side / (np.square(squares).mean((1, 2), keepdims=True) ** 0.25 + FAINTEST))
        for number, (kernel, bias, stride) in enumerate(self._layers):
            x = np.maximum(x, 0, out=x) if number else x
            views = sliding_window_view(x, kernel.shape[:3], (1, 2, 3))[:, ::stride, ::stride]
            x = views.reshape(-1, kernel[..., 0].size) @ kernel.reshape(-1, len(bias))
            x = np.add(x, bias, out=x).reshape(*views.shape[:3], len(bias))
        return np.asarray(x.reshape(-1, TURNS))

    def scores(self, page: np.ndarray) -> np.ndarray:
        """The score of each angle, from 0 to 1, before the sharpness is applied."""
        return _mean_of_the_surest(self.places(np.concatenate(tiles := tiles_of(page))), _weight_of_pictures(tiles))

    def answer(self, page: np.ndarray) -> tuple[int, float]:
        """The angle by which a grey page is turned anticlockwise, and the confidence."""
        scales = list(zip(tiles := tiles_of(page), _FIRST_TILES, strict=True))
        places = self.places(np.concatenate([each[:first] for each, first in scales]))
        pictures = _weight_of_pictures(tiles)
        if (chances := softmax(self._sharpness * _mean_of_the_surest(places, pictures))).max() < _CERTAIN:
            places = np.concatenate([places, *(self.places(each[first:]) for each, first in scales)])
            chances = softmax(self._sharpness * _mean_of_the_surest(places, pictures))
        return 90 * int(chances.argmax()), float(chances.max())
