"""`uqff.make_model`, which writes a seeded model of any architecture, size and format.

Such a model has the tensors, the config and the tokenizer of a real one, and random weights. It
serves tests and benchmarks.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from uqff.architectures.example import Dimensions
from uqff.core.model import Config, Model
from uqff.core.plan import Outputs, WrittenFile
from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs, Recipe
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.jobs.pins import find_layer_codec
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, DType
from uqff.spelling import make_path, normalize_format_name
from uqff.storage.folder import LocalFolder
from uqff.testing.configs import make_config
from uqff.testing.layouts import LAYOUTS, LayoutOptions
from uqff.testing.seeded import make_seeded_views, make_side_files


@dataclass(frozen=True, slots=True)
class ModelResult:
    """What `make_model` wrote.

    Attributes:
        output: The folder that holds the model.
        format: The format that was asked for.
        architecture: The `model_type` in the model's config.
        type: The type that was asked for, or the format's default.
        parameters: How many values the model's tensors hold.
        files: The files that were written.
        nbytes: The size of those files together.
    """

    output: str
    format: str
    architecture: str
    type: str
    parameters: int
    files: tuple[WrittenFile, ...]
    nbytes: int


@dataclass(frozen=True, kw_only=True)
class ModelRecipe(Recipe[ModelResult]):
    """The checked arguments of `make_model`. Unlike other jobs, this one opens no input."""

    format: str
    config: Config
    codec: Codec
    seed: int

    def plan(self, inputs: Inputs) -> tuple[Outputs, ModelResult]:
        name = str(self.output)
        views = make_seeded_views(self.config, _choose_dtype(self.codec), self.seed)
        assets = partial(make_side_files, self.config)
        model = Model(
            name, "safetensors", LocalFolder(name), (), views, config=self.config, assets=assets
        )
        options = LayoutOptions(self.output, self.codec, self.max_shard_size, self.force)
        outputs = LAYOUTS[self.format](model, options)
        return outputs, ModelResult(
            output=name,
            format=self.format,
            architecture=self.config["model_type"],
            type=self.codec.name,
            parameters=sum(view.size for view in views.values()),
            files=outputs.written,
            nbytes=sum(file.nbytes for file in outputs.files),
        )


def make_model(
    output: str | os.PathLike[str],
    architecture: str = "llama",
    format: str = "safetensors",
    type: str | int | None = None,
    *,
    seed: int = 0,
    hidden_size: int = 256,
    intermediate_size: int | None = None,
    layers: int = 2,
    vocab_size: int = 288,
    heads: int = 4,
    kv_heads: int | None = None,
    experts: int = 4,
    config: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> ModelResult:
    """Write a model with seeded random weights, a config and a tokenizer.

    The same arguments give the same bytes on every machine.

    Args:
        output: The folder to write.
        architecture: A `model_type`, such as "llama" or "mixtral".
        format: "safetensors", "sharded", "dcp", "uqff-0" or "uqff".
        type: The type of the weights. The default is q8_0 for UQFF, and bf16 otherwise. Only UQFF
            can hold a quantized type.
        seed: Selects the weights.
        hidden_size: The width of the residual stream.
        intermediate_size: The width of the MLP. The default is twice `hidden_size`.
        layers: How many blocks the model has.
        vocab_size: How many tokens the tokenizer and the embedding have.
        heads: How many attention heads a block has.
        kv_heads: How many key and value heads a block has. The default is half of `heads`, or all
            of them if their number is odd.
        experts: How many experts a block has, if the architecture is a mixture of experts.
        config: Keys to add to the text model's config, or to replace in it. The tensors follow.
        max_shard_size: The largest shard, in bytes or as text such as "5GB". The formats
            "safetensors" and "dcp" take none.
        threads: How many threads to use. By default there is one for each core.
        force: Replace an output that exists.
        progress: Is called with the bytes done and the bytes in all.

    Returns:
        The files that were written, and the model's size.

    Raises:
        ValueError: An argument is wrong, or the sizes do not fit together.
        TypeError: The seed is no integer.
        UqffError: The format or the type cannot hold this model.
        OSError: The output exists already, or cannot be written.
    """
    format = normalize_format_name(format)
    codec = _choose_codec(format, type)
    if max_shard_size is not None and format in ("safetensors", "dcp"):
        raise ArgumentError(f"the format {format} takes no shard size; choose the format sharded")
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise TypeError(f"the seed must be an integer, not {seed!r}")

    if intermediate_size is None:
        intermediate_size = 2 * hidden_size
    if kv_heads is None:
        kv_heads = heads if heads % 2 else heads // 2
    dimensions = Dimensions(
        hidden_size, intermediate_size, layers, vocab_size, heads, kv_heads, experts
    )
    dtype_name = _choose_dtype(codec).array_name
    recipe = ModelRecipe(
        source="",
        output=make_path(output),
        force=force,
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        format=format,
        config=make_config(architecture, dimensions, dtype_name, dict(config or {})),
        codec=codec,
        seed=seed,
    )
    if recipe.file is not None:
        message = f"a model is a folder of several files; name a folder, not {recipe.file}"
        raise ArgumentError(message)
    return execute(recipe, Running(threads, progress))


def _choose_codec(format: str, type_name: str | int | None) -> Codec:
    """Check that the format exists and can hold the type, and return that type's codec."""
    if format not in LAYOUTS:
        raise ArgumentError(f"unknown format {format!r}; choose from {', '.join(LAYOUTS)}")
    is_uqff = format.startswith("uqff")
    if type_name is None:
        type_name = "q8_0" if is_uqff else "bf16"
    codec = find_layer_codec(type_name)
    if not is_uqff and not isinstance(codec, Dense):
        raise ArgumentError(
            f"the format {format} holds bf16, f16 or f32; for {codec.name} choose the format uqff"
        )
    return codec


def _choose_dtype(codec: Codec) -> DType:
    """Return the dtype that the weights have before any of them is quantized."""
    return codec.dtype if isinstance(codec, Dense) else BF16
