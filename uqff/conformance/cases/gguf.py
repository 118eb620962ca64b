"""Cases for GGUF: the container, split files, and the Hugging Face layout."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.conformance.cases.blocks import BLOCK_TYPES
from uqff.conformance.cases.case import Case, Files, Refusal, refused, valid
from uqff.conformance.cases.gguf_packing import (
    Packed,
    Value,
    bare,
    gguf_file,
    of_entry,
    swapped,
    tensor,
)
from uqff.conformance.cases.packing import Entry, dense, entry

_KEYS: dict[str, Value] = {"general.architecture": ("str", "none")}
_A, _B = tensor("f32", (2, 6)), tensor("f16", (3,))
_TENSORS = {"a": _A, "b": _B}
_NUMBERS = {
    "u8": 255,
    "i8": -128,
    "u16": 65534,
    "i16": -2,
    "u32": 2**32 - 2,
    "i32": -(2**31),
    "u64": 2**64 - 2,
}
_EVERY_TYPE: dict[str, Any] = _NUMBERS | {
    "i64": -(2**62),
    "f32": 0.15625,
    "f64": 0.1,
    "bool": True,
    "str": "\u00e9\0z",
}
_EVERY_KEY: dict[str, Value] = {
    **{f"one.{type}": (type, value) for type, value in _EVERY_TYPE.items()},
    **{
        f"two.{type}": ("array", (type, [value, value * 0]))
        for type, value in _EVERY_TYPE.items()
        if type != "bool"
    },
    "two.bool": ("array", ("bool", [True, False])),
    "none": ("array", ("str", [])),
}
_PARTS = [f"model-0000{number}-of-00002.gguf" for number in (1, 2)]


def _one(*arguments: Any, **options: Any) -> Files:
    return {"model.gguf": gguf_file(*arguments, **options)}


def _aligned(declared: int, **options: Any) -> Files:
    return _one({"general.alignment": ("u32", declared)}, _TENSORS, **options)


def _part(number: int, names: str, count: int = 2, total: int = 2) -> bytes:
    split = {
        "split.no": ("u16", number),
        "split.count": ("u16", count),
        "split.tensors.count": ("i32", total),
    }
    return gguf_file(
        {**({} if number else _KEYS), **split}, {name: _TENSORS[name] for name in names}
    )


def _readable() -> Iterator[Case]:
    rules, whole = ["gguf-version", "gguf-fields"], gguf_file(_KEYS, _TENSORS)
    yield valid("empty", "No keys and no tensors.", _one({}), {}, ["header-in-bounds"], metadata={})
    for name, options in (("version-3", {}), ("version-2", {"version": 2})):
        files = _one(_EVERY_KEY, _TENSORS, **options)
        yield valid(name, "Keys of every type.", files, _TENSORS, rules, metadata=bare(_EVERY_KEY))
    plain = {
        type: tensor(type, (2, 1, 3))
        for type in ("f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64")
    }
    plain |= {"scalar": tensor("f32", ()), "empty": tensor("f32", (0, 4))}
    yield valid(
        "plain-types",
        "Every plain type, a scalar and an empty tensor.",
        _one(_KEYS, plain),
        plain,
        rules,
    )
    blocks = {
        type: tensor(type, (2, row.size))
        for type, row in BLOCK_TYPES.items()
        if type not in ("q8_1", "q8k")
    }
    description, values = (
        "The block types that llama.cpp shares with UQFF.",
        ["layer-shape", "layer-values"],
    )
    yield valid("block-types", description, _one(_KEYS, blocks), blocks, values, features=["ggml"])
    mxfp4 = {"a": tensor("mxfp4", (2, 64))}
    yield valid(
        "mxfp4", "MXFP4 in ggml's order.", _one(_KEYS, mxfp4), mxfp4, values, features=["mxfp4"]
    )
    big = {
        "f32": swapped(plain["f32"], 4, (0, 4)),
        "bf16": swapped(plain["bf16"], 2, (0, 2)),
        "q8_0": swapped(blocks["q8_0"], 34, (0, 2)),
        "q4k": swapped(blocks["q4k"], 144, (0, 2), (2, 2)),
        "q6k": swapped(blocks["q6k"], 210, (208, 2)),
    }
    description, files = (
        "The header, the elements and the scales are swapped.",
        _one(_EVERY_KEY, big, order=">"),
    )
    yield valid(
        "big-endian", description, files, big, rules, metadata=bare(_EVERY_KEY), features=["ggml"]
    )
    yield valid(
        "alignment-256",
        "A wider alignment.",
        _aligned(256, alignment=256),
        _TENSORS,
        ["gguf-alignment"],
    )
    for name, content in (("last-padding-absent", whole[:-26]), ("bytes-after", whole + b"more")):
        description = "Only the payloads must be there, and anything may follow."
        yield valid(name, description, {"model.gguf": content}, _TENSORS, ["data-in-bounds"])
    parts, rules = (
        {_PARTS[0]: _part(0, "a"), _PARTS[1]: _part(1, "b")},
        ["gguf-split", "shards-complete"],
    )
    yield valid("split", "Two parts.", parts, _TENSORS, rules)
    yield valid(
        "from-last-part",
        "Any part opens the set.",
        parts,
        _TENSORS,
        rules,
        options={"file": _PARTS[1]},
    )
    nested: dict[str, Value] = {"a": ("array", ("array", [("u8", [1]), ("str", ["x", "y"])]))}
    for name, description, files, tensors, metadata in (
        ("nested-arrays", "Arrays of arrays.", _one(nested), {}, bare(nested)),
        (
            "reordered",
            "The payloads lie in another order.",
            _one(_KEYS, _TENSORS, offsets=(64, 0)),
            _TENSORS,
            None,
        ),
        (
            "alignment-24",
            "A multiple of 8 that is no power of two.",
            _aligned(24, alignment=24),
            _TENSORS,
            None,
        ),
        (
            "long-name",
            "A tensor's name has 64 bytes.",
            _one(_KEYS, {"n" * 64: _A}),
            {"n" * 64: _A},
            None,
        ),
    ):
        yield valid(
            name, description, files, tensors, [], metadata=metadata, warnings=["gguf-portable"]
        )


def _faulty() -> Iterator[Case]:
    whole, first = gguf_file(_KEYS, _TENSORS), {_PARTS[0]: _part(0, "a")}
    huge = struct.pack("<Q", 2**63)
    array = gguf_file({"a": ("array", ("u8", [7] * 5))})
    faults: dict[tuple[Refusal, str], list[tuple[str, str, Files]]] = {
        ("unsupported", "gguf-version"): [
            (f"version-{number}", f"The version is {number}.", _one(_KEYS, version=number))
            for number in (1, 4)
        ],
        ("malformed", "header-in-bounds"): [
            ("header-cut", "The file ends within a key.", {"model.gguf": whole[:40]}),
            (
                "tensor-count-huge",
                "It claims 2^63 tensors.",
                {"model.gguf": whole[:8] + huge + whole[16:]},
            ),
            (
                "string-huge",
                "A key claims 2^63 bytes.",
                {"model.gguf": whole[:24] + huge + whole[32:]},
            ),
            (
                "array-huge",
                "An array claims 2^63 values.",
                {"model.gguf": array[:41] + huge + array[49:]},
            ),
        ],
        ("malformed", "gguf-fields"): [
            ("value-type-13", "A key has the type 13.", _one({"a": ("unknown", 0)})),
            ("key-not-utf8", "A key's name is no UTF-8.", _one([(b"\xff", ("u8", 0))])),
        ],
        ("malformed", "data-in-bounds"): [
            ("data-cut", "The last payload lacks a byte.", {"model.gguf": whole[:-27]})
        ],
        ("unsupported", "type-known"): [
            (
                f"type-{code}",
                f"A tensor has the type {code}.",
                _one(_KEYS, {"a": _A._replace(code=code)}),
            )
            for code in (4, 1000)
        ],
        ("invalid", "names-unique"): [
            ("key-twice", "A key is there twice.", _one([*_KEYS.items()] * 2)),
            ("tensor-twice", "A tensor is listed twice.", _one(_KEYS, [("a", _A), ("a", _B)])),
            ("tensor-in-two-parts", "Both parts hold a.", first | {_PARTS[1]: _part(1, "a")}),
        ],
        ("invalid", "layer-shape"): [
            (
                "half-a-block",
                "Rows of 16 in q8_0.",
                _one(_KEYS, {"a": tensor("q8_0", (32,))._replace(shape=(2, 16))}),
            )
        ],
        ("invalid", "gguf-alignment"): [
            ("alignment-0", "The alignment is 0.", _aligned(0)),
            ("alignment-12", "The alignment is 12.", _aligned(12, alignment=12)),
            ("offset-unaligned", "A payload starts at 48.", _one(_KEYS, _TENSORS, offsets=(0, 48))),
        ],
        ("invalid", "payloads-tile"): [
            ("overlap", "b starts within a.", _one(_KEYS, _TENSORS, offsets=(0, 32)))
        ],
        ("invalid", "shards-complete"): [
            ("part-missing", "Only part 1 of 2.", first),
            ("part-renamed", "Part 1 of 2 under a plain name.", {"model.gguf": _part(0, "a")}),
        ],
        ("invalid", "gguf-split"): [
            (
                "part-misnumbered",
                "Both parts say that they are the first.",
                first | {_PARTS[1]: _part(0, "b")},
            ),
            (
                "part-of-three",
                "The second part is of a set of three.",
                first | {_PARTS[1]: _part(1, "b", count=3)},
            ),
            (
                "total-wrong",
                "A part counts three tensors.",
                first | {_PARTS[1]: _part(1, "b", total=3)},
            ),
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (refused(*row, verdict, rule) for row in rows)


def _model(name: str, **more: int) -> dict[str, Value]:
    sizes = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": 8,
        "feed_forward_length": 4,
    }
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1, **more}
    keys: dict[str, Value] = {f"{name}.{key}": ("u32", size) for key, size in sizes.items()}
    return {
        "general.architecture": ("str", name),
        **keys,
        f"{name}.attention.layer_norm_rms_epsilon": ("f32", 0.5),
    }


def _block(*rows: tuple[str, str, tuple[int, ...]]) -> dict[tuple[str, str], Entry]:
    """Tensors by GGUF's name and the checkpoint's."""
    return {
        (f"blk.0.{a}.weight", f"model.layers.0.{b}.weight"): dense("F16", shape, a)
        for a, b, shape in rows
    }


def _both_sides(
    tensors: Mapping[tuple[str, str], Entry],
) -> tuple[dict[str, Packed], dict[str, Entry]]:
    return {a: of_entry(found) for (a, _), found in tensors.items()}, {
        b: found for (_, b), found in tensors.items()
    }


def _adjacent(matrix: Entry) -> Packed:
    """Heads of four rows, each of eight f16, in the order 0, 2, 1, 3."""
    rows = [head + row for head in range(0, matrix.shape[0], 4) for row in (0, 2, 1, 3)]
    return of_entry(
        matrix._replace(data=b"".join(matrix.data[16 * row : 16 * row + 16] for row in rows))
    )


def _layouts() -> Iterator[Case]:
    hf: dict[str, Any] = {"features": ["hf-layout"], "options": {"layout": "hf"}}
    common = {
        ("token_embd.weight", "model.embed_tokens.weight"): dense("F16", (3, 8)),
        ("output_norm.weight", "model.norm.weight"): dense("F16", (8,)),
        **_block(
            ("attn_norm", "input_layernorm", (8,)),
            *((f"attn_{x}", f"self_attn.{x}_proj", (8 if x == "q" else 4, 8)) for x in "qkv"),
            ("attn_output", "self_attn.o_proj", (8, 8)),
        ),
    }
    shapes = {"gate": (4, 8), "up": (4, 8), "down": (8, 4)}
    mlp = _block(*((f"ffn_{x}", f"mlp.{x}_proj", shape) for x, shape in shapes.items()))
    norm = _block(("ffn_norm", "post_attention_layernorm", (8,)))
    turned = {
        a: _adjacent(found)
        for (a, _), found in common.items()
        if a.endswith(("_q.weight", "_k.weight"))
    }

    stored, shown = _both_sides(common | mlp | norm)
    yield valid(
        "hf-llama",
        "The rows of Q and K move.",
        _one(_model("llama"), stored | turned),
        shown,
        ["gguf-model"],
        **hf,
    )
    for name, description, keys, tensors in (
        (
            "hf-key-missing",
            "It lacks the block count.",
            {**_model("llama"), "llama.block_count": None},
            stored,
        ),
        (
            "hf-tensor-missing",
            "It lacks the embedding.",
            _model("llama"),
            dict(list(stored.items())[1:]),
        ),
        (
            "hf-shape-wrong",
            "A key says 5, and the tensors 4.",
            _model("llama", feed_forward_length=5),
            stored,
        ),
    ):
        files = _one({key: value for key, value in keys.items() if value}, tensors)
        yield refused(name, description, files, "invalid", "gguf-model", **hf)
    for name, description, files in (
        ("hf-architecture-unknown", "No architecture has this name.", _one(_model("none"), stored)),
        (
            "hf-tensor-unknown",
            "A llama has no such tensor.",
            _one(_model("llama"), stored | {"blk.0.x.weight": _A}),
        ),
    ):
        yield refused(name, description, files, "unsupported", "gguf-architecture", **hf)

    stored, shown = _both_sides(
        common | norm | _block(("ffn_gate_inp", "block_sparse_moe.gate", (2, 8)))
    )
    for (x, shape), number in zip(shapes.items(), "132", strict=True):
        experts = {
            f"model.layers.0.block_sparse_moe.experts.{e}.w{number}.weight": dense(
                "F16", shape, f"{x} {e}"
            )
            for e in (0, 1)
        }
        shown |= experts
        stack = Entry("F16", (2, *shape), b"".join(expert.data for expert in experts.values()))
        stored[f"blk.0.ffn_{x}_exps.weight"] = of_entry(stack)
    files = _one(_model("llama", expert_count=2, expert_used_count=1), stored | turned)
    yield valid("hf-mixtral", "Stacks become single experts.", files, shown, ["gguf-model"], **hf)

    norms = {
        "post_attention": "post_attention_norm",
        "pre_feedforward": "ffn_norm",
        "post_feedforward": "post_ffw_norm",
    }
    named = common | mlp | _block(*((a, f"{b}_layernorm", (8,)) for b, a in norms.items()))
    stored, shown = _both_sides(named)
    for (a, b), found in named.items():
        if "norm" in a:
            stored[a] = of_entry(entry("F32", (8,), [number + 1 for number in found.numbers(8)]))
            shown[b] = entry("F32", (8,), found.numbers(8))
    yield valid(
        "hf-gemma2",
        "Norms lose the 1.",
        _one(_model("gemma2"), stored),
        shown,
        ["gguf-model"],
        **hf,
    )


def cases() -> Iterator[Case]:
    yield from (*_readable(), *_faulty(), *_layouts())
