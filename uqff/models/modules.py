"""The modules that transformer blocks are built from. Each lists its tensors, in the order of UQFF 0.x's records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from uqff.models.sizes import MAX_COUNT, Sizes

Shape = tuple[int, ...]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# The checkpoint's name for each projection of an expert, in the order of their records.
NUMBERED = (("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj"))
NAMED = tuple((name, name) for name in PROJECTIONS)


@dataclass(frozen=True, slots=True)
class Plain:
    """A tensor, under its whole name."""

    name: str
    shape: Shape


@dataclass(frozen=True, slots=True)
class Linear:
    """A matrix `key.weight`, and perhaps its bias. `records` says how 0.x stores it: `halves` is gate, then up."""

    key: str
    rows: int
    columns: int
    bias: bool = False
    records: Literal["one", "halves", "none"] = "one"


@dataclass(frozen=True, slots=True)
class Experts:
    """`count` gated MLPs under `key.<number>`."""

    key: str
    count: int
    width: int
    names: tuple[tuple[str, str], ...]


Part = Plain | Linear | Experts
Module = Callable[[Sizes, int], Iterator[Part]]  # from the config and the block's number


def norm(key: str, width: int, bias: bool = False) -> Iterator[Plain]:
    yield Plain(f"{key}.weight", (width,))
    if bias:
        yield Plain(f"{key}.bias", (width,))


@dataclass(frozen=True, slots=True)
class Attention:
    """Each switch is a key of the config, or a constant."""

    bias: str | bool = False
    output_bias: str | bool | None = None  # None: as the other projections
    output: str = "o_proj"
    head_norms: str | bool = False
    head_layernorms: str | bool = False
    gated: bool = False  # the query projection yields an output gate too
    sinks: bool = False

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        queries, keys, bias = c.heads * c.head_dim, c.kv_heads * c.head_dim, c.flag(self.bias)
        output_bias = bias if self.output_bias is None else c.flag(self.output_bias)
        yield Linear("self_attn.q_proj", queries * (2 if self.gated else 1), c.hidden, bias)
        yield Linear("self_attn.k_proj", keys, c.hidden, bias)
        yield Linear("self_attn.v_proj", keys, c.hidden, bias)
        yield Linear(f"self_attn.{self.output}", c.hidden, queries, output_bias)
        for side in "qk":
            if c.flag(self.head_norms):
                yield from norm(f"self_attn.{side}_norm", c.head_dim)
            if c.flag(self.head_layernorms):
                yield from norm(f"self_attn.{side}_layernorm", c.hidden // c.heads, bias=True)
        if self.sinks:
            yield Plain("self_attn.sinks", (c.heads,))


def fused_attention(c: Sizes, block: int) -> Iterator[Part]:
    yield Linear("self_attn.qkv_proj", (c.heads + 2 * c.kv_heads) * c.head_dim, c.hidden)
    yield Linear("self_attn.o_proj", c.hidden, c.heads * c.head_dim)


def latent_attention(c: Sizes, block: int) -> Iterator[Part]:
    plain, rotated, values = (
        c.size("qk_nope_head_dim"),
        c.size("qk_rope_head_dim"),
        c.size("v_head_dim"),
    )
    latent, bias = c.size("kv_lora_rank"), c.flag("attention_bias")
    if rank := c.size("q_lora_rank", 0):
        yield Linear("self_attn.q_a_proj", rank, c.hidden, bias)
        yield from norm("self_attn.q_a_layernorm", rank)
        yield Linear("self_attn.q_b_proj", c.heads * (plain + rotated), rank)
    else:
        yield Linear("self_attn.q_proj", c.heads * (plain + rotated), c.hidden)
    yield Linear("self_attn.kv_a_proj_with_mqa", latent + rotated, c.hidden, bias)
    yield from norm("self_attn.kv_a_layernorm", latent)
    yield Linear("self_attn.kv_b_proj", c.heads * (plain + values), latent)
    yield Linear("self_attn.o_proj", c.hidden, c.heads * values, bias)


def qwen_next_mixer(c: Sizes, block: int) -> Iterator[Part]:
    kind = c.kind("layer_types", block)
    if kind == "full_attention" or (
        kind is None and (block + 1) % c.size("full_attention_interval", 4) == 0
    ):
        yield from Attention("attention_bias", head_norms=True, gated=True)(c, block)
        return
    heads, head_dim = c.size("linear_num_value_heads"), c.size("linear_value_head_dim")
    keys, values = c.size("linear_num_key_heads") * c.size("linear_key_head_dim"), heads * head_dim
    yield Linear("linear_attn.in_proj_qkvz", 2 * (keys + values), c.hidden, records="none")
    yield Linear("linear_attn.in_proj_ba", 2 * heads, c.hidden, records="none")
    yield Plain(
        "linear_attn.conv1d.weight", (2 * keys + values, 1, c.size("linear_conv_kernel_dim"))
    )
    yield from (Plain(f"linear_attn.{name}", (heads,)) for name in ("A_log", "dt_bias"))
    yield from norm("linear_attn.norm", head_dim)
    yield Linear("linear_attn.out_proj", c.hidden, values)


def granite_mixer(c: Sizes, block: int) -> Iterator[Part]:
    if c.kind("layer_types", block) in ("attention", "full_attention"):
        yield from Attention("attention_bias")(c, block)
        return
    heads, inner, bias = (
        c.size("mamba_n_heads"),
        c.size("mamba_expand") * c.hidden,
        c.flag("mamba_proj_bias"),
    )
    convolved = inner + 2 * c.size("mamba_n_groups") * c.size("mamba_d_state")
    yield Linear("mamba.in_proj", inner + convolved + heads, c.hidden, bias, records="none")
    yield Plain("mamba.conv1d.weight", (convolved, 1, c.size("mamba_d_conv")))
    if c.flag("mamba_conv_bias"):
        yield Plain("mamba.conv1d.bias", (convolved,))
    yield from (Plain(f"mamba.{name}", (heads,)) for name in ("A_log", "D", "dt_bias"))
    yield from norm("mamba.norm", inner)
    yield Linear("mamba.out_proj", c.hidden, inner, bias, records="none")


def _gated(c: Sizes, key: str, width: int, bias: bool = False) -> Iterator[Part]:
    yield Linear(f"{key}.gate_proj", width, c.hidden, bias)
    yield Linear(f"{key}.up_proj", width, c.hidden, bias)
    yield Linear(f"{key}.down_proj", c.hidden, width, bias)


@dataclass(frozen=True, slots=True)
class GatedMlp:
    bias: str | bool = False

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        return _gated(c, "mlp", c.size("intermediate_size"), c.flag(self.bias))


@dataclass(frozen=True, slots=True)
class FusedMlp:
    records: Literal["one", "halves"]

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        yield Linear(
            "mlp.gate_up_proj", 2 * c.size("intermediate_size"), c.hidden, records=self.records
        )
        yield Linear("mlp.down_proj", c.hidden, c.size("intermediate_size"))


@dataclass(frozen=True, slots=True)
class PlainMlp:
    up: str
    down: str
    bias: str | bool

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        yield Linear(f"mlp.{self.up}", c.size("intermediate_size"), c.hidden, c.flag(self.bias))
        yield Linear(f"mlp.{self.down}", c.hidden, c.size("intermediate_size"), c.flag(self.bias))


@dataclass(frozen=True, slots=True)
class NumberedMoe:
    router_records: Literal["one", "none"]

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        count = c.size("num_local_experts", most=MAX_COUNT)
        yield Linear("block_sparse_moe.gate", count, c.hidden, records=self.router_records)
        yield Experts("block_sparse_moe.experts", count, c.size("intermediate_size"), NUMBERED)


def _routed(c: Sizes, count: int) -> Iterator[Part]:
    yield Plain("mlp.gate.weight", (count, c.hidden))
    yield Experts("mlp.experts", count, c.size("moe_intermediate_size"), NAMED)


@dataclass(frozen=True, slots=True)
class QwenMoe:
    shared: bool = False

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        # transformers 5 saves the count under the second name.
        key = (
            "num_local_experts"
            if c.get("num_experts") is None and c.get("num_local_experts")
            else "num_experts"
        )
        count = c.size(key, least=0, most=MAX_COUNT)
        if (
            not count
            or block in c.items("mlp_only_layers")
            or (block + 1) % c.size("decoder_sparse_step", 1)
        ):
            yield from GatedMlp()(c, block)
            return
        yield from _routed(c, count)
        if self.shared:
            yield from _gated(c, "mlp.shared_expert", c.size("shared_expert_intermediate_size"))
            yield Plain("mlp.shared_expert_gate.weight", (1, c.hidden))


@dataclass(frozen=True, slots=True)
class DeepseekMoe:
    corrected: bool  # whether the router's scores have a learned correction
    bias: str | bool = False

    def __call__(self, c: Sizes, block: int) -> Iterator[Part]:
        count, kind = c.count("n_routed_experts"), c.kind("mlp_layer_types", block)
        by_rule = (
            block >= c.count("first_k_dense_replace") and block % c.size("moe_layer_freq", 1) == 0
        )
        if not count or not (by_rule if kind is None else kind == "sparse"):
            yield from GatedMlp(self.bias)(c, block)
            return
        yield from _routed(c, count)
        # Only this method of choosing experts uses the correction, and older checkpoints of others lack it.
        if self.corrected and c.get("topk_method") in (None, "noaux_tc"):
            yield Plain("mlp.gate.e_score_correction_bias", (count,))
        if shared := c.count("n_shared_experts"):
            yield from _gated(
                c, "mlp.shared_experts", shared * c.size("moe_intermediate_size"), c.flag(self.bias)
            )


def granite_mlp(c: Sizes, block: int) -> Iterator[Part]:
    shared = c.size("shared_intermediate_size")
    yield Linear("shared_mlp.input_linear", 2 * shared, c.hidden)
    yield Linear("shared_mlp.output_linear", c.hidden, shared)
    if count := c.count("num_local_experts"):
        width = c.size("intermediate_size")
        yield Plain("block_sparse_moe.router.layer.weight", (count, c.hidden))
        yield Plain("block_sparse_moe.input_linear.weight", (count, 2 * width, c.hidden))
        yield Plain("block_sparse_moe.output_linear.weight", (count, c.hidden, width))


def gpt_oss_moe(c: Sizes, block: int) -> Iterator[Part]:
    count, width = c.size("num_local_experts", most=MAX_COUNT), c.size("intermediate_size")
    quantization = c.get("quantization_config")
    packed = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    yield Linear("mlp.router", count, c.hidden, bias=True, records="none")
    for name, rows, columns in (
        ("gate_up_proj", 2 * width, c.hidden),
        ("down_proj", c.hidden, width),
    ):
        if packed:
            yield Plain(f"mlp.experts.{name}_blocks", (count, rows, columns // 32, 16))
            yield Plain(f"mlp.experts.{name}_scales", (count, rows, columns // 32))
        else:
            yield Plain(f"mlp.experts.{name}", (count, columns, rows))
        yield Plain(f"mlp.experts.{name}_bias", (count, rows))
