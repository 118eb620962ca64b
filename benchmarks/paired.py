"""Comparing two models that were measured on the same windows of text."""

import numpy as np

from uqff.storage.buffers import Array


def describe_change(after: Array, before: Array) -> str:
    """Return the relative change of the mean, with one standard error of the paired differences."""
    difference = (after - before) / before.mean()
    return f"{difference.mean():+.1%} ± {difference.std(ddof=1) / np.sqrt(len(difference)):.1%}"
