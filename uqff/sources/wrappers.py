"""Giving tensors their usual names, where the way that a model was saved has changed them."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from uqff.architectures.blueprint import is_headless_class
from uqff.architectures.description import Architecture
from uqff.architectures.registry import find_architecture, get_class_name
from uqff.architectures.tying import find_head_and_embedding, is_tied
from uqff.core.model import Model
from uqff.errors import quote
from uqff.formats.assets import MODULES
from uqff.sources.adapters import has_adapter_weights
from uqff.sources.methods import is_mlx

# torch.compile, FSDP and activation checkpointing wrap any module, at any depth.
_INNER_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# DistributedDataParallel and PEFT wrap the whole model.
_OUTER_WRAPPERS = re.compile(r"(module\.|base_model\.model\.)+")


def remove_wrappers(model: Model) -> Model:
    """Cut from the names what a trainer's wrappers around the model have put into them.

    Tensors without a config are no model, and an adapter's names are meant to have a prefix. So
    are some of MLX's, by which its config knows the layers.
    """
    if model.config is None or has_adapter_weights(model.views) or is_mlx(model):
        return model
    for wrapper in (*_INNER_WRAPPERS, "base_layer"):  # PEFT's, left when an adapter was merged
        model = _cut_component(model, wrapper)
    if prefix := _find_outer_prefix(model):
        change = f"cut the prefix {quote(prefix)} from their names"
        model = _rename(model, lambda name: name.removeprefix(prefix), change)
    return model


def strip_wrappers(name: str) -> str:
    """Return one name without the wrappers of a trainer and the prefix of PEFT."""
    name = ".".join(part for part in name.split(".") if part not in _INNER_WRAPPERS)
    return name[match.end() :] if (match := _OUTER_WRAPPERS.match(name)) else name


def _cut_component(model: Model, wrapper: str) -> Model:
    if not any(wrapper in name for name in model.views):
        return model
    component = re.compile(rf"(?<![^.]){wrapper}\.")
    return _rename(model, lambda name: component.sub("", name), f"cut {wrapper!r} from their names")


def _find_outer_prefix(model: Model) -> str:
    architecture = find_architecture(model.config)
    if architecture is not None and (prefix := _find_prefix_of_blocks(model.views, architecture)):
        return prefix
    match = _OUTER_WRAPPERS.match(next(iter(model.views), ""))
    return match[0] if match and all(name.startswith(match[0]) for name in model.views) else ""


def _find_prefix_of_blocks(names: Collection[str], architecture: Architecture) -> str:
    """Where the blocks' names are known, a wrapper of any name is seen in front of them."""
    blocks = f".{architecture.prefix}{architecture.body}{architecture.blocks}."
    prefixes = {f".{name}".partition(blocks)[0] for name in names if blocks in f".{name}"}
    return f"{prefixes.pop()}."[1:] if len(prefixes) == 1 else ""


def add_body_prefix(model: Model) -> Model:
    """Name a language model as one, if it was saved without the module that adds its head.

    transformers loads such a checkpoint either way. An embedding model stays as it is.
    """
    config, architecture = model.config, find_architecture(model.config)
    if config is None or architecture is None or architecture.prefix or not architecture.body:
        return model
    blocks, head_prefix = f"{architecture.blocks}.", f"{architecture.head}."
    if not any(name.startswith(blocks) for name in model.views) or MODULES in model.assets():
        return model
    head, _ = find_head_and_embedding(model.views, config)
    if head is None and not is_tied(config):
        return model

    def add_prefix(name: str) -> str:
        is_in_place = name.startswith((head_prefix, architecture.body))
        return name if is_in_place else architecture.body + name

    change = f"put {architecture.body!r} before their names"
    if is_headless_class(config):
        change += f", and set the class to {architecture.class_name}"
        change += f" in place of {quote(get_class_name(config))}"
        model = replace(model, config=config | {"architectures": [architecture.class_name]})
    return _rename(model, add_prefix, change)


def _rename(model: Model, rename: Callable[[str], str], change: str) -> Model:
    """Rename the tensors, unless none would change or two would get the same name."""
    views = {rename(name): view for name, view in model.views.items()}
    if len(views) < len(model.views) or views.keys() == model.views.keys():
        return model
    layers = frozenset(rename(f"{key}.").removesuffix(".") for key in model.layers)
    return replace(model, views=views, layers=layers).note_repair("tensors", change)
