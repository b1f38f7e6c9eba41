"""What `fix` tells of its work: a CSV table of all pages, and an HTML sheet of the turned and doubtful ones."""

import base64
import html
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from keras_buckets.errors import counted
from keras_buckets.files import atomic_write
from keras_buckets.rotation.judge import BLANK, FAILED, TURNED, UNCALIBRATED, UNSURE, for_each_page
from keras_buckets.tables.files import as_csv

NAMES = TABLE, SHEET = "rotation.csv", "rotation.html"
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

_STARTS = {TABLE: b"filename,page,action,angle,confidence", SHEET: _HEAD[:90].encode()}


def is_report(path: Path, folder: Path) -> bool:
    could_be = path.name in NAMES and path.parent == folder and path.is_file()
    return could_be and _STARTS[path.name] in path.read_bytes()[:99]


def summary(table: pd.DataFrame, *, dry_run: bool) -> str:
    """The counts, and a warning if the confidences cannot be trusted."""
    actions, failed = table["action"], table.loc[table["action"] == FAILED, "filename"].nunique()
    doubt = any(UNCALIBRATED in note for note in table["note"])
    return "The model was never calibrated, so its confidence may be far too high. " * doubt + (
        f"{'Would turn' if dry_run else 'Turned'} {(actions == TURNED).sum()} of {table['page'].count()} pages; "
        f"{(actions == UNSURE).sum()} unsure; {(actions == BLANK).sum()} blank; {failed} files failed."
    )


def _figures(pages: list[Any], index: pd.DataFrame, rows: dict[str, list[int]]) -> list[str]:
    def figure(row: int, pixels: np.ndarray | None = None) -> str:
        page, picture, words = pages[row], "", pages[row].error
        if pixels is not None:
            data, turned = io.BytesIO(), page.action == TURNED
            Image.fromarray(pixels).rotate(-page.angle * turned, expand=True).save(data, "JPEG", quality=70)
            picture = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'
            what = "turned clockwise by" if turned else "the best guess is"
            words = f"page {page.page + 1}: {what} {page.angle}°, confidence {page.confidence:.2f}. {page.note}"
        caption = f"<b>{html.escape(page.filename)}</b><br>{html.escape(words)}"
        return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"

    if pages[0].action == FAILED:
        return list(map(figure, range(len(pages))))
    shown = index.iloc[[rows[page.filename][page.page] for page in pages]]
    figures = for_each_page(shown, lambda row, pixels: [figure(row, pixels)], max_side=_THUMBNAIL)
    return [figure(row) if isinstance(each, str) else each[0] for row, each in enumerate(figures)]


def write(table: pd.DataFrame, out: Path, mode: int, index: pd.DataFrame, rows: dict[str, list[int]]) -> None:
    """Write both reports with the permissions `mode`. The sheet holds its own pictures, so it can be sent on alone.
    They come from the `index`, in which each file has its `rows`."""
    with atomic_write(out / TABLE, mode=mode) as file:
        file.write(as_csv(table).encode(errors="surrogateescape"))
    parts = [_HEAD, f"<p>{summary(table, dry_run=False)}</p>"]
    for action, (title, explanation) in _SECTIONS.items():
        pages = table[table["action"] == action].sort_values("confidence", ascending=action == TURNED, kind="stable")
        if len(pages):
            parts.append(f"<h2>{title}</h2><p>{explanation}</p>")
            parts += _figures(list(pages.head(_MOST_IN_A_SECTION).itertuples()), index, rows)
        if len(pages) > _MOST_IN_A_SECTION:
            parts.append(f"<p>{TABLE} lists {counted(len(pages) - _MOST_IN_A_SECTION, 'more page')}.</p>")
    with atomic_write(out / SHEET, mode=mode) as file:
        file.write("\n".join(parts).encode(errors="backslashreplace"))
