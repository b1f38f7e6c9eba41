"""URLs, through fsspec."""

import contextlib
import functools
import io
import os
import pickle
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

from keras_buckets import files
from keras_buckets.errors import optional_module, without_passwords
from keras_buckets.sources.base import Storage, is_hidden_or_system_file

_T = TypeVar("_T")
_RANGE_BYTES = 16 * 1024
_RETRY_PAUSES = (0.1, 0.4, 1.6)
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, KeyError, TypeError)
# These file systems share one open file, or one list of what they have cached, among all their readers.
_ONE_AT_A_TIME = re.compile(r"(?:^|::)(?:tar|libarchive|filecache|blockcache|cached):")
_DOWNLOADS_AT_ONCE = 64
_locks: dict[int, Any] = {}


class _System(NamedTuple):
    """A file system, and the locks of which a reader must hold one. Most need none."""

    files: Any
    locks: list[Any]

    def lock(self, path: str) -> Any:
        return self.locks[hash(path) % len(self.locks)] if self.locks else contextlib.nullcontext()


class RemoteSource(Storage):
    def __init__(self, options: files.StorageOptions) -> None:
        self._options = options

    def is_folder(self, name: str) -> bool:
        return bool(self._call(name, lambda system, path: not path or system.isdir(path)))

    def names(self, folder: str) -> list[str]:
        found = self._call(folder, lambda system, path: [name[len(path) :].lstrip("/") for name in system.find(path)])
        visible = (name for name in found if not any(map(is_hidden_or_system_file, name.split("/"))))
        return [name for name in visible if name[-1:] not in ("", "/")]

    def entries(self, folder: str) -> list[str]:
        found = self._call(folder, lambda system, path: system.ls(path, detail=False))
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    def glob(self, pattern: str) -> list[str]:
        before, inner, after = files.split_chain(pattern)
        found = self._call(pattern, lambda system, path: system.glob(path, detail=True))
        protocol = inner[: inner.find("://") + 3] if "://" in inner else ""
        paths = [path for path, info in found.items() if info["type"] != "directory"]
        return [before + (path if "://" in path else protocol + path) + after for path in paths]

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        """An object store has told the size and the time when the file was opened."""
        info = getattr(opened, "details", None) or self._call(name, lambda system, path: system.info(path))
        changed = info.get("LastModified") or info.get("mtime") or 0
        return int(info["size"]), changed.timestamp() if hasattr(changed, "timestamp") else float(changed)

    def read(self, name: str, *, size: int = -1) -> bytes:
        return bytes(self._call(name, lambda system, path: system.cat_file(path)))

    def read_part(self, name: str, offset: int, length: int) -> bytes:
        return bytes(self._call(name, lambda system, path: system.cat_file(path, start=offset, end=offset + length)))

    def open(self, name: str) -> IO[bytes]:
        system, path = self._locate(name)
        if len(system.locks) == 1:
            return io.BytesIO(self.read(name))
        with system.lock(path), _hiding_passwords():
            file: IO[bytes] = system.files.open(path, "rb", block_size=_RANGE_BYTES)
        return file

    def write(self, name: str, data: bytes) -> None:
        """Object stores show an upload only once it is complete."""
        self._call(name, lambda system, path: system.pipe_file(path, data))

    def retrying(self, action: Callable[[], _T]) -> _T:
        for pause in _RETRY_PAUSES:
            try:
                with _hiding_passwords():
                    return action()
            except _PERMANENT:
                raise
            except Exception:
                time.sleep(pause)
        with _hiding_passwords():
            return action()

    def _call(self, url: str, action: Callable[[Any, str], _T]) -> _T:
        """Call `action` with the file system of `url` and the path within it."""
        system, path = self._locate(url)
        with system.lock(path):
            return self.retrying(lambda: action(system.files, path))

    def _locate(self, url: str) -> tuple[_System, str]:
        before, inner, after = files.split_chain(url)
        start = re.sub(r"://.*", "://", inner) if after else "/".join(inner.split("/")[:3]) if "://" in inner else "/"
        # Threads that begin together must end with the same locks.
        with _connecting(os.getpid()), _hiding_passwords():
            system = _connect(before + start + after, pickle.dumps(dict(self._options or {})), os.getpid())
        return system, system.files._strip_protocol(inner)


@contextlib.contextmanager
def _hiding_passwords() -> Iterator[None]:
    """A library's error may quote the URL. It is then replaced, with its causes, by one without the password."""
    try:
        yield
    except Exception as error:
        if without_passwords(text := "".join(traceback.format_exception(error))) == text:
            raise
        kind = next((kind for kind in _PERMANENT if isinstance(error, kind)), OSError)
        raise kind(without_passwords(str(error))) from None


def _connecting(process: int) -> Any:
    """A lock for each process, because a fork may copy one that is held."""
    return _locks.setdefault(process, threading.Lock())


@functools.lru_cache(maxsize=32)
def _connect(root: str, options: bytes, process: int) -> _System:
    core = optional_module("fsspec.core", extra="remote")
    settings = pickle.loads(options)
    if root.startswith(("s3://", "gs://", "gcs://")) and "::" not in root:
        settings.setdefault("use_listings_cache", False)  # A remembered listing hides a changed file.
    # Under simplecache, a second reader would take a file that is still being downloaded for a whole one.
    locks = 1 if _ONE_AT_A_TIME.search(root) else _DOWNLOADS_AT_ONCE if "simplecache::" in root else 0
    return _System(core.url_to_fs(root, **settings)[0], [threading.Lock() for _ in range(locks)])
