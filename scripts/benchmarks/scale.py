"""Large tables: start-up, memory, a whole epoch of many files, many epochs, and many ranks.

    python scripts/benchmarks/scale.py [--rows 400000] [--only startup epoch epochs ranks]

The files are hard links to rendered pages in 352 sizes, so they stay in the page cache. Each measurement runs
in a process of its own.
"""

import json
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd
import peers
import psutil

import keras_buckets as kb
from keras_buckets.options import PlanOptions
from keras_buckets.plan.base import PlanInput, Ranks
from keras_buckets.plan.buckets import BucketPlan

PAGES = {"cache": None, "y_col": "label", "label_mode": "raw", "color_mode": "grayscale", "workers": common.WORKERS}


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e3


def startup(index: str) -> dict[str, float]:
    kind = kb.BucketSequence
    before, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    with kind(index, **PAGES) as seq:
        seq[0]
        seconds, plans = time.perf_counter() - start, []
        time.sleep(1)  # Let the read-ahead finish.
        for epoch in range(1, 6):
            start = time.perf_counter()
            seq.set_epoch(epoch)
            seq.rows(0)
            plans.append(time.perf_counter() - start)
    return {
        "seconds to first batch": seconds,
        "seconds for an epoch's plan": np.median(plans),
        "peak MB added": peak_megabytes() - before,
    }


def epoch(index: str) -> dict[str, float]:
    def private() -> np.ndarray:
        children = psutil.Process().children()
        return np.array([child.memory_info().rss - child.memory_info().shared for child in children]) / 1e6

    with kb.BucketSequence(index, **PAGES) as seq:
        summary, before, start = seq.summary(), psutil.Process().memory_info().rss / 1e6, time.perf_counter()
        seen, most = np.zeros(summary.rows, int), 0.0
        for step, (images, rows) in enumerate(peers.as_fit_reads(seq)()):
            np.add.at(seen, rows, images[:, ::64, 0].any(axis=(1, 2)))
            if step == min(20, len(seq) - 1):
                first = private()
            if step % 20 == 0:
                most = max(most, psutil.Process().memory_info().rss / 1e6 - before)
        seconds = time.perf_counter() - start
        return {
            "rows seen exactly once": int((seen == 1).sum()),
            "seconds": seconds,
            "images/s": summary.rows / seconds,
            "a worker's private MB": first.max(initial=0),
            "its growth": (private() - first).max(initial=0),
            "largest batch MB": summary.largest_batch_bytes / 1e6,
            "parent's peak MB added": most,
        }


def epochs(index: str) -> dict[str, Any]:
    import keras

    table, me, levels = kb.read_index(index), psutil.Process(), []
    table = table[table["wxh"].isin(table["wxh"].unique()[:4])].head(256)

    def note(*_: Any) -> None:
        rss = sum(process.memory_info().rss - process.memory_info().shared for process in [me, *me.children()])
        levels.append((len(me.children()), threading.active_count(), me.num_fds(), round(rss / 1e6)))

    pages = keras.Input((None, None, 1))
    model = keras.Model(pages, keras.layers.GlobalAveragePooling2D()(keras.layers.Conv2D(1, 1, 16)(pages)))
    model.compile("adam", "mae")
    with kb.BucketSequence(table, batch_size=8, use_multiprocessing=True, **PAGES) as seq, seq.like(table) as other:
        model.fit(
            seq,
            validation_data=other,
            epochs=50,
            verbose=0,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)],
        )
    names = ("processes", "Python threads", "open files", "private MB")
    return {f"{name}, epochs 2 and 50": f"{a}, {b}" for name, a, b in zip(names, levels[1], levels[-1], strict=True)}


def ranks(rows: str) -> dict[str, float]:
    """One rank's plan; the sizes have a long tail, as in real archives."""
    shares = 1 / np.arange(1, 353)
    widths = 600 + np.random.default_rng(0).choice(352, int(rows), p=shares / shares.sum())
    heights = np.full_like(widths, 900)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    plan = BucketPlan(
        PlanInput(np.stack([heights, widths], axis=1)), PlanOptions(batch_size=32, max_shapes=None), Ranks(255, 256)
    )
    planned = time.perf_counter()
    plan.step(0, 0)
    return {
        "seconds to plan": planned - start,
        "seconds for each epoch": time.perf_counter() - planned,
        "peak MB added": peak_megabytes() - before,
        "steps": len(plan),
        "filler %": 100 * plan.rows_and_filler(0)[1] / int(rows),
    }


def measure(title: str, function: Any, argument: Any) -> None:
    done = subprocess.run(
        [sys.executable, __file__, "--child", function.__name__, str(argument)], stdout=subprocess.PIPE, check=True
    )
    found = json.loads(done.stdout.splitlines()[-1])
    common.show(
        title, list(found), [[f"{value:,.3f}" if isinstance(value, float) else value for value in found.values()]]
    )


def main() -> None:
    steps = {step.__name__: step for step in (startup, epoch, epochs, ranks)}
    parser = common.parser(__doc__)
    parser.set_defaults(forms=2112)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--only", nargs="+", choices=list(steps), default=list(steps))
    parser.add_argument("--child", nargs=2, help="internal")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    if arguments.child:
        print(json.dumps(steps[arguments.child[0]](arguments.child[1])))
        return

    from forms import render_forms

    work, rows = arguments.work, arguments.rows
    forms = render_forms(work / "forms_in_352_sizes", arguments.forms, sizes=352)
    names, index = common.linked([str(form) for form in forms], rows, work / f"links_{rows}"), work / "scale.pkl"
    pd.DataFrame({"filename": names, "label": range(rows)}).to_csv(work / "scale.csv", index=False)
    command = [
        sys.executable,
        "-m",
        "keras_buckets",
        "index",
        work / f"links_{rows}",
        "--labels",
        work / "scale.csv",
        "-o",
        index,
    ]
    for flags in ([], ["--update"]):
        start = time.perf_counter()
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        print(f"keras-buckets index {' '.join(flags)}: {rows:,} files in {time.perf_counter() - start:.1f} s")
    if "startup" in arguments.only:
        measure(f"{rows:,} rows", startup, index)
        kb.write_index(kb.assign_batches(pd.concat([kb.read_index(index)] * 10)), work / "scale_ten.pkl")
        measure(f"{10 * rows:,} rows", startup, work / "scale_ten.pkl")
    if "epoch" in arguments.only:
        measure(f"One epoch of {rows:,} files", epoch, index)
    if "epochs" in arguments.only:
        measure("50 epochs with validation", epochs, index)
    if "ranks" in arguments.only:
        measure(f"{100 * rows:,} rows for 256 ranks", ranks, 100 * rows)


if __name__ == "__main__":
    main()
