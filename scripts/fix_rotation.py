"""Write upright copies of pages, as judged by a model from train_rotation.py.

    python scripts/fix_rotation.py rotation.keras scans/ upright/ [--threshold 0.5] [--dry-run]

Files that are upright, or that the model is unsure of, are copied byte for byte. Turned images keep their
format, dpi and compression; a PDF gets new page rotations and is not re-encoded. The input is never written.
"""

import argparse
import io
import os
import sys
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageOps, JpegImagePlugin, TiffImagePlugin

import keras_buckets as kb
from keras_buckets.checks import limit, optional_module
from keras_buckets.files import write_bytes
from keras_buckets.formats import tiff
from keras_buckets.formats.headers import START_BYTES, identify

# A page that is turned so far anticlockwise is put right by turning it as far clockwise.
UNDO = {90: Image.Transpose.ROTATE_270, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_90}


def upright(page: Any, angle: int) -> tuple[Image.Image, dict[str, Any]]:
    """A page as displayed and then turned, and the settings that save it as it was saved."""
    if page.tile and ";16" in str(page.tile[0].args) and not page.mode.startswith("I"):
        raise ValueError("Pillow would lose half of its 16 bits of colour")
    settings = {
        key: page.info[key] for key in ("dpi", "icc_profile", "transparency", "compression") if key in page.info
    }
    if "dpi" in settings and (page.getexif().get(274, 1) > 4) != (angle in (90, 270)):
        settings["dpi"] = settings["dpi"][::-1]
    if page.format == "TIFF" and 282 not in page.tag_v2:
        settings.pop("dpi", None)  # Pillow reports 1 for none.
    if page.format in ("JPEG", "MPO"):
        sampling = JpegImagePlugin.get_sampling(page)
        settings.update(qtables=page.quantization, subsampling=sampling, progressive="progressive" in page.info)
    image = ImageOps.exif_transpose(page)
    if page.format != "TIFF" and image.getexif():
        settings["exif"] = image.getexif()
    return image.transpose(UNDO[angle]) if angle else image, settings


def turned(file: IO[bytes], angles: list[int]) -> bytes:
    """The file with each page turned back by its angle."""
    kind, out = identify(file.read(START_BYTES)), io.BytesIO()
    file.seek(0)
    if kind == "PDF":
        document = optional_module("pypdfium2", extra="pdf").PdfDocument(file)
        for page, angle in zip(document, angles, strict=True):
            page.set_rotation((page.get_rotation() + angle) % 360)
        document.save(out)
        document.close()
    elif kind == "TIFF":
        with TiffImagePlugin.AppendingTiffWriter(out) as writer:
            for page, angle in zip(tiff.pages(file), angles, strict=True):
                part = tiff.from_page(file, page)
                image, settings = upright(Image.open(part), angle)
                image.save(writer, "TIFF", **settings)
                writer.newFrame()
    else:
        lossless = {"lossless": b"VP8L" in file.read(1024), "quality": 95} if kind == "WEBP" else {}
        original = Image.open(file)
        if kind != "JPEG" and getattr(original, "n_frames", 1) > 1:
            raise ValueError("it is an animation")
        image, settings = upright(original, angles[0])
        image.save(out, kind, **settings, **lossless)
    return out.getvalue()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a .keras file, with its .buckets.json beside it")
    parser.add_argument("source", type=Path, metavar="IN", help="a folder of pages, or one file")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the copies")
    parser.add_argument("--threshold", type=float, default=0.5, help="turn a page only at this confidence (0.5)")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and write nothing")
    arguments = parser.parse_args()
    source, out = Path(os.path.abspath(arguments.source)), arguments.out.resolve()
    folder = source if source.is_dir() else source.parent
    if out == folder.resolve() or out.is_relative_to(source.resolve()):
        parser.error("OUT must lie outside IN: the input is never written")
    if not arguments.model.is_file():
        parser.error(f"there is no model {arguments.model}")
    pages = kb.build_index(source)
    targets = {name: out / Path(name).relative_to(folder) for name in pages["filename"]}
    for clash in {os.path.realpath(name) for name in targets} & {os.path.realpath(name) for name in targets.values()}:
        parser.error(f"a copy would overwrite the input {clash}; choose another OUT")

    import keras

    Image.MAX_IMAGE_PIXELS = limit("MAX_PIXELS")
    with kb.BucketSequence.from_config(arguments.model.with_suffix(".buckets.json"), pages) as sequence:
        if not set(sequence.class_names or [None]) <= {0, *UNDO}:
            parser.error(f"the model's classes are {sequence.class_names}, not the angles 0, 90, 180 and 270")
        result = sequence.predict_table(keras.saving.load_model(arguments.model, compile=False))
    result["angle"] = result["predicted"].where(result["confidence"] >= arguments.threshold, 0)

    failures = 0
    for name, rows in result.groupby("filename", sort=False):
        data, angles = Path(name).read_bytes(), rows["angle"].tolist()
        verdicts = [
            f"{'unsure' if row.confidence < arguments.threshold else row.angle or 'upright'} ({row.confidence:.2f})"
            for row in rows.itertuples()
        ]
        print(f"{Path(name).relative_to(folder)}: {', '.join(verdicts)}")
        try:
            data = turned(io.BytesIO(data), angles) if any(angles) else data
        except (OSError, ValueError, KeyError) as error:
            print(f"error: {name} is copied as it is, since it cannot be turned: {error}", file=sys.stderr)
            failures += 1
        if not arguments.dry_run:
            write_bytes(str(targets[name]), data)
    unsure = (result["confidence"] < arguments.threshold).sum()
    verb = "Would turn" if arguments.dry_run else "Turned"
    print(f"{verb} {(result['angle'] != 0).sum()} of {len(result)} pages; {unsure} unsure; {failures} files failed.")
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (kb.InputError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
