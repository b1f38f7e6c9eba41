"""Small rendered data sets, which the examples learn when they are given no real one."""

from pathlib import Path

import numpy as np
import pandas as pd
from forms import WORDS, font, render_form
from PIL import Image, ImageDraw


def text_lines(folder: Path, count: int) -> Path:
    """Lines of one to six words in five "books", and labels.csv with their text."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        text, size = " ".join(rng.choice(WORDS, rng.integers(1, 7))), int(rng.integers(20, 40))
        line = Image.new("L", (int(font(size).getlength(text)) + size, size * 3 // 2), 255)
        ImageDraw.Draw(line).text((size // 2, size // 8), text, font=font(size), fill=int(rng.integers(90)))
        rows.append((f"book{number % 5}/{number:05}.png", text))
        (folder / rows[-1][0]).parent.mkdir(parents=True, exist_ok=True)
        line.save(folder / rows[-1][0])
    pd.DataFrame(rows, columns=["filename", "text"]).to_csv(folder / "labels.csv", index=False)
    return folder


def objects(folder: Path, count: int) -> pd.DataFrame:
    """Pictures of one light ellipse on clouds, and a table with a row for each box."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        size = rng.integers(160, 320, 2)
        picture = Image.fromarray(rng.integers(140, size=(6, 6, 3), dtype=np.uint8)).resize(size.tolist())
        sides = size * rng.uniform(0.25, 0.6, 2)
        corner = (size - sides) * rng.random(2)
        box = [*corner.tolist(), *(corner + sides).tolist()]
        ImageDraw.Draw(picture).ellipse(box, fill=tuple(rng.integers(170, 256, 3).tolist()))
        picture.save(folder / f"{number:05}.jpg")
        rows.append((f"{number:05}.jpg", "ellipse", *box))
    return pd.DataFrame(rows, columns=["filename", "label", "xmin", "ymin", "xmax", "ymax"])


def sharp_and_small(folder: Path, count: int) -> Path:
    """Forms as NAME_HR.png, each with a copy of a quarter of its size as NAME_LR.png."""
    rng = np.random.default_rng(0)
    for number in range(count):
        width, height = (4 * rng.integers(120, 160, 2)).tolist()
        page = render_form(width, height, rng)
        page.save(folder / f"{number:03}_HR.png")
        page.resize((width // 4, height // 4)).save(folder / f"{number:03}_LR.png")
    return folder
