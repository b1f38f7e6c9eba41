"""Images inside containers, read from the places that their names state."""

import functools
import io
from typing import IO

from keras_buckets import files
from keras_buckets.checks import within_limit
from keras_buckets.errors import ImageChangedError
from keras_buckets.sources import unpacking
from keras_buckets.sources.base import Source
from keras_buckets.sources.locations import Location, Packing, checksum, location_of
from keras_buckets.sources.unpacking import Holder

_SMALL = 2**20  # A member below this size is not checked against the limit, which takes time to look up.
_remote_stats: dict[tuple[str, int], tuple[int, float]] = {}
_checked: set[tuple[Location, float]] = set()


class MemberSource(Source):
    """A member has its own size, and the time of its container, which `holder` reads. Every read checks
    the container's size and the image's checksum, so a changed container cannot give a wrong image."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        location = location_of(name)
        return location.length, self._container_time(location)

    def read(self, name: str, *, size: int = -1) -> bytes:
        location = location_of(name)
        changed = self._container_time(location)
        largest = location.length if location.packing is None else max(location.length, *location.packing[1:3])
        if largest > _SMALL:
            within_limit("MAX_MEMBER_BYTES", largest, "bytes in one part of a container")
        if checksum(data := self._bytes_at(location, changed)) != location.checksum:
            raise ImageChangedError("is no longer at the place in its container that the index says")
        return data

    def open(self, name: str) -> IO[bytes]:
        """A long file is checked once in each process. From then on, a page costs only the parts that it needs."""
        location = location_of(name)
        if (version := (location, self._container_time(location))) in _checked:
            return io.BufferedReader(files.PartsFile(functools.partial(self._read_part, location), location.length))
        data = self.read(name)
        if len(data) > _SMALL and (location.packing or Packing("")).codec not in ("zip", "rows"):
            _checked.add(version)
        return io.BytesIO(data)

    def _read_part(self, whole: Location, offset: int, length: int) -> bytes:
        part = whole._replace(length=length)
        if part.packing and part.packing.codec in unpacking.BLOCK_CODECS:
            part, offset = part._replace(packing=part.packing._replace(skip=part.packing.skip + offset)), 0
        return self._bytes_at(part._replace(offset=part.offset + offset), self._container_time(part))

    def _bytes_at(self, location: Location, changed: float) -> bytes:
        if location.packing is None:
            return self._holder.read_part(location.container, location.offset, location.length)
        return unpacking.read(self._holder, location, location.packing, changed)

    def _container_time(self, location: Location) -> float:
        """A remote container is asked once, so that each image costs one request."""
        size, changed = _remote_stats.get(location[:2]) or self._holder.stat(location.container)
        if size != (stated := location.container_size):
            raise ImageChangedError(f"lies in a container of {size:,} bytes, but the index says {stated:,}")
        if files.is_url(location.container) and not location.container.startswith(files.HELD):
            _remote_stats[location[:2]] = size, changed
        return changed


def forget_remote_containers() -> None:
    """Forget the sizes and times of remote containers, so that they are asked for again."""
    _remote_stats.clear()
