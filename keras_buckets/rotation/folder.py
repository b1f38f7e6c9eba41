"""Making an upright copy of a folder of pages, without replacing or exposing what belongs to others."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import operator
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import pandas as pd
import xxhash

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError
from keras_buckets.files import atomic_write
from keras_buckets.formats.base import Header
from keras_buckets.formats.registry import IMAGE_SUFFIXES, START_BYTES, identify
from keras_buckets.index.build import finish
from keras_buckets.index.measure import measure
from keras_buckets.index.names import walk
from keras_buckets.index.scan import ScanOptions
from keras_buckets.machine import available_cores
from keras_buckets.progress import progress_bar
from keras_buckets.rotation import report, turning
from keras_buckets.rotation.judge import FAILED, TURNED, Judge, Verdict, as_table

OWN_FILES = JOURNAL, LOCK, EARLIER = ".rotation.journal", ".rotation.lock", ".rotation.earlier"
_UNFINISHED = re.compile(r"\..*\.[0-9a-f]{8}\.tmp")  # The names that `atomic_write` uses.
_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_FILES_AT_A_TIME = 256  # A kill loses at most the judging of so many.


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


def _everything(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The folder and all under it, hidden files too. Links are followed, but not in circles."""
    yield folder
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif not any(each.is_relative_to(path.resolve()) for each in above):
            yield from _everything(path, above)


def _holds_numbers(path: Path) -> bool:
    """Whether this is a DICOM file, or a NumPy file that is no picture."""
    with contextlib.suppress(OSError, InputError), path.open("rb") as file:
        kind = identify(file.read(START_BYTES))
        return kind.name == "DICOM" or (kind.name == "NPY" and not kind.samples(file, Header(1, 1)).is_picture)
    return False


def _failed(verdicts: list[Verdict], reason: str) -> list[Verdict]:
    return [each._replace(action=FAILED, error=reason) for each in verdicts or [Verdict(None, FAILED)]]


class Fixer:
    """One run over the folder or file `source`. Names of files are relative to its folder."""

    def __init__(self, judge: Judge, source: Path, out: Path, *, dry_run: bool) -> None:
        self._judge, self._dry_run = judge, dry_run
        source, self._out = Path(files.absolute(source)), Path(files.absolute(out))
        self._folder = source if source.is_dir() else source.parent
        if not source.exists():
            raise InputError(f"There is no folder or file {source}.")
        if self._out.resolve() == self._folder.resolve() or self._out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"OUT must lie outside IN, since the input is never written. {out} does not.")
        if self._out.exists() and not self._out.is_dir():
            raise InputError(f"OUT is a folder, also for a single page, but {out} is a file.")
        paths = _everything(source) if source.is_dir() else (self._folder, source)
        found = {self._relative(path): path.is_dir() for path in paths if not report.is_report(path, self._folder)}
        self._folders = [name for name, is_folder in found.items() if is_folder]
        self._stamps = {name: self._stamp(name) for name in sorted(found) if not found[name] and name not in OWN_FILES}
        self._check_out(source.resolve())
        self._faults = {name: "it is no readable file" for name, stamp in self._stamps.items() if not stamp}
        self._faults |= {name: "a report has its name. Rename it" for name in report.NAMES if name in self._stamps}
        self._pages = self._index(walk(str(source), None) if source.is_dir() else [source.name])
        self._rows: dict[str, list[int]] = {}
        for row, name in enumerate(self._pages["filename"]):
            self._rows.setdefault(self._relative(name), []).append(row)
        if not self._rows and not self._faults:
            raise InputError(f"There is no image in {source}. IN must be a folder of pages, or one such file.")
        self._copies = Copies(self._folder, self._out)

    def _relative(self, path: files.PathLike) -> str:
        return Path(path).relative_to(self._folder).as_posix()

    def _stamp(self, name: str) -> str:
        status = (path := self._folder / name).is_file() and path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_mode} {self._judge.stamp}" if status else ""

    def _index(self, names: list[str]) -> pd.DataFrame:
        """The pages. A file that cannot be read as an image is at fault only if its name says that it is one."""

        def note(name: str, error: Exception) -> bool:
            if files.suffix(name) in IMAGE_SUFFIXES:
                self._faults[self._relative(name)] = files.reason(error)
            return True

        paths = (self._folder / name for name in names if self._stamps.get(name))
        table = pd.DataFrame({"filename": [str(path) for path in paths if not _holds_numbers(path)]}, dtype=object)
        return table if table.empty else finish(measure(table, "filename", ScanOptions(ignore_error=note)), None)

    def _check_out(self, source: Path) -> None:
        """Links, or an IN that lies inside OUT, could lead a copy back into the input."""
        inputs = {os.path.realpath(self._folder / name) for name in self._stamps}
        for name in (*self._stamps, *report.NAMES, *OWN_FILES):
            target = os.path.realpath(self._out / name)
            if target in inputs or Path(target).is_relative_to(source):
                raise InputError(f"Writing {self._out / name} would change the input {target}. Choose another OUT.")
        for path in (self._out / name for name in report.NAMES):
            if os.path.lexists(path) and not report.is_report(path, self._out):
                raise InputError(f"A report would take the place of {path}, which is none. Rename that file.")

    def _copy(self, name: str, verdicts: list[Verdict], *, turn: bool) -> Entry:
        angles = [each.angle or 0 if turn and each.action == TURNED else 0 for each in verdicts]
        original, data, notes = b"", None, [""] * len(verdicts)
        if any(angles):
            original = (self._folder / name).read_bytes()
            if self._stamp(name) != self._stamps[name]:
                raise ValueError("it changed during the run")
            data, notes = turning.turned(original, angles)
        check = functools.partial(turning.compare, original, angles=angles, notes=notes)
        *digests, kept = self._copies.write(name, data, check, dry_run=self._dry_run)
        pairs = zip(verdicts, notes, strict=True)
        verdicts = [each._replace(note="; ".join(filter(None, (note, kept, each.note)))) for each, note in pairs]
        return Entry(str(self._folder / name), self._stamps[name], digests[0], digests[1], verdicts)

    def _fix_one(self, name: str, verdicts: list[Verdict]) -> Entry | list[Verdict]:
        """A file that cannot be turned is copied as it is. One that cannot be copied gives only its verdicts."""
        fault = self._faults.get(name) or next((each.error for each in verdicts if each.action == FAILED), None)
        try:
            try:
                if fault is None:
                    return self._copy(name, verdicts, turn=True)
            except Exception as error:  # The libraries raise many kinds.
                if isinstance(error, FileExistsError) or getattr(error, "errno", None):
                    raise
                fault = f"it cannot be turned: {files.reason(error)}"
            verdicts = _failed(verdicts, fault)
            can_copy = self._stamps[name] and name not in report.NAMES
            return self._copy(name, verdicts, turn=False) if can_copy else verdicts
        except OSError as error:
            if not isinstance(error, FileExistsError) and error.filename != str(self._folder / name):
                raise  # A fault in writing, such as a full disk, ends the run.
            return _failed(verdicts, f"it was not copied: {files.reason(error)}")

    def _is_done(self, name: str) -> bool:
        entry = self._copies.entries.get(name)
        if entry is None or entry[:2] != (str(self._folder / name), self._stamps[name]):
            return False
        return (self._out / name).exists() and all(each.action != FAILED for each in entry.verdicts)

    def _fix_all(self) -> pd.DataFrame:
        done = {name: self._copies.entries[name].verdicts for name in filter(self._is_done, self._stamps)}
        to_do = [name for name in self._stamps if name not in done]
        with progress_bar(len(to_do), "Fixing") as bar, ThreadPoolExecutor(available_cores()) as threads:
            for start in range(0, len(to_do), _FILES_AT_A_TIME):
                names = to_do[start : start + _FILES_AT_A_TIME]
                rows = [self._rows.get(name, []) for name in names]
                judged = iter(self._judge.verdicts(self._pages.iloc[list(itertools.chain(*rows))]))
                verdicts = [list(itertools.islice(judged, len(each))) for each in rows]
                for name, result in zip(names, threads.map(self._fix_one, names, verdicts), strict=True):
                    done[name] = result.verdicts if isinstance(result, Entry) else result
                    if isinstance(result, Entry) and not self._dry_run:
                        self._copies.record(name, result)
                    bar.update()
        return as_table((name, each) for name in self._stamps for each in done[name])

    def run(self) -> pd.DataFrame:
        """Write the copies and the reports, and return a table with a row for each page."""
        with contextlib.nullcontext() if self._dry_run else self._copies.writing(self._folders):
            table = self._fix_all()
            if not self._dry_run:
                mode = self._copies.report_mode([*self._rows, *self._faults])
                report.write(table, self._out, mode, self._pages, self._rows)
        return table
