"""A GGUF in the Hugging Face layout, with a config and tokenizer files rebuilt from its keys."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uqff.core.model import Model
from uqff.core.view import ArrayView, View
from uqff.errors import InvalidError, UnsupportedError, locate_errors, quote
from uqff.models.experts import unstack_experts
from uqff.models.gguf import rope
from uqff.models.gguf.config import Config, config_of
from uqff.models.gguf.dialects import DIALECTS, Dialect, dialect_of_gguf
from uqff.models.gguf.tensors import expected_shapes, misfits, translated
from uqff.models.gguf.tokenizer_files import token_ids, tokenizer_files
from uqff.models.gguf.values import Keys
from uqff.models.sizes import Sizes
from uqff.quant.codec import Shape


def _absent_biases(views: Mapping[str, View], expected: Mapping[str, Shape]) -> dict[str, View]:
    """llama.cpp takes each bias if it is there, and transformers has one switch for several."""

    def fits(bias: str) -> bool:  # so its size is no mere claim
        weight = bias.removesuffix("bias") + "weight"
        return weight in views and views[weight].shape == expected[weight]

    absent = [name for name in expected if name.endswith(".bias") and name not in views]
    return {
        name: ArrayView(np.zeros(expected[name], np.float32), name) for name in absent if fits(name)
    }


class _Named(NamedTuple):
    dialect: Dialect
    config: Config
    views: dict[str, View]  # under the checkpoint's names, with their values as stored
    factors: dict[str, View]  # of rope
    expected: Mapping[str, Shape]

    def misfits(self) -> Iterator[InvalidError]:
        return misfits(self.views, self.expected, "gguf-model", "the file's keys call")


def _named(model: Model) -> _Named:
    metadata = model.metadata
    if (dialect := dialect_of_gguf(metadata)) is None:
        found, known = (
            metadata.get("general.architecture"),
            dict.fromkeys(row.name for row in DIALECTS.values()),
        )
        message = f"its architecture is {quote(found)}, and only {', '.join(known)} map to a checkpoint's layout"
        raise UnsupportedError("gguf-architecture", message)
    config = config_of(dialect, Keys(metadata, dialect.name), model.views)
    named, factors = {}, {}
    for name, view in model.views.items():
        key, _, role = name.rpartition(".")
        if name in rope.TENSORS:
            factors[name] = view
        else:
            named[f"{dialect.names.to_hf(key) or f'gguf.{key}'}.{role}"] = view
    expected = expected_shapes(config, model.views)
    # Stacks of another height are left whole: they are wrong, and their heights must not size a loop.
    experts = config.get(dialect.experts_key or "")
    stacks = {
        name: view
        for name, view in named.items()
        if len(view.shape) == 3 and view.shape[0] == experts
    }
    views = {name: view for name, view in named.items() if name not in stacks} | unstack_experts(
        stacks
    )
    return _Named(dialect, config, views | _absent_biases(views, expected), factors, expected)


def misfit_tensors(model: Model) -> list[InvalidError]:
    """Every tensor that the keys call for and that is missing or has another shape."""
    return list(_named(model).misfits())


def from_gguf(model: Model) -> Model:
    metadata = model.metadata
    with locate_errors(model.name):
        dialect, config, views, factors, expected = named = _named(model)
        for error in named.misfits():
            raise error
        keys, c = Keys(metadata, dialect.name), Sizes(config, {})
        if extra := next((view for name, view in views.items() if name not in expected), None):
            message = f"transformers' {dialect.model_type} has no place for it"
            raise UnsupportedError("gguf-architecture", message, tensor=extra.name)
        config |= rope.rope_of_gguf(dialect, keys, c, factors) | token_ids(
            metadata, config["vocab_size"]
        )
    views = {
        name: translated(dialect, c, name, views[name], to_gguf=False) for name in sorted(views)
    }
    assets = functools.cache(functools.partial(tokenizer_files, metadata, model.name))
    return replace(model, views=views, config=config, assets=assets)
