"""The architectures that move between a checkpoint and GGUF, one row each, and the names of their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from uqff.errors import UnsupportedError, quote
from uqff.models.architectures import architecture, named, sizes
from uqff.models.modules import PROJECTIONS
from uqff.models.sizes import Config, Sizes

_TOP = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{side}_proj": f"attn_{side}" for side in ("q", "k", "v", "qkv")},
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _moe(block: str) -> dict[str, str]:
    experts = {f"{block}.experts.{name}": f"{_BLOCK[f'mlp.{name}']}_exps" for name in PROJECTIONS}
    return {f"{block}.gate": "ffn_gate_inp", **experts}


_FUSED = {"mlp.gate_up_proj": "ffn_up"}
_GEMMA_BLOCK = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LATENT_AND_SHARED = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_b_proj": "attn_kv_b",
    **{
        f"mlp.shared_expert{s}.{name}": f"{_BLOCK[f'mlp.{name}']}_shexp"
        for s in ("", "s")
        for name in PROJECTIONS
    },
}
_PLAIN = {"self_attn.dense": "attn_output", "mlp.fc1": "ffn_up", "mlp.c_fc": "ffn_up"}
_PLAIN |= {"mlp.fc2": "ffn_down", "mlp.c_proj": "ffn_down"}

_HF_BLOCK = re.compile(r"model\.layers\.([0-9]{1,9})\.(.+)", re.S)
_GGUF_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.(.+)", re.S)


@dataclass(frozen=True, slots=True)
class Names:
    """Keys, which are tensors' names without `.weight` or `.bias`. Where two share a GGUF key, the last is its."""

    block: Mapping[str, str]

    def to_gguf(self, key: str) -> str | None:
        if (match := _HF_BLOCK.fullmatch(key)) and match[2] in self.block:
            return f"blk.{match[1]}.{self.block[match[2]]}"
        return _TOP.get(key)

    def to_hf(self, key: str) -> str | None:
        match = _GGUF_BLOCK.fullmatch(key)
        table, prefix, wanted = (
            (self.block, f"model.layers.{match[1]}.", match[2]) if match else (_TOP, "", key)
        )
        return next(
            (prefix + name for name in reversed(list(table)) if table[name] == wanted), None
        )


ANY_NAMES = Names(
    _PLAIN | _FUSED | _moe("block_sparse_moe") | _moe("mlp") | _LATENT_AND_SHARED | _BLOCK
)
"""What llama.cpp calls the matrices of any architecture. It does not tell norms apart."""


@dataclass(frozen=True, slots=True)
class Dialect:
    model_type: str
    name: str  # the value of general.architecture, and the prefix of the model's keys
    defaults: Config  # what transformers assumes for a key that a config leaves out
    names: Names = field(default_factory=lambda: Names(_BLOCK))
    scalings: tuple[str, ...] = (
        "linear",
        "yarn",
    )  # of rope, that llama.cpp computes as transformers does
    biases: str = r"attn_[qkv]"  # the tensors that llama.cpp takes a bias for
    adjacent_rope: bool = False  # whether the rows of Q and K are reordered
    free_head_dim: bool = True  # whether it may differ from hidden_size / num_attention_heads
    experts_key: str | None = None  # in the config
    wide_blocks: int | None = (
        None  # Gemma: the depth at which llama.cpp scales queries by hidden_size / heads
    )

    @property
    def is_gemma(self) -> bool:
        return self.wide_blocks is not None

    def sizes(self, config: Config) -> Sizes:
        general = sizes(config)
        return Sizes(
            general.config,
            {"rms_norm_eps": 1e-6, "rope_theta": 1e4, **general.defaults, **self.defaults},
        )

    def query_scalar(self, c: Sizes) -> int:
        return c.hidden // c.heads if c.blocks == self.wide_blocks else c.head_dim


_CONTEXT = "max_position_embeddings"
_LLAMA = Dialect(
    "llama",
    "llama",
    {_CONTEXT: 2048},
    scalings=("linear", "yarn", "llama3"),
    biases=r"attn_([qkv]|output)|ffn_(gate|up|down)",
    adjacent_rope=True,
)
_QWEN: dict[str, Any] = {_CONTEXT: 32768, "sliding_window": 4096, "use_sliding_window": False}
_DENSE_QWEN = _QWEN | {"max_window_layers": 28}
_GEMMA: dict[str, Any] = {"sliding_window": 4096, "query_pre_attn_scalar": 256}
_GEMMA3 = Dialect(
    "gemma3_text",
    "gemma3",
    _GEMMA
    | {
        _CONTEXT: 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    },
    Names(_BLOCK | _GEMMA_BLOCK),
    ("linear",),
    wide_blocks=62,
)
_ROWS = (
    _LLAMA,
    replace(_LLAMA, model_type="mistral", defaults={_CONTEXT: 131072, "sliding_window": 4096}),
    replace(
        _LLAMA,
        model_type="mixtral",
        defaults={
            _CONTEXT: 131072,
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "num_experts_per_tok": 2,
        },
        names=Names(_BLOCK | _moe("block_sparse_moe")),
        experts_key="num_local_experts",
    ),
    Dialect(
        "smollm3",
        "smollm3",
        {
            _CONTEXT: 32768,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
        },
        adjacent_rope=True,
    ),
    Dialect("qwen2", "qwen2", _DENSE_QWEN, free_head_dim=False),
    Dialect("qwen3", "qwen3", _DENSE_QWEN),
    Dialect(
        "qwen3_moe",
        "qwen3moe",
        _QWEN | {"num_experts_per_tok": 8, "norm_topk_prob": False},
        Names(_BLOCK | _moe("mlp")),
        experts_key="num_experts",
    ),
    Dialect(
        "gemma2",
        "gemma2",
        _GEMMA | {_CONTEXT: 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        Names(_BLOCK | _GEMMA_BLOCK),
        ("linear",),
        wide_blocks=46,
    ),
    _GEMMA3,
    Dialect(
        "phi3",
        "phi3",
        {_CONTEXT: 4096, f"original_{_CONTEXT}": 4096, "rms_norm_eps": 1e-5},
        Names(_BLOCK | _FUSED),
        ("longrope",),
        free_head_dim=False,
    ),
)
DIALECTS = {row.model_type: row for row in _ROWS}


def dialect_of_config(config: Config | None) -> Dialect:
    known = architecture(config or {})
    if known is not None and (
        row := _GEMMA3 if known.name == "gemma3" else DIALECTS.get(known.name)
    ):
        return row
    found = "it has no config.json" if config is None else f"its architecture is {named(config)}"
    raise UnsupportedError(
        "gguf-architecture", f"{found}, and GGUF is written for {', '.join(DIALECTS)} only"
    )


def dialect_of_gguf(metadata: Mapping[str, Any]) -> Dialect | None:
    """A dense Mistral cannot be told from a Llama, and computes the same."""
    name = metadata.get("general.architecture")
    if name == "llama" and metadata.get("llama.expert_count"):
        return DIALECTS["mixtral"]
    return next((row for row in _ROWS if row.name == name), None)


def wrong_setting(key: str, value: object, instead: str) -> UnsupportedError:
    """For a config that llama.cpp would load without a word, and compute something else for."""
    message = f"{key} is {quote(value)} in config.json, and llama.cpp {instead}"
    return UnsupportedError("gguf-setting", message)
