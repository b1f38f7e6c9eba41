"""Finding the file that a name in a table or an annotation means.

A name that leads to a file is taken as it is. Otherwise these may differ, in this order, as long as only one file fits:
backslashes, spaces around its parts and the form of its accents; letter case; and a missing suffix.
"""

import collections
import contextlib
import functools
import os
import posixpath
import re
import threading
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.formats.registry import IMAGE_SUFFIXES
from keras_buckets.sources import storage_for
from keras_buckets.sources.locations import is_member

_COMPANION_NAMES = frozenset({"license", "licence", "readme", "copying", "notice"})
_COMPANION_SUFFIXES = ".csv .html .json .jsonl .keras .lock .md .pack .parquet .partial .pkl .py .tsv .txt".split()
_COMPANION_SUFFIXES += [".xlsx", ".xml", ".yaml", ".yml"]
SPLIT = re.compile(r"(?i)(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])")
# Exports keep images and annotations in trees that differ only in these folders.
_TREES = {"images", "labels", "jpegimages", "annotations"}


def plain_name(name: str) -> str:
    """A name without the differences that a spreadsheet or another system brings."""
    parts = name.replace("\\", "/").replace("\xa0", " ").split("/")
    return posixpath.normpath(unicodedata.normalize("NFC", "/".join(part.strip() for part in parts)))


def without_suffix(name: str) -> str:
    """The name of an image or an array, as an id."""
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES or suffix.lower() == ".npy" else name


class _Folder:
    def __init__(self, entries: list[str]) -> None:
        self.entries = frozenset(entries)

    @functools.cached_property
    def _spellings(self) -> list[dict[str, list[str]]]:
        tiers: list[dict[str, list[str]]] = [collections.defaultdict(list) for _ in range(4)]
        for entry in sorted(self.entries):
            plain = plain_name(entry)
            stem = without_suffix(plain)
            for tier, key in zip(tiers, (plain, plain.casefold(), stem, stem.casefold()), strict=True):
                tier[key].append(entry)
        return tiers

    def matches(self, name: str, *, is_file: bool) -> list[str]:
        if name in self.entries:
            return [name]
        keys = [plain := plain_name(name), plain.casefold()] * (2 if is_file else 1)
        return next((tier[key] for tier, key in zip(self._spellings, keys, strict=False) if key in tier), [])


class NameFinder:
    """Finds the files that names mean. It lists each folder only once, and several threads may use it."""

    def __init__(self, storage: files.StorageOptions) -> None:
        self._storage, self._lock = storage, threading.Lock()
        self._folders: dict[str, _Folder] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return NameFinder, (self._storage,)

    def find(self, name: str) -> str:
        """The file that the absolute `name` means. If there is none, the name with forward slashes."""
        if is_member(name):
            return name
        before, _, after = files.split_chain(name)
        path = files.own_path(name)
        if "\\" in path:
            folder, _, base = path.rpartition("/")
            if base in self._folder(before, folder, after).entries:
                return name
            protocol, mark, rest = path.replace("\\", "/").rpartition("://")
            path = protocol + mark + posixpath.normpath(rest)
        found = self._resolved(before, path, after, is_file=True)
        return name if found == files.own_path(name) else files.absolute(before + found + after)

    def entries(self, folder: str) -> frozenset[str]:
        """The names in a folder. There are none if it cannot be listed."""
        before, _, after = files.split_chain(folder)
        return self._folder(before, files.own_path(folder).removesuffix("/"), after).entries

    def exists(self, name: str) -> bool:
        """Whether the folder of an absolute `name` lists it, in this very spelling."""
        return files.own_path(name).rpartition("/")[2] in self.entries(files.parent(name))

    def _resolved(self, before: str, path: str, after: str, *, is_file: bool) -> str:
        folder, slash, base = path.rpartition("/")
        # The walk has reached a drive, a root or a bucket.
        if not slash or not base or (folder.endswith(":/") and not after):
            return path
        if not self._folder(before, folder, after).entries:
            folder = self._resolved(before, folder, after, is_file=False)
        found = self._folder(before, folder, after).matches(base, is_file=is_file)
        if len(found) > 1:
            raise InputError(f"{base!r} could be any of {', '.join(found)}. Give its full name")
        return f"{folder}/{found[0] if found else base}"

    def _folder(self, before: str, folder: str, after: str) -> _Folder:
        name = f"{before}{folder}/{after}"
        if name not in self._folders:
            with self._lock:
                entries: list[str] = []
                if name not in self._folders:
                    with contextlib.suppress(Exception):  # It may be readable without being listable, as on the web.
                        entries = storage_for(name, self._storage).entries(name)
                    self._folders[name] = _Folder(entries)
        return self._folders[name]


def is_companion(name: str) -> bool:
    """Tell whether such a file usually lies beside images, so that it can be skipped without a warning."""
    return files.suffix(name) in _COMPANION_SUFFIXES or os.path.basename(name).lower() in _COMPANION_NAMES


def walk(folder: str, options: files.StorageOptions) -> list[str]:
    """The names, relative and with forward slashes, of all files but hidden ones and system litter."""
    return in_order(storage_for(folder, options).names(folder))


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: unicodedata.normalize("NFC", name))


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
