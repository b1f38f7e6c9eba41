"""A worker process: the parent's end, its own loop, and their messages over standard input and output.

It is a new interpreter, started with `subprocess`. So it is safe after TensorFlow or JAX has run, needs no
fork, and never imports the user's main script.
"""

import contextlib
import enum
import os
import pickle
import queue
import signal
import struct
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing import resource_tracker
from pathlib import Path
from typing import IO, Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from keras_buckets.errors import WorkerError
from keras_buckets.shared_memory import Handle, attach
from keras_buckets.sources.memory import pickling_for_workers

Buffer = NDArray[np.uint8]
READY = b"keras_buckets worker ready\n"
_LENGTH = struct.Struct("<Q")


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


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)))
    pipe.write(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Read one message; `EOFError` if the other side has gone."""
    start = pipe.read(_LENGTH.size)
    if len(start) == _LENGTH.size:
        (length,) = _LENGTH.unpack(start)
        message = pipe.read(length)
        if len(message) == length:
            return message
    raise EOFError


def read_reply(message: bytes) -> tuple[bool, Any]:
    """Whether a task succeeded, and its result or its error, with the cause and the worker's traceback."""
    succeeded, value = pickle.loads(message)
    if succeeded:
        return True, value
    summary, trace, *pickled = value
    error, cause = (_revived(each) for each in pickled)
    error = error or WorkerError(summary)
    error.__cause__ = cause
    error.add_note(f"In the worker process:\n{trace}")
    return False, error


def _revived(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)


def _failure(error: BaseException) -> bytes:
    pickled = []
    for each in (error, error.__cause__):
        try:
            pickled.append(pickle.dumps(each))
        except Exception:
            pickled.append(b"")
    trace = "".join(traceback.format_exception(error))
    return pickle.dumps((False, (f"{type(error).__name__}: {error}", trace, *pickled)))


def _listen(pipe: IO[bytes], inbox: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            inbox.put(receive(pipe))
    finally:
        os._exit(0)


def _watch_parent(parent: int) -> None:
    """End with the parent, also if a process that it forked keeps the pipe open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def main() -> None:
    """Receive the job, then run one task after another until the parent goes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the user's code prints must not reach the pipe.
    replies.write(b"\n" + READY)
    replies.flush()
    # The parent owns the shared memory. Before Python 3.13, attaching would claim it for this process too.
    resource_tracker.register = lambda name, rtype: None
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    threading.Thread(target=_watch_parent, args=(os.getppid(),), daemon=True).start()

    pickled_job, job = inbox.get(), None
    blocks: dict[int, tuple[Handle, memoryview]] = {}
    while True:
        message = inbox.get()
        try:
            if job is None:
                (job, _held_images), pickled_job = pickle.loads(pickled_job), b""
                job.start(RunsIn.PROCESS)
            task, slot, handle = pickle.loads(message)
            if slot not in blocks or blocks[slot][0] != handle:
                blocks[slot] = handle, attach(handle)
            reply = pickle.dumps((True, job(task, np.frombuffer(blocks[slot][1], np.uint8))), protocol=5)
        except BaseException as error:
            reply = _failure(error)
        send(replies, reply)


_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from keras_buckets.workers.process import main; main()"
_ENVIRONMENT = {
    # The workers are the parallelism.
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON")},
    "OPENCV_FOR_THREADS_NUM": "1",
    # Keep freed image buffers; otherwise glibc returns each to the kernel, and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "NO_ALBUMENTATIONS_UPDATE": "1",
    # A framework that a transform imports must not claim the GPU.
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "PYTHONUNBUFFERED": "1",
}


class Process:
    """Raises `WorkerError` from any call once the process has died."""

    def __init__(self, descriptors: list[int]) -> None:
        package_root = str(Path(__file__).absolute().parents[2])
        path = [entry for entry in sys.path if isinstance(entry, str)]
        # Ctrl-C is for the parent, which then ends its workers.
        apart = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
        settings: Any = {"env": {**os.environ, **_ENVIRONMENT}, "pass_fds": descriptors, **apart}
        command = [sys.executable, "-c", _BOOT, *path, package_root]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **settings)
        self._requests, self._replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)

    def begin(self, job: bytes) -> None:
        """Wait for the process to start, passing over whatever start-up hooks print, and give it its job."""
        if not any(line == READY for line in self._replies):
            raise self._death()
        self._send(job)

    def send(self, request: object) -> None:
        with pickling_for_workers():
            message = pickle.dumps(request, protocol=5)
        self._send(message)

    def _send(self, message: bytes) -> None:
        try:
            send(self._requests, message)
        except OSError:
            raise self._death() from None

    def receive(self) -> tuple[bool, Any]:
        """The outcome of the oldest task."""
        try:
            return read_reply(receive(self._replies))
        except EOFError:
            raise self._death() from None

    def _death(self) -> WorkerError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode or 0
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        way_out = "If memory ran out, lower max_queue_size, batch_size or workers. To see a crash, pass workers=0."
        return WorkerError(f"The worker process {self._process.pid} died: it {how}. {way_out}")

    def kill(self) -> None:
        """End the process, which also wakes a thread that waits for it."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)

    def close_pipes(self) -> None:
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()
