"""StarCoder2."""

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.modules import Attention, UngatedMlp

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
    example=lambda _: {
        "hidden_act": "gelu_pytorch_tanh",
        "norm_epsilon": 1e-5,
        "use_bias": True,
        "sliding_window": None,
    },
)

ARCHITECTURES = (STARCODER2,)
