"""What the package raises and warns. Every error carries one message, so it survives pickling."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

_LISTED = 20
_LONGEST_LINE, _LONGEST_MESSAGE = 700, 4000
_CREDENTIALS = re.compile(r"(?<=://)[^/\s:]*:(?!\d+[?#])[^/\s]*@")
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def without_passwords(text: str) -> str:
    """Remove the user name and the password from each URL that has a password.

    >>> without_passwords("zip://a.png::ftp://anna:p@ss@host:21/a@2x.zip")
    'zip://a.png::ftp://host:21/a@2x.zip'
    """
    return _CREDENTIALS.sub("", text)


def printable(text: str) -> str:
    """Text without passwords, in which the characters that could steer a terminal are spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], without_passwords(text))


def shortened(message: str) -> str:
    """A `printable` message, without its middle if it is long. Its start names the problem and its end the remedy."""

    def cut(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]} ... {text[5 - most // 2 :]}"

    return cut("\n".join(cut(line, _LONGEST_LINE) for line in printable(message).split("\n")), _LONGEST_MESSAGE)


class InputError(ValueError):
    """An argument, table or file cannot be used. The message says which, and what to do about it."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(shortened(each) if isinstance(each, str) else each for each in arguments))


class ImageError(InputError):
    """An image is missing, unreadable or over a limit."""


class ImageChangedError(ImageError):
    """An image file has changed since it was indexed."""


class PackError(InputError):
    """A pack is unfinished, damaged, or was built from other files or options."""


class WorkerError(RuntimeError):
    """A worker process died, or your transform or dataset raised an exception, which is then the `__cause__`."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(printable(each) if isinstance(each, str) else each for each in arguments))


class BucketsWarning(UserWarning):
    """Something deserves your attention: rows were left out or repeated, or training is likely to suffer."""


def warn(message: str) -> None:
    """Give a `BucketsWarning` that points at the first caller outside the package."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(shortened(message), BucketsWarning, stacklevel=level)


def listing(items: Sequence[object]) -> str:
    """The first twenty items, each on an indented line of its own, and a count of the rest."""
    rest = [f"... and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else []
    return "".join("\n  " + str(item).replace("\n", "\\n") for item in [*items[:_LISTED], *rest])


def counted(number: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "file"), counted(1200, "file")
    ('1 file', '1,200 files')
    """
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
