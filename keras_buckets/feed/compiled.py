"""Keeping JAX on a CPU from crashing over the programs that it compiles, one for each shape of batch.

Each program takes a few hundred memory mappings, and Linux allows a process 65,530 by default.
"""

import functools
import sys
import threading
from pathlib import Path

from keras_buckets.errors import InputError

_OF_A_PROGRAM = 350  # The mappings of a training step of five convolutions.
_OF_THE_REST = 2500
_CROWDED = 0.9
_ALLOWED, _IN_USE = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")


@functools.cache
def _room() -> int | None:
    """How many mappings the process can safely have, if JAX's programs count against that."""
    on_cpu = sys.modules["jax"].default_backend() == "cpu"
    return int(_CROWDED * int(_ALLOWED.read_text())) if on_cpu and _ALLOWED.exists() else None


def refuse_too_many_programs(training: int, validation: int = 0, *, where: str = "") -> None:
    """Refuse more than fit, since each epoch needs them all again. `where` is the class that has `max_shapes`."""
    if (room := _room()) is not None and training + validation > (most := (room - _OF_THE_REST) // _OF_A_PROGRAM):
        raise InputError(
            f"JAX would compile {training:,} programs for the shapes of the batches"
            f"{f' and {validation:,} for validation' if validation else ''}, and more than {most} can crash it on a "
            f"CPU. Pass max_shapes=8{where and f' to {where}'}, or another small number."
        )


@functools.cache
def _compiled() -> threading.Event:
    """An event that JAX sets whenever it compiles."""
    event = threading.Event()
    listen = sys.modules["jax"].monitoring.register_event_duration_secs_listener
    listen(lambda name, *_, **__: event.set() if "backend_compile" in name else None)
    return event


def make_room() -> None:
    """Free JAX's programs if the process has little room for more. Those that are needed again are compiled again."""
    if hasattr(sys.modules.get("jax"), "monitoring") and _compiled().is_set():
        _compiled().clear()
        if (room := _room()) is not None and _IN_USE.read_bytes().count(b"\n") > room:
            sys.modules["jax"].clear_caches()
