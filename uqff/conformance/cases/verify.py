"""Cases for the rules of spec/verify.md, whose faults a mere reader need not notice."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from uqff.conformance.cases import llama
from uqff.conformance.cases.case import Case, expect_refusal, expect_valid
from uqff.conformance.cases.layers import Layer, draw_ggml, make_entries, make_version_entries
from uqff.conformance.cases.packing import (
    Entry,
    draw_entry,
    dump_json,
    pack_entry,
    pack_safetensors,
)

_QUERY = "model.layers.0.self_attn.q_proj"  # the layer that the faults of an export are in
_SHARD = "q8_0-0.uqff"
_QUICK = {"verify": "quick"}
_DEEP = {"verify": "deep"}


def _pack_export(
    layers: Mapping[str, Layer], more_residual: Mapping[str, Entry] | None = None, **config: Any
) -> dict[str, bytes]:
    """Pack a Llama of these layers, with any additions to its residual and its config."""
    residual = {**llama.draw_residual(), **(more_residual or {})}
    return {
        _SHARD: pack_safetensors(make_entries(layers) | make_version_entries()),
        "residual.safetensors": pack_safetensors(residual),
        "config.json": llama.dump_config(**config),
        "tokenizer.json": b"{}",
    }


def _dump_report(layer_count: int) -> dict[str, bytes]:
    output = {
        "quant": "q8_0",
        "shards": [_SHARD],
        "layers": layer_count,
        "actual_counts": {"bf16": 2, "q8_0": 6},
    }
    return {"uqff_report.json": dump_json({"schema": 1, "outputs": [output]})}


def _overwrite_payload(layer: Layer, start: bytes) -> Layer:
    """Return the layer with other bytes at the start of its weight."""
    weight = layer.parts["weight"]
    return layer.change(weight=weight._replace(data=start + weight.data[len(start) :]))


def _generate_export_cases() -> Iterator[Case]:
    layers = llama.draw_layers()
    export, query = _pack_export(layers), layers[_QUERY]
    features, details = ["uqff-1", "ggml", "folders"], ["ggml-dense", "q8_0"]

    yield expect_valid(
        "sound-export",
        "A whole export with its report.",
        export | _dump_report(len(layers)),
        None,
        ["config-tensors", "report-matches", "residual-alone", "matrix-not-blank"],
        features=features,
        details=[*details, "payloads"],
        options=_DEEP,
    )
    yield expect_valid(
        "unloadable-type",
        "One layer is q8_1, which mistral.rs writes and cannot load.",
        _pack_export(layers | {_QUERY: draw_ggml("q8_1", llama.SHAPES[_QUERY])}),
        None,
        [],
        warnings=["engine-runs"],
        features=features,
        details=[*details, "q8_1"],
        options=_QUICK,
    )

    refuse = partial(expect_refusal, "invalid", features=features, details=details, options=_QUICK)
    files = _pack_export({key: layer for key, layer in layers.items() if key != _QUERY})
    description = "A layer that the config calls for is nowhere."
    yield refuse("config-tensors", "layer-removed", description, files)
    files = _pack_export(layers | {_QUERY: draw_ggml("q8_0", (4, 32))})
    description = "A layer has half the rows that the config calls for."
    yield refuse("config-tensors", "layer-misshapen", description, files)
    files = export | _dump_report(len(layers) + 1)
    description = "The report counts one layer too many."
    yield refuse("report-matches", "report-miscounts", description, files)
    files = export | {"model.safetensors": pack_safetensors({"a": draw_entry("F32", (1,))})}
    description = "A model.safetensors lies beside the residual."
    yield refuse("residual-alone", "stray-weights", description, files)

    attention = {key: layer.add_bias() for key, layer in layers.items() if ".self_attn." in key}
    stranded = {f"{_QUERY}.bias": draw_entry("F32", llama.SHAPES[_QUERY][:1])}
    files = _pack_export(layers | attention | {_QUERY: query}, stranded, attention_bias=True)
    yield refuse("bias-with-layer", "bias-stranded", "One layer's bias is in the residual.", files)

    refuse = partial(refuse, details=[*details, "payloads"], options=_DEEP)
    zeros = bytes(len(query.parts["weight"].data))
    files = _pack_export(layers | {_QUERY: _overwrite_payload(query, zeros)})
    description = "Every byte of one layer's payload is zero."
    yield refuse("matrix-not-blank", "layer-zeroed", description, files)
    files = _pack_export(layers | {_QUERY: _overwrite_payload(query, b"\x00\x7e")})
    yield refuse("values-finite", "scale-nan", "The scale of one q8_0 block is NaN.", files)


def _pack_matrix(
    numbers: Sequence[float], digested: Mapping[str, Entry] | None = None, *, shift: int = 0
) -> dict[str, bytes]:
    """Pack a file with one 2 by 2 matrix. Its metadata has the digests of `digested`, if given."""
    metadata = None
    if digested is not None:
        digests = {name: hashlib.sha256(entry.data).hexdigest() for name, entry in digested.items()}
        metadata = {"uqff.digests": dump_json(digests).decode()}
    entries = {"a": pack_entry("F32", (2, 2), numbers)}
    return {"model.safetensors": pack_safetensors(entries, metadata, shift=shift)}


def _generate_file_cases() -> Iterator[Case]:
    numbers = [1, 2, 3, 4]
    matrix = pack_entry("F32", (2, 2), numbers)
    original = {f"original/{name}": content for name, content in _pack_matrix(numbers).items()}
    against_original = _DEEP | {"original": "original"}
    features, details = ["safetensors"], ["payloads"]

    accept = partial(
        expect_valid, tensors=None, rules=[], features=features, details=details, options=_DEEP
    )
    yield accept(
        "sound-file",
        "The digests are right, and the values are the original's.",
        _pack_matrix(numbers, {"a": matrix}) | original,
        rules=["digests-listed", "digests-match", "original-matches"],
        options=against_original,
    )
    description = "F32 values start two bytes past a multiple of 4."
    files = _pack_matrix(numbers, shift=2)
    yield accept("misaligned", description, files, warnings=["payload-aligned"])
    description = "A matrix of no known model is all zero."
    files = _pack_matrix([0, 0, 0, 0])
    yield accept("blank-adapter", description, files, warnings=["matrix-not-blank"])

    refuse = partial(expect_refusal, "invalid", features=features, details=details, options=_DEEP)
    files = _pack_matrix([1 + 2**-23, 2, 3, 4], {"a": matrix})
    yield refuse("digests-match", "bit-flipped", "The lowest bit of one value is flipped.", files)
    yield refuse(
        "digests-listed",
        "digest-of-nothing",
        "There is a digest for an entry that is gone.",
        _pack_matrix(numbers, {"a": matrix, "b": matrix}),
        details=[],
        options=_QUICK,
    )
    yield refuse(
        "original-matches",
        "rows-swapped",
        "The rows are not in the original's order.",
        _pack_matrix([3, 4, 1, 2]) | original,
        options=against_original,
    )


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `verify`."""
    yield from _generate_export_cases()
    yield from _generate_file_cases()
