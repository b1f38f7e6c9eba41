"""Turning the members of an archive into rows.

As in WebDataset, members whose names agree up to the first dot form one sample. The members that describe a sample's
image are called its sidecars.
"""

import collections
import json
from collections.abc import Iterator
from typing import Any

from keras_buckets.errors import InputError
from keras_buckets.index.containers.archives import LARGEST_SIDECAR, SIDECARS, Member
from keras_buckets.index.containers.base import Container, Row
from keras_buckets.index.names import is_companion
from keras_buckets.tables.cells import caption, whole_or_text

_COLUMNS = {"cls": "label", "txt": "text", "gt.txt": "text"}
_INPUTS = ("input", "image", "img", "source", "rgb")


def _key_and_ending(path: str) -> tuple[str, str]:
    folder, slash, base = path.rpartition("/")
    key, _, ending = base.partition(".")
    return folder + slash + key, ending.lower()


def rows_of(container: Container, members: list[Member], *, is_shard: bool) -> list[Row]:
    """A row for each image, with its sidecars. In a shard, a sample's further images are sidecars too."""
    ending = _input_ending(container, members, is_shard)
    arrays = ending is None and all(member.path.lower().endswith(".npy") for member in members if member.image)

    def is_input(member: Member) -> bool:
        if ending is not None:
            return member.image is not None and _key_and_ending(member.path)[1] == ending
        return member.image is not None and (arrays or not member.path.lower().endswith(".npy"))

    rows, unused = list[Row](), list[Member]()
    for run in _without_repeated_paths(container, members):
        inputs = [(member.path, {"filename": member.image}) for member in run if is_input(member)]
        unused += _attach(inputs, [member for member in run if not is_input(member)], container.options.encoding)
        rows += [row for _, row in inputs]
    used = {name for row in rows for name in row}
    for member in unused:
        key, own = _key_and_ending(member.path)
        lacks_its_image = (_COLUMNS.get(own, own) in used or own == "cls") and not is_companion("/" + key)
        if lacks_its_image or not is_companion("/" + member.path):
            text = "Passed over members that are no image of a known format, or that belong to no image"
            container.notes.append((text, f"{container.name}: {member.path}"))
    return rows


def _input_ending(container: Container, members: list[Member], is_shard: bool) -> str | None:
    """The ending of the images that are inputs, or `None` if all are."""
    samples: dict[str, set[str]] = collections.defaultdict(set)
    for key, ending in (_key_and_ending(member.path) for member in members if member.image is not None):
        samples[key].add(ending)
    endings = set().union(*samples.values())
    if container.x_col is not None:
        if (wanted := container.x_col.lower().lstrip(".")) not in endings:
            raise InputError(f"no image ends in {container.x_col!r}. Name one of {sorted(endings)} with x_col=")
        return wanted
    # An ending that most samples have is a role, as `mask.png` is. One that begins with a number is a part of the name.
    counts = collections.Counter(ending for each in samples.values() for ending in each if not ending.endswith("npy"))
    roles = sorted(ending for ending, count in counts.items() if count * 2 > len(samples) and not ending[:1].isdigit())
    if not is_shard or len(roles) < 2:
        return None
    found = [ending for ending in roles if "." not in ending] or [x for x in roles if x.split(".")[0] in _INPUTS]
    if len(found) != 1:
        raise InputError(f"each sample has the images {roles}. Name the ending of the input with x_col=")
    return found[0]


def _without_repeated_paths(container: Container, members: list[Member]) -> Iterator[list[Member]]:
    """Split the members into stretches in which no path occurs twice, cutting only between samples.
    Shards that were joined into one file may repeat their names."""
    run, seen = list[Member](), set[str]()
    for member in members:
        if member.path in seen:
            text = "Some names occur twice in their archive. Each image became a row, with the sidecars next to it"
            container.notes.append((text, f"{container.name}: {member.path}"))
            key, end = _key_and_ending(member.path)[0], len(run)
            while end and _key_and_ending(run[end - 1].path)[0] == key:
                end -= 1
            if any(each.path == member.path for each in run[end:]):
                end = len(run)
            yield run[:end]
            run = run[end:]
            seen = {each.path for each in run}
        run.append(member)
        seen.add(member.path)
    yield run


def _attach(inputs: list[tuple[str, Row]], others: list[Member], encoding: str | None) -> list[Member]:
    """Add each sidecar to the image with its stem, or else to those with its key. Returns the members left over.
    Of two captions, the one with the longer ending counts, so `a.gt.txt` and `a.png.txt` go before `a.txt`."""
    by_stem: dict[str, list[Row]] = collections.defaultdict(list)
    by_key: dict[str, list[Row]] = collections.defaultdict(list)
    for path, row in inputs:
        by_stem[path].append(row)  # The sidecar may repeat the image's whole name, as a.png.json does.
        by_stem[path.rpartition(".")[0]].append(row)
        by_key[_key_and_ending(path)[0]].append(row)
    unused = []
    for member in sorted(others, key=lambda member: (member.path.lower().endswith(".json"), -member.path.count("."))):
        (stem, _, suffix), (key, ending) = member.path.rpartition("."), _key_and_ending(member.path)
        rows = by_key.get(key, [])
        if stem.lower().endswith(".gt") and suffix.lower() == "txt":
            rows, ending = by_stem.get(stem[:-3], rows), "gt.txt"
        elif stem in by_stem:
            rows, ending = by_stem[stem], suffix.lower()
        elif "." in ending and len(rows) > 1:
            rows = []
        if not rows or (member.image is None and f".{suffix.lower()}" not in SIDECARS):
            unused.append(member)
            continue
        for name, value in _cells(member, ending, encoding).items():
            for row in (row for row in rows if name not in row or ending.endswith("json") or member.image):
                row[name if row.get(name, value) == value and name != "filename" else f"json_{name}"] = value
    return unused


def _cells(member: Member, ending: str, encoding: str | None) -> dict[str, Any]:
    if member.image is not None:
        return {ending: member.image}
    if member.data is None:
        raise InputError(f"the member {member.path} has over {LARGEST_SIDECAR:,} bytes, the most for a sidecar")
    text = caption(member.data, f"the member {member.path}", encoding)
    if not ending.endswith("json"):
        return {_COLUMNS.get(ending, ending): whole_or_text(text.strip()) if ending.endswith("cls") else text}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the member {member.path} is not valid JSON: {error}") from None
    return value if isinstance(value, dict) and ending == "json" else {ending: value}
