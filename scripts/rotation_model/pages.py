"""Square pieces of upright pages, with the faults that printing, copying and photographing give them."""

import multiprocessing
from pathlib import Path

import cv2
import numpy as np
import words
from layouts import Part
from pen import fonts_by_language, one_of
from pictures import clouds, picture

from keras_buckets.files import write_bytes
from keras_buckets.machine import available_cores
from keras_buckets.progress import progress_bar

SIDE = 640
LAYOUTS = {"prose": 34, "table": 13, "form": 10, "receipt": 7, "card": 16, "drawing": 6, "music": 4, "picture": 11}


def _printed(ink: np.ndarray, layout: str, rng: np.random.Generator) -> np.ndarray:
    """Ink from 0 to 1. The strokes' weight and form are changed, so that some fonts stand for many."""
    if rng.random() < 0.15:
        ink = cv2.addWeighted(ink, 0.4, cv2.erode(ink, np.ones((2, 1), np.uint8)), 0.6, 0)
    if rng.random() < 0.15:
        ink = cv2.dilate(ink, np.ones((1, 2), np.uint8))
    result = ink.astype(np.float32) / 255
    if rng.random() < 0.3 and layout != "music":
        y, x = np.indices(ink.shape, np.float32)
        bend, cell, slant = rng.uniform(0.2, 1), rng.uniform(8, 20), rng.choice([0, 0, 0, 0.15, -0.08])
        x += bend * clouds(ink.shape, cell, rng) + np.float32(slant) * (y - len(ink) / 2)
        result = cv2.remap(result, x, y + bend * clouds(ink.shape, cell, rng), cv2.INTER_LINEAR)
    if rng.random() < (0.4 if layout == "receipt" else 0.02):  # It is made of dots, or some of the printer's are dead.
        dots = np.sin(np.arange(len(ink), dtype=np.float32) * rng.uniform(1.8, 2.8))[:, None]
        result *= np.clip(1.2 + dots * rng.choice([0, 1]), 0, 1) * (rng.random(ink.shape[1]) > 0.07)
    return result


def _part(shape: tuple[int, int], language: str, layout: str, work: Path, rng: np.random.Generator) -> np.ndarray:
    if layout == "picture":
        return picture(shape, rng)
    part = Part(shape, language, work, rng)
    vertical = layout == "prose" and rng.random() < {"ja": 0.55, "zh": 0.4, "ko": 0.1}.get(language, 0)
    getattr(part, "columns" if vertical else layout)()
    paper, shade = np.full(shape, 255, np.float32), 0.0
    if rng.random() < (0.6 if layout == "card" else 0.15):
        ground, shade = rng.permutation([rng.uniform(0, 90), rng.uniform(170, 255)])
        paper = ground + rng.uniform(0, 14) * clouds(shape, 300, rng)
        if rng.random() < 0.4:
            paper += (picture(shape, rng) - 128) * rng.uniform(0.05, 0.45)
    page = paper + _printed(np.asarray(part.ink), layout, rng) * (shade - paper)
    if layout in ("table", "form", "card") and rng.random() < 0.15:  # A band in other colours, as of a heading.
        top = rng.integers(shape[0])
        band = page[top : top + rng.integers(30, 150)]
        band[:] = 255 - band if rng.random() < 0.5 else 0.7 * band
    return np.asarray(page, np.float32)


def _copied(page: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The page in black and white, as a copier or a fax machine makes it."""
    if fax := rng.random() < 0.25:
        page = cv2.resize(page, None, fx=rng.uniform(0.6, 1), fy=rng.uniform(0.4, 0.7), interpolation=cv2.INTER_AREA)
    page = cv2.GaussianBlur(page, (0, 0), rng.uniform(0.3, 0.7 if fax else 1.3))
    dark, light = np.percentile(page[::4, ::4], [0.5, 99.5])
    noise = clouds(page.shape, rng.uniform(1, 3), rng) * rng.uniform(0, 0.12) + clouds(page.shape, 60, rng) * 0.04
    level = dark + (light - dark) * (rng.uniform(0.35, 0.8) + noise)
    return cv2.resize((page > level).astype(np.float32) * 255, (SIDE, SIDE), interpolation=cv2.INTER_NEAREST)


def _photographed(page: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The page bent, seen from the side, lit unevenly and lying on something."""
    corners = np.float32([[0, 0], [SIDE, 0], [SIDE, SIDE], [0, SIDE]])
    view = cv2.getPerspectiveTransform(corners, corners + rng.normal(0, 40, (4, 2)).astype(np.float32))
    places = cv2.perspectiveTransform(np.indices((SIDE, SIDE), np.float32).T.copy(), view)
    places[..., 1] += clouds(page.shape, rng.uniform(150, 400), rng) * rng.uniform(0, 8)
    ground = picture(page.shape, rng) if rng.random() < 0.4 else np.full(page.shape, rng.uniform(0, 255), np.float32)
    page = cv2.remap(page.astype(np.float32), places, None, cv2.INTER_LINEAR, ground, cv2.BORDER_TRANSPARENT)
    light = 0.8 + 0.15 * np.tanh(clouds(page.shape, rng.uniform(80, 300), rng) * rng.choice([0.5, 5]))
    return np.asarray(cv2.GaussianBlur(page, (0, 0), rng.uniform(0.4, 1.4)) * light)


def render_page(work: Path, rng: np.random.Generator) -> np.ndarray:
    """One or two parts in one language, as grey uint8."""
    language, layout = one_of(words.LANGUAGES, rng), one_of(LAYOUTS, rng)
    if in_two := rng.random() < 0.3:
        cut, axis = int(rng.integers(SIDE // 4, 3 * SIDE // 4)), int(rng.random() < 0.3)
        sides = zip((cut, SIDE - cut), (layout, one_of(LAYOUTS, rng)), strict=True)
        parts = [_part((SIDE, side) if axis else (side, SIDE), language, each, work, rng) for side, each in sides]
        page = np.concatenate(parts, axis)
    else:
        page = _part((SIDE, SIDE), language, layout, work, rng)
    if rng.random() < 0.1:  # The other side shows through.
        page = page - cv2.GaussianBlur(255 - np.roll(page[:, ::-1], rng.integers(30), 0), (0, 0), 1.5) * 0.25
    if rng.random() < 0.15:
        specks = clouds(page.shape, rng.uniform(1.5, 6), rng) + 0.4 * clouds(page.shape, 150, rng)
        page = np.where(specks > rng.uniform(1.6, 3.2), np.float32(rng.uniform(0, 120)), page)
    if (luck := rng.random()) < 0.35 and np.median(page[::8, ::8]) > 200:
        page = _copied(page, rng)
    elif luck > 0.82:
        page = _photographed(page, rng)
    if layout == "picture" and not in_two:  # The faults must not give it an upright side either.
        page = np.rot90(page, rng.integers(4))
    return np.clip(page, 0, 255).astype(np.uint8)


def _write_page(path: Path) -> None:
    """The number in the file's name decides what the page holds."""
    cv2.setNumThreads(1)
    page = render_page(path.parents[1], np.random.default_rng(int(path.stem)))
    write_bytes(str(path), cv2.imencode(".pgm", page)[1].tobytes())


def render_pages(work: Path, count: int) -> list[Path]:
    """Write `count` pages, keeping those that an earlier run wrote. Each takes 0.4 MB."""
    fonts_by_language(work)
    paths = [work / "pages" / f"{number:06}.pgm" for number in range(count)]
    missing = [path for path in paths if not path.exists()]
    pool = multiprocessing.get_context("spawn").Pool(available_cores())
    with pool, progress_bar(len(missing), "Rendering pages", unit="page") as bar:
        for _ in pool.imap_unordered(_write_page, missing, 16):
            bar.update()
    return paths
