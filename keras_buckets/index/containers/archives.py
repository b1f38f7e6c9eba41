"""The members of tar and zip files, with the place of each."""

import bz2
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from keras_buckets import files
from keras_buckets.errors import ImageError, check_expansion
from keras_buckets.formats.base import read_at
from keras_buckets.formats.in_memory import suffix_for
from keras_buckets.formats.registry import IMAGE_SUFFIXES, START_BYTES
from keras_buckets.index.containers.base import Container, check_size, plain_path
from keras_buckets.sources.base import is_hidden_or_system_file, read_exactly
from keras_buckets.sources.locations import Packing, location_of
from keras_buckets.sources.members import ZIP_STEP, name_in_zip

SIDECARS = (".cls", ".txt", ".json")
LARGEST_SIDECAR = 16 * 2**20
_LONGEST_HEADER = 2**20
_ZIP_CODECS = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2"}
_ZIP_LENGTHS = struct.Struct("<26xHH")  # The lengths of the name and of the extra field, in a member's own header.


class Member(NamedTuple):
    """A file in an archive: an `image` with that name, or a sidecar with its `data`, or neither."""

    path: str
    image: str | None = None
    data: bytes | None = None


def _member(container: Container, path: str, file: IO[bytes], size: int, at: int, packing: Packing | None) -> Member:
    """Read one member. Only images and their label files are read to the end."""
    start, suffix = read_exactly(file, min(size, START_BYTES)), files.suffix("/" + path)
    if size > LARGEST_SIDECAR if suffix in SIDECARS else suffix not in IMAGE_SUFFIXES and not suffix_for(start):
        return Member(path)
    check_size(size, f"the member {path}")
    data = start + read_exactly(file, size - len(start), ZIP_STEP if packing == Packing("zip") else 2**24)
    if suffix not in SIDECARS:
        return Member(path, image=container.add(path, data, at, packing))
    container.sidecars.append(container.name_for(path, data, at, packing))
    return Member(path, data=data)


def _wanted(path: str) -> bool:
    return not any(map(is_hidden_or_system_file, path.split("/")))


class _Headers:
    """Wraps a file for `tarfile`, which would otherwise read a header of any length that the archive states."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise ImageError(f"a header before byte {self.tell():,} claims a length of {size:,} bytes")
        self.last = self._file.read(size)
        return self.last


def _tar_entries(file: IO[bytes], stored: int) -> Iterator[tarfile.TarInfo]:
    """`tarfile` takes a damaged or missing header for the end. So it must have read the end marker, and whatever
    follows that must be zeros or another archive."""
    headers, position = _Headers(file), 0
    while True:
        archive: Any = tarfile.TarFile(fileobj=cast(Any, headers))
        while (entry := archive.next()) is not None:
            archive.members.clear()
            if entry.size < 0 or archive.offset <= position:
                raise ImageError(f"the member {entry.name} claims a length of {entry.size:,} bytes")
            check_expansion(position := archive.offset, stored)
            yield entry
        if headers.last != bytes(tarfile.BLOCKSIZE):
            raise ImageError(f"it is cut short or damaged at byte {position:,}")
        while (block := file.read(2**16)) and not block.strip(b"\0"):
            check_expansion(file.tell(), stored)
        if not block:
            return
        file.seek(file.tell() - len(block) + (len(block) - len(block.lstrip(b"\0"))) // 512 * 512)


def tar_members(container: Container, file: IO[bytes], stream: Packing | None) -> list[Member]:
    """`file` gives the unpacked archive, and `stream` says how it was compressed."""
    members, by_path = list[Member](), dict[str, Member]()
    for entry in _tar_entries(file, container.size):
        path = plain_path(entry.name)
        if entry.isdir() or not _wanted(path):
            continue
        if entry.issparse():
            raise ImageError(f"the member {path} is stored with holes. Make the archive without --sparse")
        if entry.isreg():
            members.append(_member(container, path, file, entry.size, entry.offset_data, stream))
            by_path[path] = members[-1]
        elif entry.islnk() and (target := by_path.get(plain_path(entry.linkname))) is not None:
            members.append(_linked(container, path, target))
        elif files.suffix("/" + path) in (*IMAGE_SUFFIXES, *SIDECARS):
            fault = ImageError("it is a link. Make the archive with --dereference")
            members.append(Member(path, image=container.add_fault(path, fault)))
    return members


def _linked(container: Container, path: str, target: Member) -> Member:
    if target.image is None:
        return target._replace(path=path)
    name, found = location_of(target.image).name(path), container.scanned[target.image]
    container.scanned[name] = found if isinstance(found, Exception) else found._replace(name=name)
    return Member(path, image=name)


def _bzip2_member(file: IO[bytes], start: int, stored: int) -> Any:
    """`zipfile` would unpack all of the bzip2 that it reads, which can be gigabytes."""
    return bz2.open(files.PartsFile(lambda offset, length: read_at(file, start + offset, length), stored))


def zip_members(container: Container, file: IO[bytes]) -> list[Member]:
    members = []
    with zipfile.ZipFile(file) as archive:
        check_expansion(sum(entry.file_size for entry in archive.infolist()), container.size)
        for number, entry in enumerate(archive.infolist()):
            path = plain_path(name_in_zip(entry, container.options.encoding))
            if entry.filename.endswith(("/", "\\")) or not _wanted(path):
                continue
            file.seek(entry.header_offset)
            start = file.tell() + _ZIP_LENGTHS.size + sum(_ZIP_LENGTHS.unpack(read_exactly(file, _ZIP_LENGTHS.size)))
            if start + entry.compress_size > container.size:
                raise ImageError(f"the member {path} reaches beyond its end")
            offset, packing = start, None
            if entry.compress_type in _ZIP_CODECS:
                packing = Packing(_ZIP_CODECS[entry.compress_type], entry.compress_size, entry.file_size)
            elif entry.compress_type != zipfile.ZIP_STORED:
                offset, packing = number, Packing("zip")
            is_bzip2 = entry.compress_type == zipfile.ZIP_BZIP2
            with _bzip2_member(file, start, entry.compress_size) if is_bzip2 else archive.open(entry) as opened:
                members.append(_member(container, path, opened, entry.file_size, offset, packing))
    return members
