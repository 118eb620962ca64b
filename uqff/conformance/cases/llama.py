"""The parts of a whole export, of a Llama that is as small as its types allow."""

from typing import Any

from uqff.conformance.cases.case import Listable
from uqff.conformance.cases.layers import Layer, ggml
from uqff.conformance.cases.packing import Entry, compact, dense

_BLOCK = "model.layers.0"
_HIDDEN, _VOCABULARY = 32, 3

# In the order of 0.x records.
SHAPES = {
    "lm_head": (_VOCABULARY, _HIDDEN),
    f"{_BLOCK}.self_attn.q_proj": (8, _HIDDEN),
    f"{_BLOCK}.self_attn.k_proj": (4, _HIDDEN),
    f"{_BLOCK}.self_attn.v_proj": (4, _HIDDEN),
    f"{_BLOCK}.self_attn.o_proj": (_HIDDEN, 8),
    f"{_BLOCK}.mlp.gate_proj": (2, _HIDDEN),
    f"{_BLOCK}.mlp.up_proj": (2, _HIDDEN),
    f"{_BLOCK}.mlp.down_proj": (_HIDDEN, 2),
}


def config(**changes: Any) -> bytes:
    sizes = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": 2,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 4,
        "tie_word_embeddings": False,
    }
    return compact(sizes | changes)


def layers() -> dict[str, Layer]:
    """q8_0 where the rows are long enough, else bf16."""
    return {
        key: ggml("bf16" if shape[1] % 32 else "q8_0", shape, key) for key, shape in SHAPES.items()
    }


def residual() -> dict[str, Entry]:
    norms = ("model.norm", f"{_BLOCK}.input_layernorm", f"{_BLOCK}.post_attention_layernorm")
    shapes = {"model.embed_tokens": (_VOCABULARY, _HIDDEN)} | dict.fromkeys(norms, (_HIDDEN,))
    return {f"{key}.weight": dense("BF16", shape, key) for key, shape in shapes.items()}


def entries(layers: dict[str, Layer]) -> dict[str, Entry]:
    """The entries of these layers in a 1.x shard, without the version."""
    return {
        name: part for key, layer in layers.items() for name, part in layer.entries(key).items()
    }


def tensors(layers: dict[str, Layer]) -> dict[str, Listable]:
    return {
        name: tensor for key, layer in layers.items() for name, tensor in layer.tensors(key).items()
    }
