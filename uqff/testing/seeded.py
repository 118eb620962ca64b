"""A config's tensors filled with seeded noise, and its side files, as a model that jobs can read."""

import functools
import json
import math
from typing import Any

from uqff.core.model import Assets, Config
from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.models.architectures import adds_one, sizes
from uqff.models.blueprint import blueprint
from uqff.quant.codec import Shape
from uqff.quant.dtypes import DType
from uqff.testing import vision
from uqff.testing.noise import Noise
from uqff.testing.tokenizer import tokenizer_files

_SPREAD = 0.1  # of norms and biases: enough that a lost or misplaced one changes the output


def _distribution(name: str, shape: Shape, config: Config) -> tuple[float, float]:
    """A mean and a deviation that keep activations, and logits, near 1 at any size."""
    if len(shape) > 1 and not name.endswith("bias"):
        return 0.0, 1 / math.sqrt(math.prod(shape[1:]) if len(shape) == 4 else shape[-1])
    scales = name.endswith(".weight") and not adds_one(config)
    return float(scales), _SPREAD


def seeded_views(config: Config, dtype: DType, seed: int) -> dict[str, View]:
    plan = blueprint(config)
    if plan is None:
        raise ArgumentError("the config's model_type must stay that of a known architecture")
    shapes = plan.tensors | (
        vision.tensors(sizes(config).hidden) if "vision_config" in config else {}
    )
    return {
        name: Noise(name, shape, dtype, seed, *_distribution(name, shape, config))
        for name, shape in shapes.items()
    }


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"


def side_files(config: Config) -> Assets:
    files = tokenizer_files(sizes(config).size("vocab_size")) | (
        vision.FILES if "vision_config" in config else {}
    )
    return {name: functools.partial(_json, content) for name, content in files.items()}
