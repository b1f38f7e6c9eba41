"""Finding which of the known images an annotation or a row of labels refers to."""

import collections
import posixpath
from collections.abc import Iterable

from keras_buckets import files
from keras_buckets.index.names import plain_name, without_suffix

# Exports keep images and annotations in trees that differ only in these folders.
_TREES = {"images", "labels", "jpegimages", "annotations"}


class ImageFinder:
    """The `images` in a folder or container, each as its path there and its absolute name."""

    def __init__(self, folder: str, images: Iterable[tuple[str, str]]) -> None:
        self.folder = folder
        self._paths = {name: plain_name(path) for path, name in images}
        self.names = list(self._paths)
        self._by_path: dict[str, list[str]] = collections.defaultdict(list)
        self._by_base: dict[str, list[str]] = collections.defaultdict(list)
        for name, path in self._paths.items():
            for spelling in {path, without_suffix(path)}:
                for key in {spelling, _outside_trees(spelling)}:
                    self._by_path[key].append(name)
                self._by_base[posixpath.basename(spelling).casefold()].append(name)
        self._above = plain_name(files.own_path(folder))

    def _full_path(self, image: str) -> str:
        return f"{self._above}/{self._paths[image]}"

    def matches(self, name: str) -> list[str]:
        """The images that fit best: by their path under the folder, or else by their own name in any letter case.

        Tools often write a path of the machine on which they ran, so of several the longest common ending wins.
        """
        path = plain_name(name)
        if found := self._by_path.get(path) or self._by_path.get(_outside_trees(path)):
            return found
        found = self._by_base.get(posixpath.basename(path).casefold(), [])
        shared = [_shared_folders(path, self._full_path(each)) for each in found]
        return [each for each, count in zip(found, shared, strict=True) if count == max(shared)]

    def in_another_folder(self, name: str, image: str) -> bool:
        """Whether `name` states a folder, and it is not that of the `image` that it was matched with."""
        path = _outside_trees(plain_name(name))
        return "/" in path.strip("/") and not _shared_folders(path, _outside_trees(self._full_path(image)))


def _outside_trees(path: str) -> str:
    *folders, base = path.split("/")
    return "/".join([*(folder for folder in folders if folder.lower() not in _TREES), base])


def _shared_folders(one: str, other: str) -> int:
    pairs = zip(*(reversed(path.split("/")[:-1]) for path in (one, other)), strict=False)
    return [*(first.casefold() == second.casefold() for first, second in pairs), False].index(False)
