import math
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, f32, pack, relative_rmse, unpack, weights
from uqff.jobs.diff.grid import MAX_MODULES, build_grid

GGUF = "tiny-llama-Q4_K_M"


def model(**tensors):
    return pack({name: f32(values) for name, values in tensors.items()})


def figures(a, b):
    (row,) = uqff.diff(pack({"t": a}), pack({"t": b})).tensors
    return row.status, row.relative_rmse, row.max_abs_error, row.cosine


def test_figures_worked_by_hand():
    assert figures(f32([3, 4]), f32([4, 3])) == (
        "different",
        pytest.approx(2**0.5 / 5),
        1,
        pytest.approx(24 / 25),
    )
    assert figures(f32([3, 4]), f32([-3, -4])) == ("different", 2, 8, -1)
    assert figures(f32([3, 4]), f32([0, 0])) == ("different", 1, 4, None)
    assert figures(f32([0, 0]), f32([3, 4])) == ("different", math.inf, 4, None)


def test_figures_over_many_units_equal_numpys_on_any_thread_count():
    a, noise = np.random.default_rng(0).standard_normal((2, 2_200_001), np.float32)
    b = a + noise / 10
    one, three = (
        uqff.diff(model(t=a), model(t=b), threads=threads).tensors[0] for threads in (1, 3)
    )
    x, y = a.astype(float), b.astype(float)
    assert one == three
    assert one.relative_rmse == pytest.approx(relative_rmse(b, a), 1e-10)
    assert one.max_abs_error == np.abs(x - y).max()
    assert one.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), 1e-10)


def test_values_are_compared_and_not_bytes():
    assert figures(f32([1.5, 0]), ("F16", [2], np.array([1.5, -0.0], "<f2").tobytes())) == (
        "equal",
        0,
        0,
        1,
    )
    assert figures(f32([]), f32([])) == figures(f32(7), ("U8", [], b"\x07")) == ("equal", 0, 0, 1)


@pytest.mark.parametrize(
    ("dtype", "code", "a", "b", "largest"),
    [
        ("I64", "<i8", 2**62, 2**62 + 1, 1),
        ("U8", "u1", 200, 1, 199),
        ("F64", "<f8", 1, 1 + 2**-50, 2**-50),
        ("F32", "<f4", 2.0**127, -(2.0**127), 2.0**128),
        ("C64", "<c8", 1, 4 + 4j, 5),
        ("BOOL", "?", True, False, 1),
    ],
)
def test_no_difference_is_lost_to_rounding_or_wrapping(dtype, code, a, b, largest):
    status, _, found, _ = figures(
        *((dtype, [1], np.array([value], code).tobytes()) for value in (a, b))
    )
    assert (status, found) == ("different", largest)


def test_nans_are_equal_only_in_the_same_places():
    assert figures(f32([np.nan, np.inf, 1]), f32([np.nan, np.inf, 1]))[0] == "equal"
    assert figures(f32([np.nan, 2]), f32([np.nan, 3]))[:3] == ("different", 0.5, 1)
    for a, b in [(1, np.nan), (np.nan, 1), (np.inf, -np.inf), (np.inf, np.nan)]:
        assert figures(f32([a, 1]), f32([b, 1])) == ("different", math.inf, math.inf, None)
        assert not uqff.diff(model(t=[a]), model(t=[b]), max_error=1e30).ok


def test_worst_first_and_a_tolerance_forgives_values_only():
    a = model(same=[1], near=[1], far=[1], shaped=[1, 2], left=[1])
    b = model(same=[1], near=[1.25], far=[3], shaped=[[1, 2]], right=[1])
    result = uqff.diff(a, b, max_error=10)
    assert [(row.name, row.status) for row in result.tensors] == [
        *[("left", "only_a"), ("right", "only_b"), ("shaped", "shape")],
        *[("far", "different"), ("near", "different"), ("same", "equal")],
    ]
    assert not result.ok
    verdicts = [
        uqff.diff(model(t=[1]), model(t=[1.25]), max_error=limit) for limit in (None, 0, 0.2, 0.25)
    ]
    assert [(verdict.equal, verdict.ok) for verdict in verdicts] == [(False, False)] * 3 + [
        (False, True)
    ]


@pytest.mark.parametrize("limit", [-1, math.nan, math.inf])
def test_a_tolerance_that_means_nothing_is_refused(limit):
    with pytest.raises(ValueError, match="finite number"):
        uqff.diff(TINY, TINY, max_error=limit)


@pytest.mark.parametrize("name", ["0.3.2/mixed", "0.9.5/q4k"])
def test_real_exports_pair_with_their_source_by_name(name):
    result = uqff.diff(TINY, REAL / f"mistralrs-{name}", max_error=0.12)
    assert (result.equal, result.ok) == (False, True)
    assert {row.name for row in result.tensors} == weights().keys()
    assert result.tensors[0].relative_rmse > 0.08
    assert (result.tensors[0].type_a, result.tensors[0].type_b) in [
        ("bf16", "hqq4"),
        ("bf16", "q4k"),
    ]


def test_a_real_gguf_has_its_q_and_k_rows_put_right():
    errors = {
        row.name: row.relative_rmse
        for row in uqff.diff(TINY, REAL / "llama.cpp-9222", variant=GGUF).tensors
    }
    assert errors.keys() == weights().keys()
    others = max(error for name, error in errors.items() if ".mlp." in name)
    assert all(
        0 < errors[f"model.layers.{n}.self_attn.{x}_proj.weight"] < 1.02 * others
        for n in (0, 1)
        for x in "qk"
    )


def test_experts_pair_in_every_form(tmp_path):
    uqff.make_model(
        source := tmp_path / "source", architecture="qwen3_moe", type="f32", layers=1, experts=3
    )
    uqff.quantize(source, tmp_path / "stacked", "q8_0")
    assert uqff.diff(source, tmp_path / "stacked", max_error=0.02).ok
    tensors, block = weights(source), "model.layers.0.mlp.experts"
    gate, up, down = (
        np.stack([tensors.pop(f"{block}.{n}.{kind}_proj.weight") for n in range(3)])
        for kind in ("gate", "up", "down")
    )
    tensors |= {f"{block}.gate_up_proj": np.concatenate([gate, up], 1), f"{block}.down_proj": down}
    assert uqff.diff(source, model(**tensors)).equal


def test_a_tied_head_is_the_embedding(tmp_path):
    entries = unpack(TINY / "model.safetensors")[0]
    both = checkpoint(
        tmp_path / "both", entries | {"lm_head.weight": entries["model.embed_tokens.weight"]}
    )
    del entries["lm_head.weight"]
    tied = checkpoint(tmp_path / "tied", entries, tie_word_embeddings=True)
    assert uqff.diff(both, tied).equal
    assert uqff.diff(tied, TINY).tensors[0].status == "different"
    assert uqff.diff(both, checkpoint(tmp_path / "lost", entries)).tensors[0].status == "only_a"


def test_a_variant_is_for_the_side_that_has_it(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k,q8_0")
    assert uqff.diff(TINY, tmp_path, variant="q8_0").tensors[0].type_b == "q8_0"
    for a, b in [
        (TINY, tmp_path),
        (TINY, TINY),
        (REAL / "mistralrs-0.9.5" / "q4k", tmp_path / "q4k-0.uqff"),
    ]:
        with pytest.raises(uqff.InvalidError, match="no model 'q6k'"):
            uqff.diff(a, b, variant="q6k")


def test_models_without_a_layout_compare_only_with_their_like():
    gptq = pack({"a.qweight": ("I32", [1], bytes(4))})
    assert uqff.diff(gptq, gptq).equal
    with pytest.raises(uqff.UnsupportedError, match="GPTQ"):
        uqff.diff(TINY, gptq)


def grid(errors):
    return build_grid(
        uqff.diff(
            model(**{n: [1] for n in errors}), model(**{n: [1 + e] for n, e in errors.items()})
        ).tensors
    )


def test_the_grid_keeps_towers_apart_and_takes_the_worst_expert():
    experts = {
        f"m.text.10.experts.{number}.w1.weight": error
        for number, error in enumerate([0.25, 0.5, 0])
    }
    found = grid(experts | {"m.text.2.q.weight": 1, "m.vision.2.q.weight": 2, "head.weight": 0})
    assert found.blocks == [2, 10, None]
    assert found.cells == {
        ("text.experts.*.w1", 10): 0.5,
        ("text.q", 2): 1,
        ("vision.q", 2): 2,
        ("head", None): 0,
    }


def test_a_huge_grid_keeps_the_worst():
    found = grid({f"h.0.m{number}": number for number in range(200)})
    assert found.is_cut
    assert set(found.modules) == {f"m{number}" for number in range(200 - MAX_MODULES, 200)}
    assert (found.low, found.high) == (1.99, 199)


def test_the_picture_shows_each_cell_where_it_belongs(tmp_path):
    from matplotlib.image import imread

    a = {f"h.{block}.{module}": [1] for block in range(4) for module in "abc"}
    uqff.diff(model(**a), model(**a | {"h.3.a": [1, 2]}), plot=tmp_path / "map.png")
    pixels = np.rint(imread(tmp_path / "map.png")[..., :3] * 255)
    blue, grey = (
        np.median(np.argwhere((pixels == rgb).all(-1)), 0) for rgb in ([31, 111, 214], [217] * 3)
    )
    assert blue[0] < grey[0] - 40
    assert blue[1] > grey[1] + 90


def test_names_and_paths_stay_text_in_the_picture(tmp_path):
    name = "$\\frac{$ \x1b[31m<b>&重"
    (tmp_path / "$x^2$.safetensors").write_bytes(model(**{f"h.0.{name}": [1]}))
    for file in ("one.svg", "two.svg"):
        uqff.diff(
            tmp_path / "$x^2$.safetensors", model(**{f"h.0.{name}": [2]}), plot=tmp_path / file
        )
    texts = [text.strip() for text in ElementTree.parse(tmp_path / "one.svg").getroot().itertext()]
    assert name.replace("\x1b", "\\x1b") in texts
    assert any(text.endswith("$x^2$.safetensors") for text in texts)
    assert (tmp_path / "one.svg").read_bytes() == (tmp_path / "two.svg").read_bytes()


def test_models_without_tensors_can_be_drawn(tmp_path):
    assert uqff.diff(model(), model(), plot=tmp_path / "map.pdf").equal
    assert (tmp_path / "map.pdf").read_bytes().startswith(b"%PDF")


def test_a_picture_that_cannot_be_drawn_fails_before_the_comparison(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"ends in \.png"):
        uqff.diff(b"", b"", plot=tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="no such folder"):
        uqff.diff(b"", b"", plot=tmp_path / "absent" / "map.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[plot\]"):
        uqff.diff(b"", b"", plot=tmp_path / "map.png")
