"""URLs, through fsspec."""

import contextlib
import email.utils
import functools
import http.client
import io
import os
import pickle
import random
import re
import string
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from cachetools import LRUCache

from keras_buckets import files
from keras_buckets.errors import InputError, optional_module, within_limit, without_passwords
from keras_buckets.sources.base import Storage, is_hidden_or_system_file

_T = TypeVar("_T")
IN_FLIGHT = 96
_RANGE_BYTES, _WHOLE_BYTES = 16 * 1024, 512 * 2**20
_RETRY_PAUSES, _LONGEST_PAUSE = (0.1, 0.4, 1.6), 120
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, KeyError, TypeError)
_OF_STATUS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
# These file systems share one open file, or one list of what they have cached, among all their readers.
_ONE_AT_A_TIME = re.compile(r"(?:^|::)(?:tar|libarchive|filecache|blockcache|cached):")
_MUST_STAY_QUOTED = re.compile(r"(?i)%(?=23|3f|2f|25[0-9a-f]{2})")
_SORTING = re.compile(r"^https?://.*/\?")  # A web page links to other orders of itself.
_locks: dict[int, Any] = {}


class _System:
    """A file system. Readers take turns on each file until a web server has shown that it gives ranges."""

    def __init__(self, root: str, settings: dict[str, Any]) -> None:
        self.is_web, self.is_chained = root.startswith(("http://", "https://")), "::" in root
        if root.startswith(("s3://", "gs://", "gcs://")) and not self.is_chained:
            settings.setdefault("use_listings_cache", False)  # A remembered listing hides a changed file.
        if root.startswith("s3://"):  # So one request reads a file, and only this module tries again.
            config = {"max_pool_connections": IN_FLIGHT, "retries": {"total_max_attempts": 1}}
            settings |= {"max_concurrency": 1, "config_kwargs": config | settings.get("config_kwargs", {})}
        if self.is_web:
            settings |= {"encoded": True, "headers": {"Accept-Encoding": "identity"} | settings.get("headers", {})}
        core = optional_module("fsspec.core", extra="remote")
        self.files = core.url_to_fs(root, skip_instance_cache=True, **settings)[0]
        self.files.retries = 1
        # Under simplecache, a second reader would take a file that is still being downloaded for a whole one.
        self.locks = [threading.RLock() for _ in range(1 if _ONE_AT_A_TIME.search(root) else 16 * IN_FLIGHT)]
        self.takes_turns = len(self.locks) == 1 or self.is_web or "simplecache::" in root
        self.whole = LRUCache[str, bytes](_WHOLE_BYTES, lambda data: min(len(data), _WHOLE_BYTES))

    def lock(self, path: str) -> Any:
        return self.locks[hash(path) % len(self.locks)] if self.takes_turns else contextlib.nullcontext()

    async def check_range(self, response: Any) -> None:
        if response.status == 206:
            self.takes_turns = False
        elif response.ok:
            within_limit("MAX_MEMBER_BYTES", response.content_length or 0, "bytes from a server that ignores Range")


class RemoteSource(Storage):
    def __init__(self, options: files.StorageOptions) -> None:
        self._options = options

    def is_folder(self, name: str) -> bool:
        return bool(self._call(name, lambda system, path: not path or system.isdir(path)))

    def names(self, folder: str) -> list[str]:
        system, path = self._locate(folder)
        found = self._call(folder, lambda each, path: each.ls(path, False) if system.is_web else each.find(path))
        for page in found if system.is_web else ():  # fsspec's own search passes over a page that fails.
            if page.endswith("/") and not page.endswith("./") and not _SORTING.search(page):
                found += (x for x in self._call(page, lambda each, path: each.ls(path, False)) if len(x) > len(page))
        names = (_unquoted(folder, name[len(path) :].lstrip("/")) for name in found if not _SORTING.search(name))
        visible = (name for name in names if not any(map(is_hidden_or_system_file, name.split("/"))))
        return [name for name in visible if name[-1:] not in ("", "/")]

    def entries(self, folder: str) -> list[str]:
        found = self._call(folder, lambda system, path: system.ls(path, detail=False))
        return [_unquoted(folder, name.rstrip("/").rpartition("/")[2]) for name in found]

    def glob(self, pattern: str) -> list[str]:
        before, inner, after = files.split_chain(pattern)
        found = self._call(pattern, lambda system, path: system.glob(path, detail=True))
        protocol = inner[: inner.find("://") + 3] if "://" in inner else ""
        paths = [path for path, info in found.items() if info["type"] != "directory"]
        return [before + (_unquoted(path, path) if "://" in path else protocol + path) + after for path in paths]

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        if hasattr(opened, "stat"):
            return cast(tuple[int, float], opened.stat)  # type: ignore[union-attr]
        system, path = self._locate(name)
        info = self._call(name, lambda each, path: each.info(path))
        with _connecting(os.getpid()):
            system.whole.pop(path, None)
        changed = info.get("LastModified") or info.get("mtime") or info.get("Last-Modified") or 0
        changed = email.utils.parsedate_to_datetime(changed) if isinstance(changed, str) else changed
        size = len(self.read(name)) if info.get("size") is None else int(info["size"])
        return size, changed.timestamp() if hasattr(changed, "timestamp") else float(changed)

    def read(self, name: str, *, size: int = -1) -> bytes:
        return bytes(self._call(name, lambda system, path: system.cat_file(path)))

    def read_part(self, name: str, offset: int, length: int) -> bytes:
        """If a server gives the whole file, that is kept for the next parts."""
        system, path = self._locate(name)
        part: dict[str, Any] = {"start": offset, "end": offset + length}
        part |= {"raise_for_status": system.check_range} if system.is_web else {}
        with system.lock(path):
            with _connecting(os.getpid()):
                whole = system.whole.get(path)
            data = whole or (bytes(self._call(name, lambda each, path: each.cat_file(path, **part))) if length else b"")
            if len(data) > length and whole is None:
                with _connecting(os.getpid()):
                    system.whole[path] = whole = data
        return data if whole is None else whole[offset : offset + length]

    def open(self, name: str) -> IO[bytes]:
        system, stat = self._locate(name)[0], self.stat(name)
        if system.is_chained:
            is_shared = len(system.locks) == 1
            file = io.BytesIO(self.read(name)) if is_shared else self._call(name, lambda each, path: each.open(path))
        else:
            file = io.BufferedReader(files.PartsFile(functools.partial(self.read_part, name), stat[0]), _RANGE_BYTES)
        vars(file)["stat"] = stat
        return cast(IO[bytes], file)

    def write(self, name: str, data: bytes) -> None:
        """Object stores show an upload only once it is complete."""
        self._call(name, lambda system, path: system.pipe_file(path, data))

    def _call(self, url: str, action: Callable[[Any, str], _T]) -> _T:
        """Call `action` with the file system of `url` and the path within it. Only here is a request tried again."""
        system, path = self._locate(url)
        for pause in (*_RETRY_PAUSES, None):
            try:
                with system.lock(path):
                    return action(system.files, path)
            except Exception as error:
                fault, wait = _described(error)
                if pause is None or wait is None or wait > _LONGEST_PAUSE:
                    raise fault from None
                time.sleep(max(wait, pause * random.uniform(1, 1.5)))
        raise AssertionError

    def _locate(self, url: str) -> tuple[_System, str]:
        before, inner, after = files.split_chain(url)
        start = re.sub(r"://.*", "://", inner) if after else "/".join(inner.split("/")[:3]) if "://" in inner else "/"
        # Threads that begin together must end with the same locks.
        try:
            with _connecting(os.getpid()):
                system = _connect(before + start + after, pickle.dumps(dict(self._options or {})), os.getpid())
        except Exception as error:
            raise _described(error)[0] from None
        if system.is_web:  # What is quoted already stays as it is, since it may be signed.
            inner = urllib.parse.quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", inner), string.punctuation)
        return system, system.files._strip_protocol(inner)


def _unquoted(url: str, name: str) -> str:
    return urllib.parse.unquote(_MUST_STAY_QUOTED.sub("%25", name)) if url.startswith(("http://", "https://")) else name


def _described(error: Any) -> tuple[Exception, float | None]:
    """An error without a password that can be pickled, and the seconds to wait if another try may help.
    fsspec calls every failure of a web server a missing file, and the libraries keep the answer in their own ways."""
    cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error
    answer = getattr(cause, "response", None)
    answer = answer.get("ResponseMetadata", {}) if isinstance(answer, dict) else {}
    status = getattr(cause, "status", answer.get("HTTPStatusCode"))
    if isinstance(status, int) and status >= 400:
        fault = _OF_STATUS.get(status, OSError)(f"the server answers {status} {http.client.responses.get(status, '')}")
        after = (getattr(cause, "headers", None) or answer.get("HTTPHeaders", {})).get("retry-after", "")
        date = email.utils.parsedate_tz(after)
        wait = email.utils.mktime_tz(date) - time.time() if date else float(after) if after.isdecimal() else 0
        return fault, wait if status in (408, 429) or status >= 500 else None
    error = cause if type(error) is FileNotFoundError and type(cause).__module__.startswith("aiohttp") else error
    kind = next((kind for kind in (InputError, *_PERMANENT) if isinstance(error, kind)), OSError)
    words = f"there is no such file or folder: {error}" if kind is FileNotFoundError else str(error) or repr(error)
    return kind(without_passwords(words)), 0 if kind is OSError else None


def _connecting(process: int) -> Any:
    """A lock for each process, because a fork may copy one that is held."""
    return _locks.setdefault(process, threading.Lock())


@functools.lru_cache(maxsize=32)
def _connect(root: str, options: bytes, process: int) -> _System:
    return _System(root, pickle.loads(options))
