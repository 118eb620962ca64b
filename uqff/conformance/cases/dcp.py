"""Cases for PyTorch's distributed checkpoints, in which each rank saves pieces of the tensors."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from uqff.conformance.cases import llama
from uqff.conformance.cases.case import Case, expect_refusal, expect_valid
from uqff.conformance.cases.packing import BITS, Entry, draw_entry, pack_entry, pack_safetensors

_MATRIX = draw_entry("F32", (5, 4))  # most cases hold pieces of this, under the name "w"


class _Piece(NamedTuple):
    """A part of a tensor, and the index along each axis at which it starts."""

    entry: Entry
    corner: Sequence[int]


def _cut_piece(whole: Entry, *spans: tuple[int, int]) -> _Piece:
    """Cut out the piece that lies between a start and a stop on each axis."""
    element_nbytes = BITS[whole.dtype] // 8
    elements = np.frombuffer(whole.data, f"V{element_nbytes}").reshape(whole.shape)
    kept = elements[tuple(slice(start, stop) for start, stop in spans)]
    return _Piece(Entry(whole.dtype, kept.shape, kept.tobytes()), [start for start, _ in spans])


def _cut_rows(start: int, stop: int) -> _Piece:
    return _cut_piece(_MATRIX, (start, stop), (0, 4))


def _pack_rank(
    rank: int, pieces: Mapping[str, _Piece], sharding_info: str | None = None
) -> dict[str, bytes]:
    """Pack the file of one rank. `sharding_info` replaces the text that gives the corners."""
    if sharding_info is None:
        corners = {name: {"saved_offsets": piece.corner} for name, piece in pieces.items()}
        sharding_info = json.dumps(corners)
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": sharding_info}
    content = pack_safetensors({name: piece.entry for name, piece in pieces.items()}, metadata)
    return {f"shard-{rank + 1:05}-model-00001-of-00001.safetensors": content}


def _pack_ranks(*pieces: _Piece | None) -> dict[str, bytes]:
    """Pack a file for each piece of the tensor "w". None stands for a rank whose file is lost."""
    files: dict[str, bytes] = {}
    for rank, piece in enumerate(pieces):
        if piece is not None:
            files |= _pack_rank(rank, {"w": piece})
    return files


_TOP, _BOTTOM = _cut_rows(0, 3), _cut_rows(3, 5)


def _generate_valid_cases() -> Iterator[Case]:
    accept = partial(expect_valid, tensors={"w": _MATRIX}, rules=["dcp-gap"])
    yield accept("rows", "Three rows and two.", _pack_ranks(_TOP, _BOTTOM))
    column_spans = ((0, 2), (2, 4))
    halves = [_cut_piece(_MATRIX, (0, 5), columns) for columns in column_spans]
    yield accept("columns", "Two columns each.", _pack_ranks(*halves))

    accept = partial(expect_valid, tensors={"w": _MATRIX}, rules=["dcp-overlap"])
    row_spans = ((0, 3), (3, 5))
    grid = [_cut_piece(_MATRIX, rows, columns) for rows in row_spans for columns in column_spans]
    yield accept("grid", "Cut both ways, with the ranks in reverse.", _pack_ranks(*reversed(grid)))
    files = _pack_ranks(_TOP, _BOTTOM, _cut_rows(5, 5))
    yield accept("empty-piece", "The last rank has no rows.", files)
    files = _pack_ranks(_cut_rows(0, 5), _cut_rows(0, 5))
    yield accept("replicas", "Two ranks hold equal copies.", files)

    step, cube = draw_entry("I64", ()), draw_entry("BF16", (2, 4, 3))
    front = _cut_piece(cube, (0, 2), (0, 1), (0, 3))
    back = _cut_piece(cube, (0, 2), (1, 4), (0, 3))
    yield expect_valid(
        "cube-and-scalar",
        "A cut through the middle axis, and a scalar that one rank holds.",
        _pack_rank(0, {"cube": front}) | _pack_rank(1, {"cube": back, "step": _Piece(step, [])}),
        {"cube": cube, "step": step},
        ["dcp-sharding"],
    )


def _generate_awkward_piece_cases() -> Iterator[Case]:
    """Yield pieces that a reader misplaces if it expects a few even slices."""

    def accept(name: str, description: str, whole: Entry, *pieces: _Piece) -> Case:
        return expect_valid(name, description, _pack_ranks(*pieces), {"w": whole}, ["dcp-gap"])

    vector = draw_entry("F32", (300,))
    pieces = [_cut_piece(vector, span) for span in ((0, 90), (90, 260), (260, 300))]
    yield accept("far-corners", "As text, 260 would sort before 90.", vector, *pieces)

    cube = draw_entry("F32", (2, 3, 4))
    pieces = [_cut_piece(cube, (0, 2), (0, 3), span) for span in ((0, 1), (1, 4))]
    yield accept("last-of-three-axes", "A stack is cut through its columns.", cube, *pieces)

    pieces = [_cut_piece(_MATRIX, (3, 5), span) for span in ((0, 1), (1, 4))]
    yield accept("no-grid", "Only the lower rows are cut again.", _MATRIX, _TOP, *pieces)

    description = "An empty piece comes first, at the corner of a real one."
    yield accept("empty-piece-first", description, _MATRIX, _cut_rows(0, 0), _TOP, _BOTTOM)

    description = "Only empty pieces tell the shape, whose last size no u32 holds."
    pieces = [_Piece(draw_entry("F32", (0, 2)), [0, column]) for column in (0, 2**32 + 1)]
    yield accept("wide-corner", description, draw_entry("F32", (0, 2**32 + 3)), *pieces)

    copy = _Piece(pack_entry("F32", (2,), [-math.inf, math.nan]), [0])
    yield accept("replicas-with-nan", "Copies are compared as bytes.", copy.entry, copy, copy)


def _generate_file_cases() -> Iterator[Case]:
    """Yield the ways in which files belong to a checkpoint."""
    accept = partial(expect_valid, tensors={"w": _MATRIX}, rules=["dcp-sharding"])
    files = _pack_ranks(_TOP, _BOTTOM)
    options = {"file": max(files)}
    yield accept("from-last-file", "Any file opens the checkpoint.", files, options=options)
    renamed = dict(zip(("a.safetensors", "b.safetensors"), files.values(), strict=True))
    yield accept("renamed-files", "Only their metadata shows that these hold pieces.", renamed)

    plain = {min(files): pack_safetensors({"w": _TOP.entry})}
    yield accept("info-absent", "A file without metadata has its piece at 0.", files | plain)
    info = json.dumps({"gone": {"saved_offsets": [1]}, "w": {"x": 1, "saved_offsets": [3, 0]}})
    extended = _pack_rank(1, {"w": _BOTTOM}, sharding_info=info)
    yield accept("info-extended", "Other keys are ignored.", files | extended)

    vector = draw_entry("F32", (3,))
    grouped = {name.replace("of-00001", "of-00002"): content for name, content in files.items()}
    (second_group,) = _pack_rank(1, {"v": _Piece(vector, [0])}).values()
    grouped["shard-00002-model-00002-of-00002.safetensors"] = second_group
    yield expect_valid(
        "two-groups",
        "Two ranks wrote three files.",
        grouped,
        {"w": _MATRIX, "v": vector},
        ["dcp-complete"],
        options={"world_size": "2"},
    )


def _generate_piece_faults() -> Iterator[Case]:
    refuse = partial(expect_refusal, "malformed", "dcp-sharding")
    files = _pack_ranks(_TOP) | _pack_rank(1, {"w": _BOTTOM}, sharding_info="{}")
    yield refuse("corner-absent", "A tensor is not in the sharding info.", files)
    files = _pack_ranks(_TOP, _BOTTOM._replace(corner=[3]))
    yield refuse("corner-short", "One offset for two dimensions.", files)
    files = _pack_ranks(_TOP, _BOTTOM._replace(corner=[-2, 0]))
    yield refuse("corner-negative", "An offset is negative.", files)
    files = _pack_ranks(_TOP, _BOTTOM._replace(corner=[3, 0, 0]))
    yield refuse("corner-long", "Three offsets for two dimensions.", files)
    for name, corner in (("fraction", "[3.5, 0]"), ("text", '["3", 0]')):
        info = f'{{"w": {{"saved_offsets": {corner}}}}}'
        files = _pack_ranks(_TOP) | _pack_rank(1, {"w": _BOTTOM}, sharding_info=info)
        yield refuse(f"corner-{name}", "An offset is no integer.", files)

    refuse = partial(expect_refusal, "malformed", "json-valid")
    files = _pack_ranks(_TOP) | _pack_rank(1, {"w": _BOTTOM}, sharding_info="{")
    yield refuse("info-not-json", "The sharding info is cut short.", files)

    refuse = partial(expect_refusal, "invalid", "dcp-pieces-agree")
    files = _pack_ranks(_TOP, _Piece(_BOTTOM.entry._replace(dtype="I32"), _BOTTOM.corner))
    yield refuse("dtypes-differ", "One piece is I32.", files)
    files = _pack_ranks(_TOP, _Piece(_BOTTOM.entry._replace(shape=(8,)), [12]))
    yield refuse("ranks-differ", "One piece is a vector.", files)

    refuse = partial(expect_refusal, "invalid", "dcp-overlap")
    yield refuse("row-twice", "Both pieces hold row 2.", _pack_ranks(_TOP, _cut_rows(2, 5)))
    files = _pack_ranks(_TOP, _Piece(draw_entry("F32", (3, 4)), [0, 0]))
    description = "Two copies with different values."
    yield refuse("replicas-differ", description, files, details=["payloads"])

    changed = _TOP.entry._replace(data=_TOP.entry.data[:-4] + bytes(4))
    files = _pack_ranks(_TOP, _TOP._replace(entry=changed))
    description = "Two copies differ in their last value alone."
    yield refuse("replicas-differ-late", description, files, details=["payloads"])
    files = _pack_ranks(_TOP, _cut_rows(0, 2), _BOTTOM)
    yield refuse("same-corner", "Two pieces of different shapes start at row 0.", files)
    files = _pack_ranks(_cut_rows(0, 2), _cut_rows(1, 3), _cut_rows(4, 5))
    description = "Row 1 is there twice in place of row 3, so the count of elements is right."
    yield refuse("row-misplaced", description, files, also={"dcp-gap": "invalid"})

    refuse = partial(expect_refusal, "invalid", "dcp-gap")
    yield refuse("first-rank-lost", "Rows 0 to 2 are nowhere.", _pack_ranks(None, _BOTTOM))
    files = _pack_ranks(_cut_rows(0, 2), None, _cut_rows(4, 5))
    yield refuse("middle-rank-lost", "Rows 2 and 3 are nowhere.", files)
    files = _pack_ranks(_TOP, None, _cut_rows(5, 5))
    yield refuse("gap-before-empty", "Only an empty piece shows that there are five rows.", files)


def _generate_completeness_cases() -> Iterator[Case]:
    """Yield checkpoints that only a world size or a config shows to be whole, or not."""
    two_ranks = {"world_size": "2"}
    yield expect_valid(
        "world-size",
        "Two ranks of two.",
        _pack_ranks(_TOP, _BOTTOM),
        {"w": _MATRIX},
        ["dcp-complete"],
        options=two_ranks,
    )
    refuse = partial(expect_refusal, "invalid", "dcp-complete")
    description = "Only the world size shows that a rank is lost."
    yield refuse("last-rank-lost", description, _pack_ranks(_TOP), options=two_ranks)
    files = _pack_ranks(_TOP, _cut_rows(3, 4), _cut_rows(4, 5))
    yield refuse("rank-too-many", "Three ranks of two.", files, options=two_ranks)
    description = "The first rank is lost, and left no gap."
    yield refuse("whole-rank-lost", description, _pack_ranks(None, _TOP), options=two_ranks)

    tensors = {f"{key}.weight": draw_entry("BF16", shape) for key, shape in llama.SHAPES.items()}
    tensors |= llama.draw_residual()
    pieces = {name: _Piece(tensor, [0] * len(tensor.shape)) for name, tensor in tensors.items()}
    pieces["lm_head.weight"] = _cut_piece(tensors["lm_head.weight"], (0, 2), (0, 32))
    files = _pack_rank(0, pieces) | {"config.json": llama.dump_config()}
    yield refuse("short-of-config", "The config calls for one more row.", files, features=["names"])


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `dcp`."""
    yield from _generate_valid_cases()
    yield from _generate_awkward_piece_cases()
    yield from _generate_file_cases()
    yield from _generate_piece_faults()
    yield from _generate_completeness_cases()
