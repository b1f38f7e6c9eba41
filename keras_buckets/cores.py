"""How many cores there are to work with."""

import contextlib
import math
import os


def available_cores() -> int:
    """The cores that this process may use, within a container's quota, shared out among torchrun's processes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
