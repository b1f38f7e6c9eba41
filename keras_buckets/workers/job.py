"""What a pool runs."""

import enum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]


class RunsIn(enum.Enum):
    CALLER = enum.auto()
    THREAD = enum.auto()
    PROCESS = enum.auto()


class Job(Protocol):
    """The work that a pool does. Each process gets a pickled copy, and threads share one."""

    def start(self, runs_in: RunsIn) -> None:
        """Called before the first task."""

    def __call__(self, task: Any, buffer: Buffer, /) -> Any:
        """Do one task. Large data is written into `buffer`, and the result is pickled."""
