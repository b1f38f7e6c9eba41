"""Fetching and unpacking data sets."""

import hashlib
import http.client
import os
import re
import shutil
import tarfile
import tempfile
import urllib.parse
import urllib.request
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from keras_buckets import files
from keras_buckets.errors import InputError, warn
from keras_buckets.progress import progress_bar

__all__ = ["download", "extract"]

_TIMEOUT = 60
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|tar(\.\w+)?)$", re.IGNORECASE)


def download(url: str, path: files.PathLike, sha256: str | None = None) -> Path:
    """Download a file unless it is there already, and return its path. It appears only once it is whole.

    Args:
        url: The address to fetch.
        path: The file to write, or a folder to put it in.
        sha256: The digest that the file must have, if you know it.
    """
    address = urllib.parse.urlsplit(url)
    if address.scheme not in ("http", "https"):
        raise InputError(f"url must begin with http:// or https://, not {url!r}.")
    target = Path(path).expanduser()
    if target.is_dir():
        target /= PureWindowsPath(urllib.parse.unquote(address.path)).name.lstrip(".") or "download"
    if target.exists():
        with target.open("rb") as existing:
            if sha256 is None or hashlib.file_digest(existing, "sha256").hexdigest() == sha256.lower():
                return target
        warn(f"{target} does not have the SHA-256 that was given, so it is downloaded again.")
    digest = hashlib.sha256()
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response, files.atomic_write(target) as file:
            expected = response.length
            with progress_bar(expected, target.name, unit="B") as bar:
                while block := response.read(2**18):
                    digest.update(block)
                    bar.update(file.write(block))
            if expected not in (None, file.tell()):
                raise OSError(f"the connection ended after {file.tell():,} of {expected:,} bytes")
            if sha256 is not None and digest.hexdigest() != sha256.lower():
                raise InputError(f"{url} has the SHA-256 {digest.hexdigest()}, not {sha256}. Nothing was saved.")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"{url} could not be downloaded to {target}: {error}. Nothing was saved; try again.") from error
    return target


def extract(path: files.PathLike, *, to: files.PathLike | None = None) -> Path:
    """Unpack a zip or tar archive unless that has been done already, and return the folder.

    The folder appears only once it is whole. An archive is refused if one of its members would land outside it.

    Args:
        path: The archive.
        to: The folder to make. By default it is named after the archive.
    """
    archive = Path(path).expanduser()
    stem = _ARCHIVE_SUFFIX.sub("", archive.name)
    target = Path(to).expanduser() if to is not None else archive.with_name(stem + "_files" * (stem == archive.name))
    try:
        with archive.open("rb") as file:
            stamp = hashlib.sha256(file.read(2**20) + str(archive.stat().st_size).encode()).hexdigest()
        marker = target / ".extracted"
        if marker.is_file() and marker.read_text() == stamp:
            return target
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{target} exists, and did not come from this archive. Remove it, or pass to=.")
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
        try:
            (scratch / "all").mkdir()
            _unpack(archive, scratch / "all")
            (scratch / "all" / marker.name).write_text(stamp)
            if target.exists():
                target.rmdir()
            os.replace(scratch / "all", target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, FileNotFoundError) as error:
        raise InputError(f"{archive} cannot be unpacked: {files.reason(error)}. Nothing was written.") from error
    return target


def _unpack(archive: Path, folder: Path) -> None:
    def check(names: list[str]) -> None:
        for name in names:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise InputError(f"{archive} has the member {name!r}, outside its folder. Nothing was written.")

    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            check(tar.getnames())
            if not hasattr(tarfile, "data_filter"):
                raise InputError(f"Unpacking {archive} safely needs Python 3.11.4 or later.")
            tar.extractall(folder, filter="data")  # The filter refuses links that lead outside, and devices.
    else:
        with zipfile.ZipFile(archive) as zipped:
            check(zipped.namelist())
            with progress_bar(len(zipped.namelist()), archive.name) as bar:
                for member in zipped.infolist():
                    zipped.extract(member, folder)
                    bar.update()
