"""Render varied, upright forms, for running the examples and benchmarks without real scans.

python scripts/forms.py FOLDER --count 400
"""

import argparse
import functools
import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from keras_buckets.files import write_bytes

WORDS = """
    account address amount applicant approved balance branch budget category certify charge claim code company
    contact copy customer date delivery department description due employee expiry figure following freight group
    hereby hours invoice item job kindly limit method name number office order page paid payment period phone please
    policy price project purpose quantity receipt reference region request return shipping signature status subject
    supply tax terms the this total type unit value weight with year your zone
    """.split()


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@functools.cache
def word_image(word: str, size: int) -> Image.Image:
    """Pasting a word that was drawn before is ten times faster than drawing it."""
    image = Image.new("L", (int(font(size).getlength(word)) + size // 3, size * 3 // 2))
    ImageDraw.Draw(image).text((0, 0), word, fill=255, font=font(size))
    return image


def render_form(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """A grey page with a title, then fields, tables, check boxes and paragraphs in random order."""
    page = Image.new("L", (width, height), int(rng.choice([255, 255, 245, 230])))
    draw = ImageDraw.Draw(page)
    ink, size = int(rng.integers(0, 70)), int(rng.integers(10, 16))
    left, right, line = int(rng.integers(20, 70)), width - int(rng.integers(20, 70)), size * 8 // 5

    def write(x: int, y: int, end: int, words: int, size: int = size, style: int = 0) -> int:
        for number in rng.integers(len(WORDS), size=words):
            word = (
                WORDS[number],
                WORDS[number].title(),
                WORDS[number].upper(),
                f"{number * 37 % 997}.{number}",
            )[style]
            image = word_image(word, size)
            if x + image.width > end:
                break
            page.paste(ink, (x, y), image)
            x += image.width
        return x

    y = int(rng.integers(20, 80))
    write(int(rng.integers(left, width // 2)), y, right, 3, size + 8, int(rng.integers(1, 3)))
    y += 3 * line
    bottom = height * rng.uniform(0.6, 0.95)
    while y < bottom:
        block, columns = rng.integers(4), np.linspace(left, right, rng.integers(3, 6)).astype(int).tolist()
        for row in range(rng.integers(2, 7)):
            if y > height - 2 * line:
                break
            if block == 0:
                write(left, y, right, int(rng.integers(6, 22)))
            elif block == 1:
                x = write(left, y, right, int(rng.integers(1, 4)), style=int(rng.integers(1, 3)))
                draw.line((x, y + size + 2, min(x + int(rng.integers(80, 400)), right), y + size + 2), fill=ink)
                write(x + 10, y, right, int(rng.integers(3)), style=int(rng.choice([0, 3])))
            for start, end in itertools.pairwise(columns) if block > 1 else ():
                if block == 2:
                    draw.rectangle((start, y - 2, end, y + line - 2), outline=ink)
                    write(
                        start + 4,
                        y,
                        end,
                        int(rng.integers(1, 3)),
                        style=int(rng.choice([0, 3])) if row else 2,
                    )
                else:
                    draw.rectangle((start, y + 2, start + size - 2, y + size), outline=ink)
                    write(start + size + 4, y, end, 2, style=1)
            y += line
        y += int(rng.integers(line // 2, 3 * line))
    return page


def page_sizes(count: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Distinct (width, height), up to 900 on the long side; a quarter are landscape."""
    sizes: dict[tuple[int, int], None] = {}
    while len(sizes) < count:
        long = int(rng.integers(700, 901))
        short = int(long * rng.uniform(0.6, 0.82))
        sizes[(long, short) if rng.random() < 0.25 else (short, long)] = None
    return list(sizes)


def render_forms(folder: Path, count: int, *, sizes: int = 24, seed: int = 0) -> list[Path]:
    """Write `count` PNG files in `sizes` sizes, keeping any from an earlier run with the same arguments."""
    shapes = page_sizes(sizes, np.random.default_rng(seed))
    paths = [folder / f"form_{seed}_{sizes}_{number:05}.png" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            data = io.BytesIO()
            render_form(*shapes[number % sizes], np.random.default_rng([seed, number])).save(data, "PNG")
            write_bytes(str(path), data.getvalue())
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=400)
    arguments = parser.parse_args()
    print(f"{len(render_forms(arguments.folder, arguments.count))} forms in {arguments.folder}")
