"""Builds transformers' class for a plain model, and gives it the model's weights.

Only classes that come with transformers are used, and never a checkpoint's own code. A tensor of
the text model that finds no parameter is refused at once. A parameter that finds no tensor is
refused when it is first used, since text reaches no other tower.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from uqff.architectures.blueprint import is_headless_class
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import is_stack_name
from uqff.architectures.registry import find_architecture, get_class_name
from uqff.architectures.roles import Tower
from uqff.core.model import Config, Model
from uqff.core.torch_bridge import to_torch
from uqff.errors import InvalidError, UnsupportedError, quote, warn
from uqff.formats.sensitivities import TIED_HEAD
from uqff.quant.dtypes import F32
from uqff.running.tallies import Tally
from uqff.running.weights import AbsentWeight, LazyWeight, Matrix

# With these keys a config could have transformers fetch a kernel from the Hub, and run it.
_CODE_KEY = re.compile(r"auto_map|custom_pipelines|_*(attn|experts)_implementation(_internal)?")
# Old checkpoints store these, and transformers computes them.
_COMPUTED = (r"rotary_emb\.inv_freq", r"position_ids$")
_STACK_LEAF = re.compile(r"(?:gate|up|gate_up)_proj\.weight$")


def _drop_code_keys(config: Config) -> Config:
    return {
        key: _drop_code_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _CODE_KEY.fullmatch(key)
    }


def _refuse(model: Model, cause: str) -> UnsupportedError:
    return UnsupportedError("source-is-model", cause, file=model.name)


def _find_class(model: Model, config: Config) -> Any:
    """Return the class that predicts tokens: the one that the config names, or its type's."""
    named = getattr(transformers, get_class_name(config), None)
    if isinstance(named, type) and issubclass(named, transformers.GenerationMixin):
        return named
    architecture = find_architecture(config)
    kind = config.get("model_type") or (architecture and architecture.name)
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
        for classes in (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        ):
            if config_class in classes:
                return classes[config_class]
    cause = (
        f"transformers {transformers.__version__} has no language model of the type "
        f"{quote(kind or get_class_name(config))}, and a checkpoint's own code is never run"
    )
    raise _refuse(model, cause)


def build_module(model: Model, device: torch.device) -> Any:
    """Build the model's class with no weights, but with the buffers that it computes itself."""
    if model.config is None:
        raise _refuse(model, "it has no config.json, so it cannot be run")
    module_class = _find_class(model, model.config)
    try:
        config_class = module_class.config_class
        settings = config_class._decode_special_floats(_drop_code_keys(model.config))
        config = config_class.from_dict(settings)
        with torch.device("meta"):
            module = module_class._from_config(
                config, dtype=torch.float32, experts_implementation="eager"
            )
        stored = module.state_dict().keys()
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            if name not in stored:
                _put_tensor(module, name, torch.zeros_like(buffer, device=device))
        module.initialize_weights()  # As in `from_pretrained`, this fills those buffers.
    except Exception as error:  # A config can make it raise anything.
        raise _refuse(model, f"transformers cannot build it: {error}") from error
    if config.is_encoder_decoder or module.get_output_embeddings() is None:
        raise _refuse(model, f"{module_class.__name__} is no causal language model")
    if is_headless_class(model.config):
        warn(
            f"{model.name} has no head, as in an embedding model. It is run as a "
            f"{module_class.__name__}, whose predictions are only a rough guide to its quality"
        )
    return module.eval()


def _put_tensor(module: Any, name: str, tensor: torch.Tensor) -> None:
    """Set a parameter or a buffer. `setattr` would insist on a `Parameter`."""
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = tensor


def _name_fused_stack(name: str) -> str:
    """Return what transformers calls the parameter that holds a stack of experts."""
    name = _STACK_LEAF.sub("gate_up_proj", name)
    return name.removesuffix(".weight").replace("_proj.bias", "_proj_bias")


def _match_names(module: Any, model: Model, slots: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of the tensors that each parameter is made from, in order."""
    transforms = get_model_conversion_mapping(module)
    renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
    converters = [item for item in transforms if isinstance(item, WeightConverter)]
    prefix = module.base_model_prefix

    def find_slot(name: str) -> str | None:
        is_stack = is_stack_name(name)  # We join and transpose those ourselves.
        name = _name_fused_stack(name) if is_stack else name
        slot, converted = rename_source_key(
            name, renamings, [] if is_stack else converters, prefix, slots
        )
        if slot not in slots:
            slot, converted = name, None
        return str(slot) if slot in slots and not converted else None

    sources: dict[str, list[str]] = {}
    unused = []
    for name in sorted(model.views):  # so a gate comes before its up projection
        slot = find_slot(name)
        if slot is None or (slot in sources and not is_stack_name(name)):
            unused.append(name)
        else:
            sources.setdefault(slot, []).append(name)
    if needed := list(_list_needed(module, model, unused)):
        others = f" and {len(needed) - 1} more" if needed[1:] else ""
        cause = f"{type(module).__name__} has no place for the tensor {quote(needed[0])}{others}"
        raise _refuse(model, cause)
    return sources


def _list_needed(module: Any, model: Model, names: list[str]) -> Iterator[str]:
    """Yield those of the names that would take part in predicting the next token of a text."""
    classifier = Classifier(model)
    ignored = [*_COMPUTED, *(module._keys_to_ignore_on_load_unexpected or ())]
    block_count = getattr(module.config.get_text_config(), "num_hidden_layers", math.inf)
    for name in names:
        place = classifier.find_place(name)
        # A block after the last one drafts further tokens.
        is_draft = place.block is not None and place.block >= block_count
        is_ignored = any(re.search(pattern, name) for pattern in ignored)
        if place.tower == Tower.TEXT and not is_draft and not is_ignored:
            yield name


def _are_experts_transposed(
    slot: str, slots: Mapping[str, Any], parts: Mapping[str, list[Matrix]]
) -> bool:
    """Of a block's two stacks at most one is square, so the other tells how both lie."""
    group = slot.rpartition(".")[0]
    stacks = [name for name in (f"{group}.gate_up_proj", f"{group}.down_proj") if name in parts]
    return any(slots[name].shape[-1] != parts[name][0].shape[-1] for name in stacks)


def load_weights(module: Any, model: Model, device: torch.device) -> dict[str, Tally]:
    """Put the model's tensors into the module, and return a tally for each, by its plain name."""
    slots = module.state_dict()
    sources = _match_names(module, model, slots)
    views = dict(model.views)
    paths = {child: path for path, child in module.named_modules()}
    head = f"{paths[module.get_output_embeddings()]}.weight"
    embedding = f"{paths[module.get_input_embeddings()]}.weight"
    if head not in sources and embedding in sources and head in module.all_tied_weights_keys:
        sources[head], views[TIED_HEAD] = [TIED_HEAD], views[sources[embedding][0]]

    tallies = {name: Tally(view.shape) for name, view in views.items()}
    parts = {
        slot: [Matrix(views[name], tallies[name]) for name in names]
        for slot, names in sources.items()
    }
    for slot, empty in slots.items():
        if slot not in sources:
            error = InvalidError("source-is-model", "it is missing", file=model.name, tensor=slot)
            _put_tensor(module, slot, AbsentWeight(empty.shape, device, error))
            continue
        name, view = sources[slot][0], parts[slot][0].view
        if len(view.shape) < 2 or not empty.is_floating_point():
            dtype = F32 if empty.is_floating_point() else view.dtype
            weight = to_torch(view, dtype).to(device, empty.dtype)
        else:
            is_stack = is_stack_name(name) and len(view.shape) == 3
            is_transposed = is_stack and _are_experts_transposed(slot, slots, parts)
            weight = LazyWeight(parts[slot], device, is_transposed)
        if weight.shape != empty.shape:
            cause = f"its shape is {list(weight.shape)}, and the config's is {list(empty.shape)}"
            error = InvalidError("source-is-model", cause, file=model.name, tensor=name)
            weight = AbsentWeight(empty.shape, device, error)
        _put_tensor(module, slot, weight)
    return tallies
