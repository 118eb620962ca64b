"""The tensors that a config calls for, filled with seeded noise, and the side files beside them."""

import functools
import json
import math
from typing import Any

from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.registry import find_architecture, read_settings
from uqff.architectures.small_towers import find_small_towers
from uqff.core.model import Assets, Config
from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.quant.codec import Shape
from uqff.quant.dtypes import DType
from uqff.testing.noise import Noise
from uqff.testing.tokenizer import make_tokenizer_files

_VECTOR_DEVIATION = 0.1  # enough that a lost or misplaced norm or bias changes the model's output


def make_seeded_views(config: Config, dtype: DType, seed: int) -> dict[str, View]:
    """Return every tensor of the config's model, those of its other towers too."""
    blueprint = draw_blueprint(config)
    if blueprint is None:
        raise ArgumentError("the config's model_type must stay that of a known architecture")
    architecture, shapes = blueprint.architecture, blueprint.list_shapes()
    if architecture.example_towers is not None:
        shapes |= architecture.example_towers.list_shapes(read_settings(config).hidden)
    elif (towers := find_small_towers(config)) is not None:
        shapes |= towers.shapes
    views: dict[str, View] = {}
    for name, shape in shapes.items():
        mean, deviation = _choose_distribution(name, shape, architecture.norms_add_one)
        views[name] = Noise(name, shape, dtype, seed, mean, deviation)
    return views


def _choose_distribution(name: str, shape: Shape, norms_add_one: bool) -> tuple[float, float]:
    """Return a mean and a deviation that keep activations and logits near 1 at any size."""
    if len(shape) > 1 and not name.endswith("bias"):
        is_convolution = len(shape) >= 4
        inputs = math.prod(shape[1:]) if is_convolution else shape[-1]
        return 0.0, 1 / math.sqrt(inputs)
    is_factor = name.endswith(".weight") and not norms_add_one
    return 1.0 if is_factor else 0.0, _VECTOR_DEVIATION


def make_side_files(config: Config) -> Assets:
    """Return the tokenizer's files, and those that any other tower needs."""
    files: dict[str, Any] = make_tokenizer_files(read_settings(config).get_size("vocab_size"))
    architecture = find_architecture(config)
    if architecture is not None and architecture.example_towers is not None:
        files |= architecture.example_towers.files
    return {name: functools.partial(_encode_json, content) for name, content in files.items()}


def _encode_json(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
