"""Indexing a large COCO file, against loading it with pycocotools.

    python scripts/benchmarks/annotations.py [--annotations COCO_FILE] [--objects 100000 1000000]

The file's images and objects are repeated until there are so many objects, and the images are links to one small file
of each size. Each turn is a new process, which is timed after its imports. The package also reads the header of every
image and checks it against the annotations, which pycocotools does not.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import common
import rendered
from PIL import Image

TURN = """
import re, sys, time, warnings
warnings.simplefilter("ignore")
{imports}
start = time.perf_counter()
objects = {count}
seconds, peak = time.perf_counter() - start, re.search("VmHWM:(.*) kB", open("/proc/self/status").read())[1]
print(objects, seconds, int(peak) / 1024)
"""
CONTENDERS = {
    "pycocotools": ("from pycocotools.coco import COCO", "len(COCO(sys.argv[2]).anns)"),
    "build_index": (
        "from keras_buckets import build_index",
        "build_index(sys.argv[1], annotations=sys.argv[2]).filter(['boxes', 'crowds']).map(len).sum().sum()",
    ),
}


def enlarged(source: dict, objects: int, folder: Path, *, outlines: bool) -> Path:
    """Write a COCO file with so many objects, and its images beside it."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, entries = [], []
    for image in itertools.cycle(source["images"]):
        size, name = (image["width"], image["height"]), f"{len(images):07}.png"
        if not (blank := folder / "{}x{}.png".format(*size)).exists():
            Image.new("1", size).save(blank)
        if not (folder / "images" / name).exists():
            os.link(blank, folder / "images" / name)
        own = [each for each in source["annotations"] if each["image_id"] == image["id"]][: objects - len(entries)]
        own = own if outlines else [{key: each[key] for key in each if key != "segmentation"} for each in own]
        entries += [each | {"id": number, "image_id": len(images)} for number, each in enumerate(own, len(entries))]
        images.append(image | {"id": len(images), "file_name": name})
        if len(entries) == objects:
            break
    with (folder / "objects.json").open("w") as file:
        file.write(json.dumps({"images": images, "annotations": entries, "categories": source["categories"]}))
    return folder / "objects.json"


def turn(name: str, file: Path, objects: int) -> tuple[float, float]:
    """The seconds, and the peak of the memory in MB."""
    code = TURN.format(imports=CONTENDERS[name][0], count=CONTENDERS[name][1])
    said = subprocess.run([sys.executable, "-c", code, file.parent / "images", file], capture_output=True, check=True)
    found, seconds, memory = map(float, said.stdout.splitlines()[-1].split())
    if found != objects:
        raise SystemExit(f"{name} found {found:,.0f} objects of {objects:,}.")
    return seconds, memory


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--annotations", type=Path, help="a COCO file to repeat; without it, one is rendered")
    parser.add_argument("--objects", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.set_defaults(rounds=3)
    arguments, rows = parser.parse_args(), []
    given = arguments.annotations or rendered.instances(arguments.work / "instances", arguments.forms)
    source = json.loads(given.read_text())
    for outlines, objects in itertools.product((False, True), arguments.objects):
        file = enlarged(source, objects, arguments.work / f"coco_{objects}", outlines=outlines)
        turns = [{name: turn(name, file, objects) for name in CONTENDERS} for _ in range(arguments.rounds)]
        theirs, ours = ([statistics.median(each[name][at] for each in turns) for at in (0, 1)] for name in CONTENDERS)
        cells = [f"{seconds:.2f} s, {memory:,.0f} MB" for seconds, memory in (theirs, ours)]
        what = f"{objects:,} {'outlines' if outlines else 'boxes'}, {file.stat().st_size / 1e6:,.0f} MB"
        rows.append([what, *cells, f"{theirs[0] / ours[0]:.2f}"])
    common.show("Reading a COCO file", ["objects", *CONTENDERS, "times as fast"], rows)


if __name__ == "__main__":
    main()
