"""Finding the image that an annotation means."""

import collections
import posixpath
import unicodedata

from keras_buckets import files
from keras_buckets.index.walk import IMAGE_SUFFIXES, walk

# Exports keep images and annotations in trees that differ only in these folders.
_TREES = {"images", "labels", "jpegimages", "annotations"}


class ImageFinder:
    """The images under a folder, as absolute `names`."""

    def __init__(self, folder: str, storage: files.StorageOptions) -> None:
        self.folder, self.names = folder, []
        self._by_path: dict[str, list[str]] = collections.defaultdict(list)
        self._by_base: dict[str, list[str]] = collections.defaultdict(list)
        for relative in walk(folder, storage):
            if files.suffix(relative) in IMAGE_SUFFIXES:
                self.names.append(name := files.join(folder, relative))
                path = _plain(relative)
                for spelling in (path, posixpath.splitext(path)[0]):
                    for key in {spelling, _outside_trees(spelling)}:
                        self._by_path[key].append(name)
                    self._by_base[posixpath.basename(spelling).casefold()].append(name)

    def matches(self, name: str) -> list[str]:
        """The images that fit best: by their path under the folder, or else by their own name in any letter case.

        Tools often write a path of the machine on which they ran, so of several the longest common ending wins.
        """
        path = _plain(name)
        if found := self._by_path.get(path) or self._by_path.get(_outside_trees(path)):
            return found
        found = self._by_base.get(posixpath.basename(path).casefold(), [])
        shared = [_shared_folders(path, each) for each in found]
        return [each for each, count in zip(found, shared, strict=True) if count == max(shared)]

    def in_another_folder(self, name: str, image: str) -> bool:
        """Whether `name` states a folder, and it is not that of the `image` that it was matched with."""
        path = _outside_trees(_plain(name))
        return "/" in path.strip("/") and not _shared_folders(path, _outside_trees(_plain(image)))


def _plain(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name.strip().replace("\\", "/")))


def _outside_trees(path: str) -> str:
    *folders, base = path.split("/")
    return "/".join([*(folder for folder in folders if folder.lower() not in _TREES), base])


def _shared_folders(one: str, other: str) -> int:
    pairs = zip(*(reversed(_plain(path).split("/")[:-1]) for path in (one, other)), strict=False)
    return [*(first == second for first, second in pairs), False].index(False)
