"""Shuffled epochs of grey pages at batch size 32 on two workers: this package against its peers.

python scripts/benchmarks/loaders.py [--pages DIR] [--copies 8] [--chart docs/speed.svg]
"""

import contextlib
import io
import os
import time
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
from keras_buckets.files import write_bytes
from keras_buckets.load import codec


def counted(epoch: peers.Epoch, rows: int) -> Callable[[], int]:
    """Read an epoch, touch every image, and check that each row came once."""

    def run() -> int:
        seen = []
        for images, labels in epoch():
            np.asarray(images)[:, ::64, 0].max()
            seen.append(np.asarray(labels).copy())
        if not np.array_equal(np.sort(np.concatenate(seen)), np.arange(rows)):
            raise SystemExit("A contender lost or repeated a row.")
        return rows

    return run


def contenders(table: pd.DataFrame, pack: Path | None, stack: contextlib.ExitStack) -> dict[str, peers.Epoch]:
    def ours(kind: Any = kb.BucketSequence, **options: Any) -> peers.Epoch:
        given = {"y_col": "label", "label_mode": "raw", "color_mode": "grayscale", "workers": WORKERS, **options}
        return peers.as_fit_reads(stack.enter_context(kind(table, **given)))

    found = {
        "hand-written Sequence": peers.hand_written(table),
        "tuned Sequence": peers.tuned(table),
        "tf.data": peers.tf_data(table),
        "PyTorch": peers.pytorch(table),
        "Grain, threads": peers.grain_pages(table, processes=False),
        "Grain, processes": peers.grain_pages(table, processes=True),
        "keras_buckets": ours(),
    }
    if pack is not None:
        kb.build_pack(table, pack, color_mode="grayscale")
        found["keras_buckets, float32"] = ours(kb.TrainingDataGenerator, use_multiprocessing=True)
        found["tf.data, .cache()"] = peers.tf_data(table, cache=True)
        found["keras_buckets, cache"] = ours(cache="8GB")
        found["keras_buckets, pack"] = ours(pack=pack)
    return found


def limits(table: pd.DataFrame) -> dict[str, float]:
    """Images a second if both cores did nothing but this one step."""
    import kornia_rs
    import simplejpeg

    files = [Path(name).read_bytes() for name in table["filename"]]
    sizes, out = table[["height", "width"]].to_numpy().tolist(), np.zeros(2**25, np.uint8)

    def rate(step: Callable[[int], Any]) -> float:
        start = time.perf_counter()
        for row in range(len(files)):
            step(row)
        return WORKERS * len(files) / (time.perf_counter() - start)

    if not files[0].startswith(b"\x89PNG"):
        return {"JPEG decoder": rate(lambda row: simplejpeg.decode_jpeg(files[row], "GRAY", buffer=out))}

    def png(row: int) -> np.ndarray:
        return kornia_rs.io.decode_image_png_u8(files[row], tuple(sizes[row]), "mono").ravel()

    raw = [png(row) for row in range(len(files))]
    packed = [(kind, np.frombuffer(data, np.uint8)) for kind, data in map(codec.encode, raw)]
    places = [out[row % 32 * 2**20 :][: pixels.size] for row, pixels in enumerate(raw)]
    return {
        "PNG decoder": rate(png),
        "LZ4": rate(lambda row: codec.decode(*packed[row], places[row])),
        "memory copy": rate(lambda row: np.copyto(places[row], raw[row])),
    }


def chart(medians: dict[str, float], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = sorted(medians, key=medians.__getitem__)
    figure, picture = Figure(figsize=(7.5, 3.8), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    colours = ["tab:blue" if name.startswith("keras_buckets") else "darkgrey" for name in names]
    axes.bar_label(axes.barh(names, [medians[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
    axes.set(xlabel=f"PNG pages a second, {WORKERS} workers", xlim=(0, max(medians.values()) * 1.12))
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(picture, format=path.suffix[1:], metadata={"Date": None})
    write_bytes(str(path), picture.getvalue())


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--pages", type=Path, help="a folder of scans; without it, forms are rendered")
    parser.add_argument("--copies", type=int, default=1, help="links to each page, for fuller batches (1)")
    parser.add_argument("--formats", nargs="+", choices=["png", "jpg"], default=["png", "jpg"])
    parser.add_argument("--chart", type=Path, help="draw the PNG results into this file")
    arguments = parser.parse_args()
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
            runs = {name: counted(epoch, len(table)) for name, epoch in contenders(table, pack, stack).items()}
            rates = common.race(runs, arguments.rounds)
        readers = [name for name in rates if not name.startswith("keras_buckets") and "cache" not in name]
        title = (
            f"{kind}: {len(table):,} pages in {table['wxh'].nunique()} sizes, {table['batch_idx'].nunique()} batches"
        )
        medians = common.show_race(title, rates, max(readers, key=lambda name: np.median(rates[name])))
        print("\nlimits:", ", ".join(f"{name} {rate:,.0f}" for name, rate in limits(originals).items()))
        if pack is not None:
            stored, raw = table["file_size"].sum(), (table["width"] * table["height"]).sum()
            print(f"MB: files {stored / 1e6:.0f}, pack {os.path.getsize(pack) / 1e6:.0f}, raw {raw / 1e6:.0f}")
            if arguments.chart:
                chart(medians, arguments.chart)


if __name__ == "__main__":
    main()
