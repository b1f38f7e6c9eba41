"""Where files come from. Indexing and loading reach every file through a `Source`."""

import contextvars
import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from keras_buckets import files
from keras_buckets.sources import memory
from keras_buckets.sources.base import LocalSource, Source, Storage
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.sources.members import MemberSource
from keras_buckets.sources.remote import IN_FLIGHT, RemoteSource

DOWNLOADS = contextvars.ContextVar["Downloads | None"]("downloads", default=None)  # Those of the running task.


def storage_for(name: str, options: files.StorageOptions = None) -> Storage:
    return RemoteSource(options) if files.is_url(name) else LocalSource()


def source_for(name: str, options: files.StorageOptions = None) -> Source:
    """The source that reads an absolute `name`, which may also be that of an image in a container or in memory."""
    if not is_member(name):
        return storage_for(name, options)
    return MemberSource(memory.Blocks() if name.startswith(files.HELD) else storage_for(name, options))


def read_file(name: str, options: files.StorageOptions = None, size: int = -1) -> bytes:
    """`Source.read`, unless the file is among the `DOWNLOADS`."""
    if (ahead := DOWNLOADS.get()) is None or name not in ahead.files:
        return source_for(name, options).read(name, size=size)
    if isinstance(outcome := ahead.outcome(name), Exception):
        raise outcome
    return bytes(outcome)


def exists(name: str, options: files.StorageOptions = None) -> bool:
    """Whether there is a file with this absolute name. A local folder or broken link counts too."""
    if not files.is_url(name):
        return os.path.lexists(name)
    try:
        storage_for(name, options).stat(name)
    except FileNotFoundError:
        return False
    return True


class Downloads(NamedTuple):
    """Files that are on their way. When they are sent to a process, they become their bytes or their errors."""

    files: dict[str, Any]
    size: int = 0

    def of(self, names: list[str]) -> "Downloads":
        return Downloads({name: self.files[name] for name in names if name in self.files})

    def cancel(self) -> None:
        for future in self.files.values():
            future.cancel()

    def outcome(self, name: str) -> Any:
        try:
            return each.result() if isinstance(each := self.files[name], Future) else each
        except Exception as error:
            return error

    def __reduce__(self) -> tuple[Any, ...]:
        return Downloads, ({name: self.outcome(name) for name in self.files},)


@functools.lru_cache(maxsize=1)
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(IN_FLIGHT, "keras_buckets downloads")


def download(sizes: dict[str, int], options: files.StorageOptions) -> Downloads:
    """Start reading those of these files that are remote, and can be reached without unpacking others."""
    names = [name for name in sizes if files.is_remote(name) and not (is_member(name) and location_of(name).is_slow())]
    started = {name: _threads(os.getpid()).submit(source_for(name, options).read, name) for name in names}
    return Downloads(started, sum(map(sizes.__getitem__, names)))
