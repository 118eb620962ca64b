"""Gemma 3n, Gemma 4 and DiffusionGemma.

Their last blocks may use the keys and values of earlier ones, and each block may get a small
embedding of the token beside its input. Unlike those of earlier Gemmas, their norms do not add 1.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.description import FOUR_NORMS, Architecture, MistralRsLoader
from uqff.architectures.modules import Attention, list_dense_mlp
from uqff.architectures.parts import (
    ExpertForm,
    FusedExperts,
    Linear,
    ModulePart,
    Parameter,
    Spare,
    list_norm,
)
from uqff.architectures.roles import Role, Tower
from uqff.architectures.rope import LOCAL_THETA, read_rope
from uqff.architectures.settings import Settings
from uqff.architectures.stand_in import StandIn
from uqff.core.arrange import Rows
from uqff.core.model import Config
from uqff.core.view import View
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

_ATTENTION = Attention(bias="attention_bias", head_norms=True)
_KEY_AND_VALUE_ROLES = (Role.KEY, Role.VALUE, Role.KEY_NORM)
_BLOCK_INPUT_WIDTH = "hidden_size_per_layer_input"
_TOWERS = {
    "model.vision_tower.": Tower.VISION,
    "model.vision_embedder.": Tower.VISION,
    "model.audio_tower.": Tower.AUDIO,
    "model.embed_vision.": Tower.PROJECTOR,
    "model.embed_audio.": Tower.PROJECTOR,
}
_DEFAULTS: Config = {
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    _BLOCK_INPUT_WIDTH: 256,
}


def _reuses_keys(settings: Settings, block: int) -> bool:
    return block >= settings.blocks - settings.get_count("num_kv_shared_layers")


def _list_sharing_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    """Published checkpoints hold the matrices for keys and values in the blocks that reuse, too."""
    for part in _ATTENTION(settings, block):
        ((key, role),) = part.list_roles()
        is_spare = role in _KEY_AND_VALUE_ROLES and _reuses_keys(settings, block)
        yield Spare(key, role) if is_spare else part


def _list_block_input(settings: Settings) -> Iterator[ModulePart]:
    """List what adds a block's own embedding of the token to the residual stream."""
    if width := settings.get_size(_BLOCK_INPUT_WIDTH, 0, least=0):
        yield Linear("per_layer_input_gate", Role.OTHER, width, settings.hidden)
        yield Linear("per_layer_projection", Role.OTHER, settings.hidden, width)
        yield from list_norm("post_per_layer_input_norm", Role.OTHER_NORM, settings.hidden)


def _list_block_embeddings(settings: Settings) -> Iterator[ModulePart]:
    if width := settings.get_size(_BLOCK_INPUT_WIDTH, 0, least=0):
        shape = (settings.get_size("vocab_size_per_layer_input"), settings.blocks * width)
        yield Parameter("embed_tokens_per_layer.weight", Role.PER_BLOCK_EMBEDDING, shape)
        yield Linear("per_layer_model_projection", Role.OTHER, shape[1], settings.hidden)
        yield from list_norm("per_layer_projection_norm", Role.OTHER_NORM, width)


def _list_3n_mlp(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List the MLP, and the small modules that update several residual streams from one."""
    hidden, rank = settings.hidden, settings.get_size("laurel_rank")
    streams = settings.get_count("altup_num_inputs")
    width = settings.select_block("intermediate_size", block).get_size("intermediate_size")
    yield from list_dense_mlp("mlp", settings, width)
    yield from _list_block_input(settings)
    yield Parameter("altup.correct_output_scale", Role.OTHER, (hidden,))
    yield Linear("altup.correction_coefs", Role.OTHER, streams, streams)
    yield Linear("altup.prediction_coefs", Role.OTHER, streams * streams, streams)
    yield Linear("altup.modality_router", Role.OTHER, streams, hidden)
    yield from list_norm("altup.router_norm", Role.OTHER_NORM, hidden)
    yield Linear("laurel.linear_left", Role.OTHER, rank, hidden)
    yield Linear("laurel.linear_right", Role.OTHER, hidden, rank)
    yield from list_norm("laurel.post_laurel_norm", Role.OTHER_NORM, hidden)


def _list_3n_other_parts(settings: Settings) -> Iterator[ModulePart]:
    yield from _list_block_embeddings(settings)
    for stream in range(settings.get_count("altup_num_inputs") - 1):
        for key in ("altup_projections", "altup_unembed_projections"):
            yield Linear(f"{key}.{stream}", Role.OTHER, settings.hidden, settings.hidden)


GEMMA3N = Architecture(
    name="gemma3n",
    class_name="Gemma3nForConditionalGeneration",
    attention=_list_sharing_attention,
    mlp=_list_3n_mlp,
    norms=FOUR_NORMS,
    other_parts=_list_3n_other_parts,
    body="model.language_model.",
    defaults=_DEFAULTS
    | {
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        LOCAL_THETA: 1e4,
        "num_kv_shared_layers": 15,
        "altup_num_inputs": 4,
        "laurel_rank": 64,
    },
    is_tied_by_default=True,
    towers=_TOWERS,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=("num_key_value_heads", "num_kv_shared_layers", "max_position_embeddings"),
            rope_scalings=("linear",),
            restate=lambda settings: {
                LOCAL_THETA: read_rope(settings, "sliding_attention").get("rope_theta")
            },
        ),
        is_multimodal=True,
        plain_keys=r"\.(altup|laurel)\.|\.per_layer_(input_gate|projection)$|\.embedding$",
        needs_spares=True,
        assumes_tied=True,
    ),
    example=None,
)


def _is_global(settings: Settings, block: int) -> bool:
    """Tell whether a block of Gemma 4 attends to all tokens. The last one always does."""
    kind = settings.get_block_entry("layer_types", block)
    is_stated = (block + 1) % 6 == 0 if kind is None else kind == "full_attention"
    return is_stated or block == settings.blocks - 1


def _read_block_settings(settings: Settings, block: int) -> Settings:
    """Global blocks have heads of their own size, which transformers 5 lists block by block."""
    listed, changes = settings.get("per_layer_config"), {}
    if isinstance(listed, Mapping):
        numbers = (key for key in listed if key.isdecimal() and key.lstrip("0") == str(block or ""))
        changes = listed.get(next(numbers, None), {})
    elif _is_global(settings, block):
        changes = {"head_dim": settings.get("global_head_dim")}
        kv_heads = settings.get("num_global_key_value_heads")
        if kv_heads is not None and settings.get_flag("attention_k_eq_v"):
            changes["num_key_value_heads"] = kv_heads
    changes = changes if isinstance(changes, Mapping) else {}
    return Settings({**settings.config, **changes}, settings.defaults)


def _list_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    keys_are_values = settings.get_flag("attention_k_eq_v") and _is_global(settings, block)
    for part in _list_sharing_attention(_read_block_settings(settings, block), block):
        if not (keys_are_values and isinstance(part, Linear) and part.role == Role.VALUE):
            yield part


def _list_mlp(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List the dense MLP, and the experts that run beside it in a mixture."""
    hidden, width = settings.hidden, settings.get_size("intermediate_size")
    is_double = settings.get_flag("use_double_wide_mlp") and _reuses_keys(settings, block)
    yield from list_dense_mlp("mlp", settings, 2 * width if is_double else width)
    yield from _list_block_input(settings)
    yield Parameter("layer_scalar", Role.OTHER, (1,))
    if not settings.get_flag("enable_moe_block"):
        return
    count = settings.get_size("num_experts", most=MAX_BLOCKS_OR_EXPERTS)
    yield Linear("router.proj", Role.ROUTER, count, hidden)
    yield Parameter("router.scale", Role.ROUTER, (hidden,))
    yield Parameter("router.per_expert_scale", Role.ROUTER, (count,))
    yield FusedExperts("experts", count, hidden, settings.get_size("moe_intermediate_size"))
    for key in ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
        yield from list_norm(key, Role.OTHER_NORM, hidden)
    yield from list_norm("pre_feedforward_layernorm_2", Role.OTHER_NORM, hidden)


def _rename_expert_scales(views: dict[str, View], config: Config) -> None:
    """mistral.rs saves them under a name of its own. It loads them under either."""
    for name in [name for name in views if name.endswith(".moe.per_expert_scale")]:
        views.setdefault(name.replace(".moe.", ".router."), views.pop(name))


def restate_global_heads(settings: Settings) -> Config:
    """The runtimes have two keys for the heads of global blocks, and ignore `per_layer_config`."""
    last = _read_block_settings(settings, settings.blocks - 1)
    blocks = range(settings.blocks)
    kinds = ["full_attention" if _is_global(settings, n) else "sliding_attention" for n in blocks]
    keys = {"global_head_dim": last.head_dim, "layer_types": kinds}
    if last.kv_heads != settings.kv_heads:
        keys["num_global_key_value_heads"] = last.kv_heads
    return keys


_GEMMA4_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "global_head_dim": 512,
}
_GEMMA4_LOADER = MistralRsLoader(
    config=ConfigReader(needed_keys=("sliding_window",), restate=restate_global_heads),
    is_multimodal=True,
    assumes_tied=True,
    export_repairs=(_rename_expert_scales,),
)

_GEMMA4 = Architecture(
    name="gemma4",
    class_name="Gemma4ForConditionalGeneration",
    attention=_list_attention,
    mlp=_list_mlp,
    norms=FOUR_NORMS,
    expert_form=ExpertForm.FUSED,
    other_parts=_list_block_embeddings,
    body="model.language_model.",
    defaults=_GEMMA4_DEFAULTS,
    is_tied_by_default=True,
    towers=_TOWERS,
    mistralrs=_GEMMA4_LOADER,
    example=None,
)

_POSITIONS = "model.vision_embedder.pos_embedding"


def _repair_positions(views: dict[str, View], config: Config) -> None:
    """mistral.rs saves the table by axis, and not by position. It loads it in either order."""
    view = views.get(_POSITIONS)
    if (
        view is not None
        and view.size
        and len(view.shape) == 3
        and view.shape[0] == 2 != view.shape[1]
    ):
        _, positions, width = view.shape
        views[_POSITIONS] = Rows(
            view, (positions, 2, width), width, lambda rows: rows % 2 * positions + rows // 2
        )


_GEMMA4_UNIFIED = replace(
    _GEMMA4,
    name="gemma4_unified",
    class_name="Gemma4UnifiedForConditionalGeneration",
    renames={
        r"\.embed_vision\.(?=patch_|pos_)": ".vision_embedder.",
        r"\.embed_vision\.multimodal_embedder\.": ".embed_vision.",
    },
    defaults=_GEMMA4_DEFAULTS
    | {_BLOCK_INPUT_WIDTH: 0, "max_position_embeddings": 262144, "sliding_window": 1024},
    mistralrs=_GEMMA4_LOADER._replace(export_repairs=(_rename_expert_scales, _repair_positions)),
)


def _remove_towers(whole: Architecture, class_name: str) -> Architecture:
    """Describe a text model alone, which mistral.rs gets as a whole one that has no towers."""

    def stand_in(settings: Settings) -> StandIn:
        return StandIn(
            cause="mistral.rs looks for the tensors of Gemma 4 under the names of a whole model",
            change=f"as a {whole.name} without other towers",
            config={
                "model_type": whole.name,
                "architectures": [whole.class_name],
                "text_config": dict(settings.config),
            },
            renames={
                f"model.{key}": f"{whole.body}{key}"
                for key in ("embed_tokens", "layers.", "norm.", "per_layer_")
            },
        )

    return replace(
        whole,
        name=f"{whole.name}_text",
        class_name=class_name,
        body="model.",
        renames={},
        towers={},
        mistralrs=None,
        stand_in=stand_in,
    )


GEMMA4_TEXT = _remove_towers(_GEMMA4, "Gemma4ForCausalLM")
GEMMA4_UNIFIED_TEXT = _remove_towers(_GEMMA4_UNIFIED, "Gemma4UnifiedForCausalLM")
GEMMA4 = replace(_GEMMA4, text_model=GEMMA4_TEXT)
GEMMA4_UNIFIED = replace(_GEMMA4_UNIFIED, text_model=GEMMA4_UNIFIED_TEXT)


def _list_self_conditioning(settings: Settings) -> Iterator[ModulePart]:
    """List the MLP that feeds one step's guess at the tokens into the next step."""
    key = "self_conditioning"
    yield from list_dense_mlp(key, settings, settings.get_size("intermediate_size"))
    yield from list_norm(f"{key}.pre_norm", Role.OTHER_NORM, settings.hidden)


# Its encoder shares all weights with the decoder but for one factor in each block.
DIFFUSION_GEMMA = replace(
    _GEMMA4,
    name="diffusion_gemma",
    class_name="DiffusionGemmaForBlockDiffusion",
    other_parts=_list_self_conditioning,
    body="model.decoder.",
    defaults=_GEMMA4_DEFAULTS
    | {_BLOCK_INPUT_WIDTH: 0, "attention_k_eq_v": True, "enable_moe_block": True},
    towers={
        "model.encoder.vision_tower.": Tower.VISION,
        "model.encoder.embed_vision.": Tower.PROJECTOR,
    },
    mistralrs=_GEMMA4_LOADER._replace(plain_keys=r"\.embed_tokens$"),
)

ARCHITECTURES = (GEMMA3N, GEMMA4, GEMMA4_TEXT, GEMMA4_UNIFIED, GEMMA4_UNIFIED_TEXT, DIFFUSION_GEMMA)
