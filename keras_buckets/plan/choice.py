"""The plan that some options ask for."""

from keras_buckets.options import PlanOptions
from keras_buckets.plan.base import Plan
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.patches import PatchPlan


def kind_of_plan(options: PlanOptions) -> type[Plan]:
    return BucketPlan if options.patch_size is None else PatchPlan
