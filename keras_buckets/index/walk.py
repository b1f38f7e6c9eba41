"""The files under a folder, in the same order on every system."""

import os
import unicodedata

from keras_buckets import files
from keras_buckets.errors import InputError

_JUNK = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})
IMAGE_SUFFIXES = frozenset(
    """
    .avif .bmp .gif .heic .heif .j2k .jfif .jp2 .jpe .jpeg .jpg .mpo .pbm .pdf .pgm .png .pnm .ppm .tif .tiff .webp
    """.split()
)
_COMPANION_NAMES = frozenset({"license", "licence", "readme", "copying", "notice"})
_COMPANION_SUFFIXES = frozenset(
    """
    .csv .json .jsonl .keras .lock .md .pack .parquet .partial .pkl .py .tsv .txt .xlsx .xml .yaml .yml
    """.split()
)


def is_companion(name: str) -> bool:
    """Whether such a file lies beside images as a matter of course, so that passing it over needs no word."""
    return files.suffix(name) in _COMPANION_SUFFIXES or os.path.basename(name).lower() in _COMPANION_NAMES


def _is_junk(part: str) -> bool:
    return part.startswith(".") or part.lower() in _JUNK


def walk(folder: str, options: files.StorageOptions) -> list[str]:
    """The names, relative and with forward slashes, of all files but hidden ones and system litter.

    Links are followed, except into a folder that the walk is already inside.
    """
    if files.is_url(folder):
        system, path = files.filesystem(folder, options)
        found = (name[len(path) :].lstrip("/") for name in files.retrying(folder, lambda: system.find(path)))
        names = [name for name in found if name[-1:] not in ("", "/") and not any(map(_is_junk, name.split("/")))]
    else:
        names = []
        _collect(folder, "", frozenset(), names)
    return sorted(names, key=lambda name: unicodedata.normalize("NFC", name))


def _collect(folder: str, prefix: str, inside: frozenset[str], names: list[str]) -> None:
    real = os.path.realpath(folder)
    if any(os.path.join(outer, "").startswith(os.path.join(real, "")) for outer in inside):
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not _is_junk(entry.name)]
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be listed: {files.reason(error)}.") from error
    for entry in entries:
        try:
            is_folder, is_file = entry.is_dir(), entry.is_file()
        except OSError:  # A link to itself.
            is_folder = is_file = False
        if is_folder:
            _collect(entry.path, f"{prefix}{entry.name}/", inside | {real}, names)
        elif is_file or entry.is_symlink():  # A broken link is reported; a pipe would block.
            names.append(prefix + entry.name)
