"""Finding which of the known images an annotation or a row of labels refers to."""

import collections
import functools
import re
from collections.abc import Mapping

from keras_buckets import files
from keras_buckets.index.names import plain_name, without_suffix

SPLIT = re.compile(r"(?i)(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])")
# Exports keep images and annotations in trees that differ only in these folders.
_TREES = {"images", "labels", "jpegimages", "annotations"}


class ImageFinder:
    """The `images` in a folder or container, and its `others` files, each as its absolute name and its path there.
    With `any_folder`, a name may state another folder than its image lies in."""

    def __init__(self, folder: str, images: Mapping[str, str], others: Mapping[str, str], any_folder: bool) -> None:
        self.folder, self.paths, self.others, self.any_folder = folder, images, others, any_folder
        self._exact = {path: [name] for name, path in images.items()} if len({*images.values()}) == len(images) else {}
        self._above, self._endings = plain_name(files.own_path(folder)), dict[str, dict[tuple[str, ...], list[str]]]()

    @functools.cached_property
    def _spellings(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        by_path, by_base = collections.defaultdict(list), collections.defaultdict(list)
        for name, path in self.paths.items():
            for spelling in {path := plain_name(path), without_suffix(path)}:
                for key in {spelling, _outside_trees(spelling)}:
                    by_path[key].append(name)
                by_base[spelling.rpartition("/")[2].casefold()].append(name)
        return by_path, by_base

    def matches(self, name: str) -> list[str]:
        """The images that fit best: by their path under the folder, or else by their own name in any letter case.
        Tools often write a path of the machine on which they ran, so of several the longest common ending wins."""
        if name in self._exact:
            return self._exact[name]
        path, (by_path, by_base) = plain_name(name), self._spellings
        if found := by_path.get(path) or by_path.get(_outside_trees(path)):
            return found
        if (base := path.rpartition("/")[2].casefold()) not in self._endings:
            self._endings[base] = collections.defaultdict(list)
            for image in by_base.get(base, ()):
                folders = _upwards(self._whole_path(image))
                for count in range(len(folders) + 1 if len(by_base[base]) > 1 else 1):
                    self._endings[base][folders[:count]].append(image)
        endings = (self._endings[base].get(_upwards(path)[:count]) for count in range(min(path.count("/"), 32), -1, -1))
        found = next(filter(None, endings), [])
        return found if len(found) != 1 or self.any_folder or self._may_be(path, found[0]) else []

    def _whole_path(self, image: str) -> str:
        return f"{self._above}/{plain_name(self.paths[image])}"

    def _may_be(self, path: str, image: str) -> bool:
        """The folders must agree up to the one that was indexed. Higher ones may differ, unless they are splits."""
        for form in (str, _outside_trees):
            pairs = zip(_upwards(form(path)), _upwards(form(self._whole_path(image))), strict=False)
            level, *names = next(((at, one, other) for at, (one, other) in enumerate(pairs) if one != other), (None,))
            if level is None or (level > self.paths[image].count("/") and not all(map(SPLIT.match, names))):
                return True
        return False


def _outside_trees(path: str) -> str:
    *folders, base = path.split("/")
    return "/".join([*(folder for folder in folders if folder.lower() not in _TREES), base])


def _upwards(path: str) -> tuple[str, ...]:
    """The folders of a path, the innermost first."""
    return tuple(folder for folder in path.casefold().split("/")[-2::-1] if folder not in ("", ".."))
