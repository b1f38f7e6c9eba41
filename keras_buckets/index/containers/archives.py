"""The members of tar and zip files as rows, with the place of each.

As in WebDataset, members whose names agree up to the first dot form one sample. The members that describe a sample's
image are called its sidecars.
"""

import bz2
import collections
import json
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError, check_expansion
from keras_buckets.formats.base import read_at
from keras_buckets.formats.registry import IMAGE_SUFFIXES, START_BYTES, suffix_for
from keras_buckets.index.containers.base import Container, Row, check_size, plain_path
from keras_buckets.index.names import is_companion
from keras_buckets.sources.base import is_hidden_or_system_file, read_exactly
from keras_buckets.sources.locations import Packing, location_of
from keras_buckets.sources.members import ZIP_STEP, name_in_zip
from keras_buckets.tables.cells import caption, whole_or_text

SIDECARS = (".cls", ".txt", ".json")
LARGEST_SIDECAR = 16 * 2**20
_LONGEST_HEADER = 2**20
_ZIP_CODECS = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bzip2"}
_ZIP_LENGTHS = struct.Struct("<26xHH")  # The lengths of the name and of the extra field, in a member's own header.
_COLUMNS = {"cls": "label", "txt": "text", "gt.txt": "text"}
_INPUTS = ("input", "image", "img", "source", "rgb")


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


def _key_and_ending(path: str) -> tuple[str, str]:
    folder, slash, base = path.rpartition("/")
    key, _, ending = base.partition(".")
    return folder + slash + key, ending.lower()


def rows_of(container: Container, members: list[Member], *, is_shard: bool) -> list[Row]:
    """A row for each image, with its sidecars. In a shard, a sample's further images are sidecars too."""
    ending = _input_ending(container, members, is_shard)
    arrays = ending is None and all(member.path.lower().endswith(".npy") for member in members if member.image)

    def is_input(member: Member) -> bool:
        if ending is not None:
            return member.image is not None and _key_and_ending(member.path)[1] == ending
        return member.image is not None and (arrays or not member.path.lower().endswith(".npy"))

    rows, unused = list[Row](), list[Member]()
    for run in _without_repeated_paths(container, members):
        inputs = [(member.path, {"filename": member.image}) for member in run if is_input(member)]
        unused += _attach(inputs, [member for member in run if not is_input(member)], container.options.encoding)
        rows += [row for _, row in inputs]
    used = {name for row in rows for name in row}
    for member in unused:
        key, own = _key_and_ending(member.path)
        lacks_its_image = (_COLUMNS.get(own, own) in used or own == "cls") and not is_companion("/" + key)
        if lacks_its_image or not is_companion("/" + member.path):
            text = "Passed over members that are no image of a known format, or that belong to no image"
            container.notes.append((text, f"{container.name}: {member.path}"))
    return rows


def _input_ending(container: Container, members: list[Member], is_shard: bool) -> str | None:
    """The ending of the images that are inputs, or `None` if all are."""
    samples: dict[str, set[str]] = collections.defaultdict(set)
    for key, ending in (_key_and_ending(member.path) for member in members if member.image is not None):
        samples[key].add(ending)
    endings = set().union(*samples.values())
    if container.x_col is not None:
        if (wanted := container.x_col.lower().lstrip(".")) not in endings:
            raise InputError(f"no image ends in {container.x_col!r}. Name one of {sorted(endings)} with x_col=")
        return wanted
    # An ending that most samples have is a role, as `mask.png` is. One that begins with a number is a part of the name.
    counts = collections.Counter(ending for each in samples.values() for ending in each if not ending.endswith("npy"))
    roles = sorted(ending for ending, count in counts.items() if count * 2 > len(samples) and not ending[:1].isdigit())
    if not is_shard or len(roles) < 2:
        return None
    found = [ending for ending in roles if "." not in ending] or [x for x in roles if x.split(".")[0] in _INPUTS]
    if len(found) != 1:
        raise InputError(f"each sample has the images {roles}. Name the ending of the input with x_col=")
    return found[0]


def _without_repeated_paths(container: Container, members: list[Member]) -> Iterator[list[Member]]:
    """Split the members into stretches in which no path occurs twice, cutting only between samples.
    Shards that were joined into one file may repeat their names."""
    run, seen = list[Member](), set[str]()
    for member in members:
        if member.path in seen:
            text = "Some names occur twice in their archive. Each image became a row, with the sidecars next to it"
            container.notes.append((text, f"{container.name}: {member.path}"))
            key, end = _key_and_ending(member.path)[0], len(run)
            while end and _key_and_ending(run[end - 1].path)[0] == key:
                end -= 1
            if any(each.path == member.path for each in run[end:]):
                end = len(run)
            yield run[:end]
            run = run[end:]
            seen = {each.path for each in run}
        run.append(member)
        seen.add(member.path)
    yield run


def _attach(inputs: list[tuple[str, Row]], others: list[Member], encoding: str | None) -> list[Member]:
    """Add each sidecar to the image with its stem, or else to those with its key. Returns the members left over.
    Of two captions, the one with the longer ending counts, so `a.gt.txt` and `a.png.txt` go before `a.txt`."""
    by_stem: dict[str, list[Row]] = collections.defaultdict(list)
    by_key: dict[str, list[Row]] = collections.defaultdict(list)
    for path, row in inputs:
        by_stem[path].append(row)  # The sidecar may repeat the image's whole name, as a.png.json does.
        by_stem[path.rpartition(".")[0]].append(row)
        by_key[_key_and_ending(path)[0]].append(row)
    unused = []
    for member in sorted(others, key=lambda member: (member.path.lower().endswith(".json"), -member.path.count("."))):
        (stem, _, suffix), (key, ending) = member.path.rpartition("."), _key_and_ending(member.path)
        rows = by_key.get(key, [])
        if stem.lower().endswith(".gt") and suffix.lower() == "txt":
            rows, ending = by_stem.get(stem[:-3], rows), "gt.txt"
        elif stem in by_stem:
            rows, ending = by_stem[stem], suffix.lower()
        elif "." in ending and len(rows) > 1:
            rows = []
        if not rows or (member.image is None and f".{suffix.lower()}" not in SIDECARS):
            unused.append(member)
            continue
        for name, value in _cells(member, ending, encoding).items():
            for row in (row for row in rows if name not in row or ending.endswith("json") or member.image):
                row[name if row.get(name, value) == value and name != "filename" else f"json_{name}"] = value
    return unused


def _cells(member: Member, ending: str, encoding: str | None) -> dict[str, Any]:
    if member.image is not None:
        return {ending: member.image}
    if member.data is None:
        raise InputError(f"the member {member.path} has over {LARGEST_SIDECAR:,} bytes, the most for a sidecar")
    text = caption(member.data, f"the member {member.path}", encoding)
    if not ending.endswith("json"):
        return {_COLUMNS.get(ending, ending): whole_or_text(text.strip()) if ending.endswith("cls") else text}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the member {member.path} is not valid JSON: {error}") from None
    return value if isinstance(value, dict) and ending == "json" else {ending: value}
