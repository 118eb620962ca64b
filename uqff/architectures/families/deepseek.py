"""DeepSeek V2 and V3: latent attention, and mixtures of experts after a few dense blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from uqff.architectures.config_reader import ConfigReader, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.modules import GatedMlp, Switch, list_routed_experts, list_shared_expert
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.roles import Role
from uqff.architectures.rope import read_rope
from uqff.architectures.settings import Settings
from uqff.core.model import Config


def list_latent_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List attention whose keys and values, and mostly queries too, pass through a narrow rank."""
    hidden, heads, bias = settings.hidden, settings.heads, settings.get_flag("attention_bias")
    unrotated_dim = settings.get_size("qk_nope_head_dim")
    rotated_dim = settings.get_size("qk_rope_head_dim")
    value_dim = settings.get_size("v_head_dim")
    rank, query_rank = settings.get_size("kv_lora_rank"), settings.get_size("q_lora_rank", 0)

    query_rows = heads * (unrotated_dim + rotated_dim)
    if query_rank:
        yield Linear("self_attn.q_a_proj", Role.LATENT_QUERY_DOWN, query_rank, hidden, bias)
        yield from list_norm("self_attn.q_a_layernorm", Role.OTHER_NORM, query_rank)
        yield Linear("self_attn.q_b_proj", Role.LATENT_QUERY_UP, query_rows, query_rank)
    else:
        yield Linear("self_attn.q_proj", Role.QUERY, query_rows, hidden)

    down_rows, up_rows = rank + rotated_dim, heads * (unrotated_dim + value_dim)
    yield Linear(
        "self_attn.kv_a_proj_with_mqa", Role.LATENT_KEY_VALUE_DOWN, down_rows, hidden, bias
    )
    yield from list_norm("self_attn.kv_a_layernorm", Role.OTHER_NORM, rank)
    yield Linear("self_attn.kv_b_proj", Role.LATENT_KEY_VALUE_UP, up_rows, rank)
    yield Linear("self_attn.o_proj", Role.ATTENTION_OUTPUT, hidden, heads * value_dim, bias)


@dataclass(frozen=True)
class DeepseekMoe:
    """Routed and shared experts, or a dense MLP in the blocks that the config exempts."""

    has_score_correction: bool  # the router's scores have a learned offset
    bias: Switch = False

    def __call__(self, settings: Settings, block: int) -> Iterator[ModulePart]:
        count = settings.get_count("n_routed_experts")
        if not _is_sparse(settings, block) or not count:
            yield from GatedMlp(self.bias)(settings, block)
            return
        yield from list_routed_experts(settings, count)
        # Only this way of choosing experts uses the correction. Older checkpoints lack it.
        if self.has_score_correction and settings.get("topk_method") in (None, "noaux_tc"):
            yield Parameter("mlp.gate.e_score_correction_bias", Role.ROUTER, (count,))
        if shared := settings.get_count("n_shared_experts"):
            width = shared * settings.get_size("moe_intermediate_size")
            has_bias = settings.get_flag(self.bias)
            yield from list_shared_expert("mlp.shared_experts", settings, width, has_bias)


def _is_sparse(settings: Settings, block: int) -> bool:
    kind = settings.get_block_entry("mlp_layer_types", block)
    if kind is not None:
        return kind == "sparse"
    if block < settings.get_count("first_k_dense_replace"):
        return False
    return block % settings.get_size("moe_layer_freq", 1) == 0


def make_moe_example(sizes: Dimensions) -> dict[str, Any]:
    """Return the keys of a `DeepseekMoe` whose first block is dense."""
    return {
        "moe_intermediate_size": sizes.intermediate_size,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "n_routed_experts": sizes.experts,
        "n_shared_experts": 1,
        "first_k_dense_replace": min(1, sizes.layers - 1),
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "attention_bias": False,
    }


def make_latent_example(sizes: Dimensions) -> dict[str, Any]:
    """Return the keys of such a mixture with latent attention."""
    return make_moe_example(sizes) | {
        "num_key_value_heads": sizes.heads,
        "q_lora_rank": sizes.hidden_size,
        "kv_lora_rank": sizes.hidden_size,
        "qk_nope_head_dim": sizes.head_dim // 2,
        "qk_rope_head_dim": sizes.head_dim // 2,
        "v_head_dim": sizes.head_dim,
        "moe_layer_freq": 1,
    }


_V2_ROUTING = {"topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": False}
_V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DEFAULTS: Config = {"attention_bias": False, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_NEEDED_KEYS = list_needed_keys("attention_bias", without=("num_key_value_heads",))


def _restate_groups_and_yarn(settings: Settings) -> Config:
    """mistral.rs needs the groups of experts where there is but one, and both scales of YaRN."""
    keys: Config = {key: settings.get_size(key, 1) for key in ("n_group", "topk_group")}
    rope = read_rope(settings)
    if rope.get("rope_type") == "yarn":
        scales = {"mscale": 1.0, "mscale_all_dim": rope.get("mscale_all_dim") or 0.0}
        keys["rope_scaling"] = scales | settings.get("rope_scaling")
    return keys


def explain_uneven_heads(settings: Settings) -> Iterator[str]:
    """Tell of latent attention whose values have another size than its keys."""
    key_dim = settings.get_size("qk_nope_head_dim") + settings.get_size("qk_rope_head_dim")
    if settings.get_size("v_head_dim") != key_dim:
        yield (
            "on a CPU, mistral.rs fails at the first token unless v_head_dim is the sum of "
            "qk_nope_head_dim and qk_rope_head_dim"
        )


_READER = ConfigReader(
    needed_keys=_NEEDED_KEYS,
    rope_scalings=("yarn",),
    rope_kind_key="type",
    restate=_restate_groups_and_yarn,
    assume=lambda _: {"rope_interleave": True},
    explain=explain_uneven_heads,
)

DEEPSEEK_V2 = Architecture(
    name="deepseek_v2",
    class_name="DeepseekV2ForCausalLM",
    attention=list_latent_attention,
    mlp=DeepseekMoe(has_score_correction=False, bias="mlp_bias"),
    defaults=_DEFAULTS | {"max_position_embeddings": 2048},
    aliases={"n_routed_experts": "num_experts"},
    mistralrs=MistralRsLoader(config=_READER, honours_adjacent_rope=False),
    example=lambda sizes: make_latent_example(sizes) | _V2_ROUTING,
)

DEEPSEEK_V3 = Architecture(
    name="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    attention=list_latent_attention,
    mlp=DeepseekMoe(has_score_correction=True),
    # transformers has only this way of routing, and so does not save the keys that name it.
    defaults=_DEFAULTS
    | _V3_ROUTING
    | {
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
    },
    aliases={"n_routed_experts": "num_local_experts"},
    mistralrs=MistralRsLoader(
        config=_READER._replace(
            needed_keys=(
                *_NEEDED_KEYS,
                *_V3_ROUTING,
                "first_k_dense_replace",
                "n_routed_experts",
                "num_experts_per_tok",
                "routed_scaling_factor",
            )
        ),
        honours_adjacent_rope=False,
    ),
    example=lambda sizes: make_latent_example(sizes) | _V3_ROUTING,
)

ARCHITECTURES = (DEEPSEEK_V2, DEEPSEEK_V3)
