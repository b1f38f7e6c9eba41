"""Grey pages that were shrunk beforehand, read at their own size on two workers: this package against its peers.

python scripts/benchmarks/loaders.py [--pages DIR] [--copies 8]
"""

import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd
import peers
from common import WORKERS

import keras_buckets as kb
from keras_buckets.store import codec


def contenders(
    table: pd.DataFrame, pack: Path | None, stack: contextlib.ExitStack
) -> dict[str, Callable[[], peers.Epoch]]:
    """How to make each contender."""

    def ours(kind: Any = kb.BucketSequence, **options: Any) -> peers.Epoch:
        if "pack" in options:
            kb.build_pack(table, pack, color_mode="grayscale")
        given = {
            "y_col": "label",
            "label_mode": "raw",
            "color_mode": "grayscale",
            "workers": WORKERS,
            "cache": None,
            **options,
        }
        batches = stack.enter_context(kind(table, **given))
        return batches.__iter__ if kind is kb.BucketLoader else peers.as_fit_reads(batches)

    batches, sizes = peers.batches_of(table), table[["height", "width"]].to_numpy()
    found = {
        "hand-written Sequence": lambda: peers.hand_written(table),
        "tuned Sequence": lambda: peers.tuned(table),
        "tf.data": lambda: peers.tf_data(table),
        "PyTorch": lambda: peers.pytorch(table),
        "Grain, threads": lambda: peers.grain_pages(table, processes=False),
        "Grain, processes": lambda: peers.grain_pages(table, processes=True),
        "OpenCV, plain threads": lambda: peers.plain_loop(batches, peers.OpenCVPages(table).batch),
    }
    if peers.installed("spdl"):
        found["SPDL"] = lambda: peers.spdl(table, batches, sizes, grey=True)
    if peers.installed("torchvision"):
        found["torchvision"] = lambda: peers.torchvision(table, batches, sizes, grey=True)
    found["our decoder, plain threads"] = lambda: peers.our_decoder(table, batches, color_mode="grayscale")
    found["keras_buckets"] = ours
    if pack is not None:
        found["keras_buckets, float32"] = lambda: ours(kb.TrainingDataGenerator, use_multiprocessing=True)
        found["tf.data, .cache()"] = lambda: peers.tf_data(table, cache=True)
        found["keras_buckets, cache"] = lambda: ours(cache="auto")
        found["keras_buckets, pack"] = lambda: ours(pack=pack)
        found["keras_buckets, pack, BucketLoader"] = lambda: ours(kb.BucketLoader, pack=pack)
    return found


def limits(table: pd.DataFrame, copies: int) -> dict[str, Callable[[], int]]:
    """Single steps on one core. Each does half of an epoch and claims all of it, as if the other core kept pace."""
    import kornia_rs
    import simplejpeg

    files = [Path(name).read_bytes() for name in table["filename"]]
    sizes, out = table[["height", "width"]].to_numpy().tolist(), np.zeros(2**25, np.uint8)

    def share(step: Callable[[int], Any]) -> Callable[[], int]:
        rows = itertools.cycle(range(len(files)))

        def run() -> int:
            for row in itertools.islice(rows, -(-len(files) * copies // WORKERS)):
                step(row)
            return len(files) * copies

        return run

    if not files[0].startswith(b"\x89PNG"):
        return {"limit: the decoder": share(lambda row: simplejpeg.decode_jpeg(files[row], "GRAY", buffer=out))}

    def png(row: int) -> np.ndarray:
        return kornia_rs.io.decode_image_png_u8(files[row], tuple(sizes[row]), "mono").ravel()

    raw = [png(row) for row in range(len(files))]
    packed = [(kind, np.frombuffer(data, np.uint8)) for kind, data in map(codec.encode, raw)]
    places = [out[row % 32 * 2**20 :][: pixels.size] for row, pixels in enumerate(raw)]
    return {"limit: the decoder": share(png), "limit: LZ4": share(lambda row: codec.decode(*packed[row], places[row]))}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--pages", type=Path, help="a folder of scans; without it, forms are rendered")
    parser.add_argument("--copies", type=int, default=1, help="links to each page, for fuller batches (1)")
    parser.add_argument("--formats", nargs="+", choices=["png", "jpg"], default=["png", "jpg"])
    parser.add_argument("--only", default="", help="run the contenders whose names match this pattern")
    arguments = parser.parse_args()
    wanted = re.compile(arguments.only).search
    warnings.simplefilter("ignore", kb.BucketsWarning)
    pages = common.pages_or_forms(arguments.pages, arguments.work, arguments.forms)
    for kind in arguments.formats:
        table = originals = common.reduced(pages, arguments.work, f".{kind}")
        if arguments.copies > 1:
            folder = arguments.work / f"{pages.name}_{kind}_copies"
            table = kb.build_index(common.linked(table["filename"].tolist(), len(table) * arguments.copies, folder))
        table["label"] = range(len(table))
        pack = arguments.work / "loaders.pack" if kind == "png" else None
        with contextlib.ExitStack() as stack:
            makers = contenders(table, pack, stack)
            runs = {name: peers.checked(make(), len(table)) for name, make in makers.items() if wanted(name)}
            runs |= {name: run for name, run in limits(originals, arguments.copies).items() if wanted(name)}
            rates = common.race(runs, arguments.rounds, seconds=arguments.seconds)
        others = [name for name in rates if not name.startswith(("keras_buckets", "our", "limit"))]
        readers = [name for name in others if "cache" not in name] or others or list(rates)
        title = (
            f"{kind}: {len(table):,} pages in {table['wxh'].nunique()} sizes, {table['batch_idx'].nunique()} batches"
        )
        common.show_race(title, rates, max(readers, key=lambda name: np.median(rates[name])))
        if "keras_buckets, pack" in rates:
            stored, raw = table["file_size"].sum(), (table["width"] * table["height"]).sum()
            print(f"MB: files {stored / 1e6:.0f}, pack {os.path.getsize(pack) / 1e6:.0f}, raw {raw / 1e6:.0f}")


if __name__ == "__main__":
    main()
