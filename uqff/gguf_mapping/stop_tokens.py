"""The tokens that end a generation.

A checkpoint lists their ids. A GGUF has keys for three, and llama.cpp also stops at every token
whose text it knows.
"""

from collections.abc import Sequence

from uqff.errors import quote, warn_of_fault
from uqff.formats.gguf.schemas import Metadata
from uqff.gguf_mapping.tokenizer import END_ROLES, PREFIX

UNSTATED_ENDS = "_gguf_unstated_eos_token_id"
"""The entry of a generation config that lists the ids for which its GGUF had no key.

They get none in the next GGUF either, which therefore has the keys of the first.
"""

_STOP_TEXTS = frozenset(
    {
        "</s>",
        "<EOT>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<eos>",
        "<turn|>",
        "<|call|>",
        "<|calls|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|flush|>",
        "<|im_end|>",
        "<|return|>",
        "<|tool_response>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "[EOS]",
        "[EOT]",
        "_<EOT>",
    }
)
# Beside all the tokens of one of these sets, a token means something else, and is no stop token.
_EXEMPTIONS = (
    ({"<|call|>", "<|flush|>"}, "<|end|>"),
    ({"<|call|>", "<|return|>"}, "<|end|>"),
    ({"<|calls|>", "<|flush|>"}, "<|end|>"),
    ({"<|calls|>", "<|return|>"}, "<|end|>"),
    ({"<|tool_response>"}, "</s>"),
)


def list_known_stops(tokens: Sequence[str]) -> list[int]:
    """Return the ids at which llama.cpp stops because of their text."""
    ids = {text: number for number, text in enumerate(tokens) if text in _STOP_TEXTS}
    exempt = {text for others, text in _EXEMPTIONS if others <= ids.keys()}
    return [number for text, number in ids.items() if text not in exempt]


def put_stop_tokens(metadata: Metadata, ids: Sequence[int], unstated: Sequence[object]) -> None:
    """Give GGUF's three roles to those tokens that need them most, and warn of any that is lost.

    Args:
        metadata: Has the tokens already, and receives the keys.
        ids: The tokens that end a generation, the tokenizer's own first.
        unstated: What the generation config has under `UNSTATED_ENDS`.
    """
    tokens = metadata[f"{PREFIX}.tokens"]
    known = list_known_stops(tokens)
    wanted = [number for number in ids if number not in known or number not in unstated]
    # The first is the end of the text. After it, those that llama.cpp knows anyway can give way.
    ranked = wanted[:1] + sorted(wanted[1:], key=known.__contains__)
    chosen = ranked[: len(END_ROLES)]
    for role, number in zip(END_ROLES, filter(chosen.__contains__, wanted), strict=False):
        metadata.put(f"{PREFIX}.{role}_token_id", "u32", number)
    if lost := [tokens[number] for number in ranked[len(END_ROLES) :] if number not in known]:
        warn_of_fault(
            f"GGUF has keys for three stop tokens, so llama.cpp will not stop at {quote(lost)}"
        )
