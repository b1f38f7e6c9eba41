"""What became of each page."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

ACTIONS = TURNED, UPRIGHT, UNSURE, BLANK, FAILED = "turned", "upright", "unsure", "blank", "failed"
UNCALIBRATED = "the model was never calibrated"


class Verdict(NamedTuple):
    """`angle` is how far the model finds the page turned anticlockwise."""

    page: int | None
    action: str
    angle: int | None = None
    confidence: float | None = None
    error: str = ""
    note: str = ""


def as_table(verdicts: Iterable[tuple[str, Verdict]]) -> pd.DataFrame:
    """A row for each file's name and verdict."""
    table = pd.DataFrame(
        [(name, *each) for name, each in verdicts], columns=["filename", *Verdict._fields], dtype=object
    )
    return table.astype({"page": "Int64", "angle": "Int64", "confidence": float})
