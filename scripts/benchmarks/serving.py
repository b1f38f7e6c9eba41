"""`Preprocessor` on uploaded bytes, against decoding and resizing alone.

    python scripts/benchmarks/serving.py --photos FOLDER --pages FOLDER

"Alone" calls this package's own decoder and filter with the sizes already known, so the difference is what serving
adds: checking the upload, finding its sizes, and making a batch of it. The Pillow code is what people write by hand.
"""

import io
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from common import pages_or_forms, parser, race, show
from PIL import Image

import keras_buckets as kb
from keras_buckets.options import PixelOptions
from keras_buckets.pixels.decode import Decoder, ImageRef
from keras_buckets.rows import Rows

MOST_IMAGES = 100


def compare(name: str, folder: Path, color_mode: str, side: int, rounds: int, seconds: float) -> tuple[str, ...]:
    table = kb.build_index(folder).drop_duplicates("filename", keep=False)
    table = table[:: len(table) // MOST_IMAGES + 1]
    uploads = [Path(each).read_bytes() for each in table["filename"]]
    pixels = PixelOptions(color_mode=color_mode, max_side=side)
    decoder, refs = Decoder(pixels), Rows(table, pixels=pixels).take(np.arange(len(table))).refs()
    options = {"label_mode": None, "color_mode": color_mode, "max_side": side, "shuffle": False}
    config = kb.BucketLoader(table, max_shapes=8, **options).get_config()
    known = kb.Preprocessor(config)

    def alone(data: bytes, ref: ImageRef) -> np.ndarray:
        return decoder.finished(decoder.decode(io.BytesIO(data), ref), ref)

    def by_hand(number: int) -> np.ndarray:
        image = Image.open(io.BytesIO(uploads[number])).convert("RGB" if color_mode == "rgb" else "L")
        return np.asarray(image.resize((refs[number].out_width, refs[number].out_height), Image.Resampling.BILINEAR))

    def each(function: Callable[[int], object]) -> int:
        return len([function(number).shape for number in range(len(uploads))])

    def afresh() -> int:
        prepare = kb.Preprocessor(config)
        return each(lambda number: prepare(uploads[number]))

    contenders = {
        "alone": lambda: each(lambda number: alone(uploads[number], refs[number])),
        "known": lambda: each(lambda number: known(uploads[number])),
        "new": afresh,
        "by hand": lambda: each(by_hand),
    }
    times = {key: 1000 / np.median(rates) for key, rates in race(contenders, rounds, seconds=seconds).items()}
    return name, f"{times['alone']:.2f}", *(f"{times[key] / times['alone']:.2f}" for key in ("known", "new", "by hand"))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--photos", type=Path, help="a folder of photos")
    arguments.add_argument("--pages", type=Path, help="a folder of scans; by default, rendered forms")
    options = arguments.parse_args()
    cv2.setNumThreads(1)
    cases = [("scans, grey, to 512", pages_or_forms(options.pages, options.work, options.forms), "grayscale", 512)]
    cases += [("photos, to 224", options.photos, "rgb", 224)] if options.photos else []
    header = ["", "alone, ms", "Preprocessor, times that", "the same, with no size seen before", "Pillow by hand"]
    show(
        "One upload, padded to one of eight shapes",
        header,
        [compare(*case, options.rounds, options.seconds) for case in cases],
    )


if __name__ == "__main__":
    main()
