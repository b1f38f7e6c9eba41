"""Finding an index's images in a pack, and refusing a pack that was built from something else."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.arrays import BoolArray, FloatArray, IntArray
from keras_buckets.errors import PackError, counted, listing, without_passwords
from keras_buckets.formats.base import Samples
from keras_buckets.index.scan import SAME_TIME
from keras_buckets.options import PixelOptions
from keras_buckets.pixels.decode import options_for
from keras_buckets.progress import map_files
from keras_buckets.rows import Rows
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.store.codec import file_checksum
from keras_buckets.store.pack import REBUILD, Directory, Pack, folder_digests, stored_options

_SAMPLED_FILES, _VARIED_LENGTHS = 256, 16


def portable(name: str) -> str:
    """A name as a path with forward slashes, the member last if it is in an archive, and no password."""
    if files.is_url(name):
        _, inner, after = files.split_chain(name)
        return "/".join(reversed(without_passwords(inner + after).split("::")))
    return name.replace(os.sep, "/")


class MatchedPack(NamedTuple):
    """A pack that holds all images of an index. `stored` has each image's codec, offset, length and checksum."""

    pack: Pack
    stored: IntArray
    options: PixelOptions


def match(pack: Pack, table_rows: Rows, options: PixelOptions) -> MatchedPack:
    """Where the images lie in the pack, which also settles an open `interpolation` and the form of arrays."""
    directory = pack.directory()
    options = replace(options, interpolation=options.interpolation or directory.options.filter)
    if directory.options.keeps_values:
        own = Samples(directory.options.channels, np.dtype(directory.options.dtype), False, True)
        options = options_for(options, [own])
    built, wanted = stored_options(directory.options), stored_options(options)
    if not table_rows.resized:  # The filter plays no part in the stored pixels.
        del built["interpolation"], wanted["interpolation"]
    if keys := [key for key in built | wanted if built.get(key) != wanted.get(key)]:
        had, asked = (", ".join(f"{key}={values.get(key)!r}" for key in keys) for values in (built, wanted))
        way_out = "Give both the same batch_format" if keys == ["round_down"] else "Pass the same options"
        raise PackError(f"The pack {pack.path} was built with {had}, not {asked}. {way_out}. Or: {REBUILD}")

    rows = table_rows.first_rows
    names = table_rows.names[rows].tolist()
    candidates = _candidates(directory, [portable(name) for name in names], table_rows.column("page")[rows].tolist())

    def agreement(candidate: tuple[str, IntArray]) -> tuple[int, int, bool, int]:
        folder, found = candidate
        entries = directory.entries[found]
        alike = ~_differs_from_index(entries, table_rows) & (found >= 0)
        same_time = np.abs(table_rows.mtimes()[rows] - entries["file_mtime"]) <= SAME_TIME
        is_own = folder_digests(folder, pack.path)[0] == directory.folder
        return (found >= 0).sum(), alike.sum(), is_own, same_time.sum()

    folder, found = candidates[0] if len(candidates) == 1 else max(candidates, key=agreement)
    _refuse(pack, "lacks", [names[image] for image in np.flatnonzero(found < 0)])
    entries, (digest, place) = directory.entries[found], folder_digests(folder, pack.path)
    moved = digest != directory.folder
    on_disk = _changed_on_disk(names, entries, moved=moved)
    absent = np.isnan(on_disk)
    times = np.stack([table_rows.mtimes()[rows], entries["file_mtime"]])  # A time of 0 is one that a server withheld.
    by_time = (np.ptp(times, axis=0) > SAME_TIME) & times.all(axis=0)
    differs = _differs_from_index(entries, table_rows) | np.where(absent, by_time, on_disk == 1)
    _refuse(pack, "holds other versions of", [names[image] for image in np.flatnonzero(differs)])
    if moved and directory.folder is not None and place != directory.place and absent.all():
        _require_proof(pack, folder, entries, times[0])
    stored = np.stack([entries[field] for field in ("codec", "offset", "length", "checksum")], axis=1)
    return MatchedPack(pack, stored, options)


def _require_proof(pack: Pack, folder: str, entries: NDArray[np.void], times: FloatArray) -> None:
    """Files from one archive can agree in name, size and time. Finer times or varied lengths tell them apart."""
    varied = len(np.unique(entries[["height", "width", "file_size"]])) - len(np.unique(entries[["height", "width"]]))
    if np.isnan(times).any() or not ((times % 1).any() or varied >= _VARIED_LENGTHS):
        problem = f"The pack {pack.path} was built from another folder than {folder}, whose files are not here."
        raise PackError(f"{problem} If it is their pack, pass their earlier folder as directory=.")


def _differs_from_index(entries: NDArray[np.void], table_rows: Rows) -> BoolArray:
    differs = np.zeros(len(entries), bool)
    for field in ("height", "width", "out_height", "out_width", "orientation", "file_size"):
        indexed = table_rows.column(field)[table_rows.first_rows]
        differs |= (indexed != entries[field]) & (indexed != (-1 if field == "file_size" else 0))
    return differs


def _refuse(pack: Pack, verb: str, names: list[str]) -> None:
    if names:
        problem = f"The pack {pack.path} {verb} {counted(len(names), 'image')} of the index:{listing(names)}"
        raise PackError(f"{problem}\nIf files have changed, update the index. {REBUILD}")


def _candidates(directory: Directory, names: list[str], pages: list[int]) -> list[tuple[str, IntArray]]:
    """Folders that the pack's names may be relative to, each with the entry that every image then has, or -1.
    The files may have moved since the pack was built, so each folder above the first image is tried."""
    keys: Any = zip(map(without_passwords, directory.names), directory.entries["page"].tolist(), strict=True)
    numbers = {key: number for number, key in enumerate(keys)}
    cuts = [0, *(position + 1 for position, letter in enumerate(names[0]) if letter == "/")]
    candidates = []
    for cut in [cut for cut in cuts if (names[0][cut:], pages[0]) in numbers] or cuts:
        folder, images = names[0][:cut], zip(names, pages, strict=True)
        found = [numbers.get((name[cut:], page), -1) if name.startswith(folder) else -1 for name, page in images]
        candidates.append((folder, np.array(found)))
    return candidates


def _changed_on_disk(names: list[str], entries: NDArray[np.void], *, moved: bool) -> FloatArray:
    """For each image, 1 if its file has changed, 0 if not, and NaN if it is absent or remote.

    A file is judged by its size and time, and by its bytes if only the time differs. In a folder that the pack was
    not built from, equal times prove little, so a sample of files is judged by its bytes as well.
    """
    stamps = dict(zip(names, entries[["file_size", "file_mtime", "file_checksum"]].tolist(), strict=True))
    local = [name for name in stamps if not files.is_url(name) and not is_member(name)]
    sample = set(local[:: len(local) // _SAMPLED_FILES + 1]) if moved else set()

    def has_changed(name: str) -> bool | None:
        size, mtime, checksum = stamps[name]
        try:
            status = os.stat(name)
            doubtful = status.st_mtime != mtime or (name in sample and checksum != 0)
            return bool(status.st_size != size or (doubtful and file_checksum(name) != checksum))
        except OSError:
            return None

    verdicts = dict(zip(local, map_files(has_changed, local, "Checking the pack"), strict=True))
    verdicts |= _changed_containers([name for name in stamps if is_member(name)])
    return np.array([verdicts.get(name) for name in names], np.float64)


def _changed_containers(members: list[str]) -> dict[str, bool]:
    """A member's name holds its checksum, so the pack has the right image unless the index itself is out of date."""
    containers = [location_of(name)[:2] for name in members]
    changed = {each: os.path.isfile(each[0]) and os.path.getsize(each[0]) != each[1] for each in set(containers)}
    return {name: changed[each] for name, each in zip(members, containers, strict=True)}
