"""Tiny random checkpoints as transformers saves them, for the loaders of mistral.rs.

Their configs are left as transformers wrote them.
"""

import json
import shutil
from typing import NamedTuple

from tests.peers import need
from tests.support import TINY

VOCABULARY, FIRST_SPECIAL_ID = 320, 288


class Recipe(NamedTuple):
    model_class: str
    config: dict
    kind: str = "Plain"  # the class of `mistralrs.Which` that loads it
    special_tokens: tuple = ()  # numbered from FIRST_SPECIAL_ID on
    files: dict | None = None  # JSON side files, by name


TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
PICTURE = {"size": {"height": 56, "width": 56}}


def rope(**parameters):
    """No loader has this theta for a default, so it shows if one does not read it."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, **parameters}}


def text(model_class, *settings, **more):
    config = dict(TEXT)
    for part in (*settings, more):
        config |= part
    return Recipe(f"{model_class}ForCausalLM", config)


def multimodal(model_class, text_config, tokens, pictures=PICTURE, processor=None, **config):
    files = {"preprocessor_config.json": pictures}
    if processor is not None:
        files["processor_config.json"] = processor
    if "For" not in model_class:
        model_class += "ForConditionalGeneration"
    config["text_config"] = TEXT | text_config
    return Recipe(model_class, config, "MultimodalPlain", tuple(tokens.split()), files)


def number(*keys):
    return {key: FIRST_SPECIAL_ID + index for index, key in enumerate(keys)}


QWEN_PICTURE = {
    "patch_size": 14,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "min_pixels": 56 * 56,
    "max_pixels": 112 * 112,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": TEXT["hidden_size"],
    "patch_size": 14,
}
QWEN3_VISION = QWEN_VISION | {"num_position_embeddings": 16}
DEEP_VISION = QWEN3_VISION | {"deepstack_visual_indexes": [0]}
THREE_AXES = rope(mrope_section=[6, 5, 5])
LINEAR = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN3_5 = LINEAR | rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25, mrope_interleaved=True)
SHARED_MOE = MOE | {"shared_expert_intermediate_size": 64}
QWEN4 = {
    "head_dim": 64,
    **rope(mrope_section=[4, 2, 2], partial_rotary_factor=0.25, mrope_interleaved=True),
    "hc_lowrank": 32,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 512,
    "ngram_vocab_size_base": 64,
    "split_ngram_parts": 2,
}


def qwen(model_class, text_config, vision):
    ids = number("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    tokens = "<|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|>"
    return multimodal(model_class, text_config, tokens, QWEN_PICTURE, vision_config=vision, **ids)


WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
SHARED_KEYS = WINDOWS | {
    "num_hidden_layers": 4,
    "layer_types": WINDOWS["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
}
WIDE_HEADS = WINDOWS | {"global_head_dim": 64, "num_global_key_value_heads": 1}
GEMMA4_MOE = WIDE_HEADS | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA4_VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 64,
}
AUDIO = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def gemma4(model_class, text_config, vision=GEMMA4_VISION, **config):
    tokens = "<|image|> <|image> <image|> <|audio|> <|audio> <audio|> <|video|>"
    ids = number(
        *("image_token_id", "boi_token_id", "eoi_token_id"),
        *("audio_token_id", "boa_token_id", "eoa_token_index", "video_token_id"),
    )
    return multimodal(
        model_class, text_config, tokens, processor={}, vision_config=vision, **ids, **config
    )


def embedding(model_class, pooling, *settings):
    folders = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{type}"}
        for n, (path, type) in enumerate(folders.items())
    ]
    modes = "cls_token mean_tokens max_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    pooler = {f"pooling_mode_{mode}": mode == pooling for mode in modes.split()}
    pooler |= {"word_embedding_dimension": TEXT["hidden_size"], "include_prompt": True}
    files = {"modules.json": modules, "1_Pooling/config.json": pooler}
    return Recipe(model_class, text("", *settings).config, "Embedding", files=files)


CLIP = {"vision_config": VISION | {"model_type": "clip_vision_model"}} | number("image_token_index")
IDEFICS_TOKENS = "<image> <fake_token_around_image> <end_of_utterance>"
LFM2 = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32} | rope()
GRANITE = {
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
SCALES = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
NO_MOE = {"num_local_experts": 0, "num_experts_per_tok": 0}
GEMMA3 = {"num_hidden_layers": 6, "sliding_window": 64, "query_pre_attn_scalar": 32}
GEMMA3_ROPE = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    }
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
}
ONE_GROUP = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

RECIPES = {
    "llama": text("Llama", rope()),
    "smollm3": text("SmolLM3", rope()),
    "mistral": text("Mistral", rope()),
    "mixtral": text("Mixtral", rope(), LOCAL_MOE),
    "phi3": text("Phi3", rope()),
    "gemma2": text("Gemma2", rope()),
    "gemma3_text": text("Gemma3", GEMMA3, GEMMA3_ROPE)._replace(kind="MultimodalPlain"),
    "qwen2": text("Qwen2", rope()),
    "qwen3": text("Qwen3", rope()),
    "qwen3_moe": text("Qwen3Moe", rope(), MOE),
    "qwen3_next": text("Qwen3Next", rope(partial_rotary_factor=0.25), LINEAR, SHARED_MOE),
    "qwen3_5_text": text("Qwen3_5", QWEN3_5),
    "glm4_moe": text("Glm4Moe", rope(), ROUTED_MOE, attention_bias=True, use_qk_norm=True),
    "glm4_moe_lite": text("Glm4MoeLite", rope(), ROUTED_MOE, LATENT),
    "granitemoehybrid": text("GraniteMoeHybrid", GRANITE, LOCAL_MOE),
    "granitemoehybrid-dense": text("GraniteMoeHybrid", GRANITE, NO_MOE),
    "granitemoehybrid-attention": text(
        "GraniteMoeHybrid",
        GRANITE | NO_MOE | SCALES | rope(),
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        intermediate_size=64,
        tie_word_embeddings=True,
    ),
    "granite": text("Granite", SCALES, rope(), attention_bias=True, mlp_bias=True),
    "gemma4_text": text("Gemma4", WIDE_HEADS, SHARED_KEYS)._replace(kind="MultimodalPlain"),
    "gemma4_unified_text": text("Gemma4Unified", WIDE_HEADS)._replace(kind="MultimodalPlain"),
    "gpt_oss": text("GptOss", LOCAL_MOE),
    "hunyuan_v1_dense": text("HunYuanDenseV1", rope(rope_type="dynamic", alpha=50.0, factor=1.0)),
    "hunyuan_v1_moe": text("HunYuanMoEV1", rope(), num_experts=4, moe_topk=2),
    "lfm2": text("Lfm2", LFM2),
    "lfm2_moe": text("Lfm2Moe", LFM2, MOE, num_dense_layers=1),
    "qwen3-embedding": embedding("Qwen3Model", "lasttoken", rope()),
    "gemma3_text-embedding": embedding(
        "Gemma3TextModel", "mean_tokens", GEMMA3, {"use_bidirectional_attention": True}
    ),
    "qwen2_vl": qwen(
        "Qwen2VL",
        THREE_AXES,
        {"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": TEXT["hidden_size"]},
    ),
    "qwen2_5_vl": qwen("Qwen2_5_VL", THREE_AXES, QWEN_VISION | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": qwen("Qwen3VL", THREE_AXES, DEEP_VISION),
    "qwen3_vl_moe": qwen("Qwen3VLMoe", THREE_AXES | MOE, DEEP_VISION),
    "qwen3_5": qwen("Qwen3_5", QWEN3_5, QWEN3_VISION),
    "qwen3_5_moe": qwen("Qwen3_5Moe", QWEN3_5 | SHARED_MOE, QWEN3_VISION),
    "qwen4_exp": qwen("Qwen4Exp", QWEN3_5 | SHARED_MOE | QWEN4, QWEN3_VISION),
    "gemma3": multimodal(
        "Gemma3",
        GEMMA3 | GEMMA3_ROPE,
        "<image_soft_token> <start_of_image> <end_of_image>",
        processor={"image_seq_length": 4},
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        **number("image_token_index", "boi_token_index", "eoi_token_index"),
    ),
    "gemma4": gemma4("Gemma4", WIDE_HEADS | SHARED_KEYS | {"use_double_wide_mlp": True}),
    "gemma4-audio": gemma4(
        "Gemma4",
        WIDE_HEADS | SHARED_KEYS,
        GEMMA4_VISION | {"use_clipped_linears": True},
        audio_config=AUDIO | {"output_proj_dims": 64},
    ),
    "gemma4-moe": gemma4(
        "Gemma4",
        GEMMA4_MOE
        | {"enable_moe_block": True, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
    ),
    "gemma4_unified": gemma4(
        "Gemma4Unified",
        WIDE_HEADS,
        {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 64},
        audio_config={},
    ),
    "diffusion_gemma": gemma4("DiffusionGemmaForBlockDiffusion", GEMMA4_MOE, canvas_length=8),
    "llava": multimodal("Llava", rope() | {"model_type": "llama"}, "<image>", **CLIP),
    "llava_next": multimodal(
        "LlavaNext",
        rope() | {"model_type": "mistral"},
        "<image>",
        image_grid_pinpoints=[[56, 56]],
        **CLIP,
    ),
    "mistral3": multimodal(
        "Mistral3",
        rope() | {"model_type": "mistral", "sliding_window": None},
        "[IMG] [IMG_BREAK] [IMG_END]",
        {"size": {"longest_edge": 56}, "patch_size": 14},
        {
            "patch_size": 14,
            "spatial_merge_size": 2,
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
        vision_config=VISION | {"model_type": "pixtral", "head_dim": 32, "hidden_act": "silu"},
        **number("image_token_index"),
    ),
    "mllama": multimodal(
        "Mllama",
        rope() | {"cross_attention_layers": [1]},
        "<|image|>",
        PICTURE | {"max_image_tiles": 4},
        vision_config={key: value for key, value in VISION.items() if key != "num_attention_heads"}
        | {
            "attention_heads": 2,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 128,
        },
        **number("image_token_index"),
    ),
    "llama4": multimodal(
        "Llama4",
        rope()
        | {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 160},
        "<|patch|> <|image|>",
        processor={"patch_size": 14},
        vision_config=VISION
        | {"intermediate_size": 256, "vision_output_dim": 128}
        | {"projector_input_dim": 128, "projector_output_dim": 128},
        **number("image_token_index"),
    ),
    **{
        model_class.lower(): multimodal(
            model_class,
            rope() | {"model_type": text_type},
            IDEFICS_TOKENS,
            processor={"image_seq_len": 4},
            vision_config=VISION,
            **number("image_token_id"),
            **more,
        )
        for model_class, text_type, more in [
            (
                "Idefics2",
                "mistral",
                {"perceiver_config": {"hidden_size": 128, "resampler_depth": 1}},
            ),
            ("Idefics3", "llama", {"pad_token_id": 0}),
            ("SmolVLM", "llama", {"pad_token_id": 0}),
        ]
    },
    "lfm2_vl": multimodal(
        "Lfm2Vl",
        LFM2 | {"model_type": "lfm2"},
        "<image> <|image_start|> <|image_end|> <|img_thumbnail|>",
        vision_config=VISION
        | {"model_type": "siglip2_vision_model", "num_patches": 16, "vision_use_head": False},
        projector_hidden_size=64,
        **number("image_token_id"),
    ),
    "muse_glimmer": multimodal(
        "MuseGlimmer",
        rope() | {"num_hidden_layers": 4, "sliding_window": 64},
        "<|patch|> <|video|> <|image_start|> <|image_end|>",
        QWEN_PICTURE,
        {},
        vision_config=VISION | {"num_hidden_layers": 4, "pos_emb_height": 4, "pos_emb_width": 4},
        out_hidden_size=256,
        projector_hidden_size=64,
        **number("image_token_id", "video_token_id"),
    ),
}

_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or '' }}{% endfor %}{% endif %}{% endfor %}"
)


def build(recipe):
    """Return a model in BF16 whose weights are large enough for every one of them to matter."""
    torch, transformers = need("torch"), need("transformers")
    torch.manual_seed(0)
    model_class = getattr(transformers, recipe.model_class)
    model = model_class(model_class.config_class(**json.loads(json.dumps(recipe.config))))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.07)
            elif not name.endswith(("A_log", "dt_bias")):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for buffer in model.buffers():
            if buffer.is_floating_point():
                buffer.nan_to_num_(posinf=30, neginf=-30)  # bounds, which training would have set
    return model.to(torch.bfloat16).eval()


def write_side_files(recipe, folder):
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    fillers = [f"<spare{n}>" for n in range(VOCABULARY - FIRST_SPECIAL_ID)]
    for id, token in zip(
        range(FIRST_SPECIAL_ID, VOCABULARY), [*recipe.special_tokens, *fillers], strict=False
    ):
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": id, "content": token}
        )
    settings = json.loads((TINY / "tokenizer_config.json").read_text())
    settings["chat_template"] = _TEMPLATE
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings, **(recipe.files or {})}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    shutil.copy(TINY / "generation_config.json", folder)


def save(recipe, folder, **options):
    """Save a recipe's checkpoint, and return its model in float32."""
    model = build(recipe)
    model.save_pretrained(folder, **options)
    write_side_files(recipe, folder)
    return load(recipe, folder)


def load(recipe, folder):
    """Load a folder that must lack nothing."""
    model, notes = getattr(need("transformers"), recipe.model_class).from_pretrained(
        folder, dtype=need("torch").float32, attn_implementation="eager", output_loading_info=True
    )
    assert not notes["missing_keys"], notes
    return model
