"""Sensitivities, which say what an error in each weight of a model costs.

An error `e` in a matrix costs about `½ Σ rows[r] columns[c] e[r, c]²` of KL divergence for each
token, and the costs of all matrices add up. `uqff calibrate` stores these two vectors in an
importance matrix of the GGUF form, under names that llama.cpp passes over:

| Name | Kind | Content |
|---|---|---|
| `uqff.sensitivity.layers` | key, array of strings | The weights' names in the plain model |
| `uqff.sensitivity.tokens` | key, u64 | How many tokens were measured |
| `uqff.sensitivity.{i}.rows` | F32 tensor | For the i-th name: [experts or 1, rows] |
| `uqff.sensitivity.{i}.columns` | F32 tensor | For the i-th name: [experts or 1, columns] |

The rows of an embedding are its tokens. A tied model's plain form has no head, so the cost of the
embedding as a head is listed under `TIED_HEAD`, and the one matrix pays both costs.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from uqff.core.view import ArrayView, View
from uqff.errors import InvalidError, locate_errors
from uqff.formats.gguf.identity import is_gguf
from uqff.formats.gguf.reading import read_gguf
from uqff.formats.gguf.schemas import Items, Metadata
from uqff.quant.dtypes import F32
from uqff.storage.source import Source

TIED_HEAD = "lm_head.weight"

_PREFIX = "uqff.sensitivity"
_LAYERS = f"{_PREFIX}.layers"
_TOKENS = f"{_PREFIX}.tokens"


class Sensitivity(NamedTuple):
    """The two factors of a matrix's cost. Each has a row for each expert, or else only one."""

    rows: NDArray[np.float32]
    columns: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Sensitivities:
    """The sensitivities in one file.

    Attributes:
        token_count: How many tokens they were measured on.
        layers: A function that reads each, by a weight's name such as `"lm_head.weight"`.
    """

    token_count: int
    layers: Mapping[str, Callable[[], Sensitivity]]


def _name_tensors(index: int) -> list[str]:
    return [f"{_PREFIX}.{index}.{factor}" for factor in Sensitivity._fields]


def _read_factor(view: View) -> NDArray[np.float32]:
    values = view.read_values(0, view.size, F32).view("<f4").astype(np.float32)
    if not (np.isfinite(values) & (values >= 0)).all():
        message = "a sensitivity is negative or not finite; run uqff calibrate again"
        raise InvalidError("imatrix-fits", message, file=view.file, tensor=view.name)
    return values.reshape(view.shape)


def _read_layer(rows: View, columns: View) -> Sensitivity:
    return Sensitivity(_read_factor(rows), _read_factor(columns))


def read_sensitivities(source: Source) -> Sensitivities | None:
    """List the sensitivities in an importance matrix. Those of other programs give None."""
    if not is_gguf(source):
        return None
    file = read_gguf(source)
    if _LAYERS not in file.metadata:
        return None
    names, token_count = file.metadata[_LAYERS], file.metadata.get(_TOKENS)
    layers: dict[str, Callable[[], Sensitivity]] = {}
    with locate_errors(source.name):
        if not isinstance(names, Items) or names.type != "str" or type(token_count) is not int:
            message = f"{_LAYERS} must be an array of strings, and {_TOKENS} an integer"
            raise InvalidError("imatrix-entries", message)
        for index, name in enumerate(names):
            rows, columns = map(file.views.get, _name_tensors(index))
            if rows is None or columns is None or not _are_factors(rows, columns):
                message = "its sensitivity needs rows and columns, each with a row for each expert"
                raise InvalidError("imatrix-entries", message, tensor=name)
            layers[name] = functools.partial(_read_layer, rows, columns)
    return Sensitivities(token_count, layers)


def _are_factors(rows: View, columns: View) -> bool:
    return len(rows.shape) == len(columns.shape) == 2 and rows.shape[0] == columns.shape[0]


def lay_out_sensitivities(
    layers: Mapping[str, Sensitivity], token_count: int
) -> tuple[Metadata, dict[str, View]]:
    """Return the keys and the tensors that store sensitivities."""
    metadata = Metadata()
    metadata.put_array(_LAYERS, "str", layers)
    metadata.put(_TOKENS, "u64", token_count)
    views: dict[str, View] = {
        name: ArrayView(factor)
        for index, sensitivity in enumerate(layers.values())
        for name, factor in zip(_name_tensors(index), sensitivity, strict=True)
    }
    return metadata, views
