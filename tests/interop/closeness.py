"""How close two runs of one model are."""

import numpy as np

from tests.interop import engine

NOISE = 0.2
"""What 8-bit weights and activations may do to a log-probability. A misplaced layer moves some by more than 1."""


def usual_distance(first, second):
    """The median over prompts of the largest difference. On any one, rounding can tip a router to another expert."""
    prompts = (engine.PROMPT, "a", "hello", "Q", "so it is")
    pairs = (
        [engine.log_probabilities(model, prompt=prompt) for model in (first, second)]
        for prompt in prompts
    )
    return np.median([np.abs(found - expected).max() for found, expected in pairs])
