"""Whether an export is tied. The engine goes by `tie_word_embeddings` alone, so the key must fit the tensors."""

import numpy as np

from uqff.core.model import Config
from uqff.core.view import View
from uqff.errors import quote, warn
from uqff.models.architectures import architecture, class_name, is_tied, text_config
from uqff.models.layout import Views, head_and_embedding, set_tied
from uqff.quant.dtypes import F32

_SAMPLE = 4096


def _look_alike(head: View, embedding: View) -> bool:
    """Planning must be quick, and a head that was trained apart differs everywhere, so three samples decide."""
    starts = {max(0, at) for at in (0, head.size // 2 // _SAMPLE * _SAMPLE, head.size - _SAMPLE)}
    spans = [(at, min(at + _SAMPLE, head.size)) for at in starts]
    return all(
        np.array_equal(head.read_values(*span, F32), embedding.read_values(*span, F32))
        for span in spans
    )


def _head_is_spare(head: View, embedding: View, config: Config, source: str) -> bool:
    if not is_tied(config) or head.shape != embedding.shape:
        return False
    if _look_alike(head, embedding):
        return True
    # A default, or a key that the text model's own contradicts, is too little reason to lose a matrix.
    stated = [level.get("tie_word_embeddings") for level in (config, text_config(config))]
    if True not in stated or False in stated:
        return False
    warn(
        f"{source} is tied by its config, yet {quote(head.name)} differs from the embedding; it is dropped, as "
        "mistral.rs drops it; to keep it, set tie_word_embeddings to false in config.json"
    )
    return True


def settle_tying(views: Views, config: Config, source: str) -> dict[str, str]:
    """Make tensors and config agree, in place. Return the names that this drops, with the reason."""
    (head, embedding), known = head_and_embedding(views), architecture(config) is not None
    if head is not None and embedding is not None:
        tied = _head_is_spare(views[head], views[embedding], config, source)
        set_tied(config, tied)
        if tied:
            del views[head]
            return {head: "tied to the embedding"}
    elif embedding is not None:
        # An unknown architecture may have a head under another name, which tying would make transformers overwrite.
        if known or sum(view.shape == views[embedding].shape for view in views.values()) == 1:
            if not is_tied(config) and class_name(config).endswith("CausalLM"):
                warn(
                    f"{source} has no lm_head.weight, though its config is untied; the embedding serves as the head"
                )
            set_tied(config, True)
    elif head is not None and known and is_tied(config):
        # Of two names for one tensor, safetensors' save_model keeps the head's.
        embedding = head.replace("lm_head", "model.embed_tokens")
        views[embedding] = views.pop(head)
        set_tied(config, True)
        return {head: f"stored as {embedding}, to which it is tied"}
    return {}
