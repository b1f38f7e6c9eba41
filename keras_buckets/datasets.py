"""Fetching and unpacking data sets."""

import base64
import hashlib
import http.client
import json
import os
import re
import tarfile
import tempfile
import urllib.parse
import urllib.request
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from keras_buckets import files
from keras_buckets.errors import InputError, check_expansion, warn, without_passwords
from keras_buckets.progress import progress_bar
from keras_buckets.sources.members import name_in_zip

__all__ = ["download", "extract"]

_TIMEOUT = 60
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|tar(\.\w+)?)$", re.IGNORECASE)


def download(url: str, path: files.PathLike, sha256: str | None = None) -> Path:
    """Download a file unless it has been downloaded already, and return its path. It appears only once it is whole.

    Args:
        url: The address to fetch.
        path: The file to write, or a folder to put it in. If another file has the name there, a sub-folder is made.
        sha256: The digest that the file must have, if you know it.
    """
    address = urllib.parse.urlsplit(url)
    if address.scheme not in ("http", "https"):
        raise InputError(f"url must begin with http:// or https://, not {url!r}.")
    origin, places = hashlib.sha256(without_passwords(url).encode()).hexdigest(), [Path(path).expanduser()]
    if places[0].is_dir():
        name = PureWindowsPath(urllib.parse.unquote(address.path)).name.lstrip(".") or "download"
        places = [places[0] / name, places[0] / origin[:8] / name]
    for place in filter(Path.is_file, places):
        if _origin_of(place) == origin if sha256 is None else _sha256(place) == sha256.lower():
            return place
    places[0].parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download.", dir=places[0].parent) as scratch:
        digest = _fetch(url, fetched := Path(scratch) / places[0].name)
        if sha256 is not None and digest != sha256.lower():
            raise InputError(f"{url} has the SHA-256 {digest}, not {sha256}. Nothing was saved.")
        target = _free_place(places, origin, digest, checked=sha256 is not None)
        target.parent.mkdir(exist_ok=True)
        os.replace(fetched, os.path.realpath(target))
    files.write_bytes(str(_record_of(target)), json.dumps({"origin": origin, "stamp": _stamp(target)}).encode())
    return target


def _fetch(url: str, target: Path) -> str:
    """Write what the URL gives, and return its SHA-256."""
    address, request = urllib.parse.urlsplit(url), urllib.request.Request(without_passwords(url))
    digest = hashlib.sha256()
    if address.password is not None:
        credentials = urllib.parse.unquote_to_bytes(f"{address.username}:{address.password}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as response, files.atomic_write(target) as file:
            expected = response.length
            with progress_bar(expected, target.name, unit="B") as bar:
                while block := response.read(2**18):
                    digest.update(block)
                    bar.update(file.write(block))
            if expected not in (None, file.tell()):
                raise OSError(f"the connection ended after {file.tell():,} of {expected:,} bytes")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"{request.full_url} could not be downloaded: {error}. Nothing was saved; try again.") from error
    return digest.hexdigest()


def _free_place(places: list[Path], origin: str, digest: str, *, checked: bool) -> Path:
    """The first place where a file with this `digest` destroys nothing. A `checked` one replaces a damaged copy."""
    for place in places:
        if not place.exists() or _sha256(place) == digest:
            return place
        known = _origin_of(place)
        is_another_download = known not in (None, origin)
        if checked and not (is_another_download and len(places) > 1):
            warn(f"{place} does not have the SHA-256 that was given, so it is downloaded again.")
            return place
        if is_another_download and len(places) == 1:
            return place
    raise InputError(f"{places[-1]} exists, and is not what the URL gives. Remove it, or pass another path.")


def _record_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.origin")


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]


def _origin_of(file: Path) -> str | None:
    """The digest of the URL that `file` was downloaded from, unless it has changed since."""
    record = json.loads(_record_of(file).read_text()) if _record_of(file).is_file() else {}
    return str(record["origin"]) if record.get("stamp") == _stamp(file) else None


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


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
        stamp, marker = _sha256(archive), target / ".extracted"
        if marker.is_file() and marker.read_text() == stamp:
            return target
        refusal = InputError(f"{target} exists, and did not come from this archive. Remove it, or pass to=.")
        if target.exists() and any(target.iterdir()) and not marker.is_file():
            raise refusal
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (unpacked := Path(scratch) / "all").mkdir()
            _unpack(archive, unpacked)
            if marker.is_file():  # Another archive may hold the same files.
                if _contents(unpacked) != _contents(target):
                    raise refusal
                files.write_bytes(str(marker), stamp.encode())
            else:
                (unpacked / marker.name).write_text(stamp)
                if target.exists():
                    target.rmdir()
                os.replace(unpacked, target)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, FileNotFoundError) as error:
        raise InputError(f"{archive} cannot be unpacked: {files.reason(error)}. Nothing was written.") from error
    return target


def _contents(folder: Path) -> dict[Path, str]:
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".extracted")
    return {path.relative_to(folder): _sha256(path) for path in found}


def _unpack(archive: Path, folder: Path) -> None:
    def check(names: list[str]) -> None:
        for name in names:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise InputError(f"{archive} has the member {name!r}, outside its folder. Nothing was written.")

    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for entry in tar:
                check([entry.name])
                check_expansion(entry.offset_data + entry.size, archive.stat().st_size)
            if not hasattr(tarfile, "data_filter"):
                raise InputError(f"Unpacking {archive} safely needs Python 3.11.4 or later.")
            tar.extractall(folder, filter="data")  # The filter refuses links that lead outside, and devices.
    else:
        with zipfile.ZipFile(archive) as zipped:
            for member in zipped.infolist():
                member.filename = name_in_zip(member)
            check(zipped.namelist())
            check_expansion(sum(member.file_size for member in zipped.infolist()), archive.stat().st_size)
            with progress_bar(len(zipped.namelist()), archive.name) as bar:
                for member in zipped.infolist():
                    zipped.extract(member, folder)
                    bar.update()
