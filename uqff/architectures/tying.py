"""Tied weights: a model whose output head is its token embedding stores that matrix once."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from uqff.architectures.registry import find_architecture, get_class_name, get_text_config
from uqff.core.model import Config
from uqff.errors import quote

TIE_KEY = "tie_word_embeddings"
_OTHER_TASK = re.compile(r"For(\w*Classification|QuestionAnswering|\w*Reward\w*)$")


def is_tied(config: Mapping[str, Any]) -> bool:
    """Tell whether transformers takes the embedding for the head, by a key or by default."""
    for level in (config, get_text_config(config)):
        stated = level.get(TIE_KEY)
        if isinstance(stated, bool):
            return stated
    architecture = find_architecture(config)
    return architecture is not None and architecture.is_tied_by_default


def explain_other_head(config: Mapping[str, Any] | None) -> str | None:
    """Say so if a known model was trained with a head that does not predict tokens."""
    name = get_class_name(config or {})
    if find_architecture(config) is None or not _OTHER_TASK.search(name):
        return None
    return (
        f"it is a {quote(name)}, and only its architecture's language model can be run, "
        "so the output will be refused, or will write text and not do its task"
    )


def set_tied(config: Config, tied: bool) -> None:
    """State in a config, on both of its levels, whether the model is tied."""
    config[TIE_KEY] = tied
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {TIE_KEY: tied}


def find_head_and_embedding(
    names: Collection[str], config: Mapping[str, Any] | None
) -> tuple[str | None, str | None]:
    """Return the names of the head's and the embedding's weights, or None for one that is absent.

    They are found under any prefix. Of several, the one with the shortest name is the text model's.
    """

    def find(key: str) -> str | None:
        matches = (name for name in names if f".{name}".endswith(f".{key}.weight"))
        return min(matches, key=len, default=None)

    head, _, embedding = _get_keys(config)
    return find(head), find(embedding)


def name_tied_embedding(head_name: str, config: Mapping[str, Any] | None) -> str:
    """Return the name that the embedding has beside a head of this name."""
    head, body, embedding = _get_keys(config)
    return head_name.replace(head, body + embedding)


def _get_keys(config: Mapping[str, Any] | None) -> tuple[str, str, str]:
    known = find_architecture(config)
    if known is None:
        return "lm_head", "model.", "embed_tokens"
    return known.head, known.body, known.embedding
