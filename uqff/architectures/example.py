"""What a description needs to give a working example of its architecture, at any size.

The model generator in `uqff.testing` writes the keys that every Llama-like config has. A
description's `example` adds the keys that transformers and mistral.rs need beyond those.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from uqff.quant.codec import Shape

EXAMPLE_CONTEXT = 4096

SPECIAL_TOKENS = (
    "<unk>",
    "<s>",
    "</s>",
    "<start_of_image>",
    "<end_of_image>",
    "<image_soft_token>",
)
"""The first tokens of an example's vocabulary."""

UNKNOWN_ID, BEGIN_ID, END_ID, IMAGE_START_ID, IMAGE_END_ID, IMAGE_ID = range(len(SPECIAL_TOKENS))


class Dimensions(NamedTuple):
    """The sizes that were asked of the generator."""

    hidden_size: int
    intermediate_size: int
    layers: int
    vocab_size: int
    heads: int
    kv_heads: int
    experts: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    def alternate(self, first: str, second: str) -> list[str]:
        """Return `layer_types` in which two kinds take turns. A single block is of the second."""
        if self.layers == 1:
            return [second]
        return [second if block % 2 else first for block in range(self.layers)]


class ExampleTowers(NamedTuple):
    """The rest of an example whose text model lies under `text_config`."""

    config: Mapping[str, Any]  # the keys beside `text_config`
    files: Mapping[str, Mapping[str, Any]]  # JSON side files, by name
    list_shapes: Callable[[int], Mapping[str, Shape]]  # takes the text model's hidden size
