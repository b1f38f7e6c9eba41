"""Transcripts as the codes that `keras.losses.CTC` takes: 0 is both the blank and the padding."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import bidi
import numpy as np

from keras_buckets.arrays import Array, IntArray, starts_of
from keras_buckets.errors import InputError, counted, listing
from keras_buckets.fields.base import Columns, Field, FieldSpec, Geometry
from keras_buckets.fields.restoring import Scoring
from keras_buckets.options import Options


class Text(Field):
    """`"text"`. A character is a Unicode code point, so a combining mark has a code of its own."""

    usual_column, own_options = "text", ("text_stride",)
    verbatim = holds_class_numbers = fits_table = True
    class_names: list[str]

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec._replace(class_names=spec.class_names and _alphabet(spec.class_names)), options)

    def read_table(self, columns: Columns) -> None:
        texts, self._row_name = columns.texts(self.column, "y_col"), columns.row_name
        points = _code_points(texts)
        rows = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
        if self.class_names is None:
            letters = {*map(chr, np.flatnonzero(np.bincount(points)).tolist()), *columns.alphabet(self.column)}
            self.class_names = ["", *sorted(letters)]
        if len(self.class_names) <= 1:
            raise InputError(f"The column {self.column!r} holds no text at all. To predict, pass label_mode=None.")
        code_of = np.zeros(0x110000, np.int32)
        code_of[[ord(letter) for letter in self.class_names[1:]]] = np.arange(1, len(self.class_names))
        codes = code_of[points]
        if not codes.all():
            self.fault = self._describe_unknown(points[codes == 0], rows[codes == 0])
        self._in_reading_order, rows = codes[codes > 0], rows[codes > 0]
        if self.options.text_order == "visual" and _right_to_left("".join(self.class_names)):
            codes = code_of[_code_points(map(_as_printed, texts))]
        codes = codes[codes > 0]
        self._codes, self._lengths = codes, np.bincount(rows, minlength=len(texts))
        self._starts, self._longest = starts_of(self._lengths), max(int(self._lengths.max()), 1)
        # CTC needs a blank between two equal characters.
        doubled = (codes[1:] == codes[:-1]) & (rows[1:] == rows[:-1])
        self._steps_needed = self._lengths + np.bincount(rows[1:][doubled], minlength=len(texts))
        self.least_widths = self._steps_needed * self.options.text_stride if self.options.text_stride else None

    def _describe_unknown(self, points: Any, rows: IntArray) -> str:
        distinct, first, counts = (each.tolist() for each in np.unique(points, True, False, True))
        found = [
            f"{chr(point)!r} ({unicodedata.name(chr(point), f'U+{point:04X}')}), {counted(count, 'time')}, "
            f"first in {self._row_name(rows.item(at))}"
            for point, at, count in zip(distinct, first, counts, strict=True)
        ]
        return (
            f"The text has {counted(len(found), 'character')} that class_names lacks:{listing(found)}\n"
            "Train with class_names that lists them too, or remove those rows. To score such lines without a code "
            "for them, compare the texts that predict_table gives."
        )

    def take(self, rows: IntArray) -> Any:
        y, places = np.zeros((len(rows), self._longest), np.int32), np.arange(self._longest)
        used = places < self._lengths[rows, None]
        y[used] = self._codes[(self._starts[rows, None] + places)[used]]
        return y

    def identity(self) -> tuple[Any, ...]:
        return self._in_reading_order, self._lengths

    def check(self, geometry: Geometry) -> None:
        steps = geometry.widths // (stride := self.options.text_stride or 1)
        if cut := [self._row_name(row) for row in np.flatnonzero(geometry.ends_cut).tolist()]:
            self.fault = (
                f"These options cut the ends off {counted(len(cut), 'line')}, but not off their text:{listing(cut)}\n"
                'Use shape_mode="pad", and no crop.'
            )
        elif self.options.text_stride and (narrow := np.flatnonzero(steps < self._steps_needed).tolist()):
            found = [f"{self._row_name(row)}: {steps[row]} steps, for {self._steps_needed[row]}" for row in narrow]
            self.fault = (
                f"At text_stride={stride}, CTC has too few steps for {counted(len(narrow), 'line')}:{listing(found)}\n"
                'Use wider shapes, or shape_mode="pad" without crop and output_size, which widens such lines.'
            )

    def columns(self, outputs: list[Array], scoring: Scoring) -> dict[str, list[Any]]:
        """A text's confidence is the probability of the best character at its least certain step."""
        columns: dict[str, list[Any]] = {"predicted": self.titles(outputs)}
        if all(row.ndim == 2 for row in outputs):
            chances = (scoring.chances(row.astype(np.float64), exclusive=True) for row in outputs)
            columns["confidence"] = [float(each.max(axis=1).min(initial=1)) for each in chances]
        return columns

    def titles(self, values: Any) -> list[str]:
        return decode(values, self.class_names, self.options.text_order)


def _alphabet(given: Sequence[Any]) -> list[str]:
    letters = list(given)
    letters = letters[1:] if letters[:1] == [""] else letters
    for letter in letters:
        if not isinstance(letter, str) or len(letter) != 1:
            raise InputError(f'For label_mode="text", class_names lists single characters, not {letter!r}.')
    if len(set(letters)) < len(letters):
        raise InputError(f"class_names lists a character twice: {letters}.")
    return ["", *letters]


def _code_points(texts: Iterable[str]) -> Array:
    return np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")


def _right_to_left(text: str) -> int:
    return 0 if text.isascii() else sum(unicodedata.bidirectional(letter) in ("R", "AL") for letter in text)


def _as_printed(text: str, direction: str | None = None) -> str:
    """The characters from left to right. A line runs as most of its letters do, which their order does not change."""
    if not (count := _right_to_left(text)):
        return text
    others = sum(unicodedata.bidirectional(letter) == "L" for letter in text)
    return str(bidi.get_display(text, base_dir=direction or ("R" if count >= others else "L")))


def _as_read(printed: str) -> str:
    """The text that is printed so. Reordering mostly undoes itself, but numbers can need the other direction."""
    guesses = [_as_printed(printed), _as_printed(printed[::-1], "R")[::-1], _as_printed(printed, "R")]
    return next((guess for guess in guesses if _as_printed(guess) == printed), guesses[0])


def decode(outputs: Any, class_names: Sequence[str], order: str = "visual") -> list[str]:
    """Strings from codes, (lines, length), or by the best path through scores, (lines, steps, classes)."""
    texts = []
    for line in map(np.asarray, outputs):
        if line.ndim == 2 and line.shape[1] == len(class_names):
            best = line.argmax(axis=1)
            line = best[np.diff(best, prepend=0) != 0]
        elif line.ndim != 1 or line.dtype.kind not in "iu" or line.max(initial=0) >= len(class_names):
            problem = f"Each line must be a row of codes, or have {len(class_names)} scores for each step,"
            raise InputError(f"{problem} the blank first. This one is {line.dtype} of shape {line.shape}.")
        texts.append("".join(class_names[code] for code in line.tolist() if code > 0))
    return list(map(_as_read, texts)) if order == "visual" else texts
