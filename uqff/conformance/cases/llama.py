"""The parts of a whole export, for a Llama that is as small as its types allow."""

from typing import Any

from uqff.conformance.cases.layers import Layer, draw_ggml
from uqff.conformance.cases.packing import Entry, draw_entry, dump_json

_BLOCK = "model.layers.0"
_HIDDEN_SIZE = 32
_VOCABULARY_SIZE = 3

SHAPES = {
    "lm_head": (_VOCABULARY_SIZE, _HIDDEN_SIZE),
    f"{_BLOCK}.self_attn.q_proj": (8, _HIDDEN_SIZE),
    f"{_BLOCK}.self_attn.k_proj": (4, _HIDDEN_SIZE),
    f"{_BLOCK}.self_attn.v_proj": (4, _HIDDEN_SIZE),
    f"{_BLOCK}.self_attn.o_proj": (_HIDDEN_SIZE, 8),
    f"{_BLOCK}.mlp.gate_proj": (2, _HIDDEN_SIZE),
    f"{_BLOCK}.mlp.up_proj": (2, _HIDDEN_SIZE),
    f"{_BLOCK}.mlp.down_proj": (_HIDDEN_SIZE, 2),
}
"""The shape of each layer's weight, in the order of the 0.x records."""


def dump_config(**changes: Any) -> bytes:
    """Return the content of config.json, with some of its keys changed or added."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY_SIZE,
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": 2,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 4,
        "tie_word_embeddings": False,
    }
    return dump_json(config | changes)


def draw_layers() -> dict[str, Layer]:
    """Draw the linear layers: in q8_0 where a row is a whole block, and otherwise in bf16."""
    return {
        key: draw_ggml("q8_0" if shape[1] % 32 == 0 else "bf16", shape, seed=key)
        for key, shape in SHAPES.items()
    }


def draw_residual() -> dict[str, Entry]:
    """Draw the tensors that belong to no layer: the embedding and the norms."""
    shapes = {
        "model.embed_tokens": (_VOCABULARY_SIZE, _HIDDEN_SIZE),
        "model.norm": (_HIDDEN_SIZE,),
        f"{_BLOCK}.input_layernorm": (_HIDDEN_SIZE,),
        f"{_BLOCK}.post_attention_layernorm": (_HIDDEN_SIZE,),
    }
    return {f"{key}.weight": draw_entry("BF16", shape, seed=key) for key, shape in shapes.items()}
