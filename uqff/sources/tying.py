"""Making a model's tensors and its config agree on whether the head is the embedding.

mistral.rs goes by `tie_word_embeddings` alone, and llama.cpp by whether there is a head. So a plain
model states the key, and has a head only if it is not tied. transformers uses a head that differs
from the embedding even if the config says that they are tied, so such a model becomes untied.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from uqff.architectures.registry import find_architecture, get_class_name
from uqff.architectures.tying import (
    TIE_KEY,
    find_head_and_embedding,
    is_tied,
    name_tied_embedding,
    set_tied,
)
from uqff.core.model import Model
from uqff.core.view import UNIT, View
from uqff.errors import quote, warn_of_fault
from uqff.formats.assets import CONFIG
from uqff.quant.dtypes import F32
from uqff.quant.floats import split_range


def settle_tying(model: Model) -> Model:
    """Return the model with its tying stated, and note a head that this drops in `dropped`."""
    if model.config is None:
        return model
    views, config, dropped = dict(model.views), dict(model.config), dict(model.dropped)
    head, embedding = find_head_and_embedding(views, config)
    is_known = find_architecture(config) is not None

    if head is not None and embedding is not None:
        tied = is_tied(config) and have_same_values(views[head], views[embedding])
        if is_tied(config) and not tied:
            change = f"set {TIE_KEY} to false, as {quote(head)} differs from the embedding"
            model = model.note_repair(CONFIG, change)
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


def find_trained_head(model: Model) -> str | None:
    """Return the name of a head that differs from the embedding, although the config ties them."""
    head, embedding = find_head_and_embedding(model.views, model.config)
    if head is None or embedding is None or not is_tied(model.config or {}):
        return None
    return None if have_same_values(model.views[head], model.views[embedding]) else head


def _may_have_other_head(views: Mapping[str, View], embedding: str) -> bool:
    """An unknown architecture may call its head otherwise. If tied, that would be overwritten."""
    shape = views[embedding].shape
    return any(view.shape == shape for name, view in views.items() if name != embedding)


def have_same_values(head: View, embedding: View) -> bool:
    """Compare every value, since a fine-tune may have trained only the rows of a few new tokens.

    A head that was trained as a whole differs in its first values, and so costs little to read.
    """
    if head.shape != embedding.shape:
        return False
    dtype = head.dtype if head.is_dense and head.codec == embedding.codec else F32
    return all(
        np.array_equal(
            head.read_values(start, stop, dtype), embedding.read_values(start, stop, dtype)
        )
        for start, stop in split_range(head.size, UNIT)
    )
