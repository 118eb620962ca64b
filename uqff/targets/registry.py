"""The targets, by the name of the format that each writes."""

from typing import Any

from uqff.targets.llama_cpp.gguf import LlamaCpp
from uqff.targets.mistralrs.version0 import MistralRs0
from uqff.targets.mistralrs.version1 import MistralRs1
from uqff.targets.target import Target
from uqff.targets.transformers import Transformers

TARGETS: dict[str, type[Target[Any]]] = {
    "uqff": MistralRs1,
    "uqff-0": MistralRs0,
    "safetensors": Transformers,
    "gguf": LlamaCpp,
}
