"""Writing into the output folder, without replacing what belongs to others or opening anything to more readers."""

import contextlib
import functools
import hashlib
import io
import json
import operator
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import xxhash

from keras_buckets.errors import ImageError, InputError
from keras_buckets.files import atomic_write
from keras_buckets.rotation.judge import Verdict

OWN_FILES = JOURNAL, LOCK, EARLIER = ".rotation.journal", ".rotation.lock", ".rotation.earlier"
_UNFINISHED = re.compile(r"\..*\.[0-9a-f]{8}\.tmp")  # The names that `atomic_write` uses.
_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def _digest(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _shut_out(root: Path, name: str) -> int:
    """The permissions of those who cannot enter the folders from `root` down to a file."""
    modes = functools.reduce(operator.and_, ((root / folder).stat().st_mode for folder in Path(name).parents))
    return _GROUP * (not modes & stat.S_IXGRP) | _OTHERS * (not modes & stat.S_IXOTH)


def _give_owner(path: str | Path, status: os.stat_result) -> int:
    """Give a copy its input's owner and group. Return the permissions that it must lack if it has another group."""
    for owner in (status.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, owner, status.st_gid)
    return 0 if os.stat(path).st_gid == status.st_gid else _GROUP & ~(status.st_mode << 3)


class Entry(NamedTuple):
    """A copy. Its `stamp` changes whenever the input, the model or the threshold does."""

    source: str
    stamp: str
    source_digest: str
    digest: str
    verdicts: list[Verdict]


class Copies:
    """The folder `out`, which gets copies of the files in `folder` under the same relative names.
    Its journal has a line of JSON for each copy. That tells which files are its own, and lets a killed run go on."""

    def __init__(self, folder: Path, out: Path) -> None:
        self._folder, self._out, self.entries = folder, out, dict[str, Entry]()
        for line in (out / JOURNAL).read_bytes().splitlines() if (out / JOURNAL).exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # A kill may have cut it short.
                name, source, stamp, source_digest, digest, verdicts = json.loads(line)
                self.entries[name] = Entry(source, stamp, source_digest, digest, [Verdict(*each) for each in verdicts])

    def record(self, name: str, entry: Entry) -> None:
        """Add a copy that is on the disk to the journal."""
        with (self._out / JOURNAL).open("a") as file:
            file.write(json.dumps([name, *entry]) + "\n")

    @contextlib.contextmanager
    def writing(self, folders: list[str]) -> Iterator[None]:
        """Make the folders, keep other runs out, and remove the unfinished files of one that was killed."""
        for name in folders:
            if not (folder := self._out / name).is_dir():
                folder.mkdir(stat.S_IRWXU, parents=True)
                status = (self._folder / name).stat()
                folder.chmod(status.st_mode & ~_give_owner(folder, status) | stat.S_IRWXU)
        try:
            held = filelock.FileLock(self._out / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {self._out}. Wait for it, or choose another OUT.") from None
        with held:
            for path in (path for name in folders for path in (self._out / name).glob(".*.tmp")):
                if _UNFINISHED.fullmatch(path.name):
                    path.unlink()
            with atomic_write(self._out / JOURNAL, mode=0o600) as file:
                file.writelines(json.dumps([name, *entry]).encode() + b"\n" for name, entry in self.entries.items())
            yield

    def report_mode(self, names: list[str]) -> int:
        """The permissions of a report, which only those may read who may read all of these files."""
        mode, group = 0o644, self._out.stat().st_gid
        for name in filter(lambda name: (self._folder / name).exists(), names):
            status = (self._folder / name).stat()
            readers = status.st_mode if status.st_gid == group else status.st_mode & (status.st_mode << 3 | _OTHERS)
            mode &= readers & ~_shut_out(self._folder, name)
        return mode | 0o600

    def write(self, name: str, data: bytes | None, check: Callable[[bytes], None], *, dry_run: bool) -> tuple[str, ...]:
        """Write `data`, or else the input as it is. `check` gets what is read back of `data`, before it has its name.
        Returns the digests of the input and of the copy, and a note if an earlier copy was put aside."""
        source, target, note = self._folder / name, self._out / name, ""
        with source.open("rb") as original:
            content: IO[bytes] = original if data is None else io.BytesIO(data)
            source_digest = _digest(original)
            digest = source_digest if data is None else _digest(content)
            earlier = self._replaceable(name, source_digest, digest)
            if dry_run or earlier is True:
                return source_digest, digest, note
            hidden = _shut_out(self._folder, name) & ~_shut_out(self._out, name)
            status = source.stat()
            with atomic_write(target, mode=stat.S_IRUSR | stat.S_IWUSR) as file:
                content.seek(0)
                shutil.copyfileobj(content, file)
                if _digest(file) != digest:
                    raise ImageError("it changed while it was copied")
                if data is not None:
                    file.seek(0)
                    check(file.read())
                hidden |= _give_owner(file.name, status)
                shutil.copystat(source, file.name)
                os.chmod(file.name, status.st_mode & ~hidden)
                if isinstance(earlier, Entry) and earlier.source_digest != source_digest:
                    kept = f"{EARLIER}/{earlier.digest[:12]}/{name}"
                    (self._out / EARLIER).mkdir(stat.S_IRWXU, exist_ok=True)
                    (self._out / kept).parent.mkdir(parents=True, exist_ok=True)
                    target.replace(self._out / kept)
                    note = f"the copy of an earlier file of this name is now {kept}"
        return source_digest, digest, note

    def _replaceable(self, name: str, source_digest: str, digest: str) -> Entry | bool:
        """`False` if the name is free, `True` if it has this copy already, or else the entry of an earlier copy."""
        if not os.path.lexists(target := self._out / name):
            return False
        if target.is_file():
            with target.open("rb") as file:
                found, entry = _digest(file), self.entries.get(name)
            same_input = entry and (entry.source == str(self._folder / name) or entry.source_digest == source_digest)
            if entry and same_input and entry.digest == found and not target.is_symlink():
                return entry
            if found == digest:
                return True
        raise FileExistsError(f"{target} is another file, or was changed since. Move it, or choose another OUT")
