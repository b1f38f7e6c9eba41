"""Where files come from. Indexing and loading reach every file through a `Source`."""

from keras_buckets.files import StorageOptions
from keras_buckets.sources.base import Source
from keras_buckets.sources.local import LocalSource
from keras_buckets.sources.remote import RemoteSource

__all__ = ["Source", "source_for"]

# The first one that serves a name is used for it.
_KINDS: tuple[type[Source], ...] = (RemoteSource, LocalSource)


def source_for(name: str, options: StorageOptions = None) -> Source:
    """The source that serves an absolute `name`."""
    for kind in _KINDS:
        if kind.serves(name):
            break
    return kind(options)
