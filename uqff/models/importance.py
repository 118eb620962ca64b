"""Finding a layer's entry in an importance matrix, whose names are the engine's or llama.cpp's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from uqff.formats.imatrix import Entries
from uqff.models.gguf.dialects import ANY_NAMES
from uqff.quant.codec import Importance

# Projections that are fed the same activations can stand in for each other, fused or not.
_SAME_INPUT = {
    r"attn_[qkv]$": "attn_qkv",
    r"attn_qkv$": "attn_q",
    r"ffn_gate(?=_exps$|$)": "ffn_up",
    r"ffn_up(?=_exps$|$)": "ffn_gate",
    r"ffn_(gate|up)_exps$": "ffn_gate_up_exps",
}
_TEXT_MODEL = re.compile(r"^(model\.language_model\.|(language_model\.)?model\.|(?=layers\.))")


def _names(key: str) -> Iterator[str]:
    yield key
    if name := ANY_NAMES.to_gguf(_TEXT_MODEL.sub("model.", key).removeprefix("language_model.")):
        yield f"{name}.weight"
        yield from (
            f"{re.sub(pattern, other, name)}.weight" for pattern, other in _SAME_INPUT.items()
        )


@dataclass(slots=True)
class ImportanceMatrix:
    name: str
    entries: Entries

    def for_layer(self, key: str) -> Importance | None:
        return next((self.entries[name]() for name in _names(key) if name in self.entries), None)
