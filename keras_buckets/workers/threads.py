"""The threads behind a pool, and what they and the pool pass between them."""

import collections
import contextlib
import functools
import os
import queue
import threading
import weakref
from typing import Any

import numpy as np

from keras_buckets.errors import WorkerError
from keras_buckets.shared_memory import Handle
from keras_buckets.workers.job import Buffer, Job
from keras_buckets.workers.process import Process


class Ticket:
    """Tasks that share one buffer."""

    __slots__ = ("cancelled", "outcomes", "parts", "size", "slot")

    def __init__(self, slot: "Slot", size: int, parts: int) -> None:
        self.slot, self.size, self.parts = slot, size, parts
        self.outcomes: queue.SimpleQueue[tuple[int, bool, Any]] = queue.SimpleQueue()
        self.cancelled = False


class Slot:
    """A reusable buffer. It is in use while a ticket is open, or while any view of its `lease` is alive. `forked` means
    that the process forked during the lease, so that a child may hold the buffer for any length of time."""

    __slots__ = ("forked", "handle", "lease", "number", "view")

    def __init__(self, number: int, handle: Handle | None, view: memoryview) -> None:
        self.number, self.handle, self.view = number, handle, view
        self.lease: weakref.ref[Buffer] | None = None
        self.forked = False


_Item = tuple[Ticket, int, Any, bool]


class WorkerThreads:
    """The threads. Each runs tasks itself, or drives one process. They hold no reference to the pool."""

    def __init__(self, job: Job) -> None:
        self.tasks: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        self.failures: list[WorkerError] = []
        self.stopping, self._job, self._pid = False, job, os.getpid()
        self._threads, self._processes, self._idle = list[threading.Thread](), list[Process](), set[Process]()

    def start(self, process: Process | None, pickled: Any) -> None:
        if process is not None:
            self._processes.append(process)
            self._idle.add(process)
        target = self._work if process is None else functools.partial(self._drive, process, pickled)
        self._threads.append(thread := threading.Thread(target=target, name="keras_buckets", daemon=True))
        thread.start()

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        self.stopping = True
        for _ in self._threads:
            self.tasks.put(None)
        for process in self._processes:
            process.kill()
        for thread in self._threads:
            if thread is not threading.current_thread():  # Garbage collection can run in any thread.
                thread.join(5)
        with contextlib.suppress(queue.Empty):
            while not any(thread.is_alive() for thread in self._threads):
                self.tasks.get_nowait()

    def run(self, ticket: Ticket, part: int, task: Any) -> None:
        if ticket.cancelled or self.stopping:
            ticket.outcomes.put((part, False, WorkerError("The loader was closed while a batch was on its way.")))
            return
        try:
            ticket.outcomes.put((part, True, self._job(task, np.frombuffer(ticket.slot.view, np.uint8))))
        except BaseException as error:
            ticket.outcomes.put((part, False, error))

    def _work(self) -> None:
        while (item := self.tasks.get()) is not None:
            self.run(*item[:3])

    def _drive(self, process: Process, pickled: bytes) -> None:
        """Feed one process with tasks. If no other process is idle, send it a second before the first is done."""
        sent: collections.deque[tuple[Ticket, int]] = collections.deque()
        try:
            process.begin(pickled)
            while True:
                if not sent or (len(sent) == 1 and not self._idle and not self.tasks.empty()):
                    if not sent:
                        self._idle.add(process)
                    try:
                        item = self.tasks.get(block=not sent)
                    except queue.Empty:
                        continue
                    self._idle.discard(process)
                    if item is None:
                        return
                    ticket, part, task, run_in_parent = item
                    if run_in_parent or ticket.cancelled:
                        self.run(ticket, part, task)
                    else:
                        process.send((task, ticket.slot.number, ticket.slot.handle))
                        sent.append((ticket, part))
                else:
                    ticket, part = sent.popleft()
                    ticket.outcomes.put((part, *process.receive()))
        except Exception as error:
            # A new error has no traceback, which would keep this frame's buffers alive in a cycle.
            message = str(error) if isinstance(error, WorkerError) else f"A worker failed: {error!r}"
            self.failures.append(WorkerError(message))
        finally:
            process.close_pipes()
