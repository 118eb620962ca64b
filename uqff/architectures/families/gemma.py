"""Gemma 1, 2 and 3, the last with or without its vision tower."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from uqff.architectures import siglip
from uqff.architectures.config_reader import (
    ConfigReader,
    find_interval,
    list_layer_types,
    list_needed_keys,
)
from uqff.architectures.description import FOUR_NORMS, Architecture, MistralRsLoader, add_towers
from uqff.architectures.example import (
    EXAMPLE_CONTEXT,
    IMAGE_END_ID,
    IMAGE_ID,
    IMAGE_START_ID,
    Dimensions,
    ExampleTowers,
)
from uqff.architectures.gguf_form import (
    WINDOW_KEY,
    GgufForm,
    GgufViews,
    TypedKey,
    make_setting_error,
    read_attention_bias,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, GatedMlp
from uqff.architectures.rope import LOCAL_THETA, read_rope
from uqff.architectures.settings import Settings
from uqff.architectures.stand_in import StandIn
from uqff.architectures.towers import CLIP_RENAMES, LLAVA_RENAMES, LLAVA_TOWERS
from uqff.core.arrange import Transposed
from uqff.core.model import Config
from uqff.core.view import View
from uqff.quant.codec import Shape

_GELU = "gelu_pytorch_tanh"
_ATTENTION_CAP, _FINAL_CAP = "attn_logit_softcapping", "final_logit_softcapping"
_USUAL_CAPS = {_ATTENTION_CAP: 50.0, _FINAL_CAP: 30.0}
_PATTERN_KEY = "attention.sliding_window_pattern"
_QUERY_SCALAR = "query_pre_attn_scalar"
# GGUF has no key for the scale of queries. llama.cpp knows the 27B models, whose scale is not
# their head size, by their depth.
_BLOCKS_OF_27B = {"gemma2": 46, "gemma3": 62}


def _name_activation(views: dict[str, View], config: Config) -> None:
    """mistral.rs takes only one of Gemma's two keys for it. transformers needs this one set."""
    if config.get("hidden_act", "") is None:
        config["hidden_act"] = config.pop("hidden_activation", None) or _GELU


def _make_gemma_example(sizes: Dimensions) -> dict[str, Any]:
    return {"head_dim": sizes.head_dim, "attention_bias": False, "hidden_act": _GELU}


def _restate_gemma_activation(settings: Settings) -> Config:
    """The first configs say `gelu` and mean its tanh form. mistral.rs refuses to see both keys."""
    stated = settings.get("hidden_act")
    activation = stated or settings.get("hidden_activation") or _GELU
    activation = _GELU if activation == "gelu" else activation
    if stated is None and settings.get("hidden_activation") == activation:
        return {}
    return {"hidden_act": activation, "hidden_activation": None}


_GEMMA_KEYS = list_needed_keys("attention_bias", "head_dim", without=("hidden_act",))

GEMMA = Architecture(
    name="gemma",
    class_name="GemmaForCausalLM",
    attention=Attention(bias="attention_bias"),
    mlp=GatedMlp(),
    norms_add_one=True,
    defaults={
        "head_dim": 256,
        "attention_bias": False,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    },
    is_tied_by_default=True,
    config_repairs=(_name_activation,),
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=_GEMMA_KEYS, rope_scalings=(), restate=_restate_gemma_activation
        )
    ),
    gguf=GgufForm(
        "gemma",
        readers=(read_attention_bias,),
        activation=_GELU,
        activation_aliases=("gelu",),  # The first configs say so, and mean the tanh form.
        is_always_tied=True,
        rope_scalings=("linear",),
    ),
    example=_make_gemma_example,
)


def _compute_query_scalar(gguf_name: str, settings: Settings) -> int:
    is_27b = settings.blocks == _BLOCKS_OF_27B[gguf_name]
    return settings.hidden // settings.heads if is_27b else settings.head_dim


def _write_attention_keys(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    scalar = _compute_query_scalar(form.name, settings)
    if settings.get(_QUERY_SCALAR) != scalar:
        raise make_setting_error(_QUERY_SCALAR, settings.get(_QUERY_SCALAR), f"would use {scalar}")
    if settings.get("use_bidirectional_attention"):
        instead = f"attends to earlier tokens only in a {form.name}"
        raise make_setting_error("use_bidirectional_attention", True, instead)
    yield WINDOW_KEY, "u32", settings.get_size("sliding_window")


def _read_attention_keys(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    return {_QUERY_SCALAR: _compute_query_scalar(keys.prefix, settings)}


def _write_gemma2_keys(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    if settings.get_list("layer_types") not in ([], list_layer_types(settings.blocks, 2)):
        instead = "gives a gemma2 a window in every other block"
        raise make_setting_error("layer_types", settings.get("layer_types"), instead)
    for key in _USUAL_CAPS:
        if settings.get(key) is None:
            raise make_setting_error(key, None, "always caps a gemma2")
        yield key, "f32", settings.get_real(key)


def _read_gemma2_keys(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    if keys.get_size(_PATTERN_KEY, 2) != 2:
        raise keys.make_unsupported_error(_PATTERN_KEY)
    caps = {key: keys.get_real(key, usual) for key, usual in _USUAL_CAPS.items()}
    return {"sliding_window": keys.get_size(WINDOW_KEY, 4096), **caps}


def _make_windowed_example(sizes: Dimensions) -> dict[str, Any]:
    return _make_gemma_example(sizes) | {
        "hidden_activation": _GELU,
        "sliding_window": EXAMPLE_CONTEXT,
        _QUERY_SCALAR: sizes.head_dim,
    }


_GEMMA2_GGUF = GgufForm(
    "gemma2",
    writers=(_write_attention_keys, _write_gemma2_keys),
    readers=(_read_attention_keys, read_attention_bias, _read_gemma2_keys),
    activation=_GELU,
    activation_key="hidden_activation",
    is_always_tied=True,
    rope_scalings=("linear",),
)
_WINDOWED_DEFAULTS: Config = {
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    _QUERY_SCALAR: 256,
}


def _restate_gemma2_activation(settings: Settings) -> Config:
    """transformers reads `hidden_activation` alone, and mistral.rs prefers `hidden_act`."""
    activation = settings.get("hidden_activation") or _GELU
    key = "hidden_activation" if settings.get("hidden_act") is None else "hidden_act"
    return {key: activation}


_GEMMA2_READER = ConfigReader(
    needed_keys=(*_GEMMA_KEYS, *_USUAL_CAPS, "sliding_window", _QUERY_SCALAR),
    rope_scalings=(),
    restate=_restate_gemma2_activation,
    assume=lambda settings: {"layer_types": list_layer_types(settings.blocks, 2)},
)

GEMMA2 = replace(
    GEMMA,
    name="gemma2",
    class_name="Gemma2ForCausalLM",
    norms=FOUR_NORMS,
    defaults=_WINDOWED_DEFAULTS
    | {"max_position_embeddings": 8192, "rope_theta": 1e4, **_USUAL_CAPS}
    | {"attention_bias": False, "num_key_value_heads": 4},
    config_repairs=(),
    mistralrs=MistralRsLoader(config=_GEMMA2_READER),
    gguf=_GEMMA2_GGUF,
    example=lambda sizes: _make_windowed_example(sizes) | _USUAL_CAPS,
)


def _list_patterned_blocks(settings: Settings) -> list[Any]:
    """The pattern is an interval, or a list that says for each block whether it has a window."""
    pattern = settings.get("sliding_window_pattern")
    if not isinstance(pattern, list):
        return list_layer_types(settings.blocks, settings.get_size("sliding_window_pattern"))
    has_window = [entry in (True, "sliding_attention") for entry in pattern]
    return ["sliding_attention" if slides else "full_attention" for slides in has_window]


def _find_window_pattern(settings: Settings) -> int:
    """Return the interval of the blocks without a window. llama.cpp needs it to be regular."""
    key, kinds = "layer_types", settings.get_list("layer_types")
    if not kinds:
        key = "sliding_window_pattern"
        kinds = _list_patterned_blocks(settings)
    pattern = kinds.index("full_attention") + 1 if "full_attention" in kinds else 0
    if pattern < 2 or kinds != list_layer_types(settings.blocks, pattern):
        instead = "needs blocks with a window, and one without at a fixed interval"
        raise make_setting_error(key, settings.get(key), instead)
    return pattern


def _write_gemma3_keys(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    pattern = _find_window_pattern(settings)
    local_rope = read_rope(settings, "sliding_attention")
    if local_rope.get("rope_type") != "default":
        key = "the rope_type of sliding_attention"
        raise make_setting_error(key, local_rope.get("rope_type"), "scales only global blocks")
    if settings.get(_ATTENTION_CAP) is not None:
        instead = "does not cap the attention of a gemma3"
        raise make_setting_error(_ATTENTION_CAP, settings.get(_ATTENTION_CAP), instead)
    yield _PATTERN_KEY, "u32", pattern
    yield "rope.freq_base_swa", "f32", local_rope.get_real("rope_theta")
    if settings.get(_FINAL_CAP) is not None:
        yield _FINAL_CAP, "f32", settings.get_real(_FINAL_CAP)


def _read_gemma3_keys(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    window = keys.get_size(WINDOW_KEY, 0, least=0)
    is_listed = isinstance(keys.get(_PATTERN_KEY), list)  # llama.cpp ignores a list
    pattern = 6 if is_listed else keys.get_size(_PATTERN_KEY, 6)
    return {
        "sliding_window": window or settings.get_size("max_position_embeddings"),
        "sliding_window_pattern": pattern if window else 1,
        "rope_local_base_freq": keys.get_real("rope.freq_base_swa", 10000.0),
        _FINAL_CAP: keys.get_real(_FINAL_CAP) if keys.get(_FINAL_CAP) else None,
    }


def _make_gemma3_example(sizes: Dimensions) -> dict[str, Any]:
    return _make_windowed_example(sizes) | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 1000000.0,
    }


def _choose_window_pattern(settings: Settings) -> int:
    kinds = settings.get_list("layer_types")
    if isinstance(settings.get("sliding_window_pattern"), list):
        return find_interval(kinds or _list_patterned_blocks(settings), "full_attention") or 1
    stated = settings.get_size("sliding_window_pattern")
    if not kinds or kinds == list_layer_types(settings.blocks, stated):
        return stated
    return find_interval(kinds, "full_attention") or stated


def _restate_gemma3(settings: Settings) -> Config:
    """Of the keys for which its loader has transformers' defaults, state those that differ."""
    keys = {
        "sliding_window_pattern": _choose_window_pattern(settings),
        LOCAL_THETA: read_rope(settings, "sliding_attention").get("rope_theta"),
    }
    return {key: value for key, value in keys.items() if value != settings.get(key)}


def _assume_regular_windows(settings: Settings) -> Config:
    return {"layer_types": list_layer_types(settings.blocks, _choose_window_pattern(settings))}


GEMMA3_READER = ConfigReader(
    needed_keys=("hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window"),
    rope_scalings=("linear",),
    restate=_restate_gemma3,
    assume=_assume_regular_windows,
)


def _stand_in_for_encoder(settings: Settings) -> StandIn | None:
    """In EmbeddingGemma, half of the window lies on each side of a token."""
    if not settings.get_flag("use_bidirectional_attention"):
        return None
    reach = settings.get_size("sliding_window") // 2 + 1
    return StandIn(
        cause="mistral.rs gives the whole sliding_window to each side, and transformers half",
        change=f"with a sliding_window of {reach}",
        config={"sliding_window": reach},
    )


GEMMA3_TEXT = replace(
    GEMMA2,
    name="gemma3_text",
    class_name="Gemma3ForCausalLM",
    attention=Attention(bias="attention_bias", head_norms=True),
    # Published configs with vision leave out every size that equals its default.
    defaults=_WINDOWED_DEFAULTS
    | {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    },
    mistralrs=MistralRsLoader(
        config=GEMMA3_READER,
        is_multimodal=True,
        embedding_class="Gemma3TextModel",
        assumes_tied=True,
    ),
    stand_in=_stand_in_for_encoder,
    gguf=_GEMMA2_GGUF._replace(
        name="gemma3",
        writers=(_write_attention_keys, _write_gemma3_keys),
        readers=(_read_attention_keys, read_attention_bias, _read_gemma3_keys),
        is_always_tied=False,
    ),
    example=_make_gemma3_example,
)

_PROJECTOR = "multi_modal_projector.mm_input_projection_weight"
_EXAMPLE_IMAGE_TOKENS = 4


def _repair_projector(views: dict[str, View], config: Config) -> None:
    """From 0.7.0 on mistral.rs gave the projector a suffix, and that release also transposed it."""
    view = views.get(f"{_PROJECTOR}.weight")
    if view is None or len(view.shape) != 2:
        return
    hidden = Settings(config["text_config"], GEMMA3_TEXT.defaults).hidden
    if view.shape.count(hidden) == 1:  # a square one cannot be told from its transpose
        del views[f"{_PROJECTOR}.weight"]
        views.setdefault(_PROJECTOR, view if view.shape[1] == hidden else Transposed(view))


def _list_example_vision(text_width: int) -> dict[str, Shape]:
    return siglip.list_example_shapes("vision_tower.vision_model.") | {
        _PROJECTOR: (siglip.EXAMPLE_WIDTH, text_width),
        "multi_modal_projector.mm_soft_emb_norm.weight": (siglip.EXAMPLE_WIDTH,),
    }


GEMMA3 = add_towers(
    GEMMA3_TEXT,
    name="gemma3",
    class_name="Gemma3ForConditionalGeneration",
    prefix="language_model.",
    renames=LLAVA_RENAMES | CLIP_RENAMES,
    towers=LLAVA_TOWERS,
    mistralrs=MistralRsLoader(
        config=GEMMA3_READER,
        is_multimodal=True,
        assumes_tied=True,
        export_repairs=(_repair_projector,),
    ),
    example=_make_gemma3_example,
    example_towers=ExampleTowers(
        config={
            "vision_config": siglip.EXAMPLE_CONFIG,
            "mm_tokens_per_image": _EXAMPLE_IMAGE_TOKENS,
            "boi_token_index": IMAGE_START_ID,
            "eoi_token_index": IMAGE_END_ID,
            "image_token_index": IMAGE_ID,
        },
        files={
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                **siglip.EXAMPLE_PREPROCESSING,
            },
            "processor_config.json": {
                "processor_class": "Gemma3Processor",
                "image_seq_length": _EXAMPLE_IMAGE_TOKENS,
            },
        },
        list_shapes=_list_example_vision,
    ),
)

ARCHITECTURES = (GEMMA, GEMMA2, GEMMA3_TEXT, GEMMA3)
