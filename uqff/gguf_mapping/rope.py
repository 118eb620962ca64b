"""What both directions of the mapping know of rope, the rotary position embedding.

A config describes rope scaling with a few parameters. GGUF does so with keys, or with tensors that
hold one factor for each pair of a head's dimensions. `rope_keys` goes from a config to those, and
`rope_config` goes back.
"""

import math
from typing import NamedTuple

import numpy as np

from uqff.storage.buffers import Array

LLAMA3_TENSOR = "rope_freqs.weight"
"""The tensor that holds Llama 3's scaling, as a divisor for each frequency."""

LONGROPE_TENSORS = {
    "long_factor": "rope_factors_long.weight",
    "short_factor": "rope_factors_short.weight",
}
"""The tensor for each of LongRoPE's two lists in a config."""

ROPE_TENSORS = (LLAMA3_TENSOR, *LONGROPE_TENSORS.values())

ORIGINAL_CONTEXT_KEY = "rope.scaling.original_context_length"
ATTENTION_FACTOR_KEY = "rope.scaling.attn_factor"


class Llama3Scaling(NamedTuple):
    """The parameters of Llama 3's scaling, which slows down the low frequencies only.

    Attributes:
        factor: What a low frequency is divided by.
        low_turns: A frequency is low if it makes fewer turns than this in the original context.
        high_turns: One that makes more turns than this stays as it is. Those between are blended.
        original_context: The length of context that the model was first trained on.
    """

    factor: float
    low_turns: float
    high_turns: float
    original_context: int

    def compute_divisors(self, frequencies: Array) -> Array:
        """Return what each frequency is divided by."""
        turns = self.original_context * frequencies
        unscaled_share = (turns - self.low_turns) / (self.high_turns - self.low_turns)
        unscaled_share = np.clip(unscaled_share, 0, 1)
        divisors: Array = 1 / ((1 - unscaled_share) / self.factor + unscaled_share)
        return divisors


def compute_frequencies(theta: float, pair_count: int) -> Array:
    """Return how many turns each pair of dimensions makes from one position to the next."""
    return np.array([theta ** (-pair / pair_count) / math.tau for pair in range(pair_count)])


def compute_attention_factor(stretch: float, original_context: int) -> float:
    """Return LongRoPE's default attention factor for a context that is `stretch` times longer."""
    if stretch > 1 and original_context > 1:
        return math.sqrt(1 + math.log(stretch) / math.log(original_context))
    return 1.0
