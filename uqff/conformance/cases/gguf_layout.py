"""Cases that ask for a GGUF model in the Hugging Face layout, with its names and its values."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from uqff.conformance.cases.case import Case, Files, expect_refusal, expect_valid
from uqff.conformance.cases.gguf_packing import Value, pack_gguf, store_entry
from uqff.conformance.cases.packing import Entry, Shape, draw_entry, pack_entry

_HEAD_SIZE = 4
_MLP_SHAPES = {"gate": (4, 8), "up": (4, 8), "down": (8, 4)}
_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}

_accept = partial(
    expect_valid, rules=["gguf-model"], features=["hf-layout"], options={"layout": "hf"}
)
_refuse = partial(expect_refusal, features=["hf-layout"], options={"layout": "hf"})


class _Weight(NamedTuple):
    """A tensor of the checkpoint, with its name on either side."""

    gguf_name: str
    hf_name: str
    entry: Entry


def _draw_block_weight(gguf_name: str, hf_name: str, shape: Shape) -> _Weight:
    entry = draw_entry("F16", shape, seed=gguf_name)
    return _Weight(f"blk.0.{gguf_name}.weight", f"model.layers.0.{hf_name}.weight", entry)


_COMMON_WEIGHTS = [
    _Weight("token_embd.weight", "model.embed_tokens.weight", draw_entry("F16", (3, 8))),
    _Weight("output_norm.weight", "model.norm.weight", draw_entry("F16", (8,))),
    _draw_block_weight("attn_norm", "input_layernorm", (8,)),
    _draw_block_weight("attn_q", "self_attn.q_proj", (8, 8)),
    _draw_block_weight("attn_k", "self_attn.k_proj", (4, 8)),
    _draw_block_weight("attn_v", "self_attn.v_proj", (4, 8)),
    _draw_block_weight("attn_output", "self_attn.o_proj", (8, 8)),
]
_MLP_WEIGHTS = [
    _draw_block_weight(f"ffn_{name}", f"mlp.{name}_proj", shape)
    for name, shape in _MLP_SHAPES.items()
]
_LLAMA_MLP_NORM = _draw_block_weight("ffn_norm", "post_attention_layernorm", (8,))


def _make_keys(architecture: str, **changed_sizes: int) -> dict[str, Value]:
    sizes = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": 8,
        "feed_forward_length": 4,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        **changed_sizes,
    }
    return {
        "general.architecture": ("str", architecture),
        **{f"{architecture}.{name}": ("u32", size) for name, size in sizes.items()},
        f"{architecture}.attention.layer_norm_rms_epsilon": ("f32", 0.5),
    }


def _pack_model(keys: Mapping[str, Value], entries: Mapping[str, Entry]) -> Files:
    tensors = {name: store_entry(entry) for name, entry in entries.items()}
    return {"model.gguf": pack_gguf(keys, tensors)}


def _name_as_gguf(weights: Sequence[_Weight]) -> dict[str, Entry]:
    return {weight.gguf_name: weight.entry for weight in weights}


def _name_as_hf(weights: Sequence[_Weight]) -> dict[str, Entry]:
    return {weight.hf_name: weight.entry for weight in weights}


def _permute_queries_and_keys(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Put the rows of each head of Q and K in the order in which a GGUF Llama stores them."""
    permuted = dict(entries)
    for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):
        head_starts = range(0, entries[name].shape[0], _HEAD_SIZE)
        rows = [start + row for start in head_starts for row in (0, 2, 1, 3)]
        permuted[name] = entries[name].take_rows(rows)
    return permuted


def _generate_llama_cases() -> Iterator[Case]:
    weights = [*_COMMON_WEIGHTS, *_MLP_WEIGHTS, _LLAMA_MLP_NORM]
    keys, stored = _make_keys("llama"), _name_as_gguf(weights)
    files = _pack_model(keys, _permute_queries_and_keys(stored))
    yield _accept("hf-llama", "The rows of Q and K move.", files, _name_as_hf(weights))

    refuse = partial(_refuse, "invalid", "gguf-model")
    fewer_keys = {name: value for name, value in keys.items() if name != "llama.block_count"}
    yield refuse("hf-key-missing", "It lacks the block count.", _pack_model(fewer_keys, stored))
    files = _pack_model(keys, _name_as_gguf(weights[1:]))
    yield refuse("hf-tensor-missing", "It lacks the embedding.", files)
    files = _pack_model(_make_keys("llama", feed_forward_length=5), stored)
    yield refuse("hf-shape-wrong", "A key says 5, and the tensors 4.", files)

    refuse = partial(_refuse, "unsupported", "gguf-architecture")
    files = _pack_model(_make_keys("none"), stored)
    yield refuse("hf-architecture-unknown", "No architecture has this name.", files)
    files = _pack_model(keys, stored | {"blk.0.x.weight": draw_entry("F32", (2, 6))})
    yield refuse("hf-tensor-unknown", "A llama has no such tensor.", files)


def _make_mixtral_case() -> Case:
    router = _draw_block_weight("ffn_gate_inp", "block_sparse_moe.gate", (2, 8))
    weights = [*_COMMON_WEIGHTS, _LLAMA_MLP_NORM, router]
    stored, expected = _permute_queries_and_keys(_name_as_gguf(weights)), _name_as_hf(weights)
    for name, shape in _MLP_SHAPES.items():
        experts = [draw_entry("F16", shape, seed=f"{name} {number}") for number in range(2)]
        stack = Entry("F16", (2, *shape), b"".join(expert.data for expert in experts))
        stored[f"blk.0.ffn_{name}_exps.weight"] = stack
        for number, expert in enumerate(experts):
            key = f"model.layers.0.block_sparse_moe.experts.{number}.{_MIXTRAL_NAMES[name]}"
            expected[f"{key}.weight"] = expert
    files = _pack_model(_make_keys("llama", expert_count=2, expert_used_count=1), stored)
    return _accept("hf-mixtral", "Stacks become single experts.", files, expected)


def _make_gemma2_case() -> Case:
    weights = [
        *_COMMON_WEIGHTS,
        *_MLP_WEIGHTS,
        _draw_block_weight("post_attention_norm", "post_attention_layernorm", (8,)),
        _draw_block_weight("ffn_norm", "pre_feedforward_layernorm", (8,)),
        _draw_block_weight("post_ffw_norm", "post_feedforward_layernorm", (8,)),
    ]
    stored, expected = _name_as_gguf(weights), _name_as_hf(weights)
    for weight in weights:
        if "norm" in weight.gguf_name:
            numbers = weight.entry.read_numbers(8)
            stored[weight.gguf_name] = pack_entry("F32", (8,), [number + 1 for number in numbers])
            expected[weight.hf_name] = pack_entry("F32", (8,), numbers)
    files = _pack_model(_make_keys("gemma2"), stored)
    return _accept("hf-gemma2", "Norms lose the 1.", files, expected)


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `gguf` that need the feature `hf-layout`."""
    yield from _generate_llama_cases()
    yield _make_mixtral_case()
    yield _make_gemma2_case()
