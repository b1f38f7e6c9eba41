"""Finishing an epoch on other ranks than it began on. The rows that have not come yet get a plan of their own."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError
from keras_buckets.plan.base import Plan, Ranks


def plan_on_ranks(plan: Plan, world_size: int, devices: int, batch_size: int | None) -> Plan:
    options = replace(plan.options, batch_size=batch_size)
    return type(plan)(plan.rows, options, Ranks(0, world_size, devices), fill_rare=plan.fill_rare)


def continued(plan: Plan, epoch: int, earlier: Sequence[Sequence[Any]]) -> tuple[Plan, int]:
    """A copy of `plan` whose last steps hold the rest of the epoch, and the first of those steps.
    Each `earlier` part of the epoch is the arguments of `plan_on_ranks`, and the step before which it stopped."""
    left = None
    for *ranks, stop in earlier:
        left = _rows_from(_ending_with(plan_on_ranks(plan, *ranks), left)[0], epoch, stop)
    return _ending_with(plan, left)


def _rows_from(plan: Plan, epoch: int, start: int) -> IntArray:
    """How often each row comes from step `start` on, over all ranks."""
    counts = np.zeros(len(plan.size_ids), np.int64)
    for rank in range(plan.ranks.world_size):
        for each in (plan, *(plan.ending or ())[1:]):
            each.ranks = replace(each.ranks, rank=rank)
        for step in (plan.step(epoch, index) for index in range(start, len(plan))):
            np.add.at(counts, step.rows[: step.real], 1)
    return counts


def _ending_with(plan: Plan, counts: IntArray | None) -> tuple[Plan, int]:
    if counts is None or not counts.any():
        return plan, 0 if counts is None else len(plan)
    rows = plan.rows._replace(balance=None, left_out=counts == 0, repeats=counts * 1.0 if counts.max() > 1 else None)
    options = replace(plan.options, batch_size=plan.batch_size, images_per_row=plan.slots)
    try:
        rest = type(plan)(rows, options, plan.ranks, fill_rare=plan.fill_rare)
    except InputError:  # Under remainder="drop", they fill no batch.
        return plan, len(plan)
    if len(rest) > len(plan):
        raise InputError("The rest of the saved epoch needs more steps than an epoch has now. Call set_epoch instead.")
    plan = copy.copy(plan)
    plan.ending = len(plan) - len(rest), rest
    return plan, plan.ending[0]
