"""Cases for safetensors checkpoints of several files."""

from collections.abc import Iterator
from typing import Any

from uqff.conformance.cases.case import Case, Files, Refusal, refused, valid
from uqff.conformance.cases.packing import compact, container, dense

_TENSORS = {"a": dense("F32", (2, 3)), "b": dense("BF16", (4,)), "c": dense("I64", ())}
_FIRST, _SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
_INDEX = "model.safetensors.index.json"
_MAP = {"a": _FIRST, "b": _FIRST, "c": _SECOND}


def _shard(names: str, **metadata: str) -> bytes:
    return container({name: _TENSORS[name] for name in names}, {"format": "pt", **metadata})


def _index(weight_map: Any) -> dict[str, bytes]:
    return {_INDEX: compact({"metadata": {"total_size": 40}, "weight_map": weight_map})}


def cases() -> Iterator[Case]:
    first, shards = {_FIRST: _shard("ab")}, {_FIRST: _shard("ab"), _SECOND: _shard("c")}
    whole, rules = shards | _index(_MAP), ["index-matches", "shards-complete"]
    yield valid(
        "indexed", "Two shards and their index.", whole, _TENSORS, rules, metadata={"format": "pt"}
    )
    yield valid("no-index", "The names alone make the set.", shards, _TENSORS, ["shards-complete"])
    files = {f"other-{name}": content for name, content in shards.items()} | {
        "model.safetensors": _shard("a")
    }
    description, named = "Any shard opens its own set.", {"file": f"other-{_SECOND}"}
    yield valid("from-one-shard", description, files, _TENSORS, ["shards-complete"], options=named)
    free = {"x.safetensors": _shard("ab"), "more/y.safetensors": _shard("c")}
    files = free | _index({"a": "x.safetensors", "b": "x.safetensors", "c": "more/y.safetensors"})
    yield valid(
        "free-names",
        "An index may give any name inside its folder.",
        files,
        _TENSORS,
        ["name-in-folder"],
    )
    files = {_FIRST: _shard("ab", part="1", own="x"), _SECOND: _shard("c", part="2")}
    description, agreed = (
        "A key on which shards disagree is not the model's.",
        {"format": "pt", "own": "x"},
    )
    yield valid(
        "metadata-merged", description, files, _TENSORS, ["metadata-strings"], metadata=agreed
    )
    files, alone = whole | {"model.safetensors": _shard("a")}, {"a": _TENSORS["a"]}
    yield valid(
        "single-file-wins",
        "A single file beside an index.",
        files,
        alone,
        [],
        warnings=["index-shadowed"],
    )

    faults: dict[tuple[Refusal, str], list[tuple[str, str, Files]]] = {
        ("invalid", "shards-complete"): [
            (
                "listed-shard-missing",
                "The index names a file that is not there.",
                first | _index(_MAP),
            ),
            ("numbered-shard-missing", "Only shard 1 of 2.", first),
        ],
        ("invalid", "names-unique"): [
            ("tensor-twice", "Both shards hold b.", shards | {_SECOND: _shard("bc")})
        ],
        ("invalid", "index-matches"): [
            (
                "tensor-nowhere",
                "The index lists d, which no shard holds.",
                shards | _index(_MAP | {"d": _FIRST}),
            ),
            (
                "tensor-elsewhere",
                "The index puts b in the wrong shard.",
                shards | _index(_MAP | {"b": _SECOND}),
            ),
            (
                "tensor-unlisted",
                "The index leaves b out.",
                shards | _index({"a": _FIRST, "c": _SECOND}),
            ),
        ],
        ("malformed", "index-fields"): [
            ("map-is-list", "weight_map is a list.", shards | _index(list(shards)))
        ],
        ("malformed", "json-valid"): [
            ("index-cut", "The index is cut short.", whole | {_INDEX: whole[_INDEX][:-1]})
        ],
        ("invalid", "name-in-folder"): [
            (
                "parent-folder",
                "A shard's name starts with ../.",
                shards | _index(_MAP | {"c": f"../{_SECOND}"}),
            ),
            (
                "absolute-name",
                "A shard's name starts with /.",
                shards | _index(_MAP | {"c": f"/{_SECOND}"}),
            ),
        ],
        ("invalid", "folder-one-model"): [
            (
                "two-models",
                "Two unrelated files.",
                {"x.safetensors": _shard("a"), "y.safetensors": _shard("b")},
            ),
        ],
        ("limit", "limit-shards"): [
            (
                "over-limit-shards",
                "Shard 1 of 100,000.",
                {"model-000001-of-100000.safetensors": _shard("a")},
            ),
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (refused(*row, verdict, rule) for row in rows)
    files = {"model-00001-of-99999.safetensors": _shard("a")}
    yield refused(
        "at-limit-shards",
        "99,999 are allowed, but only one is there.",
        files,
        "invalid",
        "shards-complete",
    )
