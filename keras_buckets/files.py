"""Names, reading and atomic writing, for local paths and fsspec URLs alike."""

import contextlib
import functools
import io
import os
import pickle
import posixpath
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeVar, cast

from keras_buckets.checks import optional_module

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_T = TypeVar("_T")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_RANGE_BYTES = 16 * 1024
_RETRY_PAUSES = (0.1, 0.4, 1.6)
_LASTING = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    ImportError,
    ValueError,
    KeyError,
    TypeError,
)


def is_url(name: str) -> bool:
    """Whether fsspec, and not the operating system, has to open this name."""
    return ":" in name and _URL.match(name) is not None


def absolute(name: PathLike) -> str:
    """An absolute path with `~` expanded, or the URL as it is."""
    name = os.fspath(name)
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def affixes(folder: str) -> tuple[str, str]:
    """What goes before and after a plain relative name to place it in an absolute `folder`.

    >>> affixes("zip://pages::s3://bucket/all.zip")
    ('zip://pages/', '::s3://bucket/all.zip')
    """
    if not is_url(folder):
        return os.path.join(folder, ""), ""
    inner, link, outer = folder.partition("::")
    return inner if inner.endswith("/") else inner + "/", link + outer


def join(folder: str, name: str) -> str:
    """The absolute name of `name`, which may be relative to `folder`."""
    if is_url(name):
        return name
    if not is_url(folder) or os.path.isabs(name):
        return os.path.normpath(os.path.join(folder, name))
    before, after = affixes(folder)
    protocol, _, path = (before + name).partition("://")
    return f"{protocol}://{posixpath.normpath(path)}{after}"


def parent(name: str) -> str:
    """The folder that holds the absolute `name`."""
    if not is_url(name):
        return os.path.dirname(name)
    inner, link, outer = name.partition("::")
    return inner[: inner.rfind("/") + 1] + link + outer


def suffix(name: str) -> str:
    """The suffix in lower case, with its dot."""
    return os.path.splitext(name.partition("::")[0] if is_url(name) else name)[1].lower()


def filesystem(url: str, options: StorageOptions) -> tuple[Any, str]:
    """The fsspec file system of `url`, opened once in each process, and the path within it."""
    inner, link, outer = url.partition("::")
    root = re.sub(r"://.*", "://", inner) + link + outer if link else "/".join(url.split("/")[:3])
    system = _filesystem(root, pickle.dumps(dict(options or {})), os.getpid())
    return system, system._strip_protocol(inner)


@functools.lru_cache(maxsize=32)
def _filesystem(root: str, options: bytes, process: int) -> Any:
    core = optional_module("fsspec.core", extra="remote")
    settings = pickle.loads(options)
    if root.startswith(("s3://", "gs://", "gcs://")) and "::" not in root:
        settings.setdefault("use_listings_cache", False)  # A remembered listing hides a changed file.
    return core.url_to_fs(root, **settings)[0]


def retrying(name: str, action: Callable[[], _T]) -> _T:
    """Run `action`; if `name` is a URL, try again after a fault that may pass."""
    for pause in _RETRY_PAUSES if is_url(name) else ():
        try:
            return action()
        except _LASTING:
            raise
        except Exception:
            time.sleep(pause)
    return action()


def is_folder(name: str, options: StorageOptions) -> bool:
    """Whether `name` is a folder, or a prefix in an object store."""
    if not is_url(name):
        return os.path.isdir(name)
    system, path = filesystem(name, options)
    return not path or bool(retrying(name, lambda: system.isdir(path)))


def exists(name: str, options: StorageOptions) -> bool:
    """Whether there is such a file."""
    try:
        stat(name, options)
    except FileNotFoundError:
        return False
    return True


def read_bytes(name: str, options: StorageOptions, *, size: int = -1) -> bytes:
    """The whole file. A `size` that proves right halves the system calls."""
    if is_url(name):
        system, path = filesystem(name, options)
        return bytes(retrying(name, lambda: system.cat_file(path)))
    if size >= 0:
        descriptor = os.open(name, _READ_FLAGS)
        try:
            data = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
        if len(data) == size:
            return data
    with open(name, "rb", buffering=0) as file:
        return file.readall()


def open_ranges(name: str, options: StorageOptions) -> IO[bytes]:
    """The file, for reading small parts here and there. A URL is fetched by byte ranges."""
    if not is_url(name):
        return cast(IO[bytes], io.FileIO(name))
    system, path = filesystem(name, options)
    file: IO[bytes] = system.open(path, "rb", block_size=_RANGE_BYTES)
    return file


def stat(name: str, options: StorageOptions) -> tuple[int, float]:
    """The byte count and the time of the last change, in seconds; 0 where a store keeps no time."""
    if not is_url(name):
        status = os.stat(name)
        return status.st_size, status.st_mtime
    system, path = filesystem(name, options)
    info = retrying(name, lambda: system.info(path))
    changed = info.get("LastModified") or info.get("mtime") or 0
    return int(info["size"]), changed.timestamp() if hasattr(changed, "timestamp") else float(changed)


def reason(error: BaseException) -> str:
    """Why a file could not be used, without its name."""
    if isinstance(error, FileNotFoundError):
        return "no such file"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextlib.contextmanager
def atomic_write(name: PathLike) -> Iterator[IO[bytes]]:
    """A local file that takes the place of `name` only once it is whole and on the disk."""
    target = os.path.realpath(name)
    folder, base = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{base[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, os.stat(target).st_mode)
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            raise OSError(error.errno, error.strerror, os.fspath(name)) from error
        raise


def write_bytes(name: str, data: bytes, options: StorageOptions = None) -> None:
    """Write a whole file atomically. Object stores show an upload only once it is complete."""
    if is_url(name):
        system, path = filesystem(name, options)
        retrying(name, lambda: system.pipe_file(path, data))
    else:
        with atomic_write(name) as file:
            file.write(data)
