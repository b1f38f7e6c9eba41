"""Writing upright copies of a folder of pages."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pandas as pd

from keras_buckets import files
from keras_buckets.cores import available_cores
from keras_buckets.errors import InputError
from keras_buckets.index.build import build
from keras_buckets.index.scan import ScanOptions
from keras_buckets.progress import progress_bar
from keras_buckets.rotation import report
from keras_buckets.rotation.journal import FAILED, TURNED, Journal, Verdict
from keras_buckets.rotation.judge import Judge
from keras_buckets.rotation.rewrite import turned

_JOURNAL, _LOCK = ".rotation.journal", ".rotation.lock"
_FILES_AT_A_TIME = 256  # A kill loses at most the judging of so many.
_UNFINISHED = re.compile(r"\..*\.[0-9a-f]{8}\.tmp")  # The names that `files.atomic_write` uses.


class Fixer:
    """One run over the folder or file `source`. Names of files are relative to its folder."""

    def __init__(self, judge: Judge, source: Path, out: Path, *, dry_run: bool) -> None:
        self._judge, self._dry_run = judge, dry_run
        self._source, self._out = Path(files.absolute(source)), Path(files.absolute(out))
        self._folder = self._source if self._source.is_dir() else self._source.parent
        if self._out.resolve() == self._folder.resolve() or self._out.resolve().is_relative_to(self._source.resolve()):
            raise InputError(f"OUT must lie outside IN, since the input is never written. {out} does not.")
        self._unreadable: dict[str, list[Verdict]] = {}
        self._pages = build(self._source, None, ScanOptions(ignore_error=self._note_unreadable), batch_size=None)
        self._rows: dict[str, list[int]] = {}
        for row, name in enumerate(self._pages["filename"]):
            self._rows.setdefault(self._relative(name), []).append(row)
        self._names = sorted([*self._rows, *self._unreadable])
        self._check_that_no_input_is_written()

    def _relative(self, name: str) -> str:
        if not os.path.lexists(name) or not Path(name).is_relative_to(self._folder):
            raise InputError(f"{name} is no file in {self._folder}. IN must be a folder of images, or one image.")
        return Path(name).relative_to(self._folder).as_posix()

    def _note_unreadable(self, name: str, error: Exception) -> bool:
        self._unreadable[self._relative(name)] = [Verdict(None, FAILED, error=files.reason(error))]
        return True

    def _check_that_no_input_is_written(self) -> None:
        """Links, or an IN that lies inside OUT, could lead a copy back into the input."""
        inputs, source = {os.path.realpath(self._folder / name) for name in self._names}, self._source.resolve()
        for name in (*self._names, report.TABLE, report.SHEET, _JOURNAL, _LOCK):
            target = os.path.realpath(self._out / name)
            if target in inputs or Path(target).is_relative_to(source):
                raise InputError(f"Writing {self._out / name} would change the input {target}. Choose another OUT.")

    def _stamp(self, name: str) -> str:
        row = self._rows[name][0]
        return f"{self._pages['file_size'].iat[row]} {self._pages['file_mtime'].iat[row]} {self._judge.stamp}"

    @contextlib.contextmanager
    def _alone_in_out(self) -> Iterator[None]:
        """Keep other runs out, and remove the unfinished files of one that was killed."""
        self._out.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self._out / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {self._out}. Wait for it, or choose another OUT.") from None
        with held:
            for folder in {self._out, *((self._out / name).parent for name in self._names)}:
                for path in folder.glob(".*.tmp"):
                    if _UNFINISHED.fullmatch(path.name):
                        path.unlink()
            yield

    def _judged(self, names: list[str]) -> list[list[Verdict]]:
        rows = [row for name in names for row in self._rows.get(name, ())]
        verdicts = iter(self._judge.verdicts(self._pages.iloc[rows]) if rows else ())
        return [self._unreadable.get(name) or list(itertools.islice(verdicts, len(self._rows[name]))) for name in names]

    def _write_copy(self, name: str, verdicts: list[Verdict]) -> list[Verdict]:
        """A file with a fault is copied as it is, if it can be read at all. A fault in writing ends the run."""
        data, fault = None, next((each.error for each in verdicts if each.action == FAILED), None)
        angles = [each.angle or 0 if each.action == TURNED else 0 for each in verdicts]
        try:
            data = (self._folder / name).read_bytes()
            data = turned(data, angles) if any(angles) and fault is None else data
        except Exception as error:  # Pillow and pdfium raise many kinds.
            fault = fault or f"it cannot be turned: {files.reason(error)}"
        if data is not None and not self._dry_run:
            files.write_bytes(str(self._out / name), data)
        return verdicts if fault is None else [each._replace(action=FAILED, error=fault) for each in verdicts]

    def _fix_all(self) -> pd.DataFrame:
        journal, done = Journal(self._out / _JOURNAL), {}
        for name in self._rows:
            if (known := journal.verdicts(name, self._stamp(name))) and (self._out / name).exists():
                done[name] = known
        if not self._dry_run:
            journal.keep_only(list(done))
        to_do = [name for name in self._names if name not in done]
        with progress_bar(len(to_do), "Fixing") as bar, ThreadPoolExecutor(available_cores()) as threads:
            for start in range(0, len(to_do), _FILES_AT_A_TIME):
                names = to_do[start : start + _FILES_AT_A_TIME]
                for name, verdicts in zip(
                    names, threads.map(self._write_copy, names, self._judged(names)), strict=True
                ):
                    done[name] = verdicts
                    if not self._dry_run and verdicts[0].action != FAILED:
                        journal.add(name, self._stamp(name), verdicts)
                    bar.update()
        return report.as_table({name: done[name] for name in self._names})

    def run(self) -> pd.DataFrame:
        """Write the copies and the reports, and return a table with a row for each page."""
        if self._dry_run:
            return self._fix_all()
        with self._alone_in_out():
            table = self._fix_all()
            report.write(table, self._out, lambda name, page: self._pages.iloc[[self._rows[name][page]]])
        return table
