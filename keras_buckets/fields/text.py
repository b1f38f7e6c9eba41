"""Transcripts as the codes that `keras.losses.CTC` takes: 0 is both the blank and the padding."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray, starts_of
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.fields.base import Field, Given, Moves


class Text(Field):
    """`label_mode="text"`. A character is a Unicode code point, so a combining mark has a code of its own."""

    usual_column = "text"
    verbatim = holds_class_numbers = True

    def __init__(self, given: Given) -> None:
        texts = given.columns.texts(given.column, "y_col")
        self._columns, self._stride = given.columns, given.options.text_stride
        points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
        rows = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
        if given.class_names is None:
            letters = {*map(chr, np.flatnonzero(np.bincount(points)).tolist()), *given.columns.alphabet(given.column)}
            self.class_names = ["", *sorted(letters)]
        else:
            self.class_names = _alphabet(given.class_names)
        if len(self.class_names) == 1:
            raise InputError(f"The column {given.column!r} holds no text at all. To predict, pass label_mode=None.")
        code_of = np.zeros(0x110000, np.int32)
        code_of[[ord(letter) for letter in self.class_names[1:]]] = np.arange(1, len(self.class_names))
        codes = code_of[points]
        if not codes.all():
            self.fault = self._describe_unknown(points[codes == 0], rows[codes == 0])
            codes, rows = codes[codes > 0], rows[codes > 0]
        self._codes, self._lengths = codes, np.bincount(rows, minlength=len(texts))
        self._starts, self._longest = starts_of(self._lengths), max(int(self._lengths.max()), 1)
        # CTC needs a blank between two equal characters.
        doubled = (codes[1:] == codes[:-1]) & (rows[1:] == rows[:-1])
        self._steps_needed = self._lengths + np.bincount(rows[1:][doubled], minlength=len(texts))

    def _describe_unknown(self, points: Any, rows: IntArray) -> str:
        distinct, first, counts = (each.tolist() for each in np.unique(points, True, False, True))
        found = [
            f"{chr(point)!r} ({unicodedata.name(chr(point), f'U+{point:04X}')}), {counted(count, 'time')}, "
            f"first in {self._columns.place(rows.item(at))}"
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
        return self._codes, self._lengths

    def advise(self, moves: Moves) -> None:
        if moves.cut:
            warn('These options cut the ends off text lines, but not off their text. Use shape_mode="pad" and no crop.')
        if self._stride is None:
            return
        steps = moves.widths // self._stride
        if narrow := np.flatnonzero(steps < self._steps_needed).tolist():
            found = [
                f"{self._columns.place(row)}: {steps[row]} steps, where its text needs {self._steps_needed[row]}"
                for row in narrow
            ]
            warn(
                f"At text_stride={self._stride}, there is too little width for {counted(len(narrow), 'line')}:"
                f"{listing(found)}\nCTC cannot align them, and their loss may be infinite. Use a greater height or a "
                "smaller stride, or check those transcripts."
            )


def _alphabet(given: Sequence[Any]) -> list[str]:
    letters = list(given)
    letters = letters[1:] if letters[:1] == [""] else letters
    for letter in letters:
        if not isinstance(letter, str) or len(letter) != 1:
            raise InputError(f'For label_mode="text", class_names lists single characters, not {letter!r}.')
    if len(set(letters)) < len(letters):
        raise InputError(f"class_names lists a character twice: {letters}.")
    return ["", *letters]


def decode(outputs: Any, class_names: Sequence[str]) -> list[str]:
    """Strings from codes, (lines, length), or by the best path through scores, (lines, steps, classes).

    >>> decode([[1, 1, 2, 0]], ["", "a", "b"]), decode(np.eye(3)[[[1, 1, 0, 1, 2]]], ["", "a", "b"])
    (['aab'], ['aab'])
    """
    texts = []
    for line in map(np.asarray, outputs):
        if line.ndim == 2 and line.shape[1] == len(class_names):
            best = line.argmax(axis=1)
            line = best[np.diff(best, prepend=0) != 0]
        elif line.ndim != 1 or line.dtype.kind not in "iu" or line.max(initial=0) >= len(class_names):
            raise InputError(
                f"Each line must be a row of codes, or have {len(class_names)} scores for each step, the blank first. "
                f"This one is {line.dtype} of shape {line.shape}."
            )
        texts.append("".join(class_names[code] for code in line.tolist() if code > 0))
    return texts
