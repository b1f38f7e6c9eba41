"""Telling whether a user's transform is random, so that predictions never are.

Equal results in a few trials could be luck, as with a step that happens once in a hundred times. So a transform also
counts as random if it declares a probability, or if it draws from any generator that can be seen.
"""

import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_buckets.checks import takes_rng
from keras_buckets.load.pipelines import is_pipeline, reachable
from keras_buckets.nested import leaves, to_numpy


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
