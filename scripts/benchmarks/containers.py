"""Shuffled reading from containers, against loose files, WebDataset and Hugging Face's `datasets`.

    python scripts/benchmarks/containers.py --photos FOLDER

The JPEG files in the folder are repeated up to `--images`, each copy with a comment of its own, so that no writer can
store two as one. The shards are written by WebDataset, and the Parquet files by `datasets` and by pyarrow's defaults.
Every contender gives each image once, shuffled, as RGB at its own size with its label, in batches of up to 32, with two
workers. `--only indexing` measures the time and memory of indexing at `--images` and at ten times as many.
"""

import io
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import WORKERS, parser, race, show, show_race
from PIL import Image

import keras_buckets as kb

PER_SHARD, PER_ROW_GROUP, BATCH = 2000, 100, 32
INDEXING = """
import json, resource, sys, time, pyarrow.parquet, keras_buckets as kb
build, peak = kb.build_index, lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
before, start = peak(), time.perf_counter()
print(json.dumps([len(build(sys.argv[1])), time.perf_counter() - start, peak() - before]))
"""


def photos_in(folder: Path | None) -> list[bytes]:
    if folder is not None:
        return [path.read_bytes() for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    made = []
    for number in range(8):
        Image.effect_mandelbrot((320 + 8 * number, 240), (-2, -1, 1, 1), 50).convert("RGB").save(
            file := io.BytesIO(), "JPEG"
        )
        made.append(file.getvalue())
    return made


def copies(photos: list[bytes], start: int, count: int) -> Iterator[tuple[int, bytes]]:
    for number in range(start, start + count):
        photo = photos[number % len(photos)]
        yield number, photo[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % number + photo[2:]


def prepare(photos: list[bytes], count: int, folder: Path) -> None:
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq
    import webdataset

    if (folder / "done").exists():
        return
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)})
    datasets.disable_progress_bars()
    for kind in ("tar", "parquet", "snappy", *(f"loose/{label}" for label in range(10))):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for shard, start in enumerate(range(0, count, PER_SHARD)):
        images = dict(copies(photos, start, min(PER_SHARD, count - start)))
        with webdataset.TarWriter(str(folder / f"tar/{shard:03}.tar")) as writer:
            for number, data in images.items():
                writer.write({"__key__": f"{number:06}", "jpg": data, "cls": number % 10})
                (folder / f"loose/{number % 10}/{number:06}.jpg").write_bytes(data)
        cells = [{"bytes": data, "path": f"{number:06}.jpg"} for number, data in images.items()]
        dataset = datasets.Dataset.from_dict({"image": cells, "label": [number % 10 for number in images]}, features)
        dataset.to_parquet(folder / f"parquet/{shard:03}.parquet")
        table: pa.Table = pq.read_table(folder / f"parquet/{shard:03}.parquet")
        pq.write_table(table, folder / f"snappy/{shard:03}.parquet", row_group_size=PER_ROW_GROUP)
    (folder / "done").touch()


def ours(source: Path, **labels: Any) -> Callable[[], int]:
    table = kb.build_index(source, **labels)
    loader = kb.BucketLoader(table, batch_size=BATCH, max_shapes=None, workers=WORKERS, cache=None)
    return lambda: sum(len(y) for _, y in loader)


def with_simplejpeg(data: bytes) -> np.ndarray:
    """The decoder that this package uses."""
    import simplejpeg

    return simplejpeg.decode_jpeg(data, "RGB")


def collate(items: list[tuple[np.ndarray, int]]) -> Any:
    """The sizes differ, so the images cannot be stacked. They travel end to end in one shared tensor, which is
    faster than one for each."""
    import torch

    pixels = torch.from_numpy(np.concatenate([image.reshape(-1) for image, _ in items]))
    return pixels, [image.shape for image, _ in items], torch.tensor([label for _, label in items])


def through_data_loader(dataset: Any, **options: Any) -> Callable[[], int]:
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset, BATCH, num_workers=WORKERS, persistent_workers=True, prefetch_factor=4, **options)
    return lambda: sum(len(labels) for *_, labels in loader)


def web_dataset(folder: Path, decode: Callable[[bytes], np.ndarray] | None) -> Callable[[], int]:
    """It shuffles the shards, and a buffer of 1,000 samples: less than a true shuffle."""
    import webdataset

    shards = [str(path) for path in sorted(folder.iterdir())]
    samples = webdataset.WebDataset(shards, shardshuffle=100, empty_check=False).shuffle(1000)
    if decode is None:
        return through_data_loader(samples.decode("rgb8").to_tuple("jpg", "cls"), collate_fn=collate)
    return through_data_loader(samples.to_tuple("jpg", "cls").map_tuple(decode, int), collate_fn=collate)


def hugging_face(folder: Path, cache: Path, decode: Callable[[bytes], np.ndarray] | None) -> Callable[[], int]:
    """It first copies the files into its own cache, which is not timed."""
    import datasets

    dataset = datasets.Dataset.from_parquet([str(path) for path in sorted(folder.iterdir())], cache_dir=str(cache))
    if decode is None:
        dataset = dataset.cast_column("image", datasets.Image(mode="RGB"))
    else:
        dataset = dataset.cast_column("image", datasets.Image(decode=False))

    def collate_rows(rows: list[dict[str, Any]]) -> Any:
        images = (np.asarray(row["image"]) if decode is None else decode(row["image"]["bytes"]) for row in rows)
        return collate(list(zip(images, (row["label"] for row in rows), strict=True)))

    return through_data_loader(dataset, shuffle=True, collate_fn=collate_rows)


def reading(folder: Path, rounds: int, seconds: float) -> None:
    contenders = {
        "loose files": ours(folder / "loose", labels="inferred"),
        "tar": ours(folder / "tar"),
        "Parquet as datasets writes it": ours(folder / "parquet"),
        "Parquet with Snappy": ours(folder / "snappy"),
        "WebDataset": web_dataset(folder / "tar", None),
        "WebDataset with simplejpeg": web_dataset(folder / "tar", with_simplejpeg),
        "datasets": hugging_face(folder / "parquet", folder / "cache", None),
        "datasets with simplejpeg": hugging_face(folder / "parquet", folder / "cache", with_simplejpeg),
    }
    show_race("Shuffled reading", race(contenders, rounds, seconds=seconds, patience=np.inf), "loose files")


def indexing(folder: Path) -> None:
    """The larger set is ten links to each container."""
    rows = []
    for kind in ("tar", "parquet", "snappy"):
        (larger := folder / f"{kind}_ten_times").mkdir(exist_ok=True)
        for path, copy in ((path, copy) for path in (folder / kind).iterdir() for copy in range(10)):
            if not (link := larger / f"{copy}-{path.name}").exists():
                os.link(path, link)
        for source in (folder / kind, larger):
            count, seconds, memory = json.loads(subprocess.check_output([sys.executable, "-c", INDEXING, source]))
            rows.append((kind, f"{count:,}", f"{seconds:.1f}", f"{memory:,.0f}"))
    show("Indexing", ["", "images", "seconds", "added memory, MB"], rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--photos", type=Path, help="a folder of JPEG files; by default, rendered ones")
    arguments.add_argument("--images", type=int, default=20_000, help="images in an epoch (%(default)s)")
    arguments.add_argument("--only", choices=["reading", "indexing"], help="run only this part")
    options = arguments.parse_args()
    photos = photos_in(options.photos)
    folder = options.work / f"containers_{options.photos.name if options.photos else 'rendered'}_{options.images}"
    prepare(photos, options.images, folder)
    print(f"{len(photos)} photos, of {np.mean(list(map(len, photos))) / 1000:.0f} KB on average")
    if options.only != "indexing":
        reading(folder, options.rounds, options.seconds)
    if options.only != "reading":
        indexing(folder)


if __name__ == "__main__":
    main()
