"""The command's arguments."""

import argparse
import json
from typing import Any

from keras_buckets import __version__


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'expected a JSON object such as {{"anon": true}}, not {text!r}') from None


_SHARED: dict[str, dict[str, Any]] = {
    "index": {"help": "an index file, or a folder of images"},
    "--batch-size": {"type": int, "help": "rows in a batch (32, or that of the index)"},
    "--on-error": {
        "choices": ["raise", "skip"],
        "default": "raise",
        "help": "skip reports unreadable files and goes on",
    },
    "--exif": {
        "choices": ["apply", "ignore"],
        "default": "apply",
        "help": "whether orientation tags count (apply)",
    },
    "--dpi": {"type": float, "default": 200, "help": "the resolution of PDF pages (200)"},
    "--workers": {"type": int, "help": "by default, as many as pay"},
    "--color-mode": {"choices": ["grayscale", "rgb", "rgba"], "default": "rgb", "help": "(rgb)"},
    "--max-side": {"type": int, "help": "shrink larger images to this long side"},
    "--height": {"type": int, "help": "scale each image to this height"},
    "--min-side": {"type": int, "help": "scale each image to this short side"},
    "--area": {"type": int, "help": "scale each image to about this many pixels"},
    "--max-shapes": {"type": int, "help": "use at most this many shapes"},
    "--shape-mode": {"choices": ["pad", "crop", "resize"], "default": "pad", "help": "(pad)"},
    "--multiple-of": {"type": int, "default": 1, "help": "make both sides multiples of this"},
    "--y-col": {"help": "the label column (label or rotation, or the only other one)"},
}
_MEASURES = ("--height", "--min-side", "--area")


def make_parser() -> argparse.ArgumentParser:
    """All commands. Abbreviations are off, since a later flag would break them."""
    parser = argparse.ArgumentParser(
        prog="keras-buckets", description="Index images, and batch them at their own size."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *shared: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for flag in shared:
            sub.add_argument(flag, **_SHARED[flag])
        sub.add_argument("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec for URLs")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub.add_argument

    add = command(
        "index",
        "read the sizes of images into an index",
        "--batch-size",
        "--on-error",
        "--exif",
        "--dpi",
        "--workers",
    )
    add("source", help="a folder of images, a table that lists them, a container that holds them, or a glob")
    add("-o", "--output", required=True, help="the index to write: .pkl, .parquet, .csv, .json or .jsonl")
    add("--labels", help="a label table, 'inferred' for class sub-folders, or 'captions' for .txt files")
    add("--directory", help="what relative names resolve against")
    add("--x-col", default="filename", help="the table's column of file names, or the container's of images (filename)")
    add("--page-col", help="the table's column of page numbers, from 0, for labels per page")
    add(
        "--update",
        action="store_true",
        help="read only files that are new or changed since the output was written",
    )
    add("--annotations", help="boxes: a COCO file, a folder of VOC or YOLO files, or a table with a row for each box")
    add("--text-col", action="append", default=[], help="a column to keep as it is written; may be given several times")

    command("info", "describe an index", "index", "--y-col")

    add = command("verify", "decode everything; list unreadable, changed, duplicate and shared images", "--workers")
    add("indexes", nargs="+", metavar="index", help="index files or folders")

    shapes = ("index", "--max-side", "--max-shapes", "--shape-mode", "--multiple-of", *_MEASURES)
    add = command(
        "plan",
        "show what batching would cost, for several numbers of shapes",
        *shapes,
        "--batch-size",
        "--color-mode",
        "--y-col",
    )
    add("--pixels-per-batch", type=int, help="give large shapes fewer rows")
    add(
        "--remainder",
        choices=["keep", "drop", "fill"],
        default="keep",
        help="what becomes of short batches (keep)",
    )
    add("--scales", type=float, nargs="+", metavar="FACTOR", help="resize each batch by one of these factors")
    add("--crop", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="take a random window of each image")

    add("--patch-size", type=int, help="pack the images as patches of this side; --batch-size then counts token rows")
    add("--tokens-per-row", type=int, help="with --patch-size, the patches that a row of tokens holds")

    add = command("plot", "draw the sizes, with the chosen shapes over them", *shapes)
    add("-o", "--output", required=True, help="the picture to write: .png, .svg or .pdf")

    add = command(
        "pack", "decode every image once into one file", "index", "--color-mode", "--max-side", "--workers", *_MEASURES
    )
    add("-o", "--output", required=True, help="the pack to write")
    add("--interpolation", help="the filter for shrinking (fast)")
    add("--dtype", choices=["uint8", "uint16"], default="uint8", help="(uint8)")

    add = command(
        "predict",
        "predict classes, numbers or text for new images with a saved model",
        "--batch-size",
        "--on-error",
        "--exif",
        "--dpi",
        "--workers",
    )
    add("model", help="a .keras file")
    add("source", help="a folder of images, one image, or an index")
    add("-o", "--output", help="the table to write; by default, CSV on standard output")
    add("--config", help="the result of get_config() as JSON; by default MODEL.buckets.json")
    add(
        "--no-transform",
        action="store_true",
        help="the model's transforms only augmented; predict without them",
    )
    add("--top-k", type=int, default=1, help="give this many of the best classes (1)")
    return parser
