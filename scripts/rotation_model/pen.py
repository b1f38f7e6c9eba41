"""One style of writing: a language, a font, a size and a way of using capitals."""

import functools
from pathlib import Path

import numpy as np
import words
from fonts import catalogue
from fontTools.ttLib import TTFont
from handwriting import Hand
from PIL import Image, ImageDraw, ImageFont

KINDS = {"office": 30, "serif": 20, "sans": 17, "typewriter": 9, "till": 3, "black letter": 4, "hand": 11, "world": 2}
_MOST_DRAWN = 45  # Later words repeat earlier ones, since pasting is ten times faster than drawing.


def one_of(weights: dict[str, float], rng: np.random.Generator) -> str:
    chances = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(weights), p=chances / chances.sum())]


@functools.cache
def fonts_by_language(work: Path) -> dict[str, dict[str, list[list[str]]]]:
    return catalogue(work, {language: words.letters_of(language) for language in words.LANGUAGES})


@functools.cache
def _letters_in(path: str) -> frozenset[int]:
    return frozenset(TTFont(path, fontNumber=0, lazy=True).getBestCmap())


def _font_file(packages: list[list[str]], rng: np.random.Generator) -> str:
    """Most print is neither italic nor bold, while most of a family's files are."""
    files = packages[rng.integers(len(packages))]
    names = {path: Path(path).name.lower() for path in files}
    slanted = {path: "ital" in name or "obli" in name for path, name in names.items()}
    return one_of({path: (0.2 if slanted[path] else 1) * (0.5 if "bold" in names[path] else 1) for path in files}, rng)


class Pen:
    """Draws words as white ink on black. Every image has the height `2 * size`, with its baseline at `1.3 * size`."""

    def __init__(
        self, work: Path, language: str, size: float, rng: np.random.Generator, *, kind: str = "", capitals: float = 0.2
    ) -> None:
        self.language, self._rng, known = language, rng, fonts_by_language(work)[language]
        if kind not in known:
            cased = language in words.LATIN or language in words.OTHER_ALPHABETS
            kind = one_of({each: KINDS[each] if cased or each != "world" else 80 for each in known}, rng)
        self.size = int(size * (1.3 if kind == "hand" else 1))
        self._path, self._kind = _font_file(known[kind], rng), kind
        simple = language in words.LATIN | words.OTHER_ALPHABETS | words.SQUARE and kind != "hand"
        self._font = ImageFont.truetype(self._path, self.size, layout_engine=ImageFont.Layout.BASIC if simple else None)
        self._hand = Hand(self.size, rng) if kind == "hand" and language in words.LATIN and rng.random() < 0.3 else None
        self._capitals = kind not in ("hand", "black letter") and language != "Georgian" and rng.random() < capitals
        self._long_s = rng.random() < {"black letter": 0.8, "serif": 0.15}.get(kind, 0)
        self._tracking = rng.uniform(-0.06, 0.25) * self.size if simple and rng.random() < 0.15 else 0
        self._stretch = np.exp(rng.normal(0, 0.2 if kind == "till" else 0.1))
        self._drawn: dict[str, list[Image.Image]] = {}
        self.space = self.size * (0.6 if kind in ("typewriter", "till") else rng.uniform(0.2, 0.45)) * self._stretch
        self.space = 0 if language in ("ja", "zh") else self.space

    def draw(self, text: str) -> Image.Image:
        if self._hand is not None and text[:1].isalpha():
            return self._hand.write(text)
        text = "".join(letter for letter in text if ord(letter) in _letters_in(self._path))
        pieces = list(text) if self._tracking else [text]
        lengths = [self._font.getlength(piece) + self._tracking for piece in pieces]
        image = Image.new("L", (max(int(sum(lengths)), 0) + 3, 2 * self.size))
        for piece, x in zip(pieces, np.cumsum([1, *lengths]), strict=False):
            ImageDraw.Draw(image).text((int(x), int(1.3 * self.size)), piece, 255, self._font, anchor="ls")
        return image.resize((max(int(image.width * self._stretch), 1), image.height), Image.Resampling.BILINEAR)

    def _text(self, what: str) -> str:
        rng = self._rng
        if what not in ("prose", "entry"):
            return words.number(what, rng)
        if rng.random() < (0.03 if what == "prose" else 0.12):
            return words.number(words.number_pattern(rng), rng)
        text = words.word(self.language, rng, prose=what == "prose")
        if self._long_s and ord("\u017f") in _letters_in(self._path):
            text = text[:-1].replace("s", "\u017f") + text[-1]
        if self._capitals:
            text = text.upper()
        elif self.language != "Georgian" and rng.random() < (0.13 if what == "prose" else 0.6):
            text = text.capitalize()
        marks = "\uff0c\u3002" if self.language in ("ja", "zh") else ",." if what == "prose" else ",.:"
        return text + (marks[rng.integers(len(marks))] if rng.random() < 0.13 else "")

    def next(self, what: str) -> Image.Image:
        """A word of "prose" or of an "entry", or else a number in the pattern `what`."""
        drawn = self._drawn.setdefault(what, [])
        if len(drawn) < (_MOST_DRAWN if what in ("prose", "entry") else 12):
            drawn.append(self.draw(self._text(what)))
            return drawn[-1]
        return drawn[self._rng.integers(len(drawn))]

    def character(self) -> Image.Image:
        drawn = self._drawn.setdefault("character", [])
        if len(drawn) < 3 * _MOST_DRAWN:
            drawn += map(self.draw, words.word(self.language, self._rng, prose=True))
        return drawn[self._rng.integers(len(drawn))]
