"""Making a model's tensors and its config agree on whether the head is the embedding.

mistral.rs goes by `tie_word_embeddings` alone, and llama.cpp by whether there is a head. So a plain
model states the key, and has a head only if it is not tied.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from uqff.architectures.registry import find_architecture, get_class_name, get_text_config
from uqff.architectures.tying import (
    TIE_KEY,
    find_head_and_embedding,
    is_tied,
    name_tied_embedding,
    set_tied,
)
from uqff.core.model import Config, Model
from uqff.core.view import View
from uqff.errors import quote, warn_of_fault
from uqff.quant.dtypes import F32

_SAMPLE_SIZE = 4096


def settle_tying(model: Model) -> Model:
    """Return the model with its tying stated, and note a head that this drops in `dropped`."""
    if model.config is None:
        return model
    views, config, dropped = dict(model.views), dict(model.config), dict(model.dropped)
    head, embedding = find_head_and_embedding(views, config)
    is_known = find_architecture(config) is not None

    if head is not None and embedding is not None:
        tied = _is_head_spare(views[head], views[embedding], config, model.name)
        set_tied(config, tied)
        if tied:
            del views[head]
            dropped[head] = "tied to the embedding"
    elif embedding is not None and (is_known or not _may_have_other_head(views, embedding)):
        if not is_tied(config) and get_class_name(config).endswith("CausalLM"):
            warn_of_fault(
                f"{model.name} has no lm_head.weight, though its config is untied; "
                "the embedding serves as the head"
            )
        set_tied(config, True)
    elif head is not None and is_known and is_tied(config):
        # Of two names for one tensor, safetensors' `save_model` keeps the head's.
        embedding = name_tied_embedding(head, config)
        views[embedding] = views.pop(head)
        set_tied(config, True)
        dropped[head] = f"stored as {embedding}, to which it is tied"
    return replace(model, views=views, config=config, dropped=dropped)


def _may_have_other_head(views: Mapping[str, View], embedding: str) -> bool:
    """An unknown architecture may call its head otherwise. If tied, that would be overwritten."""
    shape = views[embedding].shape
    return any(view.shape == shape for name, view in views.items() if name != embedding)


def _is_head_spare(head: View, embedding: View, config: Config, source: str) -> bool:
    if not is_tied(config) or head.shape != embedding.shape:
        return False
    if _look_alike(head, embedding):
        return True
    # A default, or a key that the text model's own contradicts, is too weak to lose a matrix for.
    stated = [level.get(TIE_KEY) for level in (config, get_text_config(config))]
    if True not in stated or False in stated:
        return False
    warn_of_fault(
        f"{source} is tied by its config, yet {quote(head.name)} differs from the embedding; "
        "it is dropped, as mistral.rs drops it; "
        "to keep it, set tie_word_embeddings to false in config.json"
    )
    return True


def _look_alike(head: View, embedding: View) -> bool:
    """Planning must be quick, and a separate head differs everywhere, so three samples decide."""
    middle = head.size // 2 // _SAMPLE_SIZE * _SAMPLE_SIZE
    for start in {0, middle, max(0, head.size - _SAMPLE_SIZE)}:
        stop = min(start + _SAMPLE_SIZE, head.size)
        ours, theirs = (view.read_values(start, stop, F32) for view in (head, embedding))
        if not np.array_equal(ours, theirs):
            return False
    return True
