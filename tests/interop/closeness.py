"""How close two runs of one model are."""

import numpy as np

from tests.interop import mistral_rs

NOISE = 0.2
"""What 8-bit weights and activations may do to a log-probability.

A misplaced layer moves some by more than 1.
"""


def usual_distance(first, second):
    """Return the median, over several prompts, of the largest difference in log-probability.

    On any one prompt, rounding can tip a router to another expert.
    """
    prompts = (mistral_rs.PROMPT, "a", "hello", "Q", "so it is")
    pairs = (
        [mistral_rs.log_probabilities(model, prompt=prompt) for model in (first, second)]
        for prompt in prompts
    )
    return np.median([np.abs(found - expected).max() for found, expected in pairs])
