"""What `fix` has done with each file, kept on disk so that a run which was killed can go on."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from keras_buckets.files import write_bytes

TURNED, UPRIGHT, UNSURE, FAILED = "turned", "upright", "unsure", "failed"


class Verdict(NamedTuple):
    """What became of one page. `angle` is how far the model finds it turned anticlockwise."""

    page: int | None
    action: str
    angle: int | None = None
    confidence: float | None = None
    error: str = ""


class Journal:
    """A line of JSON for each finished file. A line that cannot be read only means that its file is done again.

    A file's `stamp` is text that changes whenever the file, the model or the threshold does.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._done: dict[str, tuple[str, list[Verdict]]] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):
                name, stamp, verdicts = json.loads(line)
                self._done[name] = stamp, [Verdict(*each) for each in verdicts]

    def verdicts(self, name: str, stamp: str) -> list[Verdict] | None:
        """The verdicts on this file, if it was finished and nothing has changed since."""
        known, verdicts = self._done.get(name, (None, None))
        return verdicts if known == stamp else None

    def keep_only(self, names: list[str]) -> None:
        """Start the file anew with these entries. That drops stale ones, and a line that a kill cut short."""
        write_bytes(str(self._path), b"".join(_line(name, *self._done[name]) for name in names))

    def add(self, name: str, stamp: str, verdicts: list[Verdict]) -> None:
        """Record a file whose copy is on the disk."""
        with self._path.open("ab") as file:
            file.write(_line(name, stamp, verdicts))


def _line(name: str, stamp: str, verdicts: list[Verdict]) -> bytes:
    return json.dumps([name, stamp, verdicts]).encode() + b"\n"
