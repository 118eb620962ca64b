"""GGUF's names for tensors. A name says a tensor's role and block, whatever the architecture."""

import re
from collections.abc import Mapping

from uqff.architectures.blueprint import Blueprint
from uqff.architectures.guessing import USUAL_BLOCK_KEYS
from uqff.architectures.roles import Place, Role, Tower

_OUTER_KEYS = {Role.EMBEDDING: "token_embd", Role.FINAL_NORM: "output_norm", Role.HEAD: "output"}
_BLOCK_KEYS = {
    Role.QUERY: "attn_q",
    Role.KEY: "attn_k",
    Role.VALUE: "attn_v",
    Role.QUERY_KEY_VALUE: "attn_qkv",
    Role.ATTENTION_OUTPUT: "attn_output",
    Role.LATENT_QUERY_DOWN: "attn_q_a",
    Role.LATENT_QUERY_UP: "attn_q_b",
    Role.LATENT_KEY_VALUE_DOWN: "attn_kv_a_mqa",
    Role.LATENT_KEY_VALUE_UP: "attn_kv_b",
    Role.GATE: "ffn_gate",
    Role.UP: "ffn_up",
    Role.GATE_UP: "ffn_up",
    Role.DOWN: "ffn_down",
    Role.ROUTER: "ffn_gate_inp",
    Role.EXPERT_GATE: "ffn_gate_exps",
    Role.EXPERT_UP: "ffn_up_exps",
    Role.EXPERT_GATE_UP: "ffn_gate_up_exps",
    Role.EXPERT_DOWN: "ffn_down_exps",
    Role.SHARED_GATE: "ffn_gate_shexp",
    Role.SHARED_UP: "ffn_up_shexp",
    Role.SHARED_GATE_UP: "ffn_up_shexp",
    Role.SHARED_DOWN: "ffn_down_shexp",
    Role.ATTENTION_NORM: "attn_norm",
    Role.POST_ATTENTION_NORM: "post_attention_norm",
    Role.MLP_NORM: "ffn_norm",
    Role.POST_MLP_NORM: "post_ffw_norm",
    Role.QUERY_NORM: "attn_q_norm",
    Role.KEY_NORM: "attn_k_norm",
}

# From GGUF's keys to those that most checkpoints have. Reversed, so that the most usual one wins.
_USUAL_OUTER_KEYS = {"token_embd": "model.embed_tokens", "output": "lm_head"}
_USUAL_BLOCK_KEYS = {
    _BLOCK_KEYS[role]: key
    for key, role in reversed(USUAL_BLOCK_KEYS.items())
    if role != Role.EXPERT_GATE_UP
}
_GGUF_BLOCK = re.compile(r"blk\.(?P<number>[0-9]{1,9})\.(?P<key>.+)", re.S)


def name_gguf_key(place: Place) -> str | None:
    """Return GGUF's key for a tensor of the text model, or None if it has none."""
    if place.tower != Tower.TEXT:
        return None
    if place.block is None:
        return _OUTER_KEYS.get(place.role)
    key = _BLOCK_KEYS.get(place.role)
    return None if key is None else f"blk.{place.block}.{key}"


def map_gguf_keys(blueprint: Blueprint | None) -> Mapping[str, str]:
    """Return the checkpoint's key for each GGUF key. Experts are stacks on both sides."""
    places = {} if blueprint is None else blueprint.list_places()
    return {gguf_key: key for key, place in places.items() if (gguf_key := name_gguf_key(place))}


def guess_checkpoint_key(gguf_key: str) -> str | None:
    """Return what most checkpoints call a GGUF's matrix, for an architecture that is unknown."""
    block = _GGUF_BLOCK.fullmatch(gguf_key)
    if block is None:
        return _USUAL_OUTER_KEYS.get(gguf_key)
    key = _USUAL_BLOCK_KEYS.get(block["key"])
    return None if key is None else f"model.layers.{block['number']}.{key}"
