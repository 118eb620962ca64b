"""Cases for PyTorch's distributed checkpoints."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from uqff.conformance.cases import llama
from uqff.conformance.cases.case import Case, Files, Refusal, refused, valid
from uqff.conformance.cases.packing import BITS, Entry, container, dense

Piece: TypeAlias = tuple[Entry, list[Any]]  # its elements and its corner

_W = dense("F32", (5, 4))


def _cut(whole: Entry, *spans: tuple[int, int]) -> Piece:
    """The piece of a tensor between these starts and stops."""
    width, places = BITS[whole.dtype] // 8, enumerate(itertools.product(*map(range, whole.shape)))
    kept = [
        at
        for at, index in places
        if all(low <= i < high for i, (low, high) in zip(index, spans, strict=True))
    ]
    data = b"".join(whole.data[at * width : (at + 1) * width] for at in kept)
    return Entry(whole.dtype, tuple(high - low for low, high in spans), data), [
        low for low, _ in spans
    ]


def _rank(number: int, pieces: Mapping[str, Piece], info: str | None = None) -> dict[str, bytes]:
    info = info or json.dumps(
        {name: {"saved_offsets": corner} for name, (_, corner) in pieces.items()}
    )
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": info}
    content = container({name: piece for name, (piece, _) in pieces.items()}, metadata)
    return {f"shard-{number + 1:05}-model-00001-of-00001.safetensors": content}


def _ranks(*pieces: Piece | None) -> dict[str, bytes]:
    """A file for each piece of the tensor `w`. None is a rank whose file is lost."""
    files = (_rank(number, {"w": piece}) for number, piece in enumerate(pieces) if piece)
    return {name: content for file in files for name, content in file.items()}


def _rows(start: int, stop: int) -> Piece:
    return _cut(_W, (start, stop), (0, 4))


def _sound() -> Iterator[Case]:
    grid = [_cut(_W, rows, columns) for rows in ((0, 3), (3, 5)) for columns in ((0, 2), (2, 4))]
    halves = _ranks(_rows(0, 3), _rows(3, 5))
    for name, description, files, rule in (
        ("rows", "Three rows and two.", halves, "dcp-gap"),
        (
            "columns",
            "Two columns each.",
            _ranks(*(_cut(_W, (0, 5), (at, at + 2)) for at in (0, 2))),
            "dcp-gap",
        ),
        (
            "grid",
            "Cut both ways, with the ranks in reverse.",
            _ranks(*reversed(grid)),
            "dcp-overlap",
        ),
        (
            "empty-piece",
            "The last rank has no rows.",
            _ranks(_rows(0, 3), _rows(3, 5), _rows(5, 5)),
            "dcp-overlap",
        ),
        (
            "replicas",
            "Two ranks hold equal copies.",
            _ranks(_rows(0, 5), _rows(0, 5)),
            "dcp-overlap",
        ),
    ):
        yield valid(name, description, files, {"w": _W}, [rule])
    yield valid(
        "world-size",
        "Two ranks of two.",
        halves,
        {"w": _W},
        ["dcp-complete"],
        options={"world_size": "2"},
    )
    step, cube = dense("I64", ()), dense("BF16", (2, 4, 3))
    front, back = (_cut(cube, (0, 2), middle, (0, 3)) for middle in ((0, 1), (1, 4)))
    files = _rank(0, {"cube": front}) | _rank(1, {"cube": back, "step": (step, [])})
    description = "A cut through the middle axis, and a scalar that one rank holds."
    yield valid(
        "cube-and-scalar", description, files, {"cube": cube, "step": step}, ["dcp-sharding"]
    )


def cases() -> Iterator[Case]:
    yield from _sound()
    top, (bottom, corner) = _rows(0, 3), _rows(3, 5)
    first = _ranks(top)
    faults: dict[tuple[Refusal, str], list[tuple[str, str, Files]]] = {
        ("malformed", "dcp-sharding"): [
            (
                "corner-absent",
                "A tensor is not in the sharding info.",
                first | _rank(1, {"w": (bottom, corner)}, "{}"),
            ),
            ("corner-short", "One offset for two dimensions.", _ranks(top, (bottom, [3]))),
            ("corner-negative", "An offset is negative.", _ranks(top, (bottom, [-2, 0]))),
        ],
        ("malformed", "json-valid"): [
            (
                "info-not-json",
                "The sharding info is cut short.",
                first | _rank(1, {"w": (bottom, corner)}, "{"),
            ),
        ],
        ("invalid", "dcp-pieces-agree"): [
            (
                "dtypes-differ",
                "One piece is I32.",
                _ranks(top, (bottom._replace(dtype="I32"), corner)),
            ),
            (
                "ranks-differ",
                "One piece is a vector.",
                _ranks(top, (bottom._replace(shape=(8,)), [12])),
            ),
        ],
        ("invalid", "dcp-overlap"): [
            ("row-twice", "Both pieces hold row 2.", _ranks(top, _rows(2, 5))),
            (
                "replicas-differ",
                "Two copies with different values.",
                _ranks(top, (dense("F32", (3, 4)), [0, 0])),
            ),
        ],
        ("invalid", "dcp-gap"): [
            ("first-rank-lost", "Rows 0 to 2 are nowhere.", _ranks(None, _rows(3, 5))),
            (
                "middle-rank-lost",
                "Rows 2 and 3 are nowhere.",
                _ranks(_rows(0, 2), None, _rows(4, 5)),
            ),
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (refused(*row, verdict, rule) for row in rows)
    description, size = "Only the world size shows that a rank is lost.", {"world_size": "2"}
    yield refused("last-rank-lost", description, first, "invalid", "dcp-complete", options=size)
    whole = {
        f"{key}.weight": dense("BF16", shape) for key, shape in llama.SHAPES.items()
    } | llama.residual()
    pieces = {name: (tensor, [0] * len(tensor.shape)) for name, tensor in whole.items()}
    pieces["lm_head.weight"] = _cut(whole["lm_head.weight"], (0, 2), (0, 32))
    files, description = (
        _rank(0, pieces) | {"config.json": llama.config()},
        "The config calls for one more row.",
    )
    yield refused(
        "short-of-config", description, files, "invalid", "dcp-complete", features=["names"]
    )
