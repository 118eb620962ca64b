"""Llama 3.2 Vision, in which some blocks attend to the image and not to the text."""

from collections.abc import Iterator

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.modules import Attention, GatedMlp
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.roles import Role, Tower
from uqff.architectures.settings import Settings
from uqff.architectures.towers import LLAVA_RENAMES


def _list_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    if block not in settings.get_list("cross_attention_layers"):
        yield from Attention()(settings, block)
        return
    for part in Attention()(settings, block):
        if isinstance(part, Linear):
            yield part._replace(key=part.key.replace("self_attn", "cross_attn"))
    yield from list_norm("cross_attn.q_norm", Role.QUERY_NORM, settings.head_dim)
    yield from list_norm("cross_attn.k_norm", Role.KEY_NORM, settings.head_dim)
    yield Parameter("cross_attn_attn_gate", Role.OTHER_ATTENTION, (1,))
    yield Parameter("cross_attn_mlp_gate", Role.OTHER_MLP, (1,))


MLLAMA = Architecture(
    name="mllama",
    class_name="MllamaForConditionalGeneration",
    attention=_list_attention,
    mlp=GatedMlp(),
    extra_embedding_rows=8,
    prefix="language_model.",
    renames=LLAVA_RENAMES,
    defaults={
        "hidden_act": "silu",
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38],
    },
    towers={"vision_model.": Tower.VISION, "multi_modal_projector.": Tower.PROJECTOR},
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys("cross_attention_layers"),
            rope_scalings=("llama3",),
            assume=assume_even_heads,
        ),
        is_multimodal=True,
        plain_keys=r"^multi_modal_projector|_positional_embedding\.",
    ),
    example=None,
)

ARCHITECTURES = (MLLAMA,)
