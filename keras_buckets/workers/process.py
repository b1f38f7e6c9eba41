"""The parent's end of one worker process.

It is a new interpreter, started with `subprocess`. So it is safe after TensorFlow or JAX has run, needs no
fork, and never imports the user's main script.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO, Any, cast

from keras_buckets.errors import WorkerError
from keras_buckets.sources.memory import pickling_for_workers
from keras_buckets.workers import worker

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from keras_buckets.workers.worker import main; main()"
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
        if not any(line == worker.READY for line in self._replies):
            raise self._death()
        self._send(job)

    def send(self, request: object) -> None:
        """Queue one task."""
        with pickling_for_workers():
            message = pickle.dumps(request, protocol=5)
        self._send(message)

    def _send(self, message: bytes) -> None:
        try:
            worker.send(self._requests, message)
        except OSError:
            raise self._death() from None

    def receive(self) -> tuple[bool, Any]:
        """The outcome of the oldest task."""
        try:
            return worker.read_reply(worker.receive(self._replies))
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
        """For the thread that used them, when it is done."""
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()
