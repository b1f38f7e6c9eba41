"""What `fix` has done with each file. A run that was killed goes on from it, and it tells which files are its own."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from keras_buckets.files import atomic_write
from keras_buckets.rotation.verdict import Verdict


class Entry(NamedTuple):
    """A copy. Its `stamp` changes whenever the input, the model or the threshold does."""

    source: str
    stamp: str
    source_digest: str
    digest: str
    verdicts: list[Verdict]


class Journal:
    """A line of JSON for each copy. One that a kill cut short is passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[str, Entry] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):
                name, source, stamp, source_digest, digest, verdicts = json.loads(line)
                self.entries[name] = Entry(source, stamp, source_digest, digest, [Verdict(*each) for each in verdicts])

    def tidy(self) -> None:
        """Write the file anew, with one whole line for each copy."""
        with atomic_write(self._path, mode=0o600) as file:
            file.writelines(_line(*each) for each in self.entries.items())

    def add(self, name: str, entry: Entry) -> None:
        """Record a copy that is on the disk."""
        with self._path.open("ab") as file:
            file.write(_line(name, entry))


def _line(name: str, entry: Entry) -> bytes:
    return json.dumps([name, *entry]).encode() + b"\n"
