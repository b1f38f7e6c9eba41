"""The sources of chance inside a user's function or object: finding them, seeding them, and telling if they act.

Equal results in a few trials could be luck, as with a step that happens once in a hundred times. So a transform also
counts as random if it declares a probability, or if it draws from any generator that can be seen.
"""

import collections
import contextlib
import functools
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_buckets.errors import takes_rng
from keras_buckets.nested import leaves, to_numpy
from keras_buckets.plan.streams import Stream, generator

_DEPTH, _MOST_OBJECTS, _LONGEST_CONTAINER = 6, 2000, 64
_NOT_THE_USERS = ("keras_buckets.", "builtins")
_turns = threading.RLock()  # A hidden pipeline cannot be copied for each thread, so threads take turns with it.


def is_pipeline(value: object) -> bool:
    """Whether this is an albumentations transform, which owns its generators."""
    return callable(value) and hasattr(type(value), "set_random_state")


class Pipelines:
    """The pipelines that `holder` is, or reaches through closures, globals, partials and attributes."""

    def __init__(self, holder: Any) -> None:
        self.found, self._shared = list(filter(is_pipeline, reachable(holder))), not is_pipeline(holder)

    @contextlib.contextmanager
    def seeded(self, seed: int, draw: tuple[int, ...]) -> Iterator[None]:
        """Within this, each has a stream of its own. `set_random_seed` would make its steps' coin flips agree."""
        with _turns if self._shared and self.found else contextlib.nullcontext():
            for number, pipeline in enumerate(self.found):
                rng = generator(seed, Stream.SAMPLE, *draw, *[number][: self._shared])
                pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
            yield


@contextlib.contextmanager
def calls_of_pipelines() -> Iterator[list[tuple[Any, set[str]]]]:
    """Collect each pipeline or step that this thread calls, with the names of the arguments that it gets."""
    called, before = list[tuple[Any, set[str]]](), sys.getprofile()

    def watch(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "__call__" and is_pipeline(frame.f_locals.get("self")):
            own = frame.f_locals
            called.append((own["self"], {*own.get("data", ()), *own.get("kwargs", ())}))

    sys.setprofile(watch)
    try:
        yield called
    finally:
        sys.setprofile(before if callable(before) else None)


def reseed_generators(holder: Any) -> None:
    """In a new worker process, give the global generators, and those that `holder` reaches, states of their own."""
    random.seed()
    np.random.seed()
    for each in reachable(holder):
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)().state
        elif isinstance(each, np.random.RandomState | random.Random):
            each.seed()


def reachable(root: Any) -> list[Any]:
    """`root`, and the objects that it reaches through closures, globals, partials and attributes."""
    found, queue = {id(root): root}, collections.deque([(root, 0)])
    while queue and len(found) < _MOST_OBJECTS:
        value, depth = queue.popleft()
        for part in _parts(value) if depth < _DEPTH and not is_pipeline(value) else ():
            if id(part) not in found:
                found[id(part)] = part
                queue.append((part, depth + 1))
    return list(found.values())


def _parts(value: Any) -> list[Any]:
    """Return the objects that `value` refers to directly, such as its attributes or the variables of its closure."""
    if isinstance(value, types.FunctionType):
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                parts.append(cell.cell_contents)
        names = _names(value.__code__)
        parts += [value.__globals__[name] for name in names if name in value.__globals__]
        holders = [vars(part) for part in parts if isinstance(part, type | types.ModuleType)]
        return parts + [each[name] for each in holders for name in names if _may_hold_pipelines(each.get(name))]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST_CONTAINER else []
    if isinstance(value, type | types.ModuleType):
        return []
    # The package's own objects seed their pipelines themselves, but a user's subclass may hold more.
    kinds = [kind for kind in type(value).__mro__ if not str(kind.__module__).startswith(_NOT_THE_USERS)]
    shared = (item for kind in kinds for item in vars(kind).items())
    of_class = [each for name, each in shared if name in ("__call__", "__getitem__") or _may_hold_pipelines(each)]
    return [*getattr(value, "__dict__", {}).values(), *of_class] if kinds else []


def _may_hold_pipelines(value: Any) -> bool:
    return is_pipeline(value) or type(value) in (dict, list, tuple)


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def is_random(function: Any, trials: Callable[[Any], Iterator[Any]], *, gets_info: bool = False) -> bool:
    """Whether `function` is random. `trials(function)` yields its results on one input, each time with another seed.
    With `gets_info`, its last argument has the attribute `rng`."""
    held = reachable(function)
    if any(_has_a_probability(each) for each in held if is_pipeline(each)):
        return True
    drew: list[bool] = []

    @functools.wraps(function, updated=())
    def watched(*arguments: Any, **keywords: Any) -> Any:
        rng = arguments[-1].rng if gets_info else keywords["rng"]
        before = _state(rng)
        result = function(*arguments, **keywords)
        drew.append(_state(rng) != before)
        return result

    results = trials(watched if gets_info or takes_rng("transform", function) else function)
    first = _state(next(results, None))  # The first call may import or build things, which can draw numbers.
    states = _states(held)
    return any(_state(result) != first for result in results) or any(drew) or _states(held) != states


def _has_a_probability(step: Any) -> bool:
    return bool(step.p > 0 and (step.p < 1 or any(map(_has_a_probability, getattr(step, "transforms", ())))))


def _states(held: list[Any]) -> list[bytes]:
    """The states of the global generators, and of those among `held`."""
    own = [each for each in held if isinstance(each, np.random.Generator | np.random.RandomState)]
    states: list[Any] = [random.getstate(), np.random.get_state(), *own]
    states += [each.getstate() for each in held if type(each) is random.Random]
    states += [each.state.numpy() for each in held if type(each).__name__ == "SeedGenerator"]  # Keras's layers.
    if (torch := sys.modules.get("torch")) is not None:
        states.append(torch.get_rng_state())
    return [_state(each) for each in states]


def _state(value: Any) -> bytes:
    """Bytes that are equal for equal generators, or for equal arrays in any nesting."""
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state, getattr(value.bit_generator.seed_seq, "n_children_spawned", 0)
    elif isinstance(value, np.random.RandomState):
        value = value.get_state()
    arrays = map(to_numpy, leaves(value))
    return b"".join(pickle.dumps(each.tolist()) if each.dtype == object else each.tobytes() for each in arrays)
