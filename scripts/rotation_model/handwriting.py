"""Joined-up handwriting, drawn as one stroke of a pen for each word."""

import cv2
import numpy as np
from PIL import Image

# The points that the pen passes for each letter. Of the two digits, the first counts to the right. The second counts
# upwards: descenders reach 0, the line is at 3, small letters end at 6, and ascenders at 9.
_STROKES = {
    "a": "36 16 04 13 35 36 34 43",
    "b": "04 27 29 19 15 13 33 36 26 46",
    "c": "26 16 04 13 33",
    "d": "36 16 04 13 35 39 34 43",
    "e": "04 25 26 16 04 13 33",
    "f": "04 27 29 19 14 10 21 13 34",
    "g": "36 16 04 13 35 36 32 20 00 12 44",
    "h": "04 27 29 19 15 13 25 36 34 43",
    "i": "04 16 14 23",
    "k": "04 27 29 19 13 15 36 35 14 33 43",
    "l": "04 27 29 19 15 13 33",
    "m": "05 16 13 15 36 33 35 56 54 63",
    "n": "05 16 13 15 36 34 43",
    "o": "26 16 04 13 34 36 16 46",
    "p": "04 16 10 14 36 44 23 54",
    "r": "04 16 15 36 24 33",
    "s": "04 26 34 23 03 44",
    "t": "04 18 14 23 33",
    "u": "04 16 14 23 35 36 34 43",
    "v": "05 16 14 23 35 36 46",
    "w": "04 16 13 23 36 33 43 56 66",
    "y": "04 16 14 23 35 36 32 20 00 12 44",
}
_MARKS = {"i": "18 28", "t": "07 47"}  # These are added after the pen is lifted.
_LINE, _TOP_OF_SMALL = 3, 6


def _points(stroke: str) -> np.ndarray:
    return np.array([[int(digit) for digit in pair] for pair in stroke.split()], float)


def _rounded(points: np.ndarray) -> np.ndarray:
    """Cut each corner twice, which turns the points into a smooth curve."""
    for _ in range(2):
        near, far = 0.8 * points[:-1] + 0.2 * points[1:], 0.2 * points[:-1] + 0.8 * points[1:]
        points = np.stack([near, far], 1).reshape(-1, 2)
    return points


class Hand:
    """One writer, who has a way of forming each letter, a slant and a pen."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size, self._rng = size, rng
        self._letters = {name: _points(stroke) for name, stroke in _STROKES.items()}
        for points in self._letters.values():
            points += rng.normal(0, 0.22, points.shape)
        self._slant, self._width, self._reach = rng.uniform(-0.1, 0.8), rng.uniform(0.6, 1.3), rng.uniform(1, 2)
        self._pen, self._lifts = max(round(size * rng.uniform(0.035, 0.08)), 1), rng.choice([0.05, 0.2, 0.7])

    def _strokes(self, word: str) -> list[np.ndarray]:
        joined: list[list[np.ndarray]] = [[]]
        marks, x = [], 0.0
        for letter in word:
            if letter in ",.":
                marks.append(_points("23 11" if letter == "," else "13 23") + np.array([x, 0]))
            if letter.lower() not in self._letters:
                continue
            points = self._letters[letter.lower()].copy()
            if letter.isupper():
                points = (points - [0, _LINE]) * [1.6, 6 / (points[:, 1].max() - _LINE)] + [0, _LINE]
            if letter in _MARKS:
                marks.append(_points(_MARKS[letter]) + np.array([x, 0]))
            if self._rng.random() < self._lifts:
                joined.append([])
            joined[-1].append(points + self._rng.normal(0, 0.17, points.shape) + [x, 0])
            x += points[:, 0].max() + 0.5
        return [_rounded(np.concatenate(each)) for each in joined if each] + marks

    def write(self, word: str) -> Image.Image:
        """The word as white ink on black."""
        unit, lines = self._size / 8, []
        for points in self._strokes(word):
            small = np.clip(points[:, 1], _LINE, _TOP_OF_SMALL)
            up = small - _LINE + (points[:, 1] - small) * self._reach
            lines.append(unit * np.stack([self._width * points[:, 0] + self._slant * up + 3, 10 - up], 1))
        width = max((line[:, 0].max() for line in lines), default=unit)
        image = np.zeros((round(17 * unit), int(width) + self._pen + 1), np.uint8)
        cv2.polylines(image, [np.rint(line).astype(np.int32) for line in lines], False, (255,), self._pen, cv2.LINE_AA)
        return Image.fromarray(image)
