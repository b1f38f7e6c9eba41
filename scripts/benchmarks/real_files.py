"""Files as scanners and cameras write them, shrunk with `max_side`, on two workers: this package against its peers.

    python scripts/benchmarks/real_files.py [--scans DIR] [--photos DIR] [--large DIR]

The scans must be black-and-white PNG. They are also saved as Group 4 TIFF and as one PDF. Without a folder, rendered
forms stand in. All contenders decode in every epoch, so the cache is off.
"""

import contextlib
import functools
import io
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import common
import cv2
import numpy as np
import pandas as pd
import peers
from common import WORKERS
from PIL import Image

import keras_buckets as kb
from keras_buckets.files import write_bytes

OURS = "keras_buckets"
REDUCED = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}


class Work(NamedTuple):
    """One row of the results. `sizes` holds each image's (height, width) after `max_side`."""

    table: pd.DataFrame
    options: dict[str, Any]
    sizes: np.ndarray
    batches: list[np.ndarray]


def work_for(table: pd.DataFrame, color_mode: str, max_side: int) -> Work:
    table = table.assign(label=range(len(table)))
    sizes = common.shrunk_sizes(table, max_side)
    batches = peers.batches_of(kb.assign_batches(pd.DataFrame(sizes, columns=["height", "width"])))
    return Work(table, {"color_mode": color_mode, "max_side": max_side}, sizes, batches)


def opencv(work: Work, *, reduced: bool = False) -> Callable[[np.ndarray], Any]:
    """`cv2.imread` and `INTER_AREA`. With `reduced`, a JPEG is decoded at the least size that is large enough."""
    names, grey = work.table["filename"].tolist(), work.options["color_mode"] == "grayscale"
    ratios = (work.table[["height", "width"]].to_numpy() // work.sizes).min(axis=1)

    def load(row: int) -> np.ndarray:
        size = work.sizes[row, ::-1].tolist()
        if reduced:
            image = cv2.imread(names[row], REDUCED[max(factor for factor in REDUCED if factor <= ratios[row])])
            return cv2.cvtColor(cv2.resize(image, size, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2RGB)
        image = cv2.imread(names[row], cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR_RGB)
        return np.atleast_3d(cv2.resize(image, size, interpolation=cv2.INTER_AREA))

    return lambda rows: (np.stack([load(row) for row in rows]), rows)


@functools.cache
def document(name: str) -> Any:
    import pypdfium2

    return pypdfium2.PdfDocument(name)


def render(name: str, sizes: np.ndarray, rows: np.ndarray) -> Any:
    """pdfium in grey at the final size, from a document that stays open."""
    import pypdfium2

    height, width = sizes[rows[0]].tolist()
    images = np.full((len(rows), height, width, 1), 255, np.uint8)
    raw = pypdfium2.raw
    for image, row in zip(images, rows.tolist(), strict=True):
        bitmap = raw.FPDFBitmap_CreateEx(width, height, raw.FPDFBitmap_Gray, image.ctypes.data, width)
        with contextlib.closing(document(name)[row]) as page:
            raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
        raw.FPDFBitmap_Destroy(bitmap)
    return images, rows


def sequence(work: Work, **more: Any) -> Any:
    return kb.BucketSequence(work.table, label_mode="raw", batch_size=32, workers=WORKERS, **work.options, **more)


def contenders(kind: str, work: Work, stack: contextlib.ExitStack) -> dict[str, peers.Epoch]:
    """The first one is the baseline."""
    found, grey = {}, work.options["color_mode"] == "grayscale"
    if kind == "pdf":
        pool = stack.enter_context(ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")))
        load = functools.partial(render, work.table["filename"][0], work.sizes)
        found["pdfium, processes"] = peers.plain_loop(work.batches, load, pool)
    else:
        name = "OpenCV, reduced decoding" if kind == "large" else "OpenCV"
        found[name] = peers.plain_loop(work.batches, opencv(work, reduced=kind == "large"))
        if kind != "tiff" and peers.installed("torchvision"):
            found["torchvision"] = peers.torchvision(work.table, work.batches, work.sizes, grey=grey)
        if peers.installed("spdl"):
            found["SPDL"] = peers.spdl(work.table, work.batches, work.sizes, grey=grey)
    found["our decoder, plain threads"] = peers.our_decoder(work.table, work.batches, **work.options)
    found[OURS] = peers.as_fit_reads(stack.enter_context(sequence(work, cache=None)))
    return found


def fitting(work: Work, stack: contextlib.ExitStack) -> dict[str, Callable[[], int]]:
    """One epoch of `fit` with a small model, which shares the cores with the loader."""
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((None, None, 1)),
            layers.Conv2D(16, 8, 8, activation="relu"),
            layers.Conv2D(32, 3, 2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    # TensorFlow fixes each axis on which the first two batches agree.
    batches = sorted(work.batches, key=lambda rows: tuple(work.sizes[rows[0]]))
    batches.insert(1, batches.pop())
    loads = {"OpenCV": opencv(work)}
    if peers.installed("spdl"):
        loads["SPDL"] = peers.spdl_load(work.table, work.sizes, grey=True)
    if peers.installed("torchvision"):
        loads["torchvision"] = peers.torchvision_load(work.table, work.sizes, grey=True)
    data = {f"fit, {name}": peers.sequence_of(batches, load, processes=False) for name, load in loads.items()}
    data[f"fit, {OURS}"] = stack.enter_context(sequence(work, cache=None))
    return {name: lambda each=each: model.fit(each, verbose=0) and len(work.table) for name, each in data.items()}


def as_scanned(scans: pd.DataFrame, folder: Path) -> dict[str, pd.DataFrame]:
    """The scans as they are, as Group 4 TIFF, and as one PDF at 300 dpi that is indexed at the default 200."""
    names = [folder / f"{row:05}.tif" for row in range(len(scans))]
    if not (folder / "all.pdf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        pages, whole = [Image.open(name).convert("1") for name in scans["filename"]], io.BytesIO()
        for page, name in zip(pages, names, strict=True):
            page.save(name, compression="group4")
        pages[0].save(whole, "PDF", resolution=300, save_all=True, append_images=pages[1:])
        write_bytes(str(folder / "all.pdf"), whole.getvalue())
    return {"png": scans, "tiff": kb.build_index(names), "pdf": kb.build_index([folder / "all.pdf"])}


def stand_ins(arguments: Any, kind: str, scale: float, mode: str, suffix: str) -> Path:
    folder = arguments.work / f"forms_{arguments.forms}_{kind}"
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(
        kb.build_index(common.pages_or_forms(None, arguments.work, arguments.forms))["filename"]
    ):
        page = Image.open(name)
        page = page.resize((round(page.width * scale), round(page.height * scale)))
        page.convert(mode, dither=Image.Dither.NONE).save(folder / f"{number:05}{suffix}")
    return folder


TITLES = {
    "png": "300-dpi PNG scans to 1024",
    "tiff": "Group 4 TIFF scans to 1024",
    "pdf": "A scanned PDF to 1024",
    "photos": "Small photos to 256",
    "large": "Camera photos to 512",
}


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=5, forms=100, seconds=1.0)
    parser.add_argument("--scans", type=Path, help="a folder of black-and-white PNG scans")
    parser.add_argument("--photos", type=Path, help="a folder of small JPEG photos")
    parser.add_argument("--large", type=Path, help="a folder of JPEG photos straight from cameras")
    parser.add_argument("--copies", type=int, default=8, help="links to each camera photo, which are few (8)")
    parser.add_argument("--only", nargs="+", choices=[*TITLES, "fit"], default=[*TITLES, "fit"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    scans = arguments.scans or stand_ins(arguments, "scans", 3, "1", ".png")
    tables = as_scanned(kb.build_index(scans), arguments.work / f"{scans.name}_scanned")
    works = {kind: work_for(table, "grayscale", 1024) for kind, table in tables.items()}
    works["photos"] = work_for(
        kb.build_index(arguments.photos or stand_ins(arguments, "photos", 0.5, "RGB", ".jpg")), "rgb", 256
    )
    large = arguments.large or stand_ins(arguments, "large", 4, "RGB", ".jpg")
    names = kb.build_index(large)["filename"].tolist()
    links = common.linked(names, len(names) * arguments.copies, arguments.work / "large_links")
    works["large"] = work_for(kb.build_index(links), "rgb", 512)

    for kind in arguments.only:
        work = works.get(kind, works["png"])
        with contextlib.ExitStack() as stack:
            if kind == "fit":
                runs = fitting(work, stack)
            else:
                runs = {
                    name: peers.checked(epoch, len(work.table)) for name, epoch in contenders(kind, work, stack).items()
                }
            rates = common.race(runs, arguments.rounds, seconds=arguments.seconds, patience=10)
        title = f"{TITLES.get(kind, 'fit on the PNG scans')}: {len(work.table)} images in {len(work.batches)} batches"
        common.show_race(title, rates, next(iter(rates)))


if __name__ == "__main__":
    main()
