"""Training on a GPU with four ways of batching. It needs PyTorch or JAX, and ends within five minutes.

    python scripts/benchmarks/gpu.py [--framework jax]

A convolutional net trains on rendered forms of 24 sizes. Each way gets one pass for its compilations, and then the ways
take turns. After each turn the same steps run again on batches that already lie on the device. The time that this
saves is the time that the device waited for data. Without a GPU, the script runs on the CPU and says so.
"""

import functools
import importlib.util
import itertools
import os
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import common
import cv2
import numpy as np
import pandas as pd

import keras_buckets as kb

WIDTHS, CLASSES = (1, 32, 64, 128, 128, 256, 256), 4


class Torch:
    def __init__(self) -> None:
        import torch

        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        self.name, nn = torch.cuda.get_device_name() if self.device == "cuda" else "CPU", torch.nn
        layers = [x for pair in itertools.pairwise(WIDTHS) for x in (nn.Conv2d(*pair, 3, 2, 1), nn.ReLU())]
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], CLASSES))
        self.optimizer = torch.optim.SGD(self.net.to(self.device).parameters(), 1e-3)

    def put(self, batch: Any) -> list[Any]:
        return [self.torch.as_tensor(part).to(self.device, non_blocking=True) for part in batch[:2]]

    def step(self, images: Any, labels: Any) -> None:
        with self.torch.autocast(self.device, self.torch.bfloat16, enabled=self.device == "cuda"):
            self.loss = self.torch.nn.functional.cross_entropy(self.net(images / 255), labels.long())
        self.optimizer.zero_grad(), self.loss.backward(), self.optimizer.step()

    def finish(self) -> None:
        self.net[-1].bias.sum().item()


class Jax:
    def __init__(self) -> None:
        import jax

        def loss(weights: Any, images: Any, labels: Any) -> Any:
            x = images / 255
            for kernel in weights[:-1]:
                x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, order))
            return -(jax.nn.log_softmax(x.mean((1, 2)) @ weights[-1]) * jax.nn.one_hot(labels, CLASSES)).mean()

        def trained(weights: Any, *batch: Any) -> Any:
            return [each - 1e-3 * slope for each, slope in zip(weights, jax.grad(loss)(weights, *batch), strict=True)]

        shapes, order = (
            [*((3, 3, *x) for x in itertools.pairwise(WIDTHS)), (WIDTHS[-1], CLASSES)],
            ("NHWC", "HWIO", "NHWC"),
        )
        self.jax, self.name, self.trained = jax, jax.devices()[0].device_kind.replace("cpu", "CPU"), jax.jit(trained)
        self.weights = [jax.nn.initializers.he_normal()(jax.random.key(0), shape) for shape in shapes]

    def put(self, batch: Any) -> list[Any]:
        return [self.jax.device_put(x if isinstance(x, self.jax.Array) else np.asarray(x)) for x in batch[:2]]

    def step(self, images: Any, labels: Any) -> None:
        self.weights = self.trained(self.weights, images, labels)

    def finish(self) -> None:
        self.jax.block_until_ready(self.weights)


def padded_pages(table: pd.DataFrame, side: int, planar: bool, rows: list[int]) -> tuple[Any, Any]:
    """A batch as it is commonly made: OpenCV shrinks each page, and all are padded to one square."""
    import torch

    cv2.setNumThreads(0)
    images = np.full((len(rows), side, side), 255, np.uint8)
    for out, name, size in zip(
        images, table["filename"][rows], common.shrunk_sizes(table.loc[rows], side), strict=True
    ):
        page = cv2.imread(name, cv2.IMREAD_GRAYSCALE)
        out[: size[0], : size[1]] = cv2.resize(page, size[::-1].tolist(), interpolation=cv2.INTER_AREA)
    return torch.from_numpy(images).unsqueeze(1 if planar else 3), torch.tensor(table["label"][rows].tolist())


def ways(table: pd.DataFrame, arguments: Any, on_gpu: bool) -> dict[str, Iterable[Any]]:
    side, size, is_torch = arguments.side, arguments.batch_size, arguments.framework == "torch"
    loader = functools.partial(kb.BucketLoader, table, color_mode="grayscale", max_side=side, label_mode="raw")
    loader = functools.partial(loader, framework=arguments.framework, workers=arguments.workers)
    found: dict[str, Iterable[Any]] = {
        "batches of one": loader(batch_size=1, max_shapes=None),
        "a padded square": loader(batch_size=size, shapes=[(side, side)]),
        "automatic shapes": loader(batch_size=size),
        "automatic shapes, no cache": loader(batch_size=size, cache=None),
    }
    if importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed, so its DataLoader is left out.")
        return found
    from torch.utils.data import DataLoader

    tuning = {"num_workers": arguments.workers, "persistent_workers": True, "prefetch_factor": 4}
    tuning |= {"pin_memory": on_gpu and is_torch, "multiprocessing_context": None if is_torch else "spawn"}
    collate = functools.partial(padded_pages, table, side, is_torch)
    return found | {
        "DataLoader, a padded square": DataLoader(range(len(table)), size, True, collate_fn=collate, **tuning)
    }


def trained_on(model: Any, batches: Iterator[Any], seconds: float) -> tuple[float, list[Any]]:
    """The time of a pass that is cut off after `seconds`, and for each step a batch of its shape on the device."""
    start, of_shape, steps = time.perf_counter(), {}, []
    for batch in batches:
        model.step(*(placed := model.put(batch)))
        steps.append(of_shape.setdefault(tuple(placed[0].shape), placed))
        if time.perf_counter() - start > seconds:
            break
    model.finish()
    return time.perf_counter() - start, steps


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=3, seconds=3, forms=240)
    parser.add_argument("--framework", choices=["torch", "jax"], help="by default, PyTorch if it is installed")
    parser.add_argument("--copies", type=int, default=16, help="links to each form (%(default)s)")
    parser.add_argument("--side", type=int, help="the longest side (768 on a GPU, and 128 on a CPU)")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    arguments.framework = arguments.framework or ("torch" if importlib.util.find_spec("torch") else "jax")
    names = kb.build_index(common.pages_or_forms(None, arguments.work, arguments.forms))["filename"].tolist()
    table = kb.build_index(common.linked(names, len(names) * arguments.copies, arguments.work / "gpu_links"))
    table["label"], model = np.arange(len(table)) % CLASSES, Torch() if arguments.framework == "torch" else Jax()
    arguments.side = arguments.side or (128 if model.name == "CPU" else 768)
    loaders = ways(table, arguments, model.name != "CPU")
    first = {name: trained_on(model, iter(each), 8 * arguments.seconds) for name, each in loaders.items()}
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in loaders}
    for _, (name, each) in itertools.product(range(arguments.rounds), loaders.items()):
        loaded, steps = trained_on(model, itertools.chain.from_iterable(itertools.repeat(each)), arguments.seconds)
        waits = max(1 - trained_on(model, iter(steps), np.inf)[0] / loaded, 0)
        turns[name].append((sum(len(labels) for _, labels in steps) / loaded, waits))
    rows = []
    for name, (seconds, steps) in first.items():
        (rate, waits), count = map(statistics.median, zip(*turns[name], strict=True)), sum(len(y) for _, y in steps)
        rows.append((name, f"{count / len(table):.0%} in {seconds:.1f} s", f"{rate:,.0f}", f"{waits:.0%}"))
    title = f"{arguments.framework} on the {model.name}, with {arguments.workers} workers and {len(table):,} forms"
    common.show(title, ["batches", "first pass", "images a second after it", "the device waits"], rows)


if __name__ == "__main__":
    main()
