"""Changes that keep JSON well-formed. Changing bytes at random seldom gets past the JSON parser."""

import json
import random
import struct
from collections.abc import Iterator
from typing import Any

_ODD_VALUES = """[null, true, false,
0, 1, 2, 3, -1, 33, 256, 65536, 2147483648, 4294967296, 18446744073709551615, 1e400, 0.5, -0.0,
"", "x", "..", "a/b", "U8", "F4", "F32", "U32", "llama", "gemma3", "qwen3_moe", "phi3", "adjacent",
"\\u001b[2J", "\\ud800", "\\u00b2",
[], [0], [1], [0, 0], [1, 1], [[]], ["x"], [null], {}, {"x": 1}, {"type": []}]"""
_KEYS = (
    *(
        "model_type",
        "architectures",
        "text_config",
        "head_dim",
        "num_key_value_heads",
        "tie_word_embeddings",
    ),
    *(
        "rope_scaling",
        "rope_parameters",
        "sliding_window",
        "layer_types",
        "quantization_config",
        "quant_method",
    ),
    *(
        "added_tokens",
        "chat_template",
        "bos_token",
        "eos_token_id",
        "metadata",
        "total_size",
        "__metadata__",
    ),
    *(
        "uqff.digests",
        "uqff.shard_count",
        "DCP_SHARDING_INFO",
        "weight",
        "x.weight",
        "x.weight.format",
        "x.bias",
        "0",
    ),
)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    # A vocabulary's hundreds of entries would crowd out everything else.
    keys = (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else []
    )
    for key in keys if len(keys) < 64 else keys[:3]:
        yield value, key
        yield from _places(value[key])


def _mutate_value(root: Any, chance: random.Random) -> None:
    if not (places := list(_places(root))):
        return
    (parent, key), (donor, donor_key) = chance.choice(places), chance.choice(places)
    odd, move = chance.choice(json.loads(_ODD_VALUES)), chance.randrange(8)
    if move == 0:
        del parent[key]
    elif move == 1 and isinstance(parent, dict):
        parent[chance.choice(_KEYS)] = odd if chance.random() < 0.7 else parent.pop(key)
    elif move == 2:
        parent[key] = json.loads(json.dumps(donor[donor_key]))
    elif move == 3 and isinstance(parent[key], str):  # some strings hold JSON themselves
        parent[key] = (_mutate_text(parent[key].encode(errors="replace"), chance) or b"").decode()
    else:
        parent[key] = odd


def _mutate_text(text: bytes, chance: random.Random) -> bytes | None:
    try:
        root = json.loads(text)
        _mutate_value(root, chance)
        return json.dumps(root).encode()
    except (ValueError, RecursionError):
        return None


def mutate_json(data: bytes, chance: random.Random) -> bytes | None:
    """Change one value in a safetensors header, or in a side file after its first byte.

    The result is None if the data is neither.
    """
    if text := _mutate_text(data[1:], chance):
        return data[:1] + text
    end = 8 + int.from_bytes(data[:8], "little")
    text = _mutate_text(data[8:end], chance)
    return text and struct.pack("<Q", len(text)) + text + data[end:]
