"""The rules of spec/verify.md. Each case is a sound model with one fault that reading need not notice."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.conformance.cases import llama
from uqff.conformance.cases.case import Case, Files, refused, valid
from uqff.conformance.cases.layers import Layer, ggml, version_entries
from uqff.conformance.cases.packing import Entry, compact, container, dense, entry

_KEY = "model.layers.0.self_attn.q_proj"
_SHARD, _RESIDUAL = "q8_0-0.uqff", "residual.safetensors"
_QUICK, _DEEP = {"verify": "quick"}, {"verify": "deep"}
_EXPORT = ("uqff-1", "ggml", "folders")
_PLAIN = ("safetensors",)


def _export(
    changed: Mapping[str, Layer | None] | None = None,
    residual: Mapping[str, Entry] | None = None,
    **config: Any,
) -> dict[str, bytes]:
    layers = {
        key: layer
        for key, layer in {**llama.layers(), **(changed or {})}.items()
        if layer is not None
    }
    return {
        _SHARD: container(llama.entries(layers) | version_entries()),
        _RESIDUAL: container({**llama.residual(), **(residual or {})}),
        "config.json": llama.config(**config),
        "tokenizer.json": b"{}",
    }


def _report(layers: int) -> Files:
    output = {
        "quant": "q8_0",
        "shards": [_SHARD],
        "layers": layers,
        "actual_counts": {"bf16": 2, "q8_0": 6},
    }
    return {"uqff_report.json": compact({"schema": 1, "outputs": [output]})}


def _with_payload(data: bytes) -> dict[str, Layer | None]:
    """The layer `_KEY`, with these bytes at the start of its payload."""
    layer = llama.layers()[_KEY]
    dtype, shape, old = layer.parts["weight"]
    return {_KEY: layer.but(weight=Entry(dtype, shape, (data + old[len(data) :])[: len(old)]))}


def _exports() -> Iterator[Case]:
    def fault(
        name: str, description: str, files: Files, rule: str, options: Mapping[str, str] = _QUICK
    ) -> Case:
        return refused(name, description, files, "invalid", rule, features=_EXPORT, options=options)

    rules = ("config-tensors", "report-matches", "residual-alone", "matrix-not-blank")
    files = {**_export(), **_report(len(llama.SHAPES))}
    yield valid(
        "sound-export",
        "A whole export with its report.",
        files,
        None,
        rules,
        features=_EXPORT,
        options=_DEEP,
    )
    yield valid(
        "unloadable-type",
        "One layer is q8_1, which mistral.rs writes and cannot load.",
        _export({_KEY: ggml("q8_1", llama.SHAPES[_KEY])}),
        None,
        (),
        warnings=["engine-runs"],
        features=_EXPORT,
        options=_QUICK,
    )
    yield fault(
        "layer-removed",
        "A layer that the config calls for is nowhere.",
        _export({_KEY: None}),
        "config-tensors",
    )
    files = _export({_KEY: ggml("q8_0", (4, 32))})
    yield fault(
        "layer-misshapen",
        "A layer has half the rows that the config calls for.",
        files,
        "config-tensors",
    )
    files = {**_export(), **_report(len(llama.SHAPES) + 1)}
    yield fault(
        "report-miscounts", "The report counts one layer too many.", files, "report-matches"
    )
    files = {**_export(), "model.safetensors": container({"a": dense("F32", (1,))})}
    yield fault(
        "stray-weights", "A model.safetensors lies beside the residual.", files, "residual-alone"
    )
    biased: dict[str, Layer | None] = {
        key: layer.biased()
        for key, layer in llama.layers().items()
        if ".self_attn." in key and key != _KEY
    }
    files = _export(
        biased, {f"{_KEY}.bias": dense("F32", llama.SHAPES[_KEY][:1])}, attention_bias=True
    )
    yield fault("bias-stranded", "One layer's bias is in the residual.", files, "bias-with-layer")
    files = _export(_with_payload(bytes(1000)))
    yield fault(
        "layer-zeroed",
        "Every byte of one layer's payload is zero.",
        files,
        "matrix-not-blank",
        _DEEP,
    )
    files = _export(_with_payload(b"\x00\x7e"))
    yield fault("scale-nan", "The scale of one q8_0 block is NaN.", files, "values-finite", _DEEP)


def _file(
    numbers: list[float], digested: Mapping[str, Entry] | None = None, *, shift: int = 0
) -> Files:
    digests = {
        name: hashlib.sha256(tensor.data).hexdigest() for name, tensor in (digested or {}).items()
    }
    metadata = None if digested is None else {"uqff.digests": compact(digests).decode()}
    return {
        "model.safetensors": container({"a": entry("F32", (2, 2), numbers)}, metadata, shift=shift)
    }


def _files() -> Iterator[Case]:
    numbers: list[float] = [1, 2, 3, 4]
    tensors = {"a": entry("F32", (2, 2), numbers)}
    original = {f"original/{name}": data for name, data in _file(numbers).items()}
    against = _DEEP | {"original": "original"}
    files, rules = (
        {**_file(numbers, tensors), **original},
        ("digests-listed", "digests-match", "original-matches"),
    )
    description = "The digests are right, and the values are the original's."
    yield valid("sound-file", description, files, None, rules, features=_PLAIN, options=against)
    for name, description, content, rule in (
        (
            "misaligned",
            "F32 values start two bytes past a multiple of 4.",
            _file(numbers, shift=2),
            "payload-aligned",
        ),
        (
            "blank-adapter",
            "A matrix of no known model is all zero.",
            _file([0, 0, 0, 0]),
            "matrix-not-blank",
        ),
    ):
        yield valid(
            name, description, content, None, (), warnings=[rule], features=_PLAIN, options=_DEEP
        )
    flipped, stale = (
        _file([1 + 2**-23, 2, 3, 4], tensors),
        _file(numbers, {**tensors, "b": tensors["a"]}),
    )
    swapped = {**_file([3, 4, 1, 2]), **original}
    for name, description, content, rule, options in (
        ("bit-flipped", "The lowest bit of one value is flipped.", flipped, "digests-match", _DEEP),
        (
            "digest-of-nothing",
            "There is a digest for an entry that is gone.",
            stale,
            "digests-listed",
            _QUICK,
        ),
        (
            "rows-swapped",
            "The rows are not in the original's order.",
            swapped,
            "original-matches",
            against,
        ),
    ):
        yield refused(name, description, content, "invalid", rule, features=_PLAIN, options=options)


def cases() -> Iterator[Case]:
    yield from _exports()
    yield from _files()
