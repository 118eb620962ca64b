"""Cases for UQFF 1.0 to 1.2: the shards, and the folder around them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from uqff.conformance.cases import llama, variety
from uqff.conformance.cases.case import Case, Files, Listable, Refusal, Version, refused, valid
from uqff.conformance.cases.layers import Layer, f8q8, ggml, unquant, version_entries
from uqff.conformance.cases.packing import Entry, compact, container, dense, entry, scalar

_NEWEST = (1, 2, 0)
_VERSION = version_entries()
_A, _B = ggml("q8_0", (2, 32), "a").biased(), ggml("q8_0", (3, 32), "b")
_RESIDUAL, _REPORT = "residual.safetensors", "uqff_report.json"

Faults = dict[tuple[Refusal, str], list[tuple[str, str, Files]]]


def _shards(
    *shards: Mapping[str, Entry], stem: str = "model", metadata: Any = None
) -> dict[str, bytes]:
    return {
        f"{stem}-{number}.uqff": container(shard, metadata) for number, shard in enumerate(shards)
    }


def _file(layers: Mapping[str, Layer], version: Version = _NEWEST) -> dict[str, bytes]:
    return _shards(version_entries(version) | llama.entries(dict(layers)))


def _without(items: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in items.items() if key != name}


def _report(*outputs: tuple[str, list[str]]) -> dict[str, bytes]:
    listed = [{"quant": quant, "shards": shards, "layers": 1} for quant, shards in outputs]
    return {_REPORT: compact({"schema": 1, "uqff_version": "1.2.0", "outputs": listed})}


def _layers() -> Iterator[Case]:
    plain = [unquant(dense(dtype, (2, 3))) for dtype in ("F32", "F16", "BF16")]
    sounds = [
        variety.Sound("unquant", "Plain weights.", plain),
        *variety.sound_layers(),
        *variety.layers_at_limits(),
    ]
    for name, description, layers, rule in sounds:
        keyed, needs = (
            {f"layers.{n}": layer for n, layer in enumerate(layers)},
            variety.features_of(layers, rule),
        )
        yield valid(
            name,
            description,
            _file(keyed),
            llama.tensors(keyed),
            [rule],
            version=_NEWEST,
            features=needs,
        )
    for name, description, layer, verdict, rule in variety.faulty_layers():
        yield refused(
            name, description, _file({"a": layer}), verdict, rule, features=[layer.feature]
        )
    keyed = {layer.feature: layer.biased() for layer in variety.one_of_each_kind()}
    files = {"model-0.uqff": container(_VERSION | llama.entries(keyed), shift=3)}
    tensors, needs = llama.tensors(keyed), list(keyed)
    yield valid(
        "misaligned",
        "No field or array is aligned.",
        files,
        tensors,
        ["any-alignment"],
        features=needs,
    )
    files = _file({"a": f8q8((2, 32)).but(num_blocks=scalar("U32", 3))})
    yield refused(
        "f8q8-count",
        "num_blocks is one too high.",
        files,
        "invalid",
        "payload-length",
        features=["f8q8"],
    )


def _containers() -> Iterator[Case]:
    a, b, alone = _A.entries("a"), _B.entries("b"), _A.tensors("a")
    both, needs = alone | _B.tensors("b"), ["ggml"]
    for version in ((1, 0, 0), (1, 1, 0), (1, 2, 0), (1, 2, 7)):
        name, files = "version-{}.{}.{}".format(*version), _file({"a": _A}, version)
        yield valid(
            name,
            "A readable version.",
            files,
            alone,
            ["version-minor"],
            version=version,
            features=needs,
        )
    apart = _shards(_VERSION | _without(a, "a.weight"), {"a.weight": a["a.weight"]}, b)
    counted = _shards(_VERSION | a, b, metadata={"uqff.shard_count": "2"})
    flat, norm = a["a.weight"], dense("F32", (32,))
    sound: list[tuple[str, str, Files, Mapping[str, Listable], str]] = [
        (
            "layer-across-shards",
            "A layer's entries lie in two of three shards.",
            apart,
            both,
            "layer-entries",
        ),
        (
            "version-in-each-shard",
            "Equal copies.",
            _shards(_VERSION | a, _VERSION | b),
            both,
            "names-unique",
        ),
        ("shard-count", "The metadata counts the shards.", counted, both, "shards-complete"),
        (
            "lone-file",
            "A name without a number.",
            {"a.uqff": container(_VERSION | a)},
            alone,
            "shards-complete",
        ),
        (
            "plain-entry",
            "An entry of no layer.",
            _shards(_VERSION | a | {"x": norm}),
            alone | {"x": norm},
            "layer-entries",
        ),
        (
            "residual",
            "The residual adds a tensor, and repeats one that the shard holds.",
            _shards(_VERSION | a)
            | {_RESIDUAL: container({"norm.weight": norm, "a.weight": dense("F32", (2, 32))})},
            alone | {"norm.weight": norm},
            "shard-wins",
        ),
        (
            "ggml-payload-matrix",
            "A GGML payload may have any shape.",
            _shards(_VERSION | a | {"a.weight": flat._replace(shape=(2, 34))}),
            alone,
            "payload-length",
        ),
    ]
    for name, description, content, tensors, rule in sound:
        yield valid(name, description, content, tensors, [rule], version=_NEWEST, features=needs)

    def changed(name: str, part: Entry) -> Files:
        return _shards(_VERSION | a | {name: part})

    minor = "uqff.version.minor"
    faults: Faults = {
        ("unsupported", "version-major"): [
            ("major-2", "Version 2.0.0.", _file({"a": _A}, (2, 0, 0))),
            ("major-0", "Named layers under version 0.2.0.", _file({"a": _A}, (0, 2, 0))),
        ],
        ("unsupported", "version-minor"): [
            ("minor-3", "Version 1.3.0.", _file({"a": _A}, (1, 3, 0)))
        ],
        ("invalid", "version-entries"): [
            ("version-absent", "Layers without a version.", _shards(a)),
            ("minor-absent", "The minor is missing.", _shards(_without(_VERSION, minor) | a)),
            (
                "minor-vector",
                "The minor has the shape [1].",
                changed(minor, entry("U32", (1,), [2])),
            ),
            ("minor-u8", "The minor is a U8.", changed(minor, scalar("U8", 2))),
            (
                "versions-differ",
                "1.2 in one shard, 1.1 in another.",
                _shards(_VERSION | a, version_entries((1, 1, 0))),
            ),
            ("renamed-safetensors", "Plain tensors under a shard's name.", _shards({"x": norm})),
        ],
        ("unsupported", "type-known"): [
            ("kind-7", "There is no kind 7.", _file({"a": replace(_A, kind=7)}))
        ],
        ("invalid", "layer-entries"): [
            (
                "format-absent",
                "A layer has no kind.",
                _shards(_VERSION | _without(a, "a.weight.format")),
            ),
            ("shape-absent", "A GGML layer has no shape.", _file({"a": _A.but(shape=None)})),
            ("entry-unknown", "A GGML layer has scales.", changed("a.weight.scales", norm)),
        ],
        ("invalid", "layer-fields"): [
            ("format-u32", "The kind is a U32.", changed("a.weight.format", scalar("U32", 0))),
            (
                "dtype-vector",
                "The type code has the shape [1].",
                changed("a.weight.dtype", entry("U32", (1,), [8])),
            ),
            (
                "shape-i64",
                "The shape is I64.",
                changed("a.weight.shape", entry("I64", (2,), [2, 32])),
            ),
        ],
        ("invalid", "layer-parts"): [
            ("ggml-i8", "The payload is I8.", changed("a.weight", flat._replace(dtype="I8")))
        ],
        ("invalid", "names-unique"): [
            ("layer-twice", "Two shards hold one layer.", _shards(_VERSION | a, a))
        ],
        ("invalid", "shards-complete"): [
            (
                "middle-shard-missing",
                "Shards 0 and 2.",
                _without(_shards(_VERSION | a, {}, b), "model-1.uqff"),
            ),
            (
                "last-shard-missing",
                "The metadata counts two shards.",
                _without(counted, "model-1.uqff"),
            ),
            ("only-residual", "There is no shard at all.", {_RESIDUAL: container({"x": norm})}),
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (refused(*row, verdict, rule, features=needs) for row in rows)


def _folders() -> Iterator[Case]:
    layers, residual, needs = llama.layers(), llama.residual(), ["ggml", "folders"]
    whole = _file(layers) | {_RESIDUAL: container(residual), "config.json": llama.config()}
    tensors = {**llama.tensors(layers), **residual}
    yield valid(
        "llama", "Shard, residual and config.", whole, tensors, ["residual-present"], features=needs
    )

    first, second = (
        _shards(_VERSION | _A.entries("a"), stem="q8_0"),
        _shards(_VERSION | _B.entries("b"), stem="q4k"),
    )
    description, chosen = "One of two shard sets is asked for.", {"variant": "q4k"}
    rules = ["folder-one-model"]
    yield valid(
        "variant",
        description,
        first | second,
        _B.tensors("b"),
        rules,
        features=needs,
        options=chosen,
    )
    free = {"x.uqff": container(_VERSION | _A.entries("a")), "y.uqff": container(_B.entries("b"))}
    files, both = free | _report(("q8_0", list(free))), _A.tensors("a") | _B.tensors("b")
    yield valid(
        "report",
        "Only the report joins the two shards.",
        files,
        both,
        ["report-fields"],
        features=needs,
    )

    shard = list(first)
    commit = {
        ".uqff-staging/commit.json": compact(
            {"moves": {"0.part": shard[0]}, "stale": [], "fingerprint": None}
        )
    }
    faults: Faults = {
        ("invalid", "residual-present"): [
            ("residual-missing", "A config, and no residual.", _without(whole, _RESIDUAL))
        ],
        ("malformed", "json-valid"): [
            ("config-cut", "config.json is cut short.", whole | {"config.json": b'{"a":'})
        ],
        ("invalid", "folder-one-model"): [
            ("two-variants", "Two shard sets, and no choice.", first | second)
        ],
        ("malformed", "report-fields"): [
            ("report-empty", "The report has no outputs.", first | _report()),
            ("report-no-shards", "An output has no shards.", first | _report(("q8_0", []))),
        ],
        ("invalid", "report-unique"): [
            ("report-repeats", "A shard is listed twice.", first | _report(("a", shard * 2)))
        ],
        ("invalid", "name-in-folder"): [
            (
                "report-leaves-folder",
                "The report names ../x.uqff.",
                first | _report(("a", [*shard, "../x.uqff"])),
            ),
        ],
        ("invalid", "shards-complete"): [
            (
                "report-shard-missing",
                "A listed shard is missing.",
                first | _report(("a", [*shard, "q8_0-1.uqff"])),
            ),
        ],
        ("invalid", "publish-complete"): [
            ("write-interrupted", "A list of renames is pending.", first | commit)
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (refused(*row, verdict, rule, features=needs) for row in rows)


def _rows(tensor: Entry, rows: Sequence[int], shape: tuple[int, ...]) -> Entry:
    width = len(tensor.data) // tensor.shape[0]
    return Entry(
        tensor.dtype, shape, b"".join(tensor.data[row * width : (row + 1) * width] for row in rows)
    )


def _layouts() -> Iterator[Case]:
    asked: dict[str, Any] = {"features": ["unquant", "hf-layout"], "options": {"layout": "hf"}}
    stack, layers = dense("F16", (2, 3, 4)), {}
    tensors: dict[str, Entry] = {}
    for block, leaf in (("layers.0.mlp", "up_proj"), ("layers.1.block_sparse_moe", "w3")):
        layers[f"{block}.experts.up_proj"] = unquant(stack)
        tensors |= {
            f"{block}.experts.{n}.{leaf}.weight": _rows(stack, [n], (3, 4)) for n in range(2)
        }
    yield valid(
        "experts-unstacked",
        "Each expert gets its own name.",
        _file(layers),
        tensors,
        ["hf-layout"],
        **asked,
    )

    def rope(layout: str, weight: Entry) -> Files:
        side = {
            _RESIDUAL: container({}),
            "config.json": llama.config(_mistralrs_qk_rope_layout=layout),
        }
        return _file({key: unquant(weight)}) | side

    key, weight = "model.layers.0.self_attn.q_proj", dense("F32", (8, 2))
    files = rope("adjacent", _rows(weight, [0, 2, 1, 3, 4, 6, 5, 7], (8, 2)))
    yield valid(
        "rope-adjacent",
        "Q's rows are in GGUF's order.",
        files,
        {f"{key}.weight": weight},
        ["rope-layout"],
        **asked,
    )
    yield refused(
        "rope-unknown",
        "An unknown row order.",
        rope("spiral", weight),
        "unsupported",
        "rope-layout",
        **asked,
    )
    files = rope("adjacent", dense("F32", (6, 2)))
    yield refused(
        "rope-odd-head", "Two heads of three rows.", files, "invalid", "rope-layout", **asked
    )


def cases() -> Iterator[Case]:
    yield from (*_layers(), *_containers(), *_folders(), *_layouts())
