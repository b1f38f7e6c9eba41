"""The one worker pool: threads, or processes that write straight into shared buffers."""

import collections
import contextlib
import functools
import gc
import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, cast

import cloudpickle
import numpy as np

from keras_buckets.arrays import ALIGNMENT
from keras_buckets.errors import InputError, WorkerError
from keras_buckets.machine import available_cores
from keras_buckets.options import ProcessOptions
from keras_buckets.shared_memory import Arena, Handle
from keras_buckets.sources import memory
from keras_buckets.workers.process import Buffer, Job, Process, RunsIn

_MOST_WORKERS = 16
_HELD = 4  # Callers may hold this many buffers. Further batches are copied out of theirs.
# After this many buffers are lost to forked children, the pool is replaced, which frees them.
_MOST_LEFT_TO_CHILDREN = 16
_with_processes: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Closing:
    """What has workers, which `with` ends by calling its `close`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        cast(Any, self).close()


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


def worker_count(options: ProcessOptions) -> int:
    return min(available_cores(), _MOST_WORKERS) if options.workers is None else int(options.workers)


class Pool:
    """Persistent workers, for one caller at a time. They end with `close`, with this object, or with the process.

    Args:
        job: What each worker runs.
        options: The user's wishes.
        prefer_processes: What `use_multiprocessing=None` means, if the job can be pickled.
        inherited: File descriptors that the processes inherit, if the job uses shared memory of its own.
    """

    def __init__(
        self, job: Job, options: ProcessOptions, *, prefer_processes: bool, inherited: Sequence[int] = ()
    ) -> None:
        self.workers, self.pid = worker_count(options), os.getpid()
        self.depth = options.max_queue_size if self.workers else 0
        blocks = memory.living_blocks()  # Images in memory, which any task may name.
        pickled = _pickled((job, blocks), options, prefer_processes) if self.workers else None
        inherited = [*inherited, *(each for block in blocks if block.arena for each in block.arena.descriptors)]
        if pickled is not None and sum(pool.usable for pool in _with_processes) > 1:
            gc.collect()  # TensorFlow leaves each sequence that it has read in a cycle, with its workers running.
        self._arena, self.has_processes = None if pickled is None else Arena(), pickled is not None
        # False while the lists below are being changed. If Ctrl-C leaves it so, they cannot be trusted.
        self._settled = True
        self._left_to_children = 0
        self._slot_size = 0  # The least size of a new buffer. Pages that are never written cost nothing.
        self._slots = 0
        self._free, self._leased, self._cancelled = list[Slot](), list[Slot](), list[Ticket]()
        self._threads = WorkerThreads(job)
        self._stop = weakref.finalize(self, self._threads.stop)
        if pickled is not None:
            _with_processes.add(self)
        job.start(RunsIn.THREAD if self.workers else RunsIn.CALLER)
        for _ in range(self.workers):
            process = None if self._arena is None else Process([*self._arena.descriptors, *inherited])
            self._threads.start(process, pickled)

    @property
    def usable(self) -> bool:
        """Whether the pool still works. It does not once it is closed or interrupted, or in a forked child."""
        healthy = self._settled and self._left_to_children <= _MOST_LEFT_TO_CHILDREN
        return healthy and self._stop.alive and self.pid == os.getpid()

    def close(self) -> None:
        """End the workers and let go of the buffers. Those that callers hold stay valid."""
        self._stop()
        self._free, self._leased, self._cancelled, self._arena = [], [], [], None

    def submit(self, tasks: Sequence[Any], size: int, *, run_in_parent: bool = False, at_once: bool = False) -> Ticket:
        """Start tasks that share a buffer of `size` bytes. Some are not worth a process, or even a thread."""
        self._settled = False
        ticket = Ticket(self._acquire(size), size, len(tasks))
        for part, task in enumerate(tasks):
            if self.workers and not at_once:
                self._threads.tasks.put((ticket, part, task, run_in_parent))
            else:
                self._threads.run(ticket, part, task)
        self._settled = True
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Abandon the tasks of a ticket. Their buffer is reused once no worker can still write to it."""
        if not ticket.cancelled:
            ticket.cancelled = True
            self._cancelled.append(ticket)

    def result(self, ticket: Ticket) -> tuple[list[Any], Buffer]:
        """The tasks' results, and the buffer, which is not written again while any view of it is alive."""
        try:
            outcomes = [self._wait(ticket) for _ in range(ticket.parts)]
            if self._threads.failures:
                raise WorkerError(*self._threads.failures[0].args)
        except BaseException:  # A worker has died, or the user pressed Ctrl-C.
            self.close()
            raise
        outcomes.sort(key=lambda outcome: outcome[0])
        for _, succeeded, value in outcomes:
            if not succeeded:
                self.close()
                raise value
        slot, self._settled = ticket.slot, False
        buffer = np.frombuffer(slot.view, np.uint8, ticket.size)
        if len(self._leased) >= _HELD:
            self._reclaim()
        if len(self._leased) >= _HELD:
            buffer = buffer.copy()
            self._free.append(slot)
        else:
            slot.lease = weakref.ref(buffer)
            self._leased.append(slot)
        self._settled = True
        return [value for _, _, value in outcomes], buffer

    def _wait(self, ticket: Ticket) -> tuple[int, bool, Any]:
        while True:
            try:
                return ticket.outcomes.get(timeout=0.25)
            except queue.Empty:
                if self._threads.failures:
                    raise WorkerError(*self._threads.failures[0].args) from None
                if self._threads.stopping:
                    raise WorkerError("The loader was closed while a batch was on its way.") from None

    def map(self, tasks: Iterable[Any], *, grow: bool = False) -> Iterator[tuple[Any, Buffer]]:
        """Each task's result and buffer, in order. With `grow`, a result begins with the size it wanted."""
        tickets: collections.deque[Ticket] = collections.deque()
        remaining = iter(tasks)
        try:
            while True:
                for task in remaining:
                    tickets.append(self.submit([task], self._slot_size))
                    if len(tickets) > self.depth:
                        break
                if not tickets:
                    return
                (value,), buffer = self.result(tickets.popleft())
                if grow and value[0] > self._slot_size:
                    self._slot_size = value[0] * 3 // 2
                yield value, buffer
        finally:
            for ticket in tickets:
                self.cancel(ticket)

    def _reclaim(self) -> None:
        held: list[Slot] = []
        for slot in self._leased:
            if slot.lease is not None and slot.lease() is not None:
                held.append(slot)
            elif slot.forked and self._arena is not None and slot.handle is not None:
                self._arena.abandon(slot.handle)
                self._left_to_children += 1
                self._free.append(self._new_slot(slot.number, len(slot.view)))
            else:
                self._free.append(slot)
        self._leased = held
        for ticket in [each for each in self._cancelled if each.outcomes.qsize() == each.parts]:
            self._cancelled.remove(ticket)
            self._free.append(ticket.slot)

    def _acquire(self, size: int) -> Slot:
        self._reclaim()  # A buffer that was just in use is cheaper than one that has never been touched.
        # Batches that were read ahead in vain must not add buffers without end, so wait for one of them.
        while not self._free and self._cancelled and self._slots > self.depth + _HELD:
            ticket = self._cancelled.pop(0)
            try:
                for _ in range(ticket.parts):
                    self._wait(ticket)
            except BaseException:
                self.close()
                raise
            self._free.append(ticket.slot)
        if self._free:
            slot = self._free.pop()
            if len(slot.view) >= size:
                return slot
            if self._arena is not None and slot.handle is not None:
                self._arena.free(slot.handle, slot.view)
            return self._new_slot(slot.number, size)
        self._slots += 1
        return self._new_slot(self._slots - 1, size)

    def reserve(self, size: int) -> None:
        """Announce the size of the buffers. Where unused memory costs nothing, they are all made at once."""
        self._slot_size = size
        while self._arena is not None and self._arena.descriptors and self._slots <= self.depth + _HELD:
            self._free.append(self._new_slot(self._slots, size))
            self._slots += 1

    def _new_slot(self, number: int, size: int) -> Slot:
        size = max(size, self._slot_size, 1)
        if self._arena is not None:
            return Slot(number, *self._arena.allocate(size))
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return Slot(number, None, memory[-memory.ctypes.data % ALIGNMENT :][:size].data)


def _note_fork() -> None:
    """Shared memory is not copied by a fork, so the batches that are held now must never be written again."""
    for pool in list(_with_processes):
        for slot in pool._leased:
            slot.forked |= slot.lease is not None and slot.lease() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_fork)


def _pickled(job: tuple[Job, list[memory.Block]], options: ProcessOptions, prefer_processes: bool) -> bytes | None:
    """The job for processes, or `None` for threads."""
    if not (prefer_processes if options.use_multiprocessing is None else options.use_multiprocessing):
        return None
    try:
        with memory.pickling_for_workers():
            return bytes(cloudpickle.dumps(job))
    except Exception as error:
        if options.use_multiprocessing is None:
            return None
        way_out = "Pass use_multiprocessing=False to use threads."
        raise InputError(f"The transform or dataset cannot be sent to worker processes: {error}. {way_out}") from error
