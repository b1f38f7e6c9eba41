"""Small rendered data sets, which the examples learn when they are given no real one."""

import json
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


def _scene(rng: np.random.Generator) -> tuple[Image.Image, list[np.ndarray], np.ndarray]:
    """A hazy picture of up to three ellipses before a wall, their outlines, and each pixel's depth in millimetres."""
    width, height = rng.integers(96, 160, 2).tolist()
    depth, outlines = Image.new("F", (width, height), rng.uniform(3000, 4000)), []
    colours = Image.fromarray(rng.integers(60, size=(6, 6, 3), dtype=np.uint8)).resize(depth.size)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for column, row in rng.permutation([(0, 0), (0, 1), (1, 0), (1, 1)])[: rng.integers(1, 4)]:
        middle, radii = (np.array([column, row]) + rng.uniform(0.4, 0.6, 2)) / 2, rng.uniform(0.12, 0.22, 2)
        outlines.append(((middle + radii * np.column_stack([np.cos(angles), np.sin(angles)])) * depth.size).ravel())
        ImageDraw.Draw(depth).polygon(outlines[-1].tolist(), rng.uniform(800, 2500))
    pixels = np.asarray(colours) + 190 * (1 - np.asarray(depth)[:, :, None] / 4000)
    return Image.fromarray(pixels.astype(np.uint8)), outlines, np.asarray(depth)


def instances(folder: Path, count: int) -> Path:
    """Pictures of ellipses, and a COCO file with their outlines."""
    rng, images, objects = np.random.default_rng(0), [], []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture, outlines, _ = _scene(rng)
        picture.save(folder / f"{number:05}.jpg")
        images.append({"id": number, "file_name": f"{number:05}.jpg", "width": picture.width, "height": picture.height})
        for outline in outlines:
            low, high = outline.reshape(-1, 2).min(axis=0), outline.reshape(-1, 2).max(axis=0)
            drawn = {"segmentation": [outline.tolist()], "bbox": [*low, *(high - low)], "iscrowd": 0}
            objects.append({"id": len(objects), "image_id": number, "category_id": 1, **drawn})
    document = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "ellipse"}]}
    (folder / "instances.json").write_text(json.dumps(document))
    return folder / "instances.json"


def depths(folder: Path, count: int) -> Path:
    """Pictures as NAME.color.jpg, with depths as NAME.depth.png. As from a sensor, a tenth of those are missing."""
    rng = np.random.default_rng(0)
    for number in range(count):
        picture, _, depth = _scene(rng)
        picture.save(folder / f"{number:05}.color.jpg")
        measured = (depth * (rng.random(depth.shape) > 0.1)).astype(np.uint16)
        Image.fromarray(measured).save(folder / f"{number:05}.depth.png")
    return folder
