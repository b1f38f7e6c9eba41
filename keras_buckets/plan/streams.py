"""Random streams. Seed, purpose, epoch and row are separate inputs, so no two streams coincide."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """What a generator is for. The numbers decide users' batches, so they never change."""

    PLAN, SAMPLE, BATCH, SIZING, SCALES, MAP_BATCH, TURNS = range(7)


def generator(seed: int, stream: Stream, *draw: int) -> np.random.Generator:
    """The generator for one purpose in one draw, such as (epoch, row)."""
    return np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=(int(stream), *draw)))
