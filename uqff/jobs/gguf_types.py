"""The types that a GGUF for llama.cpp can have."""

from pathlib import Path

from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.formats.gguf.writing import find_type_obstacle
from uqff.models.policy import fitted, portable_dense
from uqff.quant.codec import Codec, Family
from uqff.quant.types import TYPES


def check_choice(codec: Codec) -> None:
    if cause := find_type_obstacle(codec):
        raise ArgumentError(
            f"{cause}; choose from {', '.join(name for name in TYPES if not find_type_obstacle(TYPES[name]))}"
        )


def check_output(output: Path) -> None:
    if output.suffix.lower() in (".safetensors", ".uqff"):
        raise ArgumentError(f"GGUF goes into a folder or a .gguf file, not {output.name}")


def fitted_for_gguf(
    weight: View, codec: Codec, *, pinned: bool = False
) -> tuple[Codec, str | None]:
    """The nearest type that holds the layer, with the reason if it is another."""
    check_choice(codec)
    if codec.family != Family.MXFP4:
        return fitted(weight, codec)
    cause = codec.find_misfit(weight.shape)  # unlike the engine, llama.cpp runs experts in MXFP4
    return portable_dense(weight) if cause else codec, cause
