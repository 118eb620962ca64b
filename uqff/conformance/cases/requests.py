"""Requests to writers, and the cases that are made of them. spec/conformance.md has their form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from uqff.conformance.cases.blocks import BLOCK_TYPES
from uqff.conformance.cases.case import (
    Case,
    Refusal,
    Version,
    expect_refusal,
    expect_valid,
    format_version,
)
from uqff.conformance.cases.gguf_packing import Value, strip_types
from uqff.conformance.cases.packing import BITS, Entry
from uqff.conformance.listing import spell_metadata

REQUEST_FILE = "request.json"
NEWEST_0X, NEWEST_1X = (0, 2, 0), (1, 2, 0)
GGUF_KEYS: dict[str, Value] = {"general.architecture": ("str", "none")}


class QuantizedType(NamedTuple):
    """The feature that covers a type, and the relative error that a writer may leave in it."""

    feature: str
    max_error: float


# Rounding evenly spread values to b bits leaves a relative error of about 1 / 2^b. Twice that is
# allowed. The name of a GGML type has its bits as its second letter.
QUANTIZED_TYPES = {
    **{type: QuantizedType("ggml", 2 / 2 ** int(type[1])) for type in BLOCK_TYPES},
    **{f"hqq{bits}": QuantizedType("hqq", 2 / 2**bits) for bits in (4, 8)},
    **{f"afq{bits}": QuantizedType("afq", 2 / 2**bits) for bits in (2, 3, 4, 6, 8)},
    "fp8": QuantizedType("fp8", 1 / 16),
    "f8q8": QuantizedType("f8q8", 1 / 16),
    "mxfp4": QuantizedType("mxfp4", 1 / 4),
}


class Quantized(NamedTuple):
    """Values that a writer is asked to quantize. `max_error` replaces that of the type."""

    source: Entry
    type: str
    max_error: float | None = None

    def to_bytes(self) -> bytes:
        return self.source.data

    def describe(self) -> dict[str, Any]:
        return {
            "type": self.type,
            "shape": [str(size) for size in self.source.shape],
            "max_error": self.max_error or QUANTIZED_TYPES[self.type].max_error,
        }


class Cast(NamedTuple):
    """Values that a writer is asked to store in another dtype, and what it must store."""

    source: Entry
    result: Entry

    @property
    def type(self) -> str:
        return self.result.dtype.lower()

    def to_bytes(self) -> bytes:
        return self.result.data

    def describe(self) -> dict[str, Any]:
        return self.result.describe()


def _spell_gguf_value(type: str, value: Any) -> dict[str, Any]:
    if type == "array":
        item_type, items = value
        return {"type": type, "items": item_type, "value": spell_metadata(items)}
    return {"type": type, "value": spell_metadata(value)}


@dataclass(frozen=True, slots=True)
class Request:
    """What a writer is asked for: UQFF with a `version`, GGUF with `gguf_keys`, else safetensors.

    A tensor that is a plain `Entry` is to be stored as it is.
    """

    tensors: Mapping[str, Entry | Cast | Quantized]
    version: Version | None = None
    metadata: Mapping[str, str] | None = None
    gguf_keys: Mapping[str, Value] | None = None

    def _list_orders(self) -> dict[str, Cast | Quantized]:
        """Return the tensors in forms that all have a `source` and a `type`."""
        return {
            name: Cast(tensor, tensor) if isinstance(tensor, Entry) else tensor
            for name, tensor in self.tensors.items()
        }

    def _dump_json(self) -> bytes:
        fields: dict[str, Any] = {
            "version": self.version and format_version(self.version),
            "metadata": self.metadata,
        }
        if self.gguf_keys is not None:
            keys = {name: _spell_gguf_value(*value) for name, value in self.gguf_keys.items()}
            fields = {"format": "gguf", "version": None, "metadata": keys}
        fields["tensors"] = {
            name: {
                "dtype": order.source.dtype.lower(),
                "shape": [str(size) for size in order.source.shape],
                "type": order.type,
                "data": order.source.data.hex(),
            }
            for name, order in self._list_orders().items()
        }
        return json.dumps(fields, indent=1).encode()

    def _list_features(self) -> list[str]:
        if self.version is not None:
            features = [f"uqff-{self.version[0]}"]
        else:
            features = ["safetensors" if self.gguf_keys is None else "encode-gguf"]
        for name, order in self._list_orders().items():
            if isinstance(order, Quantized):
                features.append(QUANTIZED_TYPES[order.type].feature)
                continue
            if self.version is not None and name.endswith(".weight"):
                features.append("unquant")
            if order.result.dtype.startswith("F8"):
                features.append("float8")
            elif BITS[order.result.dtype] < 8:
                features.append("sub-byte")
        return list(dict.fromkeys(features))

    def expect_written(self, name: str, description: str, features: Sequence[str] = ()) -> Case:
        """Make a case in which the writer must carry out this request."""
        case = expect_valid(
            name,
            description,
            {REQUEST_FILE: self._dump_json()},
            self.tensors,
            ["reads-back"],
            metadata=self.metadata if self.gguf_keys is None else strip_types(self.gguf_keys),
            version=self.version,
            features=[*self._list_features(), *features],
        )
        return replace(case, command="encode")

    def expect_refusal(self, verdict: Refusal, rule: str, name: str, description: str) -> Case:
        """Make a case in which the writer must refuse this request."""
        case = expect_refusal(
            verdict,
            rule,
            name,
            description,
            {REQUEST_FILE: self._dump_json()},
            features=self._list_features(),
            details=[order.type for order in self._list_orders().values()],
        )
        return replace(case, command="encode")
