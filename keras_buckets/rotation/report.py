"""What `fix` tells of its work: a CSV table of all pages, and an HTML sheet of the turned and doubtful ones."""

import base64
import html
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

import keras_buckets as kb
from keras_buckets.errors import counted
from keras_buckets.files import write_bytes
from keras_buckets.index.tables import write_table
from keras_buckets.rotation.journal import FAILED, TURNED, UNSURE, Verdict

TABLE, SHEET = "rotation.csv", "rotation.html"
_MOST_IN_A_SECTION, _THUMBNAIL = 300, 260
_SECTIONS = {
    FAILED: ("Failed", "These could not be read or turned. They were copied as they are, where that was possible."),
    UNSURE: ("Doubtful", "The model is not sure enough of these, so they were left as they are."),
    TURNED: ("Turned", "These are shown after the turn, and the least certain come first."),
}
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Turned and doubtful pages</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px sans-serif; margin: 2em }
figure { display: inline-block; vertical-align: top; width: 262px; margin: 0 1em 1.5em 0; overflow-wrap: anywhere }
img { border: 1px solid #999 }
</style>
<h1>Turned and doubtful pages</h1>
"""

RowOfPage = Callable[[str, int], pd.DataFrame]  # The index's row for a file's name and the number of a page.


def as_table(verdicts: Mapping[str, list[Verdict]]) -> pd.DataFrame:
    """A row for each page. A file whose pages cannot be counted has one row."""
    rows = [(name, *verdict) for name, each in verdicts.items() for verdict in each]
    table = pd.DataFrame(rows, columns=["filename", *Verdict._fields], dtype=object)
    return table.astype({"page": "Int64", "angle": "Int64", "confidence": float})


def summary(table: pd.DataFrame, *, dry_run: bool) -> str:
    """One sentence with the counts."""
    actions, failed = table["action"], table.loc[table["action"] == FAILED, "filename"].nunique()
    return (
        f"{'Would turn' if dry_run else 'Turned'} {(actions == TURNED).sum()} of {table['page'].count()} pages; "
        f"{(actions == UNSURE).sum()} unsure; {failed} files failed."
    )


def _thumbnail(row: pd.DataFrame, clockwise: int) -> str:
    try:
        pixels = kb.ImageDataset(row, label_mode=None, max_side=_THUMBNAIL)[0]
    except kb.InputError:
        return "<p>The file can no longer be read.</p>"
    data = io.BytesIO()
    Image.fromarray(pixels).rotate(-clockwise, expand=True).save(data, "JPEG", quality=70)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'


def _figure(page: Any, row_of: RowOfPage) -> str:
    if page.action == FAILED:
        picture, words = "", page.error
    else:
        picture = _thumbnail(row_of(page.filename, page.page), page.angle if page.action == TURNED else 0)
        what = "turned clockwise by" if page.action == TURNED else "the best guess is"
        words = f"page {page.page + 1}: {what} {page.angle}°, confidence {page.confidence:.2f}"
    caption = f"<b>{html.escape(page.filename)}</b><br>{html.escape(words)}"
    return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"


def write(table: pd.DataFrame, out: Path, row_of: RowOfPage) -> None:
    """Write both reports. The sheet holds its own pictures, so it can be sent on alone."""
    write_table(table, str(out / TABLE))
    parts = [_HEAD, f"<p>{summary(table, dry_run=False)}</p>"]
    for action, (title, explanation) in _SECTIONS.items():
        pages = table[table["action"] == action].sort_values("confidence", ascending=action == TURNED, kind="stable")
        if len(pages):
            parts.append(f"<h2>{title}</h2><p>{explanation}</p>")
            parts += [_figure(page, row_of) for page in pages.head(_MOST_IN_A_SECTION).itertuples()]
        if len(pages) > _MOST_IN_A_SECTION:
            parts.append(f"<p>{TABLE} lists {counted(len(pages) - _MOST_IN_A_SECTION, 'more page')}.</p>")
    write_bytes(str(out / SHEET), "\n".join(parts).encode(errors="backslashreplace"))
