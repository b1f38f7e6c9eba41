"""Upright pages of made-up text in many scripts, which teach a model what its user's pages may lack."""

import io
import multiprocessing
import signal
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from keras_buckets.cores import available_cores
from keras_buckets.files import write_bytes
from keras_buckets.progress import progress_bar
from keras_buckets.rotation.handwriting import Hand
from keras_buckets.rotation.writing import SCRIPTS, SQUARE_FONTS, STYLED_ALPHABETS, font_files, made_up_words

SIDE = 448
_DRAWN = 2 * SIDE  # Text is drawn at twice the size and then shrunk, as a scan is.
_WORDS = 90
_SHARE_OF_PICTURES = 0.07
_MOST_PROCESSES = 8


def _word_images(name: str, size: int, rng: np.random.Generator) -> list[Image.Image]:
    """Each word is drawn once and pasted many times, which is ten times faster than drawing every line."""
    words = made_up_words(name, _WORDS, rng)
    if name == "handwriting":
        return list(map(Hand(size, rng).write, words))
    font, images = ImageFont.truetype(rng.choice(font_files(SCRIPTS[name].fonts)), size), []
    for word in words:
        images.append(Image.new("L", (int(font.getlength(word)) + 2, 2 * size)))
        ImageDraw.Draw(images[-1]).text((0, 1.3 * size), word, fill=255, font=font, anchor="ls")
    return images


def _write_lines(page: Image.Image, name: str, size: int, rng: np.random.Generator) -> None:
    """Fill the page with paragraphs or short entries, in one or two columns."""
    script, words = SCRIPTS[name], _word_images(name, size, rng)
    space = size * {"typewriter": 0.6, "handwriting": 0.2}.get(name, rng.uniform(0.25, 0.6))
    space = size * rng.uniform(0, 0.15) if script.fonts in SQUARE_FONTS else space
    leading = size * rng.uniform(1.05, 1.5) * rng.choice([1, 1, 1.5]) * (1.3 if name == "handwriting" else 1)
    column = _DRAWN / rng.choice([1, 1, 2])
    short_lines, ruled = rng.choice([0.1, 0.2, 0.8]), rng.random() < 0.1
    # Were all lines to begin at their usual margin, a model would take a straight right edge for an upturned page.
    from_the_right = script.right_to_left or rng.random() < 0.4
    for left in np.arange(0, _DRAWN, column):
        for y in np.arange(-size * rng.random(), _DRAWN, leading):
            x = size * rng.choice([1, 3], p=[0.85, 0.15])
            end = column * (rng.uniform(0.2, 1) if rng.random() < short_lines else 1)
            while x + (word := words[rng.integers(len(words))]).width < end:
                place = _DRAWN - left - x - word.width if from_the_right else left + x
                page.paste(int(rng.integers(200, 256)), (int(place), int(y)), word)
                x += word.width + space
            if ruled:
                ImageDraw.Draw(page).line((left, y + 1.45 * size, left + column, y + 1.45 * size), fill=200, width=2)


def _write_columns(page: Image.Image, name: str, size: int, rng: np.random.Generator) -> None:
    """Fill the page from top to bottom, as Chinese and Japanese are often set."""
    characters, step = _word_images(name, size, rng), size * rng.uniform(1, 1.25)
    ruled, leading = rng.random() < 0.2, size * rng.uniform(1.3, 2.1)
    for x in np.arange(0, _DRAWN, leading):
        for y in np.arange(0, _DRAWN * min(rng.uniform(0.3, 3), 1), step):
            page.paste(255, (int(x), int(y)), characters[rng.integers(len(characters))])
        if ruled:
            ImageDraw.Draw(page).line((x + (size + leading) / 2, 0, x + (size + leading) / 2, _DRAWN), 200, 2)


def _as_another_typeface(ink: np.ndarray, name: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """Change the strokes' weight and slant, and bend them, so that a few fonts stand for many."""
    if name in STYLED_ALPHABETS or SCRIPTS[name].fonts in SQUARE_FONTS or rng.random() < 0.3:
        ink = cv2.addWeighted(ink, 0.4, cv2.erode(ink, np.ones((2, 1), np.uint8)), 0.6, 0)  # Thinner level strokes.
    if rng.random() < 0.4:
        ink = cv2.dilate(ink, np.ones((1, 2), np.uint8))
    y, x = np.indices(ink.shape, np.float32)
    slant = rng.uniform(0, 0.3) if rng.random() < 0.15 else 0
    bend, cells = size * rng.choice([0, 0.02, 0.06]), int(1.5 * _DRAWN / size)
    across, down = (cv2.resize(rng.normal(0, bend, (cells, cells)).astype(np.float32), ink.shape) for _ in range(2))
    return cv2.remap(ink, x + across + np.float32(slant) * (y - SIDE), y + down, cv2.INTER_LINEAR)


def _picture(rng: np.random.Generator) -> np.ndarray:
    """Overlapping shapes, hairs and clouds. They have no upright side, so they teach a model to leave photos alone."""
    image, longest = np.full((SIDE, SIDE), 128, np.uint8), rng.uniform(2.5, 5.5)
    for _ in range(int(np.exp(rng.uniform(4, 8)))):
        centre, shade = rng.integers(SIDE, size=2).tolist(), (int(rng.integers(256)),)
        axes = np.exp(rng.uniform(-1, longest, 2)).astype(int).tolist()
        angle = rng.choice([0, 90]) if rng.random() < 0.2 else rng.uniform(0, 180)
        cv2.ellipse(image, centre, axes, angle, 0, 360, shade, -1, cv2.LINE_AA)
    clouds = cv2.resize(rng.integers(256, size=rng.integers(8, 200, 2), dtype=np.uint8), image.shape)
    share = rng.uniform(0.05, 0.4)
    return cv2.addWeighted(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.3)), 1 - share, clouds, share, 0)


def render_page(rng: np.random.Generator) -> np.ndarray:
    """A square of a page in one script, or now and then a picture, as grey uint8."""
    if rng.random() < _SHARE_OF_PICTURES:
        return _picture(rng)
    weights = np.array([script.weight for script in SCRIPTS.values()])
    name = str(rng.choice(list(SCRIPTS), p=weights / weights.sum()))
    size, page = int(np.exp(rng.uniform(np.log(20), np.log(44)))), Image.new("L", (_DRAWN, _DRAWN))
    vertical = SCRIPTS[name].may_be_vertical and rng.random() < 0.55
    (_write_columns if vertical else _write_lines)(page, name, size, rng)
    ink = _as_another_typeface(np.asarray(page), name, size, rng)
    return 255 - cv2.resize(ink, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def _write_page(path: Path) -> None:
    """The number in the file's name decides what the page holds."""
    data = io.BytesIO()
    Image.fromarray(render_page(np.random.default_rng(int(path.stem)))).save(data, "PNG", compress_level=1)
    write_bytes(str(path), data.getvalue())


def render_pages(folder: Path, count: int) -> list[Path]:
    """Write `count` PNG files, keeping those that an earlier run wrote."""
    paths = [folder / f"{number:05}.png" for number in range(count)]
    if missing := [path for path in paths if not path.exists()]:
        # Threads would not help, because Pillow holds the interpreter's lock while it draws text.
        processes = min(available_cores(), _MOST_PROCESSES)
        pool = multiprocessing.get_context("spawn").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN))
        with pool, progress_bar(len(missing), "Rendering pages", unit="page") as bar:
            for _ in pool.imap_unordered(_write_page, missing):
                bar.update()
    return paths
