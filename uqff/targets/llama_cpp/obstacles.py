"""What keeps llama.cpp from running a GGUF that is sound as a file.

The limits of its file reader, such as the length of a name, are checked when a GGUF is opened.
Tensors that are missing or misshapen are found where a GGUF is read as a checkpoint.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.architectures.blueprint import Blueprint
from uqff.architectures.gguf_form import GgufForm
from uqff.architectures.roles import Role
from uqff.core.view import View
from uqff.errors import quote
from uqff.formats.gguf.schemas import Items, Metadata
from uqff.formats.templates import find_syntax_error
from uqff.gguf_mapping.forms import find_form_of_gguf, holds_model
from uqff.gguf_mapping.names import name_gguf_key
from uqff.gguf_mapping.regrouping import OLD_EXPERT, stack_old_experts
from uqff.gguf_mapping.settings import draw_gguf_blueprint
from uqff.gguf_mapping.tokenizer import PHI3_TOKENS, PREFIX, TEMPLATE_KEY, is_named_phi3
from uqff.gguf_mapping.typed_keys import find_usual_type
from uqff.quant.dtypes import F32
from uqff.targets.target import Obstacle, group_obstacles

_EMBEDDING = "token_embd.weight"
_ATTENTION_INPUT = re.compile(r"attn_(q|k|v|qkv)\.")
_SCALE = re.compile(r"\.(input_)?scale$")  # Any matrix may have these beside it.

# The keys that llama.cpp is known to need in their usual type. It passes over many others.
_STRICT_KEYS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.freq_base",
)


def find_gguf_obstacles(
    metadata: Mapping[str, Any], views: Mapping[str, View]
) -> Iterator[Obstacle]:
    """List the obstacles in a GGUF. Of an unknown architecture only the tokenizer is judged."""
    tokens = metadata.get(f"{PREFIX}.tokens")
    known = find_form_of_gguf(metadata) if holds_model(metadata, views) else None
    if isinstance(tokens, Items) and tokens.type == "str":
        yield from map(Obstacle, _explain_tokenizer(metadata, tokens))
        embedding = views.get(_EMBEDDING)
        if known and embedding is not None and embedding.shape[:-1] != (len(tokens),):
            yield Obstacle(
                f"it lists {len(tokens):,} tokens for an embedding of {list(embedding.shape)}, "
                "and llama.cpp needs one for each row"
            )
    elif known:
        yield Obstacle("it has no list of tokens, so llama.cpp cannot run it on text")
    yield from map(Obstacle, _explain_templates(metadata))
    if known:
        yield from map(Obstacle, _explain_key_types(metadata, known.form))
        yield from group_obstacles(_explain_tensors(metadata, views, known.form))


def _explain_tokenizer(metadata: Mapping[str, Any], tokens: list[str]) -> Iterator[str]:
    model = metadata.get(f"{PREFIX}.model")
    if model is None:
        yield f"it lacks the key {PREFIX}.model, without which llama.cpp refuses it"
    needs_merges = model == "gpt2" and metadata.get(f"{PREFIX}.pre") != "kimi-k2"
    if needs_merges and f"{PREFIX}.merges" not in metadata:
        yield f"it lacks the key {PREFIX}.merges, without which llama.cpp refuses its tokenizer"
    counts = Counter(tokens)
    # llama.cpp gives each empty token a text of its own.
    if repeated := [text for text, count in counts.items() if count > 1 and text]:
        yield f"the token {quote(repeated[0])} is listed more than once, on which llama.cpp aborts"
    if is_named_phi3(metadata) and (absent := [text for text in PHI3_TOKENS if text not in counts]):
        yield (
            "llama.cpp takes it for a Phi-3 by its general.name, "
            f"and then refuses it without the tokens {quote(absent)}"
        )


def _explain_templates(metadata: Mapping[str, Any]) -> Iterator[str]:
    for key, template in metadata.items():
        is_template = key.startswith(TEMPLATE_KEY) and isinstance(template, str)
        if is_template and (error := find_syntax_error(template)):
            yield f"the chat template in {quote(key)} does not parse ({quote(error)})"


def _explain_key_types(metadata: Mapping[str, Any], form: GgufForm) -> Iterator[str]:
    if not isinstance(metadata, Metadata):
        return
    for name in (*_STRICT_KEYS, form.epsilon_key):
        key = f"{form.name}.{name}"
        usual = find_usual_type(key)
        # Some sizes may be arrays, with an entry for each block.
        if key in metadata and (found := metadata.types[key]) not in (usual, "array"):
            yield f"the key {key} has the type {found}, and llama.cpp refuses any but {usual}"


def _explain_tensors(
    metadata: Mapping[str, Any], views: Mapping[str, View], form: GgufForm
) -> Iterator[tuple[str, str]]:
    blueprint = draw_gguf_blueprint(metadata, stack_old_experts(views))
    expected = None if blueprint is None else set(_list_expected(blueprint, form))
    for name, view in views.items():
        if OLD_EXPERT.fullmatch(name):
            yield (
                name,
                "llama.cpp no longer loads a tensor for each expert; uqff convert stacks them",
            )
        elif expected is not None and not _is_expected(name, expected, form):
            yield name, f"llama.cpp has no such tensor in a {form.name}, and so refuses the file"
        elif len(view.shape) == 1 and not (view.is_dense and view.dtype == F32):
            yield name, "llama.cpp aborts on a norm or a bias that is not f32"


def _list_expected(blueprint: Blueprint, form: GgufForm) -> Iterator[str]:
    for place in blueprint.list_places().values():
        key = name_gguf_key(place)
        if key is not None and not (place.role == Role.HEAD and form.is_always_tied):
            yield _unify_attention(f"{key}.weight")
            if place.role in form.biased_roles:
                yield _unify_attention(f"{key}.bias")


def _is_expected(name: str, expected: set[str], form: GgufForm) -> bool:
    if form.optional_tensors is not None and re.fullmatch(form.optional_tensors, name):
        return True
    return _unify_attention(_SCALE.sub(".weight", name)) in expected


def _unify_attention(name: str) -> str:
    """Give Q, K and V one name, since llama.cpp takes them both fused and apart."""
    return _ATTENTION_INPUT.sub("attn_qkv.", name)
