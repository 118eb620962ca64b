"""A model in the Hugging Face layout as GGUF's keys and tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from uqff.core.model import Model
from uqff.core.recode import recode
from uqff.core.view import ArrayView, View
from uqff.errors import UnsupportedError, locate_errors
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.gguf.writing import find_type_obstacle
from uqff.formats.shard_sizes import make_natural_key
from uqff.models.architectures import architecture, class_name, is_tied
from uqff.models.experts import separate_experts, stack_experts
from uqff.models.gguf.dialects import (
    ANY_NAMES,
    Dialect,
    dialect_of_config,
    dialect_of_gguf,
    wrong_setting,
)
from uqff.models.gguf.rope import rope_of_config
from uqff.models.gguf.settings import model_keys
from uqff.models.gguf.tensors import expected_shapes, misfits, translated
from uqff.models.gguf.tokenizer_keys import put_tokenizer
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32

Typing: TypeAlias = Callable[[str, View], View]
"""Gives a matrix its stored type. It is told the checkpoint's name for it, without `.weight`."""

_ROUTER = ".ffn_gate_inp"


@dataclass(slots=True)
class Arranged:
    metadata: Metadata
    views: dict[str, View]  # under GGUF's names
    dropped: dict[str, str] = field(default_factory=dict)  # with the reason


def _is_matrix(key: str, role: str, view: View) -> bool:
    return role == "weight" and len(view.shape) > 1 and not key.endswith(_ROUTER)


def _check_holdable(dialect: Dialect, key: str, role: str, name: str) -> None:
    if role == "bias" and not re.fullmatch(dialect.biases, key.rpartition(".")[2]):
        message = (
            f"llama.cpp has no such bias in a {dialect.name}, and refuses a file that holds one"
        )
        raise UnsupportedError("gguf-setting", message, tensor=name)
    if key == "output" and dialect.name == "gemma2":
        raise wrong_setting("tie_word_embeddings", False, "always ties the head of a gemma2")


def arrange_checkpoint(model: Model, typed: Typing) -> Arranged:
    """Types are given before any row is moved, so that the blocks of every type can be kept or refused."""
    with locate_errors(model.name):
        dialect, config = dialect_of_config(model.config), model.config or {}
        if class_name(config).endswith("Model"):
            raise wrong_setting(
                "architectures", class_name(config), "would run it as a model that has a head"
            )
        c, expected, known = (
            dialect.sizes(config),
            expected_shapes(config, model.views),
            architecture(config),
        )
        views = separate_experts(model.views)
        for error in misfits(views, expected, "tensors-complete", "config.json calls"):
            raise error
        rope = rope_of_config(dialect, c)
        arranged = Arranged(model_keys(dialect, c, rope), {})
        put_tokenizer(arranged.metadata, model.assets(), c, model.folder.path)
        arranged.views |= {
            name: ArrayView(values.astype(np.float32), name)
            for name, values in rope.tensors.items()
        }
        for name in sorted(views.keys() - expected.keys()):
            tied = name.endswith("lm_head.weight") and is_tied(config)
            arranged.dropped[name] = (
                "tied to the embedding" if tied else f"no part of a {dialect.name} in GGUF"
            )
        stacks = stack_experts({name: views[name] for name in expected})
        for name in sorted(stacks, key=make_natural_key):
            (source_key, _, role), view = name.rpartition("."), stacks[name]
            key = (
                dialect.names.to_gguf(source_key.removeprefix(known.prefix if known else ""))
                or source_key
            )
            _check_holdable(dialect, key, role, name)
            if _is_matrix(key, role, view):
                view = typed(source_key, view)
            elif (
                view.is_dense or find_type_obstacle(view.codec) or not key.endswith(_ROUTER)
            ):  # a router may keep its blocks
                view = recode(
                    view, Dense(F32)
                )  # llama.cpp aborts on a norm or a bias of any other type
            arranged.views[f"{key}.{role}"] = translated(dialect, c, name, view, to_gguf=True)
    return arranged


def arrange_gguf(model: Model, typed: Typing) -> Arranged:
    """A GGUF of any architecture as it is stored, but for the types of the matrices that we know by name."""
    metadata = Metadata()
    for file in reversed(model.files):
        if isinstance(file.metadata, Metadata):
            for key, value in file.metadata.items():
                metadata.put(key, file.metadata.types[key], value)
    dialect = dialect_of_gguf(metadata)
    names, views = ANY_NAMES if dialect is None else dialect.names, dict(model.views)
    for name, view in views.items():
        key, _, role = name.rpartition(".")
        if (
            _is_matrix(key, role, view)
            and view.dtype.is_float
            and view.size
            and (source_key := names.to_hf(key))
        ):
            views[name] = typed(source_key, view)
    return Arranged(metadata, views)
