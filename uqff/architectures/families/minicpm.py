"""MiniCPM-o: a Qwen 2 with towers that see, hear and speak. mistral.rs runs the first of them."""

from dataclasses import replace

from uqff.architectures.description import MistralRsLoader
from uqff.architectures.families.qwen import QWEN2, QWEN2_READER
from uqff.architectures.roles import Tower

MINICPMO = replace(
    QWEN2,
    name="minicpmo",
    class_name="MiniCPMO",
    prefix="llm.",
    towers={
        "vpm.": Tower.VISION,
        "resampler.": Tower.PROJECTOR,
        "apm.": Tower.AUDIO,
        "audio_projection_layer.": Tower.PROJECTOR,
        "tts.": Tower.AUDIO,
    },
    mistralrs=MistralRsLoader(config=QWEN2_READER, is_multimodal=True, plain_keys=r"^resampler\."),
    gguf=None,
    example=None,
)

ARCHITECTURES = (MINICPMO,)
