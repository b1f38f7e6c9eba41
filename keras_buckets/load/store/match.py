"""Finding an index's images in a pack, and refusing a pack that was built from something else."""

import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.errors import PackError, counted, listing
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.file_jobs import file_checksum
from keras_buckets.load.rows import Rows
from keras_buckets.load.spec import PixelOptions
from keras_buckets.load.store.pack import REBUILD, Pack
from keras_buckets.progress import map_files


def portable(name: str) -> str:
    """A name as a path with forward slashes, the member last if it is in an archive."""
    if files.is_url(name):
        return "/".join(reversed(name.split("::")))
    return name.replace(os.sep, "/")


def match(pack: Pack, sources: Rows, options: PixelOptions) -> IntArray:
    """The codec, offset, length and checksum of each image of `sources`."""
    entries, stored_names, built = pack.directory()
    if options.max_side is None:
        built = replace(built, interpolation=options.interpolation)
    if built != options:
        had, wanted = (
            ", ".join(f"{key}={value!r}" for key, value in asdict(one).items() if value != getattr(other, key))
            for one, other in ((built, options), (options, built))
        )
        raise PackError(
            f"The pack {pack.path} was built with {had}, not {wanted}. Pass the same options. Or: {REBUILD}"
        )

    rows = sources.first_rows
    names = sources.names[rows].tolist()
    found = _locate(stored_names, entries, [portable(name) for name in names], sources, rows)
    _refuse(pack, "lacks", [names[image] for image in np.flatnonzero(found < 0)])
    entries = entries[found]
    differs = np.zeros(len(rows), bool)
    for field, unknown in (
        ("height", 0),
        ("width", 0),
        ("out_height", 0),
        ("out_width", 0),
        ("orientation", 0),
        ("file_size", -1),
    ):
        indexed = sources.column(field)[rows]
        differs |= (indexed != entries[field]) & (indexed != unknown)
    differs |= _changed_on_disk(names, entries, sources.mtimes()[rows])
    _refuse(pack, "holds other versions of", [names[image] for image in np.flatnonzero(differs)])
    return np.stack([entries[field] for field in ("codec", "offset", "length", "checksum")], axis=1)


def _refuse(pack: Pack, verb: str, names: list[str]) -> None:
    if names:
        raise PackError(
            f"The pack {pack.path} {verb} {counted(len(names), 'image')} of the index:{listing(names)}\n"
            f"If files have changed, update the index. {REBUILD}"
        )


def _locate(stored: list[str], entries: NDArray[np.void], names: list[str], sources: Rows, rows: IntArray) -> IntArray:
    """A pack's names are relative to its files' common folder, which may have moved since.

    Each folder above the first image is tried as that folder.
    """
    keys: Any = zip(stored, entries["page"].tolist(), strict=True)
    numbers = {key: number for number, key in enumerate(keys)}
    pages = sources.column("page")[rows].tolist()
    best = np.full(len(names), -1)
    cuts = [0, *(position + 1 for position, letter in enumerate(names[0]) if letter == "/")]
    for cut in [cut for cut in cuts if (names[0][cut:], pages[0]) in numbers] or cuts:
        root = names[0][:cut]
        found = np.array(
            [
                numbers.get((name[cut:], page), -1) if name.startswith(root) else -1
                for name, page in zip(names, pages, strict=True)
            ]
        )
        if (found >= 0).sum() > (best >= 0).sum():
            best = found
    return best


def _changed_on_disk(
    names: list[str], entries: NDArray[np.void], indexed_times: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """A file that is there is judged by its size and time, and by its bytes if only the time differs.
    One that is absent or remote is judged by the time in the index."""
    changed: NDArray[np.bool_] = np.abs(indexed_times - entries["file_mtime"]) > 1e-5
    stamps = dict(zip(names, entries[["file_size", "file_mtime", "file_checksum"]].tolist(), strict=True))

    def has_changed(name: str) -> bool | None:
        size, mtime, checksum = stamps[name]
        try:
            status = os.stat(name)
            return bool(status.st_size != size or (status.st_mtime != mtime and file_checksum(name) != checksum))
        except OSError:
            return None

    local = [name for name in stamps if not files.is_url(name)]
    verdicts = dict(zip(local, map_files(has_changed, local, "Checking the pack"), strict=True))
    seen = np.array([verdicts.get(name) for name in names], np.float64)
    return np.where(np.isnan(seen), changed, seen == 1)
