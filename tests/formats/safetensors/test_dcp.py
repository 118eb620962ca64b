import itertools
import json
import random

import ml_dtypes
import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, copy, f32, hashes, pack, unpack, weights
from uqff import limits
from uqff.formats.safetensors.tiling import NoTilingError, tile

TORCH = REAL / "torch-2.13"
WHOLE = np.arange(48, dtype=np.float32).reshape(6, 8)


def write(folder, rank, entries, corners, name=None):
    info = json.dumps({key: {"saved_offsets": corner} for key, corner in corners.items()})
    folder.mkdir(exist_ok=True)
    path = folder / (name or f"shard-{rank + 1:05}-model-00001-of-00001.safetensors")
    path.write_bytes(pack(entries, {"format": "pt", "DCP_SHARDING_INFO": info}))
    return path


def scatter(folder, boxes, whole=WHOLE, name=None):
    return [
        write(
            folder,
            rank,
            {"w": f32(whole[tuple(slice(*span) for span in box)])},
            {"w": [start for start, _ in box]},
            name and name.format(rank),
        )
        for rank, box in enumerate(boxes)
    ]


def refusal(source, **options):
    with pytest.raises(uqff.UqffError) as caught:
        uqff.open(source, **options)
    return caught.value


ROWS = [((0, 2), (0, 8)), ((2, 4), (0, 8)), ((4, 6), (0, 8))]
PINWHEEL = [
    ((0, 2), (0, 5)),
    ((0, 4), (5, 8)),
    ((4, 6), (3, 8)),
    ((2, 6), (0, 3)),
    ((2, 4), (3, 5)),
]


@pytest.mark.parametrize(
    "source", ["sharded", "sharded/shard-00002-model-00001-of-00001.safetensors"]
)
def test_torchs_files_consolidate_bit_for_bit(source, tmp_path):
    assert uqff.open(TORCH / source).format == "dcp"
    uqff.convert(TORCH / source, tmp_path / "whole.safetensors", world_size=2)
    entries, metadata = unpack(tmp_path / "whole.safetensors")
    assert entries == unpack(TORCH / "expected.safetensors")[0]
    assert not [key for key in metadata if key.startswith("DCP")]


def random_boxes(rng, box):
    axes = [axis for axis, (start, stop) in enumerate(box) if stop - start > 1]
    if not axes or rng.random() < 0.25:
        return [box]
    axis = rng.choice(axes)
    cut = rng.randrange(box[axis][0] + 1, box[axis][1])
    spans = (box[axis][0], cut), (cut, box[axis][1])
    return [
        part for span in spans for part in random_boxes(rng, (*box[:axis], span, *box[axis + 1 :]))
    ]


@pytest.mark.parametrize("seed", range(12))
def test_any_tiling_reads_back_whole_and_in_parts(seed, tmp_path, monkeypatch):
    rng, whole = (
        random.Random(seed),
        WHOLE.reshape([(6, 8), (48,), (3, 4, 4), (2, 3, 2, 4)][seed % 4]),
    )
    boxes = random_boxes(rng, tuple((0, length) for length in whole.shape)) if seed else PINWHEEL
    scatter(tmp_path, rng.sample(boxes, len(boxes)), whole)
    monkeypatch.setattr("uqff.core.view.UNIT", 7)  # so that reads start and end anywhere
    with uqff.open(tmp_path) as model:
        for index in (
            ...,
            1,
            slice(1, None, 2),
            (..., slice(1, 3)),
            (slice(None, None, -1), ..., None),
        ):
            np.testing.assert_array_equal(model["w"][index], whole[index])


def test_faults_in_a_tiling_are_found_as_counting_finds_them():
    rng = random.Random(0)
    for _ in range(500):
        boxes = list(rng.choice([PINWHEEL, random_boxes(rng, ((0, 6), (0, 8)))]))
        boxes[rng.randrange(len(boxes))] = tuple(
            tuple(sorted(rng.sample(range(n + 1), 2))) for n in (6, 8)
        )
        counts = np.zeros((6, 8), int)
        for box in boxes:
            counts[tuple(slice(*span) for span in box)] += 1
        try:
            tile((6, 8), boxes)
            named, wanted = counts, lambda count: count == 1
        except NoTilingError as fault:
            named = counts[tuple(slice(*span) for span in fault.region)]
            wanted = (lambda count: count > 1) if fault.holders else (lambda count: count == 0)
        assert named.size
        assert wanted(named).all()


def test_a_grid_takes_a_pass_for_each_axis_and_a_spiral_is_cut_off(monkeypatch):
    spiral = [
        box for n in range(300) for box in (((n, n + 1), (n, 300)), ((n + 1, 301), (n, n + 1)))
    ]
    with pytest.raises(uqff.LimitError):
        tile((301, 300), spiral)
    monkeypatch.setattr(limits, "DCP_PASSES", limits.Limit("limit-pieces", "passes", 2))
    root = tile(
        (60, 60), [((r, r + 1), (c, c + 1)) for r, c in itertools.product(range(60), repeat=2)]
    )
    assert [cell.holder for cell in root.find_leaves(((7, 8), (9, 10)))] == [7 * 60 + 9]


@pytest.mark.parametrize(
    ("boxes", "rule", "region"),
    [
        (ROWS[1:], "dcp-gap", "[0:2, 0:8]"),
        (ROWS[::2], "dcp-gap", "[2:4, 0:8]"),
        (PINWHEEL[:4], "dcp-gap", "[2:4, 3:5]"),
        ([ROWS[0], ((6, 6), (0, 8))], "dcp-gap", "[2:6, 0:8]"),
        ([*ROWS[:2], ((3, 6), (0, 8))], "dcp-overlap", "[3:4, 0:8]"),
        ([((0, 6), (0, 8)), ((1, 2), (3, 5))], "dcp-overlap", "[1:2, 3:5]"),
    ],
)
def test_gaps_and_overlaps_name_the_tensor_and_the_region(boxes, rule, region, tmp_path):
    scatter(tmp_path, boxes)
    error = refusal(tmp_path)
    assert (error.rule, error.tensor) == (rule, "w")
    assert region in str(error)


def test_replicas_must_be_equal(tmp_path):
    scatter(tmp_path, [*ROWS, ROWS[1]])
    np.testing.assert_array_equal(uqff.load(tmp_path)["w"], WHOLE)
    write(tmp_path, 3, {"w": f32(WHOLE[2:4] + 1)}, {"w": [2, 0]})
    assert refusal(tmp_path).rule == "dcp-overlap"


@pytest.mark.parametrize(
    ("entry", "corners", "rule"),
    [
        (("I32", [2, 8], bytes(64)), {"w": [4, 0]}, "dcp-pieces-agree"),
        (f32(np.zeros(16)), {"w": [32]}, "dcp-pieces-agree"),
        (f32(WHOLE[4:]), {}, "dcp-sharding"),
        *(
            (f32(WHOLE[4:]), {"w": corner}, "dcp-sharding")
            for corner in ([4], [-4, 0], [4.0, 0], [4, False], None)
        ),
        (f32(WHOLE[4:]), {"w": [2**60, 0]}, "limit-elements"),
    ],
)
def test_bad_pieces(entry, corners, rule, tmp_path):
    scatter(tmp_path, ROWS[:2])
    write(tmp_path, 2, {"w": entry}, corners)
    error = refusal(tmp_path)
    assert (error.rule, error.tensor) == (rule, "w")


def test_files_may_have_any_names(tmp_path):
    paths = scatter(tmp_path, ROWS, name="rank{}.safetensors")
    for source in (tmp_path, *paths):
        np.testing.assert_array_equal(uqff.load(source, world_size=3)["w"], WHOLE)
    assert refusal(tmp_path, world_size=4).rule == "dcp-complete"
    assert refusal(paths[1].read_bytes()).rule == "dcp-gap"
    paths[2].write_bytes(paths[2].read_bytes()[:-1])
    assert refusal(tmp_path).rule == refusal(paths[0]).rule == "data-in-bounds"


def test_whole_tensors_with_an_index_are_ordinary_shards(tmp_path):
    name = write(
        tmp_path, 0, {"w": f32(WHOLE)}, {"w": [0, 0]}, "model-00001-of-00001.safetensors"
    ).name
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    first, *_ = scatter(tmp_path, ROWS, WHOLE + 1)
    assert uqff.open(tmp_path).format == "safetensors"
    np.testing.assert_array_equal(uqff.load(first)["w"], WHOLE + 1)


def test_the_world_size_shows_a_lost_last_rank(tmp_path, cli):
    *_, last = scatter(tmp_path, ROWS)
    assert refusal(tmp_path, world_size=2).rule == "dcp-complete"
    write(tmp_path, 0, {"v": f32([1])}, {"v": [0]}, "shard-00001-model-00002-of-00002.safetensors")
    with pytest.warns(uqff.UqffWarning, match="last rank has no file"):
        uqff.open(tmp_path, world_size=3)
    last.unlink()
    assert uqff.open(tmp_path)["w"].shape == (4, 8)
    status, _, err = cli("inspect", tmp_path, "--world-size", 3)
    assert status == 1
    assert "rank 2 (shard-00003-*)" in err


def scatter_tiny(folder, ranks, prefix="", without=()):
    copy(TINY, folder).joinpath("model.safetensors").unlink()
    arrays = {
        prefix + name: w.astype(ml_dtypes.bfloat16)
        for name, w in weights().items()
        if name not in without
    }
    for rank in ranks:
        cut = {
            name: (np.split(w, 2, -1)[rank], w.shape[-1] // 2 * rank) for name, w in arrays.items()
        }
        uqff.save_dcp(
            folder,
            {name: (w, [0] * (w.ndim - 1) + [at]) for name, (w, at) in cut.items()},
            rank=rank,
        )
    return folder


@pytest.mark.parametrize("prefix", ["", "app.model."])
def test_the_config_shows_a_lost_last_rank_and_a_lost_tensor(prefix, tmp_path):
    error = refusal(scatter_tiny(tmp_path / "short", [0], prefix))
    assert (error.rule, error.tensor) == ("dcp-complete", f"{prefix}model.embed_tokens.weight")
    assert "[0:288, 128:256]" in error.message
    error = refusal(scatter_tiny(tmp_path / "lacking", [0, 1], prefix, ["model.norm.weight"]))
    assert (error.rule, error.tensor) == ("dcp-complete", f"{prefix}model.norm.weight")


def test_quantizing_pieces_gives_what_the_whole_gives(tmp_path):
    uqff.quantize(scatter_tiny(tmp_path / "ranks", [0, 1]), tmp_path / "a", "q8_0")
    uqff.quantize(TINY, tmp_path / "b", "q8_0")
    for name in ("q8_0-0.uqff", "residual.safetensors"):
        assert unpack(tmp_path / "a" / name)[0] == unpack(tmp_path / "b" / name)[0]


def test_narrow_floats_join_by_rows_only(tmp_path):
    for rank, data in enumerate([b"\x21\x43", b"\x65\x07"]):
        write(tmp_path / "rows", rank, {"w": ("F4", [1, 4], data)}, {"w": [rank, 0]})
        write(tmp_path / "columns", rank, {"w": ("F4", [1, 4], data)}, {"w": [0, 2 * rank]})
    assert uqff.load(tmp_path / "rows")["w"].tolist() == [[0.5, 1, 1.5, 2], [3, 4, 6, 0]]
    assert refusal(tmp_path / "columns").rule == "type-known"


def test_save_dcp_writes_torchs_form_without_empty_pieces(tmp_path):
    pieces = {
        "w": (WHOLE[:, 4:], np.array([0, 4])),
        "step": (np.float32(7), ()),
        "none": (WHOLE[:0], (6, 0)),
    }
    uqff.save_dcp(tmp_path, pieces, rank=1)
    entries, metadata = unpack(tmp_path / "shard-00002-model-00001-of-00001.safetensors")
    assert entries == {"w": ("F32", [6, 4], f32(WHOLE[:, 4:])[2]), "step": ("F32", [], f32(7)[2])}
    info = json.loads(metadata.pop("DCP_SHARDING_INFO"))
    assert info == {"w": {"saved_offsets": [0, 4]}, "step": {"saved_offsets": []}}
    assert metadata == {"format": "pt", "DCP_VERSION": "1.0"}


@pytest.mark.parametrize(
    ("piece", "rank"),
    [
        ((WHOLE, [0]), 0),
        ((WHOLE, [0, -1]), 0),
        ((WHOLE, [0, 0.5]), 0),
        (WHOLE, 0),
        ((WHOLE, [0, 0]), -1),
    ],
)
def test_save_dcp_refuses_wrong_calls(piece, rank, tmp_path):
    with pytest.raises((TypeError, ValueError)):
        uqff.save_dcp(tmp_path, {"w": piece}, rank=rank)
    assert hashes(tmp_path) == {}


@pytest.mark.parametrize(
    ("names", "sign"),
    [
        (["00001-model-00001-of-00001", "00003-model-00001-of-00001"], r"rank 1 \(shard-00002"),
        (["00002-model-00001-of-00001"], r"rank 0 \(shard-00001"),
        (["00001-model-00001-of-00003", "00001-model-00003-of-00003"], "group 2"),
        (["00001-model-00001-of-00002", "00002-model-00001-of-00002"], "group 2"),
    ],
)
def test_a_lost_file_of_whole_tensors_is_pointed_out(names, sign, tmp_path):
    for name in names:
        write(tmp_path, 0, {name: f32(WHOLE)}, {name: [0, 0]}, f"shard-{name}.safetensors")
    with pytest.warns(uqff.UqffWarning, match=sign):
        assert list(uqff.open(tmp_path)) == names


def test_a_first_rank_without_its_folder_is_pointed_out(tmp_path):
    content = scatter(tmp_path, ROWS)[0].read_bytes()
    with pytest.warns(uqff.UqffWarning, match="one rank's file"):
        assert uqff.open(content)["w"].shape == (2, 8)
    assert uqff.open(content, world_size=1)["w"].shape == (2, 8)
