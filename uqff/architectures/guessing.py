"""Guessing a tensor's role from its name, for tensors that no description lists.

This is the only place that reads meaning into names. It serves unknown architectures, the towers
beside a text model, and GGUF's own names.
"""

import re

from uqff.architectures.parts import PROJECTION_ROLES
from uqff.architectures.roles import Place, Role, Tower

USUAL_BLOCK_KEYS = {
    "self_attn.q_proj": Role.QUERY,
    "self_attn.k_proj": Role.KEY,
    "self_attn.v_proj": Role.VALUE,
    "self_attn.qkv_proj": Role.QUERY_KEY_VALUE,
    "self_attn.o_proj": Role.ATTENTION_OUTPUT,
    "self_attn.dense": Role.ATTENTION_OUTPUT,
    "self_attn.q_a_proj": Role.LATENT_QUERY_DOWN,
    "self_attn.q_b_proj": Role.LATENT_QUERY_UP,
    "self_attn.kv_a_proj_with_mqa": Role.LATENT_KEY_VALUE_DOWN,
    "self_attn.kv_b_proj": Role.LATENT_KEY_VALUE_UP,
    "mlp.gate_proj": Role.GATE,
    "mlp.up_proj": Role.UP,
    "mlp.down_proj": Role.DOWN,
    "mlp.gate_up_proj": Role.GATE_UP,
    "mlp.fc1": Role.UP,
    "mlp.fc2": Role.DOWN,
    "mlp.c_fc": Role.UP,
    "mlp.c_proj": Role.DOWN,
    "mlp.gate": Role.ROUTER,
    **{f"mlp.experts.{stack}": role for stack, role in PROJECTION_ROLES.items()},
    "mlp.shared_experts.gate_proj": Role.SHARED_GATE,
    "mlp.shared_experts.up_proj": Role.SHARED_UP,
    "mlp.shared_experts.down_proj": Role.SHARED_DOWN,
    "mlp.shared_expert.gate_proj": Role.SHARED_GATE,
    "mlp.shared_expert.up_proj": Role.SHARED_UP,
    "mlp.shared_expert.down_proj": Role.SHARED_DOWN,
    "block_sparse_moe.input_linear": Role.EXPERT_GATE_UP,
    "block_sparse_moe.output_linear": Role.EXPERT_DOWN,
}
"""How keys within a block usually end. Of several with one role, the first is the most usual."""

_OTHER_ENDINGS = {
    "embed_tokens": Role.EMBEDDING,
    "token_embd": Role.EMBEDDING,
    "lm_head": Role.HEAD,
    **{f"experts.{stack}": role for stack, role in PROJECTION_ROLES.items()},
    "experts.gate_up_proj": Role.EXPERT_GATE_UP,
    **dict.fromkeys(("gate", "router", "router.layer", "router.proj", "ffn_gate_inp"), Role.ROUTER),
    "shared_expert_gate": Role.SHARED_ROUTER,
    "position_embedding": Role.POSITION_TABLE,
    "position_embeddings": Role.POSITION_TABLE,
    "embed_positions": Role.POSITION_TABLE,
    "pos_embed": Role.POSITION_TABLE,
    "pos_emb": Role.POSITION_TABLE,
    "wpe": Role.POSITION_TABLE,
    "token_type_embeddings": Role.POSITION_TABLE,
}
_ENDINGS = USUAL_BLOCK_KEYS | _OTHER_ENDINGS
_LONGEST_ENDING = max(ending.count(".") + 1 for ending in _ENDINGS)

# Where no ending matches, the first of these that is found anywhere in the key gives a rough role.
_ROUGH_ROLES = {
    re.compile(r"norm|(^|\.)(ln|bn)_?\w?(\.|$)"): Role.OTHER_NORM,
    re.compile(r"embed|embd|(^|\.)w[tp]e(\.|$)"): Role.OTHER_EMBEDDING,
    re.compile(r"(^|\.)lm_head\.|^output(\.|$)"): Role.HEAD,
    re.compile(r"attn|attention"): Role.OTHER_ATTENTION,
    re.compile(r"expert|_exps|_shexp"): Role.OTHER_EXPERT,
    re.compile(r"mlp|ffn|feed_forward|moe"): Role.OTHER_MLP,
}
_TOWERS = {
    re.compile(r"projector|connector"): Tower.PROJECTOR,
    re.compile(r"vision|visual"): Tower.VISION,
    re.compile(r"audio"): Tower.AUDIO,
}
_TEXT_BLOCK = re.compile(
    r"(?:model\.language_model\.|(?:language_model\.)?model\.)?layers\.([0-9]{1,9})\."
)


def guess_place(key: str) -> Place:
    """Guess where a tensor stands from its key. An expert's must be given as its stack's."""
    role = _guess_role(key)
    if block := _TEXT_BLOCK.match(key):
        return Place(role, int(block[1]))
    towers = (tower for pattern, tower in _TOWERS.items() if pattern.search(key))
    return Place(role, None, next(towers, Tower.TEXT))


def _guess_role(key: str) -> Role:
    words = key.split(".")
    for length in range(_LONGEST_ENDING, 0, -1):
        role = _ENDINGS.get(".".join(words[-length:]))
        if role is not None:
            return role
    lowered = key.lower()
    roles = (role for pattern, role in _ROUGH_ROLES.items() if pattern.search(lowered))
    return next(roles, Role.OTHER)
