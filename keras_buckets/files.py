"""Names of files, for local paths and fsspec URLs alike, and atomic writing."""

import contextlib
import io
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

# A chain such as `simplecache::s3://bucket` is a URL. A local name such as `run::1.png` is none.
_URL = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+://|(?:(?:simple|file|block)cache|zip|tar)::")
_PREFIXES = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]+::)*")
HELD = "held://"  # How the names of images in memory begin.


def is_url(name: str) -> bool:
    return ":" in name and _URL.match(name) is not None


def is_remote(name: str) -> bool:
    return is_url(name) and not name.startswith(HELD)


def split_chain(name: str) -> tuple[str, str, str]:
    """Split a chained URL into three: the prefixes, the part that holds the file's own path, and the rest."""
    if "::" not in name or not is_url(name):
        return "", name, ""
    start = _PREFIXES.match(name).end()  # type: ignore[union-attr]
    inner, link, outer = name[start:].partition("::")
    return name[:start], inner, link + outer


def own_path(name: str) -> str:
    """The part of a name that ends in the file's own folder and name, with forward slashes."""
    return split_chain(name)[1].replace(os.sep, "/")


def absolute(name: PathLike) -> str:
    """An absolute path with `~` expanded, or the URL as it is."""
    name = os.fspath(name)
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def affixes(folder: str) -> tuple[str, str]:
    """Return the texts that go before and after a relative name to place it in the absolute `folder`."""
    if not is_url(folder):
        return os.path.join(folder, ""), ""
    before, inner, after = split_chain(folder)
    return before + (inner if inner.endswith("/") else inner + "/"), after


def join(folder: str, name: str) -> str:
    """The absolute name of `name`, which may be relative to `folder`."""
    if is_url(name):
        return name
    if not is_url(folder) or os.path.isabs(name):
        return os.path.normpath(os.path.join(folder, name))
    before, after = affixes(folder)
    protocol, mark, path = (before + name).rpartition("://")
    return f"{protocol}{mark}{posixpath.normpath(path)}{after}"


def parent(name: str) -> str:
    if not is_url(name):
        return os.path.dirname(name)
    before, inner, after = split_chain(name)
    return before + inner[: inner.rfind("/") + 1] + after


def suffix(name: str) -> str:
    """The suffix in lower case, with its dot."""
    return os.path.splitext(split_chain(name)[1])[1].lower()


def reason(error: BaseException) -> str:
    """Why a file could not be used, without its name."""
    if isinstance(error, FileNotFoundError):
        return "no such file"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class PartsFile(io.RawIOBase):
    """A file of `size` bytes for libraries that want one. `read_part(offset, length)` gives its content."""

    def __init__(self, read_part: Callable[[int, int], bytes], size: int) -> None:
        self._read_part, self._size, self._position = read_part, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(view := memoryview(buffer).cast("B")), self._size - self._position)
        data = self._read_part(self._position, length) if length > 0 else b""
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextlib.contextmanager
def atomic_write(name: PathLike, *, mode: int | None = None) -> Iterator[IO[bytes]]:
    """A local file that takes the place of `name` only once it is whole and on the disk. It has the permissions
    `mode` from the start, or else those of the file that it replaces."""
    target = os.path.realpath(name)
    folder, base = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{base[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "x+b", opener=lambda path, flags: os.open(path, flags, mode or 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, os.stat(temporary if mode else target).st_mode)
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            raise OSError(error.errno, error.strerror, os.fspath(name)) from error
        raise


def write_bytes(name: str, data: bytes) -> None:
    with atomic_write(name) as file:
        file.write(data)
