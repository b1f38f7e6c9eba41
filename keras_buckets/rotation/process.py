"""Settings that make a process faster at running the rotation model on a CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # These are the names in glibc's malloc.h.
_MIB = 2**20


def tune_process() -> None:
    """Call this before Keras is imported. It affects the whole process, so only a command may call it."""
    # TensorFlow uses its faster convolutions by itself only on recent processors, but older ones gain from them too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns every large tensor to the kernel, and the next step has to fault it in again.
        for setting, size in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 512), (_M_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(setting, size * _MIB)
