"""A worker process, and the messages that it exchanges with its parent over standard input and output."""

import contextlib
import os
import pickle
import queue
import struct
import threading
import time
import traceback
from multiprocessing import resource_tracker
from typing import IO, Any

import numpy as np

from keras_buckets.errors import WorkerError
from keras_buckets.shared_memory import Handle, attach
from keras_buckets.workers.job import RunsIn

READY = b"keras_buckets worker ready\n"
_LENGTH = struct.Struct("<Q")


def send(pipe: IO[bytes], message: bytes) -> None:
    """Write one message."""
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
