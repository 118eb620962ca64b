"""StarCoder2."""

from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.modules import Attention, UngatedMlp

STARCODER2 = Architecture(
    name="starcoder2",
    class_name="Starcoder2ForCausalLM",
    attention=Attention(bias="use_bias"),
    mlp=UngatedMlp("c_fc", "c_proj", bias="use_bias"),
    norms_have_bias=True,
    defaults={"use_bias": True},
    is_tied_by_default=True,
    mistralrs=MistralRsLoader(),
    example=lambda _: {
        "hidden_act": "gelu_pytorch_tanh",
        "norm_epsilon": 1e-5,
        "use_bias": True,
        "sliding_window": None,
    },
)

ARCHITECTURES = (STARCODER2,)
