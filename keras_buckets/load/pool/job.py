"""What a pool runs."""

import enum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]


class Place(enum.Enum):
    """Where a job runs."""

    CALLER = enum.auto()
    THREAD = enum.auto()
    PROCESS = enum.auto()


class Job(Protocol):
    """The work. It is pickled once for each process, and shared by threads."""

    def start(self, place: Place) -> None:
        """Called before the first task."""

    def __call__(self, task: Any, buffer: Buffer, /) -> Any:
        """Do one task. Bulk goes into `buffer`; the result is pickled."""
