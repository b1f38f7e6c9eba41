"""Draw the README's picture: rendered forms of mixed sizes, and the batches that the loader makes of them."""

from pathlib import Path

import numpy as np
from forms import font, render_form
from PIL import Image, ImageDraw

import keras_buckets as kb

SIZES = [(640, 900), (900, 620), (380, 900), (620, 440)]  # Each is (width, height).
COLOURS = ["#1f77b4", "#d95f02", "#1b9e77", "#7570b3"]
LONG_SIDE, GAP, WIDTH = 150, 8, 1500


def paste_row(sheet: Image.Image, pages: list[np.ndarray], colours: list[str], left: int, bottom: int) -> int:
    """Put the pages side by side, and return where the row ends."""
    for page, colour in zip(pages, colours, strict=True):
        height, width = page.shape[:2]
        sheet.paste(Image.fromarray(page[:, :, 0]), (left, bottom - height))
        ImageDraw.Draw(sheet).rectangle((left, bottom - height, left + width, bottom), outline=colour, width=2)
        left += width + GAP
    return left


def main() -> None:
    rng = np.random.default_rng(0)
    kinds = rng.permutation(np.repeat(range(len(SIZES)), 3)).tolist()
    forms = [render_form(*SIZES[kind], rng) for kind in kinds]
    small = [form.resize((form.width * LONG_SIDE // 900, form.height * LONG_SIDE // 900), Image.BOX) for form in forms]
    table = kb.build_index(small).assign(label=kinds)
    sheet = Image.new("RGB", (WIDTH, 2 * LONG_SIDE + 150), "white")
    write = ImageDraw.Draw(sheet).text

    write((GAP, 8), "Your images come in many sizes.", "black", font(24))
    pages = [np.asarray(form)[:, :, None] for form in small]
    paste_row(sheet, pages, [COLOURS[kind] for kind in kinds], GAP, LONG_SIDE + 45)
    write((GAP, LONG_SIDE + 68), "Each batch holds images of one shape, so none is squashed.", "black", font(24))
    left = GAP
    for x, y in kb.BucketLoader(table, color_mode="grayscale", batch_size=3):
        write((left, 2 * LONG_SIDE + 114), str(x.shape), COLOURS[y[0]], font(20))
        left = paste_row(sheet, list(x), [COLOURS[kind] for kind in y], left, 2 * LONG_SIDE + 105) + 4 * GAP
    sheet.quantize(64).save(Path(__file__).resolve().parent.parent / "docs" / "batches.png", optimize=True)


if __name__ == "__main__":
    main()
