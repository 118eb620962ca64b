"""The order of the numbered records in UQFF 0.x files.

A 0.x file does not name its layers. mistral.rs up to 0.8.3 wrote them in the order in which its
model code listed them, so this table is history: it is frozen, and a new architecture gets no row.
Only the shapes come from the architecture's description.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from uqff.architectures.blueprint import Blueprint
from uqff.architectures.parts import PROJECTION_ROLES, Experts, Linear
from uqff.quant.codec import Shape

RecordOrder: TypeAlias = list[tuple[str, Shape]]
"""The key and the shape of each record."""


class _History(NamedTuple):
    block_keys: tuple[str, ...]  # in their order; a block has records for those that it holds
    halves_gate_up: bool = False  # the fused MLP matrix is two records, the gate's first
    may_stack: bool = False  # on a GPU, each projection of all experts was one record
    may_omit_attention: bool = False  # quantizing the experts only left attention in the residual
    has_head_last: bool = False
    has_embedding_model: bool = False  # the same model without a head was quantized too


def _list_keys(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in names.split())


_ATTENTION = _list_keys("self_attn", "q_proj k_proj v_proj o_proj")
_LATENT = _list_keys("self_attn", "q_a_proj q_b_proj q_proj kv_a_proj_with_mqa kv_b_proj o_proj")
_GATED = "gate_proj up_proj down_proj"
_MLP = _list_keys("mlp", _GATED)
_FUSED_MLP = _list_keys("mlp", "gate_up_proj down_proj")
_DEEPSEEK_MLP = ("mlp.experts", *_list_keys("mlp.shared_experts", _GATED), *_MLP)
_QWEN_MLP = ("mlp.experts", *_list_keys("mlp.shared_expert", _GATED), *_MLP)

_LLAMA = _History(_ATTENTION + _MLP)
_DEEPSEEK = _History(_LATENT + _DEEPSEEK_MLP, may_stack=True, may_omit_attention=True)

HISTORIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "smollm3": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA._replace(has_embedding_model=True),
    "gemma": _LLAMA,
    "gemma2": _LLAMA,
    "gemma3_text": _LLAMA._replace(has_embedding_model=True),
    "gemma3": _LLAMA,
    "glm4": _History(_ATTENTION + _FUSED_MLP, halves_gate_up=True),
    "phi": _History((*_ATTENTION[:3], "self_attn.dense", "mlp.fc1", "mlp.fc2")),
    "phi3": _History(("self_attn.qkv_proj", "self_attn.o_proj", *_FUSED_MLP)),
    "starcoder2": _History((*_ATTENTION, "mlp.c_fc", "mlp.c_proj")),
    "mixtral": _History((*_ATTENTION, "block_sparse_moe.gate", "block_sparse_moe.experts")),
    "phimoe": _History((*_ATTENTION, "block_sparse_moe.experts"), may_omit_attention=True),
    "qwen3_moe": _History(_ATTENTION + _QWEN_MLP, may_stack=True),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK._replace(block_keys=_ATTENTION + _DEEPSEEK_MLP),
    "qwen3_next": _History((*_ATTENTION, "linear_attn.out_proj", *_QWEN_MLP), may_stack=True),
    "granitemoehybrid": _History(
        _ATTENTION + _list_keys("shared_mlp", "input_linear output_linear")
    ),
    "gpt_oss": _History(_ATTENTION, has_head_last=True),
}

_Blocks: TypeAlias = Mapping[str, Mapping[str, Linear | Experts]]  # by prefix, and then by key


def list_record_orders(blueprint: Blueprint | None) -> list[RecordOrder]:
    """Return every order that a model's records may have, the most usual first.

    The list is empty for a model that no release of mistral.rs wrote as UQFF 0.x.
    """
    history = None if blueprint is None else HISTORIES.get(blueprint.architecture.name)
    if blueprint is None or history is None:
        return []
    blocks: dict[str, dict[str, Linear | Experts]] = defaultdict(dict)
    for prefix, block, part in blueprint.body:
        if block is not None and isinstance(part, Linear | Experts):
            blocks[prefix][part.key] = part

    orders = [] if blueprint.head is None else _list_orders_with_head(blueprint, history, blocks)
    if history.has_embedding_model:
        bare = {prefix.removeprefix("model."): parts for prefix, parts in blocks.items()}
        orders.append(list(_list_records(history, bare, stacked=False)))
    return orders


def _list_orders_with_head(
    blueprint: Blueprint, history: _History, blocks: _Blocks
) -> list[RecordOrder]:
    # A tied model has a record for its head all the same.
    head = [
        (prefix + part.key, (part.rows, part.columns))
        for prefix, block, part in blueprint.parts
        if block is None and isinstance(part, Linear)
    ]
    selections = [history]
    if history.may_omit_attention:
        keys = tuple(key for key in history.block_keys if not key.startswith("self_attn."))
        selections.append(history._replace(block_keys=keys))
    has_experts = any(isinstance(placed.part, Experts) for placed in blueprint.body)
    stackings = (False, True) if history.may_stack and has_experts else (False,)

    orders = []
    for selection in selections:
        for stacked in stackings:
            body = list(_list_records(selection, blocks, stacked=stacked))
            orders.append(body + head if history.has_head_last else head + body)
    return orders


def _list_records(
    history: _History, blocks: _Blocks, *, stacked: bool
) -> Iterator[tuple[str, Shape]]:
    for prefix, parts in blocks.items():
        for part in (parts[key] for key in history.block_keys if key in parts):
            for key, shape in _list_records_of_part(part, history, stacked):
                yield prefix + key, shape


def _list_records_of_part(
    part: Linear | Experts, history: _History, stacked: bool
) -> Iterator[tuple[str, Shape]]:
    if isinstance(part, Experts) and stacked:
        for stack in PROJECTION_ROLES:
            yield f"{part.key}.{stack}", (part.number, *part.get_shape(stack))
    elif isinstance(part, Experts):
        for name, shape in part.list_tensors():
            yield name.removesuffix(".weight"), shape
    elif history.halves_gate_up and part.key == "mlp.gate_up_proj":
        yield "mlp.gate_proj", (part.rows // 2, part.columns)
        yield "mlp.up_proj", (part.rows // 2, part.columns)
    else:
        yield part.key, (part.rows, part.columns)
