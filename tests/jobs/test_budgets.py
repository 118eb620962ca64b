"""`--size` and `--bits`, with sensitivities that the tests make up, and so without torch.

tests/interop/test_budgets.py calibrates, and runs the outputs.
"""

import itertools
import json
import math
import pickle
import random
import re
import struct
import sys

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, f32, hashes, weights
from uqff.core.view import ArrayView
from uqff.formats.sensitivities import Sensitivity
from uqff.jobs.budgets import parse_bits_budget, parse_size_budget
from uqff.jobs.knapsack import Option, choose_options
from uqff.jobs.row_sample import RowSample, add_up
from uqff.quant import kernels

PLAIN_IMATRIX = REAL / "llama.cpp-9222/imatrix.gguf"
TYPES = ["q2k", "q3k", "q4k", "q5k", "q6k", "q8_0", "bf16"]
VALUE, QUERY = "model.layers.0.self_attn.v_proj", "model.layers.0.self_attn.q_proj"


def invent_factors(shapes, **scales):
    """Uneven rows and columns for each matrix. `scales` multiply those whose name has a word."""
    generator, factors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            scale = math.prod(value for word, value in scales.items() if word in name)
            rows, columns = (generator.random((math.prod(shape[:-2]), n)) ** 4 for n in shape[-2:])
            factors[name] = (scale * rows).astype("<f4"), columns.astype("<f4")
    return factors


def write_imatrix(path, factors, has_sensitivities=True):
    """Pack an importance matrix with these sensitivities, whose columns also guide the rounding."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    keys = text("general.type") + struct.pack("<I", 8) + text("imatrix")
    keys += text("uqff.sensitivity.tokens") + struct.pack("<IQ", 10, 100)
    names = list(factors) if has_sensitivities else []
    keys += text("uqff.sensitivity.layers") + struct.pack("<IIQ", 9, 8, len(names))
    keys += b"".join(map(text, names))
    tensors = {}
    for index, (name, (rows, columns)) in enumerate(factors.items()):
        tensors[f"uqff.sensitivity.{index}.rows"] = rows
        tensors[f"uqff.sensitivity.{index}.columns"] = columns
        tensors[name.replace(".weight", ".in_sum2")] = columns
        tensors[name.replace(".weight", ".counts")] = np.ones((len(columns), 1), "<f4")
    header, payload = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 3) + keys, b""
    for name, values in tensors.items():
        header += text(name) + struct.pack("<IQQIQ", 2, *values.shape[::-1], 0, len(payload))
        payload += values.tobytes() + bytes(-values.nbytes % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + payload)
    return path


def list_shapes(folder):
    return {name: values.shape for name, values in weights(folder).items()}


@pytest.fixture(scope="module")
def factors():
    return invent_factors(list_shapes(TINY), v_proj=1e3, q_proj=1e-3)


@pytest.fixture(scope="module")
def imatrix(factors, tmp_path_factory):
    return write_imatrix(tmp_path_factory.mktemp("budgets") / "tiny.gguf", factors)


def plan(source, imatrix, **options):
    return uqff.quantize(source, "absent", imatrix=imatrix, dry_run=True, **options)


def get_types(result):
    return {layer.name: layer.type for layer in result.layers}


def add_sizes(folder, variant):
    return sum((folder / name).stat().st_size for name in variant.files)


def compute_cost(source, output, factors, tied=False):
    """Apply the formula to the errors in a written model."""
    original, stored, total = weights(source), uqff.load(output, dtype="f32"), 0.0
    for name, (rows, columns) in factors.items():
        name = "model.embed_tokens.weight" if tied and name == "lm_head.weight" else name
        error = (stored[name].astype(float) - original[name]).reshape(len(rows), rows.shape[1], -1)
        total += np.einsum("er,ec,erc->", rows, columns, error**2) / 2
    return total


@pytest.mark.parametrize("to", ["uqff", "gguf"])
@pytest.mark.parametrize("max_shard_size", [None, "100kB"])
def test_the_files_fill_their_budgets_and_never_pass_them(to, max_shard_size, imatrix, tmp_path):
    sizes = [400_000, 523_457, 700_001, 1_234_567]
    options = {"to": to, "imatrix": imatrix, "max_shard_size": max_shard_size, "set": ["a.b=c"]}
    result = uqff.quantize(TINY, tmp_path, size=sizes, **options)
    for size, variant, budget in zip(sizes, result.variants, result.budgets, strict=True):
        assert 0.99 * size <= add_sizes(tmp_path, variant) == budget.nbytes <= size == budget.limit
    predictions = [budget.predicted_kl for budget in result.budgets]
    assert predictions == sorted(set(predictions), reverse=True)
    assert uqff.verify(tmp_path).ok


@pytest.mark.parametrize("to", ["uqff", "gguf"])
def test_bits_bound_the_tensors(to, imatrix, tmp_path):
    uqff.quantize(TINY, tmp_path, bits=4.3, to=to, imatrix=imatrix)
    assert 0.99 * 4.3 <= uqff.inspect(tmp_path).bits_per_weight <= 4.3


@pytest.mark.parametrize("to", ["uqff", "gguf"])
def test_the_prediction_is_the_formula_and_beats_a_mix(to, factors, imatrix, tmp_path):
    mix = uqff.quantize(TINY, tmp_path / "mix", mix="Q4_K_M", to=to, imatrix=imatrix)
    size = mix.variants[0].nbytes
    result = uqff.quantize(TINY, tmp_path / "fit", size=size, to=to, imatrix=imatrix)
    cost = compute_cost(TINY, tmp_path / "fit", factors)
    assert result.budgets[0].predicted_kl == pytest.approx(cost, rel=0.03)
    assert cost < compute_cost(TINY, tmp_path / "mix", factors) / 2
    assert (get_types(result)[QUERY], get_types(result)[VALUE]) in itertools.product(
        TYPES[:1], TYPES[-2:]
    )


def test_a_gguf_source_gets_the_same_choice_although_its_rows_are_reordered(tmp_path):
    factors = invent_factors(list_shapes(TINY))
    values = weights()
    # The rows that matter are small, so a mix-up of rows would multiply the cost.
    values[f"{QUERY}.weight"][1::2] *= 64
    factors[f"{QUERY}.weight"][0][:, 1::2] = 0
    source = checkpoint(tmp_path / "source", {name: f32(array) for name, array in values.items()})
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", factors)
    uqff.convert(source, tmp_path / "dense.gguf")
    first, second = (plan(m, imatrix, bits=5, to="gguf") for m in (source, tmp_path / "dense.gguf"))
    assert (get_types(first), first.budgets) == (get_types(second), second.budgets)


@pytest.mark.parametrize("to", ["uqff", "gguf"])
def test_a_tied_model_whose_matrices_are_split_and_multiplied(to, tmp_path):
    config = {
        "num_local_experts": 0,
        "layer_types": ["attention"],
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.25,
    }
    uqff.make_model(source := tmp_path / "source", "granitemoehybrid", layers=1, config=config)
    shapes = list_shapes(source)
    factors = invent_factors(shapes | {"lm_head.weight": shapes["model.embed_tokens.weight"]})
    gate_and_up, _ = factors["model.layers.0.shared_mlp.input_linear.weight"]
    gate_and_up[:, : gate_and_up.shape[1] // 2] *= 1e-4
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", factors)
    result = uqff.quantize(source, tmp_path / "out", bits=4.5, to=to, imatrix=imatrix)
    types = get_types(result)
    assert types["model.layers.0.mlp.gate_proj"] == "q2k" != types["model.layers.0.mlp.up_proj"]
    if to == "uqff":  # A GGUF of this model loads as a Granite 3, under other names.
        cost = compute_cost(source, tmp_path / "out", factors, tied=True)
        assert result.budgets[0].predicted_kl == pytest.approx(cost, rel=0.1)


def test_each_expert_counts_by_its_own_factors_and_the_router_stays_dense(tmp_path):
    uqff.make_model(source := tmp_path / "source", "granitemoehybrid", experts=4)
    factors = invent_factors(list_shapes(source))
    for name in factors:
        factors[name][0][1:] *= 1e3
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", factors)
    result = uqff.quantize(source, tmp_path / "out", bits=5, imatrix=imatrix)
    layers = {f"{name}.weight": factors[f"{name}.weight"] for name in get_types(result)}
    cost = compute_cost(source, tmp_path / "out", layers)
    assert result.budgets[0].predicted_kl == pytest.approx(cost, rel=0.1)
    assert {type for name, type in get_types(result).items() if "router" in name} == {"bf16"}


def test_layers_without_a_sensitivity_are_neither_starved_nor_favoured(tmp_path):
    factors = invent_factors(list_shapes(TINY), weight=1e-9)
    del factors["model.layers.1.mlp.up_proj.weight"]
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", factors)
    with pytest.warns(uqff.UqffWarning, match="no sensitivity for 'model.layers.1.mlp.up_proj'"):
        types = get_types(plan(TINY, imatrix, bits=5.5))
    assert types["model.layers.1.mlp.up_proj"] in ("q4k", "q5k", "q6k")


def test_pins_hold_and_the_rest_makes_room(imatrix):
    result = plan(TINY, imatrix, size="600kB", pin=["q_proj=bf16", "v_proj=q2k", "down=hqq4"])
    types = get_types(result)
    assert [types[QUERY], types[VALUE], types["model.layers.1.mlp.down_proj"]] == [
        *("bf16", "q2k", "hqq4")
    ]
    assert 594_000 <= result.variants[0].nbytes <= 600_000
    with pytest.raises(ValueError, match="with these pins, the model does not fit into 600kB"):
        plan(TINY, imatrix, size="600kB", pin=".=q8_0")


@pytest.mark.parametrize("to", ["uqff", "gguf"])
def test_an_impossible_size_is_refused_with_the_smallest(to, imatrix, tmp_path, cli):
    call = ("quantize", TINY, "--imatrix", imatrix, "--to", to, "-o", tmp_path / "out")
    status, _, err = cli(*call, "--size", "1MB,1kB")
    nbytes, rounded = re.search(r"size is (\d+) bytes, which fits --size (\w+)", err).groups()
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert cli(*call, "--size", int(nbytes) - 1).status == 2
    assert cli(*call, "--size", rounded, "--dry-run").status == 0
    printed = json.loads(cli(*call, "--size", nbytes, "--json").out)
    assert {layer["type"] for layer in printed["layers"]} == {"q2k"}
    assert sum((tmp_path / "out" / n).stat().st_size for n in printed["variants"][0]["files"]) == (
        int(nbytes)
    )

    bits = re.search(r"size is (\S+) bits", cli(*call, "--bits", "1").err)[1]
    assert cli(*call, "--bits", bits, "--dry-run").status == 0
    assert cli(*call, "--bits", f"{float(bits) - 0.01:.2f}").status == 2


def test_a_budget_that_holds_the_source_keeps_it(imatrix):
    result = plan(TINY, imatrix, size="1GB")
    assert (set(get_types(result).values()), result.budgets[0].predicted_kl) == ({"bf16"}, 0)


def test_a_larger_residual_that_stays_in_the_folder_counts(imatrix, tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k", set={"note": "x" * 30_000})
    result = uqff.quantize(TINY, tmp_path, size=600_000, imatrix=imatrix)
    assert 594_000 <= add_sizes(tmp_path, result.variants[0]) == result.budgets[0].nbytes <= 600_000


def test_a_plain_importance_matrix_gives_a_rougher_choice(tmp_path, cli):
    call = ("quantize", TINY, "--size", "600kB", "-o", tmp_path / "m.gguf")
    status, out, err = cli(*call, "--imatrix", PLAIN_IMATRIX)
    assert (status, "rougher" in err, "predicted" in out) == (0, True, False)
    assert 594_000 <= (tmp_path / "m.gguf").stat().st_size <= 600_000


def test_one_column_with_huge_inputs_does_not_starve_its_layer_in_a_rough_choice(tmp_path):
    down = "model.layers.1.mlp.down_proj"
    factors = invent_factors(list_shapes(TINY))
    factors[f"{down}.weight"][1][:] = 1
    even = write_imatrix(tmp_path / "even.gguf", factors, has_sensitivities=False)
    factors[f"{down}.weight"][1][:, 7] = 1e7
    spiked = write_imatrix(tmp_path / "spiked.gguf", factors, has_sensitivities=False)
    with pytest.warns(uqff.UqffWarning, match="rougher"):
        before, after = (get_types(plan(TINY, path, bits=5))[down] for path in (even, spiked))
    assert TYPES.index(after) >= TYPES.index(before) - 1 > 0


def test_a_dry_run_shows_the_choice_and_the_prediction(imatrix, tmp_path, cli):
    call = ("quantize", TINY, "--bits", "4,6", "--imatrix", imatrix, "-o", tmp_path / "out")
    status, out, _ = cli(*call, "--dry-run")
    assert (status, list(tmp_path.iterdir())) == (0, [])
    assert re.search(r"4bpw uses [\d.]+% of its budget, with a predicted KL divergence of \d", out)
    assert re.search(r"Layer +4bpw +6bpw", out)
    assert "6bpw-0.uqff" in out


def test_several_sizes_share_the_measurements_and_equal_single_runs(imatrix, monkeypatch):
    single = [plan(TINY, imatrix, bits=bits).layers for bits in (3, 5)]
    samples, real = [], RowSample.__init__
    monkeypatch.setattr(RowSample, "__init__", lambda *given: samples.append(real(*given)))
    assert plan(TINY, imatrix, bits=[3, "5.0", 5]).layers == single[0] + single[1]
    assert len(samples) == 16


def test_the_bytes_depend_on_neither_threads_nor_kernels_nor_torch(imatrix, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    options = {"bits": 8, "imatrix": imatrix, "to": "gguf", "pin": "mlp|head|layers.1=q8_0"}
    first = uqff.quantize(TINY, tmp_path / "a", threads=3, **options)
    monkeypatch.setattr(kernels, "run", lambda *_: None)
    second = uqff.quantize(TINY, tmp_path / "b", threads=1, **options)
    assert (hashes(tmp_path / "a"), first.budgets) == (hashes(tmp_path / "b"), second.budgets)


def test_sensitivities_of_another_model_are_refused(factors, tmp_path):
    rows, columns = factors[f"{VALUE}.weight"]
    other = factors | {f"{VALUE}.weight": (rows[:, :32], columns)}
    with pytest.raises(uqff.InvalidError, match=r"v_proj.*\[32, 256\].*\[64, 256\].*another model"):
        plan(TINY, write_imatrix(tmp_path / "other.gguf", other), bits=4)


def test_a_weight_that_is_not_finite_is_named(imatrix, tmp_path):
    values = weights()
    values[f"{VALUE}.weight"][:, 3] = np.nan
    source = checkpoint(tmp_path / "source", {name: f32(array) for name, array in values.items()})
    with pytest.raises(uqff.InvalidError, match=r"model\.safetensors.*0\.self_attn\.v_proj.*NaN"):
        plan(source, imatrix, bits=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1MB", "bits": 4}, "only one of these"),
        ({"size": "1MB", "type": "q4k"}, "only one of these"),
        ({"size": "large"}, "is no size"),
        ({"size": 0}, "is no size"),
        *(({"bits": bits}, "no number of bits") for bits in (0, -4, math.nan, math.inf, "q4k")),
        ({"bits": 4, "calibrate": True, "imatrix": PLAIN_IMATRIX}, "choose one"),
        ({"bits": 4, "tokens": 9, "imatrix": PLAIN_IMATRIX}, "only to calibrating; --imatrix"),
        ({"type": "q4k", "text": "a.txt"}, "only to calibrating; add --calibrate"),
        ({"size": "1kB"}, "smallest possible size"),  # and not only after calibrating
    ],
)
def test_wrong_calls(options, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match=message):
        uqff.quantize(TINY, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("parse", "text", "name"),
    [
        (parse_size_budget, " 8 gb", "8GB"),
        (parse_size_budget, "8000000000", "8GB"),
        (parse_size_budget, "1.1GiB", "1.1GiB"),
        (parse_size_budget, "1500M", "1.5GB"),
        (parse_size_budget, "105458688", "105458688bytes"),
        (parse_bits_budget, "4.50", "4.5bpw"),
        (parse_bits_budget, "10 BPW", "10bpw"),
    ],
)
def test_a_budget_has_one_name(parse, text, name):
    assert pickle.loads(pickle.dumps(parse(text))).name == name


def test_the_choice_is_as_good_as_that_of_trying_everything():
    generator = random.Random(0)
    for _ in range(40):
        menus = []
        for _ in range(5):
            weight_count, sensitivity = generator.choice([100, 700, 30_000]), generator.random()
            bit_counts = sorted(generator.sample(range(2, 9), generator.randint(1, 4)))
            menus.append([Option(weight_count * n, sensitivity / 4**n) for n in bit_counts])
        totals = [np.sum(choice, axis=0) for choice in itertools.product(*menus)]
        limit = generator.randint(int(totals[0][0]), int(totals[-1][0]))
        numbers = choose_options(menus, limit, enough=0)
        nbytes, cost = np.sum([menu[n] for menu, n in zip(menus, numbers, strict=True)], axis=0)
        assert nbytes <= limit
        assert cost == pytest.approx(min(cost for size, cost in totals if size <= limit), rel=1e-3)


def test_a_sample_stands_for_a_matrix_whose_weight_lies_in_few_rows():
    generator = np.random.default_rng(0)
    values = generator.standard_normal((3, 3000, 128), np.float32)
    rows, columns = generator.lognormal(0, 3, (3, 3000)), generator.random((3, 128))
    columns[1] *= 10
    sample = RowSample(ArrayView(values), [Sensitivity(rows, columns)])
    whole = np.einsum("er,ec,erc->", rows, columns, values**2)
    assert sample.weigh_values() == pytest.approx(whole, rel=0.03)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 1001])
def test_adding_up_leaves_out_no_value(count):
    assert add_up(np.arange(count)) == count * (count - 1) / 2
