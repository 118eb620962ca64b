"""StarCoder2."""

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.gguf_form import (
    LAYER_NORM_EPSILON_KEY,
    QKV,
    GgufForm,
    check_window_unused,
    require_flag,
    state_keys,
)
from uqff.architectures.modules import Attention, UngatedMlp
from uqff.architectures.roles import NORMS, Role

STARCODER2 = Architecture(
    name="starcoder2",
    class_name="Starcoder2ForCausalLM",
    attention=Attention(bias="use_bias"),
    mlp=UngatedMlp("c_fc", "c_proj", bias="use_bias"),
    norms_have_bias=True,
    defaults={
        "hidden_act": "gelu_pytorch_tanh",
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "norm_epsilon": 1e-5,
        "rope_theta": 1e4,
        "use_bias": True,
    },
    is_tied_by_default=True,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys("norm_epsilon", "use_bias"),
            rope_scalings=(),
            assume=assume_even_heads,
        )
    ),
    gguf=GgufForm(
        "starcoder2",
        writers=(check_window_unused, require_flag("use_bias", True, "needs the biases of")),
        readers=(state_keys(use_bias=True, sliding_window=None),),
        activation="gelu_pytorch_tanh",
        activation_aliases=("gelu_new",),
        epsilon_key=LAYER_NORM_EPSILON_KEY,
        config_epsilon_key="norm_epsilon",
        biased_roles=QKV | NORMS | {Role.ATTENTION_OUTPUT, Role.UP, Role.DOWN},
        has_free_head_dim=False,
    ),
    example=lambda _: {
        "hidden_act": "gelu_pytorch_tanh",
        "norm_epsilon": 1e-5,
        "use_bias": True,
        "sliding_window": None,
    },
)

ARCHITECTURES = (STARCODER2,)
