"""URLs, through fsspec."""

import functools
import os
import pickle
import re
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from keras_buckets import files
from keras_buckets.checks import optional_module
from keras_buckets.sources.base import is_litter

_T = TypeVar("_T")
_RANGE_BYTES = 16 * 1024
_RETRY_PAUSES = (0.1, 0.4, 1.6)
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, KeyError, TypeError)


class RemoteSource:
    """See `Source`."""

    def __init__(self, options: files.StorageOptions) -> None:
        self._options = options

    @staticmethod
    def serves(name: str) -> bool:
        return files.is_url(name)

    def is_folder(self, name: str) -> bool:
        system, path = self._locate(name)
        return not path or bool(self.retrying(lambda: system.isdir(path)))

    def names(self, folder: str) -> list[str]:
        system, path = self._locate(folder)
        found = (name[len(path) :].lstrip("/") for name in self.retrying(lambda: system.find(path)))
        return [name for name in found if name[-1:] not in ("", "/") and not any(map(is_litter, name.split("/")))]

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        system, path = self._locate(name)
        info = self.retrying(lambda: system.info(path))
        changed = info.get("LastModified") or info.get("mtime") or 0
        return int(info["size"]), changed.timestamp() if hasattr(changed, "timestamp") else float(changed)

    def read(self, name: str, *, size: int = -1) -> bytes:
        system, path = self._locate(name)
        return bytes(self.retrying(lambda: system.cat_file(path)))

    def open(self, name: str) -> IO[bytes]:
        system, path = self._locate(name)
        file: IO[bytes] = system.open(path, "rb", block_size=_RANGE_BYTES)
        return file

    def write(self, name: str, data: bytes) -> None:
        """Object stores show an upload only once it is complete."""
        system, path = self._locate(name)
        self.retrying(lambda: system.pipe_file(path, data))

    def retrying(self, action: Callable[[], _T]) -> _T:
        for pause in _RETRY_PAUSES:
            try:
                return action()
            except _PERMANENT:
                raise
            except Exception:
                time.sleep(pause)
        return action()

    def _locate(self, url: str) -> tuple[Any, str]:
        """The file system of `url`, and the path within it."""
        inner, link, outer = url.partition("::")
        root = re.sub(r"://.*", "://", inner) + link + outer if link else "/".join(url.split("/")[:3])
        system = _filesystem(root, pickle.dumps(dict(self._options or {})), os.getpid())
        return system, system._strip_protocol(inner)


@functools.lru_cache(maxsize=32)
def _filesystem(root: str, options: bytes, process: int) -> Any:
    core = optional_module("fsspec.core", extra="remote")
    settings = pickle.loads(options)
    if root.startswith(("s3://", "gs://", "gcs://")) and "::" not in root:
        settings.setdefault("use_listings_cache", False)  # A remembered listing hides a changed file.
    return core.url_to_fs(root, **settings)[0]
