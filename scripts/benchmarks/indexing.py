"""Reading sizes from headers, and numbering batches, against the loops that they replace.

python scripts/benchmarks/indexing.py [--pages DIR]
"""

import shutil
from pathlib import Path

import common
import numpy as np
import pandas as pd
from PIL import Image

import keras_buckets as kb


def number_by_loop(table: pd.DataFrame, batch_size: int = 32) -> np.ndarray:
    """For each size, a pass over its rows."""
    table, batch = table.assign(batch_idx=0), 0
    for size in table["wxh"].unique():
        rows = table.index[table["wxh"] == size]
        for place, row in enumerate(rows):
            table.at[row, "batch_idx"] = batch + place // batch_size
        batch += -(-len(rows) // batch_size)
    return table["batch_idx"].to_numpy()


def pillow_sizes(names: list[str]) -> int:
    sizes = []
    for name in names:
        with Image.open(name) as image:
            sizes.append(image.size)
    return len(sizes)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--pages", type=Path, help="a folder of scans; without it, forms are rendered")
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--rows", type=int, default=400_000)
    arguments = parser.parse_args()
    pages = common.pages_or_forms(arguments.pages, arguments.work, arguments.forms)
    own = shutil.copytree(
        pages, arguments.work / f"{pages.name}_copy", copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    names = common.linked(
        kb.build_index(own)["filename"].tolist(), arguments.files, arguments.work / f"{pages.name}_headers"
    )
    runs = {"Image.open loop": lambda: pillow_sizes(names), "build_index": lambda: len(kb.build_index(names))}
    common.show_race(
        f"{len(names):,} headers",
        common.race(runs, arguments.rounds, seconds=arguments.seconds),
        "Image.open loop",
        "files/s",
    )

    sides = np.random.default_rng(0).integers(352, size=arguments.rows)
    table = kb.assign_batches(pd.DataFrame({"filename": "page.png", "width": 600 + sides, "height": 900}))

    def checked(numbers: np.ndarray) -> int:
        return len(numbers) * np.array_equal(numbers, table["batch_idx"])

    runs = {
        "loop": lambda: checked(number_by_loop(table)),
        "assign_batches": lambda: checked(kb.assign_batches(table)["batch_idx"].to_numpy()),
    }
    common.show_race(
        f"batch_idx for {len(table):,} rows in 352 sizes",
        common.race(runs, min(arguments.rounds, 2), seconds=arguments.seconds),
        "loop",
        "rows/s",
    )


if __name__ == "__main__":
    main()
