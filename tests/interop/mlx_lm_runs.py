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
    "gemma3 smolvlm"
)
RECIPES = {
    **{name: saved_models.RECIPES[name] for name in _SHARED.split()},
    "granite": text("Granite", saved_models.SCALES, rope(), intermediate_size=128, mlp_bias=True),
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
