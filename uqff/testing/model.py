"""`uqff.make_model`, which writes a seeded model of any architecture, size and format.

Such a model has the tensors, the config and the tokenizer of a real one, and random weights. It
serves tests and benchmarks.
"""

import os
from collections.abc import Mapping
from typing import Any

from uqff.architectures.registry import find_architecture, quote_architecture
from uqff.core.model import Config
from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.jobs.pins import find_layer_codec
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.spelling import make_path, normalize_format_name
from uqff.testing.configs import RequestedSizes, check_no_contradiction, complete_sizes, make_config
from uqff.testing.faults import check_applicable, find_fault
from uqff.testing.faulty_model import write_faulty_model
from uqff.testing.layouts import LAYOUTS
from uqff.testing.recipe import GeneratorRecipe, ModelResult, choose_dtype
from uqff.testing.twins import Original, make_twin_config


def make_model(
    output: str | os.PathLike[str],
    architecture: str | None = None,
    format: str = "safetensors",
    type: str | int | None = None,
    *,
    seed: int = 0,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    layers: int | None = None,
    vocab_size: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    experts: int | None = None,
    config: Mapping[str, Any] | None = None,
    like: Original | None = None,
    misalign: bool = False,
    big_endian: bool = False,
    fault: str | None = None,
    max_shard_size: int | str | None = None,
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> ModelResult:
    """Write a model with seeded random weights, a config and a tokenizer.

    The same arguments give the same bytes on every machine.

    Args:
        output: The folder to write. A GGUF is model.gguf in it, or this may name the file.
        architecture: A `model_type`, such as "mixtral". The default is "llama", or that of `like`.
        format: "safetensors", "sharded", "dcp", "uqff-0", "uqff" or "gguf".
        type: The type of the weights. The default is q8_0 for UQFF, and bf16 otherwise. Only UQFF
            and GGUF can hold a quantized type.
        seed: Selects the weights.
        hidden_size: The config's `hidden_size`. The default is 256.
        intermediate_size: The width of the MLP. The default is twice `hidden_size`.
        layers: How many blocks the model has. The default is 2. With `like` it has more if that is
            needed to show each kind of block.
        vocab_size: How many tokens the tokenizer and the embedding have. The default is 288.
        heads: How many attention heads a block has. The default is 4.
        kv_heads: How many key and value heads a block has. The default is half of `heads`, or all
            of them if their number is odd.
        experts: How many experts a block has, if the architecture is a mixture of experts. The
            default is 4.
        config: Keys to add to the text model's config, or to replace in it. The tensors follow,
            at whatever sizes the keys give. To shrink a real config, pass it as `like`.
        like: A real config to make a twin of: a model with all its switches, and the sizes above.
            It is a dict, or the path or URL of a config.json or of its folder.
        misalign: Start the payloads of each safetensors or UQFF file at an odd byte.
        big_endian: Write a GGUF file for big-endian machines.
        fault: The name of a fault in `uqff.testing.FAULTS`, which the model is to have.
        max_shard_size: The largest shard, in bytes or as text such as "5GB". The formats
            "safetensors" and "dcp" take none.
        threads: How many threads to use. By default there is one for each core.
        force: Replace an output that exists.
        progress: Is called with the bytes done and the bytes in all.

    Returns:
        The files that were written, and the model's size.

    Raises:
        ValueError: An argument is wrong, the sizes do not fit together, or `config` contradicts
            one of them.
        TypeError: The seed is no integer.
        UqffError: The format or the type cannot hold this model.
        OSError: The output exists already, or cannot be written.
    """
    format = normalize_format_name(format)
    codec = _choose_codec(format, type)
    _check_form(format, max_shard_size is not None, misalign, big_endian)
    chosen_fault = None if fault is None else find_fault(fault)
    if chosen_fault is not None:
        check_applicable(chosen_fault, format)
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise TypeError(f"the seed must be an integer, not {seed!r}")

    sizes = RequestedSizes(
        hidden_size, intermediate_size, layers, vocab_size, heads, kv_heads, experts
    )
    recipe = GeneratorRecipe(
        source="",
        output=make_path(output),
        force=force,
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        format=format,
        config=_choose_config(architecture, like, sizes, codec, dict(config or {})),
        codec=codec,
        seed=seed,
        misalign=misalign,
        big_endian=big_endian,
    )
    if recipe.file is not None and (format, recipe.output.suffix.lower()) != ("gguf", ".gguf"):
        message = f"a model is a folder of several files; name a folder, not {recipe.file}"
        raise ArgumentError(message)
    if chosen_fault is not None:
        return write_faulty_model(recipe, chosen_fault, Running(threads, progress))
    return execute(recipe, Running(threads, progress))


def _check_form(format: str, has_shard_size: bool, misalign: bool, big_endian: bool) -> None:
    if has_shard_size and format in ("safetensors", "dcp"):
        raise ArgumentError(f"the format {format} takes no shard size; choose the format sharded")
    if misalign and format == "gguf":
        raise ArgumentError("a misaligned GGUF is not valid; choose the fault misaligned-tensor")
    if big_endian and format != "gguf":
        raise ArgumentError(f"the format {format} has no big-endian form; choose the format gguf")


def _choose_config(
    architecture: str | None,
    like: Original | None,
    sizes: RequestedSizes,
    codec: Codec,
    changes: Config,
) -> Config:
    check_no_contradiction(sizes, changes)
    dtype_name = choose_dtype(codec).array_name
    if like is None:
        name = "llama" if architecture is None else architecture
        return make_config(name, complete_sizes(sizes), dtype_name, changes)
    twin = make_twin_config(like, sizes, dtype_name, changes)
    as_given = twin if architecture is None else {**twin, "model_type": architecture}
    if find_architecture(as_given) is not find_architecture(twin):
        raise ArgumentError(
            f"the architecture is given as {architecture!r}, and the config to make a twin of has "
            f"{quote_architecture(twin)}; leave the architecture out"
        )
    return twin


def _choose_codec(format: str, type_name: str | int | None) -> Codec:
    """Check that the format exists and can hold the type, and return that type's codec."""
    if format not in LAYOUTS:
        raise ArgumentError(f"unknown format {format!r}; choose from {', '.join(LAYOUTS)}")
    is_uqff = format.startswith("uqff")
    if type_name is None:
        type_name = "q8_0" if is_uqff else "bf16"
    codec = find_layer_codec(type_name)
    if not is_uqff and format != "gguf" and not isinstance(codec, Dense):
        raise ArgumentError(
            f"the format {format} holds bf16, f16 or f32; "
            f"for {codec.name} choose the format uqff or gguf"
        )
    return codec
