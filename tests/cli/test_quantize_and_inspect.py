import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import REAL, ROOT, TINY, checkpoint, f32, pack

ODD = {f"model.layers.{number}.mlp.up_proj.weight": f32(np.ones((2, 96))) for number in range(3)}


def test_quantize_tells_which_layers_fell_back_and_why(cli, tmp_path):
    status, out, _ = cli(
        "quantize", checkpoint(tmp_path / "m", ODD), "--isq", "Q4_K", "-o", tmp_path / "out"
    )
    assert status == 0
    summary, *lines = out.splitlines()
    assert summary.split()[3:] == ["5.00", "bits", "a", "weight", "100%", "q4_1"]
    assert lines[:3] == [
        "In q4k, most weights (100%) fall back, mainly from q4k to q4_1. "
        "Use --mix Q4_K_M, which gives them q5_0.",
        "3 layers fell back from q4k to q4_1 (its row length 96 is no multiple of 256):",
        "  model.layers.*.mlp.up_proj (3)",
    ]


def test_a_dry_run_prints_each_layer_and_the_exact_size(cli, tmp_path):
    out = cli("quantize", TINY, "-t", "4", "-o", tmp_path, "--dry-run").out
    assert ["lm_head", "[288,", "256]", "q6k", f"{288 * 210:,}"] in [
        line.split() for line in out.splitlines()
    ]
    out = cli("quantize", TINY, "-t", "4", "-t", "8", "-o", tmp_path, "--dry-run").out
    lines = [line.split() for line in out.splitlines()]
    assert ["model.layers.*.mlp.up_proj", "(2)", "q4k", "q8_0"] in lines
    assert "fall back" not in out
    result = json.loads(cli("quantize", TINY, "-t", "4,8", "-o", tmp_path, "--json").out)
    total = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert (result["nbytes"], f"({total:,} bytes)" in out) == (total, True)


@pytest.mark.parametrize(("to", "pattern"), [("gguf", "*-Q8_0.gguf"), ("uqff", "[qr][8e]*")])
def test_quantize_its_dry_run_and_inspect_lead_with_a_line_for_each_variant(
    cli, tmp_path, to, pattern
):
    call = ("quantize", TINY, "--mix", "Q4_K_S,Q8_0", "--to", to, "-o", tmp_path)
    printed = [cli(*call, "--dry-run").out, cli(*call).out, cli("inspect", tmp_path).out]
    kibibytes = sum(path.stat().st_size for path in tmp_path.glob(pattern)) / 1024
    for out in printed:
        small, large = (line.split() for line in out.splitlines()[:2])
        assert (small[0].upper()[-6:], small[8], large[0].upper()[-4:]) == (
            "Q4_K_S",
            "q4k,",
            "Q8_0",
        )
        assert large[1:3] + large[-2:] == [f"{kibibytes:.1f}", "KiB", "100%", "q8_0"]
        assert 8.5 < float(large[3]) < 8.55  # the norms are dense


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["quantize", "./nowhere", "-t", "q4k", "-o", "out"], 1, "./nowhere: no such file"),
        (["quantize", TINY, "-t", "q9", "-o", "out"], 2, "unknown type 'q9'"),
        (["quantize", TINY, "-t", "q4k", "-o", "out.uqff"], 2, "name a folder"),
        (["quantize", TINY, "-t", "q4k", "-o", "cut.safetensors/out"], 1, "cut.safetensors"),
        (["quantize", TINY, "-t", "q4k", "-o", "out", "--max-shard-size", "big"], 2, "no size"),
        (["quantize", TINY, "-o", "out"], 2, "uqff quantize --help"),
        (
            ["quantize", "cut.safetensors", "-t", "q4k", "-o", "out"],
            1,
            "cut.safetensors: the file is cut short",
        ),
        (["inspect", "cut.safetensors"], 1, "cut short"),
        (["inspect", TINY / "config.json"], 1, "not a UQFF, safetensors or GGUF file"),
        (["convert", TINY, "-o", "out"], 2, "--to"),
        (["convert", TINY, "-o", "x.safetensors", "--dtype", "wide"], 2, "no dtype"),
        (["convert", TINY, "-o", "x.safetensors", "--dtype", "i8"], 2, "must be a float"),
        # To numpy this would be float64.
        (["convert", TINY, "-o", "x.safetensors", "--dtype", "f8"], 2, "no dtype"),
        (["quantize", TINY, "-t", "q4k", "-o", ""], 2, "empty"),
        (["nonsense"], 2, "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(
    cli, tmp_path, monkeypatch, arguments, status, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.safetensors").write_bytes((TINY / "model.safetensors").read_bytes()[:-1])
    printed = cli(*arguments)
    (line,) = [line for line in printed.err.splitlines() if "slow numpy path" not in line]
    assert (printed.status, printed.out, line[:7], message in line) == (status, "", "error: ", True)
    assert os.listdir() == ["cut.safetensors"]


@pytest.mark.parametrize(
    "folder", [REAL / "mistralrs-0.9.5/q4k", REAL / "mistralrs-0.3.2/mixed", TINY]
)
def test_inspect_adds_up_to_the_files(cli, folder):
    summary = json.loads(cli("inspect", folder, "--json").out)
    total = sum(path.stat().st_size for path in folder.iterdir() if path.suffix != ".json")
    for shares in ("files", "components", "types"):
        assert sum(share["nbytes"] for share in summary[shares]) == total
        assert (
            sum(share["parameters"] for share in summary[shares])
            == summary["parameters"]
            == 869_632
        )
    assert {"name": "model.norm.weight", "shape": [256]}.items() <= summary["tensors"][-1].items()


def test_inspect_shows_version_producer_and_bits(cli):
    lines = [
        line.split()
        for line in cli("inspect", REAL / "mistralrs-0.9.5/q4k", "--tensors").out.splitlines()
    ]
    assert ["Format", "UQFF", "1.2.0"] in lines
    assert ["Producer", "mistral.rs", "0.9.5"] in lines
    assert ["q4k", "14", "720,896", "4.50", "405,504"] in [line[:5] for line in lines]
    assert ["lm_head.weight", "[288,", "256]", "q6k", "60,480"] in lines


def test_text_from_a_file_stays_text(cli, tmp_path):
    name = "\x1b[2J[bold red]x[/]\n\u202e{}.weight"
    (tmp_path / "m.safetensors").write_bytes(
        pack({name: f32(np.full((1, 7), np.nan))}, {name: name})
    )
    printed = [
        cli("inspect", tmp_path, "--tensors").out,
        cli("quantize", tmp_path, "-t", "q4k", "-o", tmp_path / "out", "--dry-run").out,
        cli("quantize", tmp_path, "-t", "q4k", "-o", tmp_path / "out").err,
    ]
    for text in printed:
        assert r"\x1b[2J[bold red]x[/]\n\u202e{}" in text
        assert text.replace("\n", "").isprintable()


def run(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, text=True, check=True, **options
    )


def test_the_slow_path_is_said(tmp_path):
    environment = os.environ | {"UQFF_KERNELS": "numpy"}
    done = run(
        "-m",
        "uqff",
        "quantize",
        TINY,
        "-t",
        "8",
        "-o",
        tmp_path,
        env=environment,
        capture_output=True,
    )
    assert "slow numpy path" in done.stderr


def test_a_terminal_gets_a_progress_bar(cli, tmp_path, monkeypatch):
    assert "Quantizing" not in cli("quantize", TINY, "-t", "8", "-o", tmp_path / "piped").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "Quantizing" in cli("quantize", TINY, "-t", "8", "-o", tmp_path / "shown").err


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from uqff.cli import run; run(['--help'])", {"numpy", "construct", "rich"}),
        (
            "import uqff; uqff.open('fixtures/real/mistralrs-0.9.5/q4k')['lm_head.weight'][0]",
            {"click", "rich", "yaml"},
        ),
        (
            "import uqff; uqff.quantize('fixtures/tiny-llama', sys.argv[1], 4)",
            {"ml_dtypes", "torch", "fsspec"},
        ),
    ],
)
def test_nothing_heavy_is_imported_before_it_is_needed(tmp_path, code, absent):
    done = run(
        "-c",
        f"import sys; {code}; print(*sys.modules, file=sys.stderr)",
        tmp_path,
        capture_output=True,
    )
    assert "uqff" in done.stderr.split()
    assert not absent & set(done.stderr.split())
