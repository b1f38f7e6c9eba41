"""Sheet music: staves with clefs, keys, notes, beams, rests and slurs."""

import functools
from pathlib import Path

import cv2
import numpy as np
from fonts import files_of
from PIL import Image, ImageDraw, ImageFont

# Unicode's signs, each with the line that its middle lies on, counted in spaces from the top one.
_CLEFS = [("\U0001d11e", 2.1), ("\U0001d11e", 2.1), ("\U0001d122", 1.6), ("\U0001d121", 2)]
_RESTS = ["\U0001d13d", "\U0001d13e", "\U0001d13e", "\U0001d13f"]
_FLAT, _SHARP, _NATURAL = "\u266d", "\u266f", "\u266e"
_ORNAMENTS = ["\U0001d110", "\U0001d196", "\U0001d191", "\U0001d18f"]


@functools.cache
def _sign(work: Path, sign: str, space: int) -> Image.Image:
    path = next(each for each in files_of("fonts-noto-core", work) if each.name.startswith("NotoMusic"))
    image = Image.new("L", (8 * space, 12 * space))
    ImageDraw.Draw(image).text((2 * space, 8 * space), sign, 255, ImageFont.truetype(path, 4 * space), anchor="ls")
    return image.crop(image.getbbox())


class _Staff:
    def __init__(self, ink: np.ndarray, top: int, space: int, work: Path, rng: np.random.Generator) -> None:
        self.ink, self.top, self.space, self.work, self.rng = ink, top, space, work, rng
        self.line = max(round(space * rng.uniform(0.08, 0.16)), 1)

    def at(self, x: float, spaces: float) -> tuple[int, int]:
        return int(x), int(self.top + spaces * self.space)

    def stroke(self, start: tuple[float, float], end: tuple[float, float], width: int = 0) -> None:
        cv2.line(self.ink, self.at(*start), self.at(*end), (255,), width or self.line)

    def put(self, sign: str, x: float, middle: float) -> float:
        pixels = np.asarray(_sign(self.work, sign, self.space))
        left, top = self.at(x, middle - 0.5 * (sign == _FLAT) - len(pixels) / 2 / self.space)
        if top >= 0:
            part = self.ink[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            np.maximum(part, pixels[: part.shape[0], : part.shape[1]], out=part)
        return x + pixels.shape[1] + 0.25 * self.space

    def notes(self, x: float, pitch: float, step: float) -> float:
        """One note or chord, or several under a beam. A stem goes up on the right, or down on the left."""
        rng, half = self.rng, 0.62 * self.space
        pitches = pitch + rng.integers(-2, 3, rng.choice([1, 1, 2, 3, 4])).cumsum() / 2
        hollow, chord = len(pitches) == 1 and rng.random() < 0.3, rng.choice([1, 1, 1, 2, 3])
        up, stems = (1 if pitches.mean() > 2 else -1), []
        for each in pitches:
            if rng.random() < 0.15:
                x = self.put(rng.choice([_FLAT, _FLAT, _SHARP, _NATURAL]), x, each)
            for head in each + up * np.arange(chord):
                axes = int(half), int(0.43 * self.space)
                cv2.ellipse(self.ink, self.at(x + half, head), axes, -22, 0, 360, (255,), 2 if hollow else -1)
                for ledger in (*range(-1, int(np.ceil(head)) - 1, -1), *range(5, int(head) + 1)):
                    self.stroke((x - half / 2, ledger), (x + 2.5 * half, ledger))
                if dotted := rng.random() < 0.1:
                    cv2.circle(self.ink, self.at(x + 3 * half, round(head) - 0.5), self.space // 5, (255,), -1)
            stems.append((x + half + up * half, head))
            x += step + dotted * half
        ends = np.linspace(0, (pitches[-1] - pitches[0]) / 2, len(pitches)) + (pitches * up).min() * up - 3.2 * up
        for (across, head), end in zip(stems, ends, strict=True):
            self.stroke((across, head), (across, end))
        for beam in np.arange(rng.choice([1, 1, 2])) * 0.8 * up:
            first, last = (stems[0][0], ends[0] + beam), (stems[-1][0], ends[-1] + beam)
            if len(stems) > 1:
                self.stroke(first, last, int(0.42 * self.space))
            elif not hollow and pitch % 1:  # A flag hangs to the right, whichever way the stem points.
                bend = first[0] + 0.9 * self.space, first[1] + 1.4 * up
                self.stroke(first, bend, self.space // 3)
                self.stroke(bend, (bend[0] - 0.2 * self.space, bend[1] + 1.3 * up))
        if len(stems) > 1 and rng.random() < 0.2:
            centre, axes = self.at((stems[0][0] + x - step) / 2, pitches.mean() + up), (int(step), self.space)
            cv2.ellipse(self.ink, centre, axes, 0, 0, 180 * up, (255,), self.line + 1)
        return x

    def fill(self, left: int, bars: np.ndarray, key: tuple[str, int], step: float) -> None:
        rng, width = self.rng, self.ink.shape[1]
        for line in range(5):
            self.stroke((left, line), (width, line))
        x = self.put(*(clef := _CLEFS[rng.integers(len(_CLEFS))])[:1], left + 0.7 * self.space, clef[1]) + self.space
        for middle in ((2, 0.5, 2.5) if key[0] == _FLAT else (0, 1.5, -0.5))[: key[1]]:
            x = self.put(key[0], x, middle)
        x += self.space
        for bar in bars[bars > x]:
            while x < bar - 3 * self.space:
                if rng.random() < 0.2:
                    x = self.put(rng.choice(_RESTS), x, 2) + step / 2
                elif rng.random() < 0.04:
                    self.put(rng.choice(_ORNAMENTS), x, -2)
                else:
                    x = self.notes(x, rng.integers(-1, 9) / 2, step * rng.choice([1, 1, 1.6]))
            self.stroke((x, 0), (x, 4))
            x += 1.2 * self.space


def sheet_music(shape: tuple[int, int], work: Path, rng: np.random.Generator) -> np.ndarray:
    """White ink on black."""
    ink, space = np.zeros(shape, np.uint8), int(rng.integers(8, 15))
    left, key = int(rng.integers(250)), (str(rng.choice([_FLAT, _SHARP])), int(rng.integers(4)))
    for top in np.arange(3 * space, shape[0], int(space * rng.uniform(9, 13))):
        bars = left + np.cumsum(rng.uniform(12, 24, 12) * space)
        staff = _Staff(ink, int(top), space, work, rng)
        staff.fill(left, bars[bars < shape[1] + 24 * space], key, space * rng.uniform(2, 3.5))
        staff.stroke((left, 0), (left, 13 if rng.random() < 0.6 else 4))
    return ink
