"""Running mlx_lm in this process, on tiny models that transformers saves."""

import contextlib
import io

import numpy as np

from tests.interop import saved_models
from tests.interop.saved_models import rope, text
from tests.peers import need

_SHARED = (
    "llama smollm3 mistral mixtral phi3 gemma2 gemma3_text qwen2 qwen3 qwen3_moe hunyuan_v1_dense "
    "granitemoehybrid granitemoehybrid-dense granitemoehybrid-attention lfm2 lfm2_moe "
    "qwen3_next qwen3_5_text glm4_moe gemma4_text gemma4_unified_text "
    "gemma3 smolvlm qwen3_5_moe gemma4-moe"
)
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 8}
_YARN = _SCALED | {"rope_type": "yarn"}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [3.0] * 16}
RECIPES = {
    **{name: saved_models.RECIPES[name] for name in _SHARED.split()},
    "granite": text("Granite", saved_models.SCALES, rope(), intermediate_size=128, mlp_bias=True),
    "ministral3": text("Ministral3", rope(**_YARN, llama_4_scaling_beta=0.3)),
    "qwen3_5_moe_text": text("Qwen3_5Moe", saved_models.QWEN3_5, saved_models.SHARED_MOE),
    "llama-llama3": text("Llama", rope(**_LLAMA3)),
    "qwen3-yarn": text("Qwen3", rope(**_YARN)),
    "phi3-longrope": text("Phi3", rope(**_LONG), original_max_position_embeddings=8),
    "gemma": text("Gemma", rope()),
    "glm4": text("Glm4", rope(partial_rotary_factor=0.5)),
    "phi": text("Phi", rope(partial_rotary_factor=0.5)),
    "starcoder2": text("Starcoder2", rope()),
}
TOKENS = np.random.default_rng(0).integers(3, 256, (1, 12))


def core():
    mx = need("mlx.core")
    mx.disable_compile()  # On Linux each fused kernel costs a run of the C++ compiler.
    return mx


def load(folder):
    """Load a folder, which must have exactly the tensors that mlx_lm expects."""
    core()
    return need("mlx_lm.utils").load_model(folder)


def compute_logits(folder):
    """Run a folder in float32."""
    mx, (model, _) = core(), load(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(TOKENS)))


def convert(source, output, **options):
    """Do as the command `mlx_lm.convert` does."""
    core()
    with contextlib.redirect_stdout(io.StringIO()):
        need("mlx_lm").convert(str(source), str(output), **options)
    return output
