"""The command's arguments and help texts."""

import argparse
import json
from pathlib import Path
from typing import Any

from keras_buckets import __version__
from keras_buckets.rotation import THRESHOLD


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'expected a JSON object such as {{"anon": true}}, not {text!r}') from None


def _count_or_auto(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or the word auto, not {text!r}")
    return text if text == "auto" else int(text)


def _choice(words: str, text: str) -> dict[str, Any]:
    """The settings of a flag that takes one of some words. The first is its default."""
    return {"choices": words.split(), "default": words.split()[0], "help": f"{text} The default is {words.split()[0]}."}


_SHARED: dict[str, dict[str, Any]] = {
    "index": {"help": "An index file, or a folder of images."},
    "--batch-size": {"type": int, "help": "The most images in a batch. The default is that of the index, or 32."},
    "--on-error": _choice("raise skip", "With skip, unreadable files are listed and left out."),
    "--exif": {
        "choices": ["apply", "ignore"],
        "help": "With apply, an image is turned as its orientation tag says. With ignore, it is taken as it is stored. "
        "The default is that of the index that is updated or of the model's config, or else apply.",
    },
    "--dpi": {"type": float, "help": "The resolution of PDF pages. Its default is found as for --exif, or is 200."},
    "--workers": {"type": int, "help": "The number of threads or processes. By default it is chosen to suit the job."},
    "--color-mode": _choice("rgb grayscale rgba", "The channels that the images are given."),
    "--max-side": {"type": int, "help": "Shrink larger images until their long side has this many pixels."},
    "--height": {"type": int, "help": "Scale each image to this height, keeping its aspect."},
    "--min-side": {"type": int, "help": "Scale each image until its short side has this many pixels."},
    "--area": {"type": int, "help": "Scale each image to about this many pixels, keeping its aspect."},
    "--max-shapes": {"type": _count_or_auto, "help": "The most shapes to fit the images into, or the word auto."},
    "--shape-mode": _choice("pad crop resize stretch", "How an image is fitted into its shape."),
    "--multiple-of": {"type": int, "default": 1, "help": "Make both sides of every shape multiples of this number."},
    "--y-col": {"help": "The column of labels. By default it is label, rotation, or the only column of your own."},
    "--storage-options": {"type": _json_object, "metavar": "JSON", "help": "Settings that fsspec needs to open URLs."},
}
_MEASURES = ("--height", "--min-side", "--area")
_READING = ("--batch-size", "--on-error", "--exif", "--dpi", "--workers")
_SHAPES = ("index", "--max-side", "--max-shapes", "--shape-mode", "--multiple-of", *_MEASURES)


def _command(commands: Any, name: str, summary: str, *shared: str, urls: bool = True) -> Any:
    """Add a command, and return its `add_argument`. Abbreviated flags are off, since a new flag would break them."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for flag in (*shared, "--storage-options") if urls else shared:
        parser.add_argument(flag, **_SHARED[flag])
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return parser.add_argument


def _add_index(commands: Any) -> None:
    add = _command(commands, "index", "Read the sizes of images, and write them to an index.", *_READING)
    add("source", help="A folder of images, a table that lists them, a container that holds them, or a glob.")
    add("-o", "--output", required=True, help="The index to write. It ends in .pkl, .parquet, .csv, .json or .jsonl.")
    words = "The word inferred takes them from sub-folders, and the word captions from the .txt file beside each image."
    add("--labels", help=f"A table of labels. {words}")
    add("--directory", help="The folder in which relative file names are looked up.")
    add("--x-col", default="filename", help="The column that names or holds the images. The default is filename.")
    add("--page-col", help="The column of page numbers, counted from 0, if each page has its own label.")
    add("--update", action="store_true", help="Read only the files that are new or changed since the last index.")
    add("--annotations", help="A COCO or CVAT file, a folder of VOC, LabelMe or YOLO files, or a table of boxes.")
    add("--bounding-box-format", help="How the annotations write a box, such as xyxy, if not as their format does.")
    add("--encoding", help="The encoding of tables and captions, such as cp1250. By default it is detected.")
    add("--text-col", action="append", default=[], help="A column to keep exactly as written. It may be repeated.")


def _add_plan(commands: Any) -> None:
    summary = "Show how full the batches would be and how much would be padded, for several numbers of shapes."
    add = _command(commands, "plan", summary, *_SHAPES, "--batch-size", "--color-mode", "--y-col")
    add("--pixels-per-batch", type=int, help="The most pixels in a batch. Large shapes then get fewer images.")
    add("--remainder", **_choice("keep drop fill", "What happens to the short last batch of each shape."))
    add("--scales", type=float, nargs="+", metavar="FACTOR", help="Resize each batch by one of these factors.")
    add("--crop", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="Take a random window of this size.")
    add("--patch-size", type=int, help="Pack the images as patches of this side. --batch-size then counts token rows.")
    add("--tokens-per-row", type=int, help="With --patch-size, the number of patches that a token row holds.")


def _add_predict(commands: Any) -> None:
    add = _command(commands, "predict", "Predict classes, numbers or text for images with a saved model.", *_READING)
    add("model", help="The model, as a .keras file.")
    add("source", help="A folder of images, one image, or an index.")
    text = "The table to write, in place of CSV on standard output. A stopped run resumes from OUTPUT.parts."
    add("-o", "--output", help=text)
    add("--per", metavar="COLUMN", help="Give one row for each value of this column, such as filename.")
    add("--rank", type=int, help="The number of this process, from 0, if several divide the images and share --output.")
    add("--world-size", type=int, help="The number of those processes. The last one to end writes the table.")
    add("--config", help="The JSON file that holds the result of get_config(). The default is MODEL.buckets.json.")
    add("--no-transform", action="store_true", help="Confirm that the transforms used in training can be left out.")
    text = "Say whether the model's scores are logits or probabilities. By default its last layer tells."
    add("--from-logits", action=argparse.BooleanOptionalAction, help=text)
    add("--top-k", type=int, default=1, help="Give this many of the likeliest classes. The default is 1.")


def _add_rotation(commands: Any) -> None:
    summary = "Train a model that finds turned pages, or use one to put them upright."
    rotation = commands.add_parser("rotation", help=summary, description=summary)
    steps = rotation.add_subparsers(dest="step", required=True)

    summary = "Teach the included model your upright pages, test it and save it."
    add = _command(steps, "train", summary, "--on-error", urls=False)
    held_out = "A fifth is held out, unless a pages.csv there has the columns filename and split (train or test)."
    add("--pages", type=Path, help=f"A folder of upright pages. {held_out} Without it, the included model is saved.")
    add("--out", type=Path, default=Path("rotation.keras"), help="The model to write. The default is rotation.keras.")
    add("--work", type=Path, default=Path("work"), help="A folder for the decoded pages. The default is work.")
    add("--crop-epochs", type=int, help="The epochs on random crops. By default they suit the number of pages.")
    add("--max-side", type=int, help="Shrink pages to this long side. The default is 1600.")
    add("--validate", action="store_true", help="Score a fifth of the training pages, and leave the test pages unseen.")
    add("--seed", type=int, default=0, help="The seed of all random choices. The default is 0.")

    summary = "Write upright copies of pages, with a CSV and an HTML report. The input is never changed."
    add = _command(steps, "fix", summary, urls=False)
    add("model", type=Path, nargs="?", help="Your own model, as a .keras file with its .buckets.json beside it.")
    add("source", type=Path, metavar="IN", help="A folder of pages, or one file.")
    add("out", type=Path, metavar="OUT", help="The folder for the copies. A second run goes on where the first ended.")
    text = f"Turn a page only if the confidence reaches this. The default is {THRESHOLD}."
    add("--threshold", type=float, default=THRESHOLD, help=text)
    add("--list", action="store_true", help="Print a line for each file.")
    add("--dry-run", action="store_true", help="Print what would be done with each file, and write nothing.")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="keras-buckets", description="Index images and batch them at their own size.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    _add_index(commands)
    _command(commands, "info", "Show the sizes and classes in an index.", "index", "--y-col")

    summary = "Decode every image, and list those that are unreadable, changed, duplicated or in several indexes."
    add = _command(commands, "verify", summary, "--workers")
    add("indexes", nargs="+", metavar="index", help="One or more index files or folders.")
    _add_plan(commands)

    add = _command(commands, "plot", "Draw the images' sizes, with the chosen shapes over them.", *_SHAPES)
    add("-o", "--output", required=True, help="The picture to write. It ends in .png, .svg or .pdf.")

    summary = "Decode every image once, and store the pixels in one file that loads faster."
    add = _command(commands, "pack", summary, "index", "--color-mode", "--max-side", "--workers", *_MEASURES)
    add("-o", "--output", required=True, help="The pack to write.")
    add("--interpolation", help="The filter that shrinks the images. The default is fast.")
    add("--dtype", **_choice("uint8 uint16", "The type of the pixels."))
    _add_predict(commands)
    _add_rotation(commands)
    return parser
