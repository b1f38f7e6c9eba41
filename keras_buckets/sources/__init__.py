"""Where files come from. Indexing and loading reach every file through a `Source`."""

import os

from keras_buckets import files
from keras_buckets.sources import memory
from keras_buckets.sources.base import LocalSource, Source, Storage
from keras_buckets.sources.locations import is_member
from keras_buckets.sources.members import MemberSource
from keras_buckets.sources.remote import RemoteSource

__all__ = ["Source", "Storage", "exists", "source_for", "storage_for"]


def storage_for(name: str, options: files.StorageOptions = None) -> Storage:
    """The storage that holds the file or folder with this absolute name."""
    return RemoteSource(options) if files.is_url(name) else LocalSource()


def source_for(name: str, options: files.StorageOptions = None) -> Source:
    """The source that reads an absolute `name`, which may also be that of an image in a container or in memory."""
    if not is_member(name):
        return storage_for(name, options)
    return MemberSource(memory.Blocks() if name.startswith(files.HELD) else storage_for(name, options))


def exists(name: str, options: files.StorageOptions = None) -> bool:
    """Whether there is a file with this absolute name. A local folder or broken link counts too."""
    if not files.is_url(name):
        return os.path.lexists(name)
    try:
        storage_for(name, options).stat(name)
    except FileNotFoundError:
        return False
    return True
