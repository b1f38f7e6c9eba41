"""Images painted with their own row number, so that any mix-up of order, label or bucket shows in the pixels."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

import keras_buckets as kb
from keras_buckets.arrays import leaves

ROOT = Path(__file__).parent.parent
MIXED = [(8, 8), (8, 12), (8, 8), (12, 8), (8, 8), (8, 12), (8, 8), (8, 8), (12, 8), (8, 12), (8, 8)]


def painted(folder, sizes=MIXED, *, batch_size=32):
    """An index of one solid grey image for each (height, width); pixels and `label` are the row number."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    names = [folder / f"{row:03}.png" for row in range(len(sizes))]
    for row, (height, width) in enumerate(sizes):
        Image.new("L", (width, height), row % 256).save(names[row])
    return kb.build_index(pd.DataFrame({"filename": names, "label": range(len(sizes))}), batch_size=batch_size)


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max + 1, size=shape).astype(dtype)


def print_like(height, width, seed=0):
    """A black-and-white page, as booleans, with strokes of one to three pixels and a dithered picture."""
    rng, page = np.random.default_rng(seed), np.ones((height, width), bool)
    for top, left, long, thick in rng.integers([0, 0, 3, 1], [height, width, 24, 4], (height * width // 300, 4)):
        page[top : top + long, left : left + thick] = page[top : top + thick, left : left + long] = False
    picture = Image.radial_gradient("L").resize((width // 2, height // 3)).convert("1")
    page[: height // 3, : width // 2] = np.asarray(picture)
    return page


def psnr(found, expected):
    return 10 * np.log10(255**2 / max(np.mean((np.squeeze(found).astype(float) - np.squeeze(expected)) ** 2), 1e-9))


def noisy(folder, sizes, suffix=".png"):
    """As `painted`, but with random colour pixels."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    names = [Path(folder) / f"{row:03}{suffix}" for row in range(len(sizes))]
    for row, size in enumerate(sizes):
        Image.fromarray(noise(*size, 3, seed=row)).save(names[row])
    return kb.build_index(pd.DataFrame({"filename": names, "label": range(len(sizes))}))


def sequence(table, **options):
    """Labels as they are, grey, and no workers unless asked for."""
    return kb.BucketSequence(table, **{"label_mode": "raw", "color_mode": "grayscale", "workers": 0, **options})


def loader(source, **options):
    """Grey, in table order, and without workers unless asked for."""
    return kb.BucketLoader(source, **{"shuffle": False, "workers": 0, "color_mode": "grayscale", **options})


def load(source, **options):
    """Each row's pixels, in table order."""
    seq = kb.BucketSequence(source, **{"label_mode": None, "shuffle": False, "workers": 0, **options})
    with seq:
        found = {row: image for i in range(len(seq)) for row, image in zip(seq.rows(i), seq[i], strict=True)}
    return [found[row] for row in range(len(found))]


def epoch_bytes(seq, epoch=0):
    seq.set_epoch(epoch)
    return [[(part.shape, part.tobytes()) for part in leaves(batch)] for batch in seq]


def workers(pid=None):
    """The package's living worker processes under this process."""
    found = []
    for child in psutil.Process(pid).children():
        try:
            if "keras_buckets.workers.process" in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found


def eventually(condition, seconds=10):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.02)


def free_address():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{server.getsockname()[1]}"


def python(*arguments, cwd=None, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def script(folder, code):
    path = Path(folder) / "program.py"
    path.write_text(textwrap.dedent(code))
    return path
