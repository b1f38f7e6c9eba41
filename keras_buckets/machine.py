"""How many cores and how much memory there are to work with, within the limits of a container."""

import contextlib
import math
import os
import sys
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For both versions of Linux's control groups: the files of the limit and of its use, and the start of a figure's name.
_MEMORY_FILES = {"": ("max", "current", ""), "memory": ("limit_in_bytes", "usage_in_bytes", "total_")}


def available_cores() -> int:
    """The cores that this process may use, within a container's quota, shared out among torchrun's processes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def address_limit() -> int | None:
    most = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if sys.platform == "linux" else -1
    return None if most < 0 else most


def free_memory() -> int:
    """The bytes that this process could still take. Files that the system merely keeps in memory count as free."""
    free, groups = psutil.virtual_memory().available, _OWN_GROUPS.exists() and _OWN_GROUPS.read_text()
    for _, kind, path in (line.split(":", 2) for line in (groups or "").splitlines()):
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / kind / each for each in (own, *own.parents) if kind in _MEMORY_FILES):
            with contextlib.suppress(OSError, ValueError):  # A group without a limit says "max".
                *names, total = _MEMORY_FILES[kind]
                most, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, most - used + sum(int(figures[f"{total}{each}active_file"]) for each in ("", "in")))
    if (limit := address_limit()) is not None:
        free = min(free, limit - psutil.Process().memory_info().vms)
    return max(free, 0)
