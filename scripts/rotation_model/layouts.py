"""What a part of a page can hold. Each layout draws white ink on black."""

import itertools
from pathlib import Path

import numpy as np
import words
from music import sheet_music
from pen import Pen, one_of
from pictures import line_art
from PIL import Image, ImageDraw

_ALIGNMENTS = {"left": 50, "justified": 22, "centred": 15, "right": 13}
_CARD_ALIGNMENTS = {"left": 45, "centred": 40, "right": 15}


class Part:
    """A rectangle of a page, in one language and around one size of type."""

    def __init__(self, shape: tuple[int, int], language: str, work: Path, rng: np.random.Generator) -> None:
        self.height, self.width = shape
        self.ink = Image.new("L", shape[::-1])
        self._language, self._work, self._rng = language, work, rng
        self._size = np.exp(rng.uniform(np.log(17), np.log(34)))

    def _pen(self, scale: float = 1, kind: str = "", capitals: float = 0.2) -> Pen:
        language = "en" if self._rng.random() < 0.06 else self._language
        return Pen(self._work, language, self._size * scale, self._rng, kind=kind, capitals=capitals)

    def _rule(self, *corners: float, dashed: bool = False) -> None:
        left, top, right, bottom = corners
        draw, width = ImageDraw.Draw(self.ink), 1 + int(self._size) % 3
        for start in np.arange(left, right, self._size / 2) if dashed else ():
            draw.line((start, top, start + self._size / 7 * width, top), 255, 2)
        if not dashed:
            draw.rectangle((left, top, max(left, right), bottom), outline=255, width=width)

    def _line(self, pen: Pen, what: str, span: tuple[float, float], y: float, align: str, most: int = 99) -> float:
        """Write up to `most` words whose letters are centred on `y`, and return where they end."""
        images, length, room = [], -pen.space, span[1] - span[0]
        while len(images) < most and length + pen.space + (image := pen.next(what)).width < room:
            images.append(image)
            length += pen.space + image.width
        if pen.language in words.RIGHT_TO_LEFT:
            align = {"left": "right", "right": "left"}.get(align, align)
        space = pen.space + (min((room - length) / max(len(images) - 1, 1), pen.size) if align == "justified" else 0)
        x = span[0] + (room - length) * {"centred": 0.5, "right": 1}.get(align, 0)
        for image in images:
            self.ink.paste(255, (int(x), int(y - pen.size)), image)
            x += image.width + space
        return x

    def prose(self) -> None:
        rng, pen = self._rng, self._pen(capitals=0.1)
        leading, align = pen.size * rng.uniform(0.95, 1.4) * rng.choice([1, 1, 1, 1.3, 1.8]), one_of(_ALIGNMENTS, rng)
        edges, ruled = np.linspace(-20, self.width + 20, rng.choice([2, 2, 3])), rng.random() < 0.08
        short, what = rng.choice([0.05, 0.15, 0.7]), "prose" if rng.random() < 0.8 else "entry"
        for left, right in itertools.pairwise(edges + rng.choice([0, 0, 70])):
            for y in np.arange(rng.uniform(0, leading), self.height, leading):
                most = int(rng.integers(6)) if rng.random() < short else 99
                self._line(
                    pen,
                    what,
                    (left + pen.size, right),
                    y,
                    align if most > 9 else align.replace("justified", "left"),
                    most,
                )
                if ruled:
                    self._rule(left, y + 0.45 * pen.size, right, y + 0.45 * pen.size)

    def columns(self) -> None:
        """Characters from top to bottom, as Chinese, Japanese and older Korean are often set."""
        rng, pen = self._rng, Pen(self._work, self._language, self._size, self._rng)
        step, leading, ruled = pen.size * rng.uniform(1, 1.25), pen.size * rng.uniform(1.3, 2.1), rng.random() < 0.2
        for x in np.arange(0, self.width, leading):
            for y in np.arange(0, self.height * min(rng.uniform(0.3, 3), 1), step):
                self.ink.paste(255, (int(x), int(y)), pen.character())
            if ruled:
                self._rule(x + (pen.size + leading) / 2, 0, x + (pen.size + leading) / 2, self.height)

    def table(self) -> None:
        rng, pen = self._rng, self._pen(kind="typewriter" if self._rng.random() < 0.15 else "", capitals=0.3)
        edges = np.cumsum([-10, *pen.size * rng.uniform(2.5, 8, 20) * rng.uniform(0.8, 1.5)])
        row, (across, down) = pen.size * rng.uniform(1.05, 2.3), rng.random(2) < 0.45
        of_numbers, filled = rng.choice([0.3, 0.8, 1]), rng.choice([1, 1, 0.8, 0.4])
        rows = np.arange(rng.uniform(0, row), self.height, row)
        for left, right in itertools.pairwise(edges[edges < self.width + 8 * pen.size]):
            what = words.number_pattern(rng) if rng.random() < of_numbers else "entry"
            align = rng.choice(["left", "centred"] if what == "entry" else ["right", "right", "centred", "left"])
            for y in rows[rng.random(len(rows)) < filled]:
                self._line(pen, what, (left + 4, right - 4), y, align, 3 if what == "entry" else 1)
            if down:
                self._rule(left, 0, left, self.height)
        for y in rows[:: rng.choice([1, 1, 1, 5])] if across else ():
            self._rule(0, y + row / 2, self.width, y + row / 2)

    def form(self) -> None:
        rng, printed = self._rng, self._pen(0.9, capitals=0.5)
        written = self._pen(kind=rng.choice(["typewriter", "hand", "office"]), capitals=0.3)
        row, boxed, dashed = self._size * rng.uniform(1.4, 3), rng.random() < 0.4, rng.random() < 0.2
        for y in np.arange(rng.uniform(0, row), self.height, row):
            x, line = rng.uniform(-40, 60), y + 0.45 * self._size
            while x < self.width:
                start, end = x, x + rng.uniform(6, 26) * self._size
                if rng.random() < 0.2:
                    self._rule(x, y - 0.45 * self._size, x + 0.8 * self._size, y + 0.35 * self._size)
                    x = self._line(printed, "entry", (x + 1.3 * self._size, end), y, "left", 2) + self._size
                    continue
                x = self._line(printed, "entry", (x + 5, end), y, "left", int(rng.integers(1, 4)))
                self._rule(*((start, y - row / 2, end, y + row / 2) if boxed else (x, line, end, line)), dashed=dashed)
                self._line(written, "entry", (x + self._size, end), y + rng.normal(0, 2), "left", int(rng.integers(4)))
                x = end

    def receipt(self) -> None:
        rng, pen = self._rng, self._pen(kind=self._rng.choice(["till", "till", "typewriter", "office"]), capitals=0.65)
        span, price = (rng.uniform(-20, 60), self.width - rng.uniform(-20, 60)), rng.choice(["#.##", "##.#0", "#,###"])
        for y in np.arange(0, self.height, pen.size * rng.uniform(1, 1.6)):
            if (luck := rng.random()) < 0.1:
                self._rule(span[0], y, span[1], y, dashed=True)
            elif luck < 0.35:
                self._line(pen, "entry", span, y, "centred", int(rng.integers(6)))
            else:
                x = self._line(pen, "entry", span, y, "left", int(rng.integers(1, 5)))
                self._line(pen, price, (x, span[1]), y, "right", 1)

    def card(self) -> None:
        """A few short lines in several sizes, as on a card, a slide or a title page."""
        rng = self._rng
        pens = [
            self._pen(scale, rng.choice(["", "sans", "office"]), 0.35) for scale in (rng.uniform(1.2, 2.4), 1, 0.85)
        ]
        y, left, align, bullets = 0.0, rng.uniform(10, 160), one_of(_CARD_ALIGNMENTS, rng), rng.random() < 0.3
        while y < self.height:
            pen = pens[rng.integers(3)]
            for _ in range(rng.integers(1, 4)):
                y += pen.size * rng.uniform(1.1, 1.9)
                self._line(pen, "entry", (left, self.width - 20), y, align, int(rng.integers(1, 7)))
                if bullets:
                    ImageDraw.Draw(self.ink).circle((left - pen.size * 0.7, y), pen.size / 6, 255)
            y += rng.exponential(pen.size)

    def drawing(self) -> None:
        """Line art with labels and a caption."""
        rng, pen = self._rng, self._pen(0.9, capitals=0.4)
        self.ink = Image.fromarray(line_art((self.height, self.width), rng)).copy()
        what = "entry" if rng.random() < 0.6 else words.number_pattern(rng)
        for x, y in rng.random((rng.integers(self.width * self.height // 14_000 + 2), 2)) * self.ink.size:
            self._line(pen, what, (x, self.width), y, "left", int(rng.integers(1, 3)))
        self.ink.paste(0, (0, self.height - 2 * pen.size, self.width, self.height))
        self._line(pen, "prose", (0, self.width), self.height - pen.size, "centred")

    def music(self) -> None:
        self.ink = Image.fromarray(sheet_music((self.height, self.width), self._work, self._rng))
