"""Tiny checkpoints that transformers cannot save whole, as it lacks the class or the tower.

Each has a text model that transformers saved. The rest is put beside it, with the names and shapes
that mistral.rs asks for. A tower of a fixed, large size holds zeros.
"""

import json
from unittest import mock

from tests.interop import saved_models
from tests.interop.saved_models import RECIPES, TEXT, VISION, VOCABULARY
from tests.peers import need

HIDDEN = TEXT["hidden_size"]


def _noise(*shape):
    torch = need("torch")
    return (0.07 * torch.randn(shape)).to(torch.bfloat16)


def _zeros(*shape):
    torch = need("torch")
    return torch.zeros(shape, dtype=torch.bfloat16)


def _linear(key, rows, columns):
    return {f"{key}.weight": _noise(rows, columns), f"{key}.bias": _noise(rows)}


def _under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _assemble(folder, recipe, change, files=None):
    """Save a recipe, and let `change` make other tensors of it and alter its config in place."""
    model, safetensors = saved_models.save(recipe, folder), need("safetensors.torch")
    config = json.loads((folder / "config.json").read_text())
    tensors = change(safetensors.load_file(folder / "model.safetensors"), config)
    (folder / "model.safetensors").unlink()  # the tensors are still mapped from it
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in {"config.json": config, **(files or {})}.items():
        (folder / name).write_text(json.dumps(content))
    return model


def save_minicpmo(folder):
    def change(tensors, config):
        transformers, vision = need("transformers"), VISION | {"vision_use_head": False}
        tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**vision))
        config |= {"model_type": "minicpmo", "architectures": ["MiniCPMO"], "query_num": 4}
        config |= {"vision_config": vision, "vision_batch_size": 1}
        resampler = {
            "query": _noise(4, HIDDEN),
            "proj": _noise(HIDDEN, HIDDEN),
            "kv_proj.weight": _noise(HIDDEN, VISION["hidden_size"]),
            "attn.in_proj_weight": _noise(3 * HIDDEN, HIDDEN),
            "attn.in_proj_bias": _noise(3 * HIDDEN),
            **_linear("attn.out_proj", HIDDEN, HIDDEN),
        }
        for norm in ("ln_q", "ln_kv", "ln_post"):
            resampler |= {f"{norm}.weight": _noise(HIDDEN), f"{norm}.bias": _noise(HIDDEN)}
        towers = _under("vpm.", tower.state_dict()) | _under("resampler.", resampler)
        return _under("llm.", tensors) | towers

    return _assemble(folder, RECIPES["qwen2"], change, {"preprocessor_config.json": {}})


def save_phi3_v(folder):
    def change(tensors, config):
        transformers, width = need("transformers"), 1024
        sizes = {"num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4 * width}
        clip = transformers.CLIPVisionConfig(
            hidden_size=width, image_size=336, patch_size=14, **sizes
        )
        with need("torch").device("meta"):
            shapes = transformers.CLIPVisionModel(clip).state_dict()
        tower = {name: _zeros(*tensor.shape) for name, tensor in shapes.items()}
        config |= {"model_type": "phi3_v", "architectures": ["Phi3VForCausalLM"]}
        config["embd_layer"] = {"projection_cls": "mlp"}
        config["img_processor"] = {
            "name": "clip_vision_model",
            "image_dim_out": width,
            "num_img_tokens": 144,
        }
        rest = _linear("img_projection.0", HIDDEN, width) | _linear(
            "img_projection.2", HIDDEN, HIDDEN
        )
        rest |= _under("img_processor.vision_model.", tower)
        return tensors | _under("model.vision_embed_tokens.", rest)

    files = {"preprocessor_config.json": {"num_crops": 4, "num_img_tokens": 144}}
    return _assemble(folder, RECIPES["phi3"], change, files)


def save_phi4mm(folder):
    def change(tensors, config):
        config |= {"model_type": "phi4mm", "architectures": ["Phi4MMForCausalLM"], "embd_layer": {}}
        config["partial_rotary_factor"] = 1.0
        config["vision_lora"] = config["speech_lora"] = {
            "layer": "layers",
            "r": 32,
            "lora_alpha": 1,
        }
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            key, (rows, columns) = name.removesuffix(".weight"), tensors[name].shape
            tensors[f"{key}.base_layer.weight"] = tensors.pop(name)
            tensors[f"{key}.lora_A.vision.weight"] = _noise(32, columns)
            tensors[f"{key}.lora_B.vision.weight"] = _zeros(rows, 32)
        return tensors

    files = {
        "preprocessor_config.json": {
            "audio_compression_rate": 8,
            "audio_downsample_rate": 1,
            "audio_feat_stride": 1,
        }
    }
    return _assemble(folder, RECIPES["phi3"], change, files)


def _list_mobilenet():
    """Yield the names and shapes of MobileNetV5, the only vision tower that Gemma 3n has."""

    def convolve(key, rows, columns, kernel=1):
        yield f"{key}.conv.weight", (rows, columns, kernel, kernel)
        yield f"{key}.bn.weight", (rows,)

    def edge(width):
        yield from (("conv_exp.weight", (4 * width, width, 3, 3)), ("bn1.weight", (4 * width,)))
        yield from (("conv_pwl.weight", (128, 4 * width, 1, 1)), ("bn2.weight", (128,)))

    def bottleneck(width, out, growth, first_kernel=0, middle_kernel=0):
        yield from convolve("dw_start", width, 1, first_kernel) if first_kernel else ()
        yield from convolve("pw_exp", growth * width, width)
        yield from convolve("dw_mid", growth * width, 1, middle_kernel) if middle_kernel else ()
        yield from convolve("pw_proj", out, growth * width)
        yield "layer_scale.gamma", (out,)

    def attend(width, heads, head_dim, is_strided):
        yield from (("norm.weight", (width,)), ("layer_scale.gamma", (width,)))
        yield "attn.query.proj.weight", (heads * head_dim, width, 1, 1)
        yield "attn.output.proj.weight", (width, heads * head_dim, 1, 1)
        for key in ("attn.key", "attn.value"):
            yield f"{key}.proj.weight", (head_dim, width, 1, 1)
            if is_strided:
                yield f"{key}.down_conv.weight", (width, 1, 3, 3)
                yield f"{key}.norm.weight", (width,)

    def alternate(count, width, *attention):
        for _ in range(count):
            yield from (attend(width, *attention), bottleneck(width, width, 2))

    stages = [
        [edge(64), edge(128), edge(128)],
        [bottleneck(128, 256, 6, 3, 5), *(bottleneck(256, 256, 4, k) for k in (5, 3, 5, 3))],
        [
            bottleneck(256, 640, 6, 5, 5),
            *(bottleneck(640, 640, 4, 5) for _ in range(7)),
            bottleneck(640, 640, 1),
            *alternate(14, 640, 12, 64, True),
        ],
        [bottleneck(640, 1280, 6, 5, 5), *alternate(19, 1280, 16, 96, False)],
    ]
    for stage, blocks in enumerate(stages):
        for number, block in enumerate(blocks):
            yield from ((f"blocks.{stage}.{number}.{name}", shape) for name, shape in block)
    yield from convolve("conv_stem", 64, 3, 3)
    yield from convolve("msfa.ffn.pw_exp", 3840, 1920)
    yield from convolve("msfa.ffn.pw_proj", 2048, 3840)
    yield from (("conv_stem.conv.bias", (64,)), ("msfa.norm.weight", (2048,)))


def save_gemma3n(folder):
    """transformers needs timm for the vision tower, so it is given an empty one."""
    modeling = need("transformers.models.gemma3n.modeling_gemma3n")
    make, empty = modeling.AutoModel.from_config, need("torch").nn.Identity

    def make_without_vision(config, **options):
        return empty() if "vision" in config.model_type else make(config, **options)

    def change(tensors, config):
        tower = {name: _zeros(*shape) for name, shape in _list_mobilenet()}
        return tensors | _under("model.vision_tower.timm_model.", tower)

    recipe = saved_models.multimodal(
        "Gemma3n",
        saved_models.SHARED_KEYS | {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 32},
        "",
        processor={},
        audio_config={"hidden_size": 64, "conf_num_hidden_layers": 1},
    )
    with mock.patch.object(modeling.AutoModel, "from_config", make_without_vision):
        return _assemble(folder, recipe, change)


def save_voxtral(folder):
    """Write Mistral's own form, of which transformers has no part."""
    need("torch").manual_seed(0)
    sizes = {"dim": HIDDEN, "n_layers": 1, "head_dim": 32, "hidden_dim": 96, "n_heads": 4}
    sizes |= {"n_kv_heads": 4, "sliding_window": 512}
    block = {f"attention.w{side}.weight": _noise(HIDDEN, HIDDEN) for side in "qkvo"}
    block |= {f"feed_forward.w{n}.weight": _noise(96, HIDDEN) for n in (1, 3)}
    block["feed_forward.w2.weight"] = _noise(HIDDEN, 96)
    block |= {f"{name}_norm.weight": 1 + _noise(HIDDEN) for name in ("attention", "ffn")}
    decoder = _under("layers.0.", block) | {"norm.weight": 1 + _noise(HIDDEN)}
    encoder = _under("transformer.", {name: tensor.clone() for name, tensor in decoder.items()})
    for number, columns in enumerate((128, HIDDEN)):
        encoder[f"conv_layers.{number}.conv.weight"] = _noise(HIDDEN, columns, 3)
        encoder[f"conv_layers.{number}.conv.bias"] = _noise(HIDDEN)
    decoder["layers.0.ada_rms_norm_t_cond.0.weight"] = _noise(32, HIDDEN)
    decoder["layers.0.ada_rms_norm_t_cond.2.weight"] = _noise(HIDDEN, 32)
    inputs = _under("whisper_encoder.", encoder) | {
        "audio_language_projection.0.weight": _noise(HIDDEN, 4 * HIDDEN),
        "audio_language_projection.2.weight": _noise(HIDDEN, HIDDEN),
        "tok_embeddings.weight": _noise(VOCABULARY, HIDDEN),
    }
    sound = {"sampling_rate": 16000, "frame_rate": 12.5, "num_mel_bins": 128, "hop_length": 160}
    sound |= {"window_size": 400, "global_log_mel_max": 1.5}
    whisper = {
        "encoder_args": sizes | {"audio_encoding_args": sound},
        "downsample_args": {"downsample_factor": 4},
    }
    settings = sizes | {"vocab_size": VOCABULARY, "model_max_length": 2048}
    settings |= {"ada_rms_norm_t_cond": True, "multimodal": {"whisper_model_args": whisper}}

    folder.mkdir()
    tensors = decoder | _under("mm_streams_embeddings.embedding_module.", inputs)
    need("safetensors.torch").save_file(tensors, folder / "consolidated.safetensors")
    saved_models.write_side_files(
        RECIPES["llama"]._replace(files={"params.json": settings}), folder
    )
