import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import REAL, TINY, f32, pack

EXPORT = REAL / "mistralrs-0.9.5" / "q4k"
HOSTILE = "[bold red]x[/]\x1b]0;title\x07\n"
SPELLED = "[bold red]x[/]\\x1b]0;title\\x07\\n"


def write(path, tensors):
    path.write_bytes(pack({name: f32(values) for name, values in tensors.items()}))
    return path


def test_verify_passes_a_sound_model_and_says_how_far_it_looked(cli):
    status, out, err = cli("verify", EXPORT, "--original", TINY, "--threads", 1)
    assert (status, err) == (0, "")
    assert out == "ok: 0 errors, 0 warnings; 21 tensors in 2 files, 519.1 KiB read, no digests\n"
    assert cli("verify", EXPORT, "--quick").out.endswith("headers only\n")


def test_verify_lists_errors_first_and_fails(cli, tmp_path):
    file = write(tmp_path / "a.safetensors", {"a.weight": [[0]], HOSTILE: [np.nan]})
    status, out, _ = cli("verify", file)
    assert status == 1
    assert out.startswith(f"error [values-finite] {file}: tensor '{SPELLED}': it holds 1 NaN value")
    assert out.splitlines()[-1].startswith("FAILED: 1 error, ")
    status, out, _ = cli("verify", file, "--json")
    result = json.loads(out)
    assert (status, result["ok"]) == (1, False)
    assert result["findings"][0] == {
        "rule": "values-finite",
        "severity": "error",
        "file": str(file),
        "tensor": HOSTILE,
        "message": "it holds 1 NaN value, the first at [0]",
        "offset": file.stat().st_size - 4,
    }


def test_verify_gives_json_for_a_file_that_does_not_open(cli, tmp_path):
    (tmp_path / "a.uqff").write_bytes(b"abc")
    status, out, _ = cli("verify", tmp_path, "--json")
    assert (status, [finding["rule"] for finding in json.loads(out)["findings"]]) == (
        1,
        ["header-in-bounds"],
    )


@pytest.mark.parametrize(
    ("other", "options", "status", "last"),
    [
        (TINY, [], 0, "21 tensors: 21 equal"),
        (EXPORT, [], 1, "21 tensors: 5 equal, 16 different"),
        (EXPORT, ["--max-error", 0.1], 0, "21 tensors: 5 equal, 16 different; all within 0.1"),
        (EXPORT, ["--max-error", 0.05], 1, "21 tensors: 5 equal, 16 different; 14 not within 0.05"),
    ],
)
def test_diff_exits_by_the_difference(cli, other, options, status, last):
    printed = cli("diff", TINY, other, *options)
    assert (printed.status, printed.out.splitlines()[-1]) == (status, last)


def test_diff_lists_the_worst_unless_all_are_asked_for(cli):
    assert "and 1 more" in cli("diff", TINY, EXPORT).out
    assert cli("diff", TINY, EXPORT, "--tensors").out.count(".weight ") == 21


@pytest.fixture
def pair(tmp_path):
    a = {f"h.{block}.{module}.weight": [1] for block in range(3) for module in ("q", HOSTILE)} | {
        "head": [1]
    }
    b = a | {
        "h.0.q.weight": [1.01],
        "h.2.q.weight": [2],
        f"h.1.{HOSTILE}.weight": [np.nan],
        "head": [[1]],
    }
    return write(tmp_path / "a.safetensors", a), write(tmp_path / "b.safetensors", b)


def test_the_heat_map_places_each_error_and_keeps_names_as_text(cli, pair):
    out = cli("diff", *pair).out
    assert "\x1b" not in out
    lines = out[out.index("Module, by block") :].splitlines()
    assert [line[:33].rstrip() for line in lines[1:4]] == [SPELLED, "q", "head"]
    assert [line[33:] for line in lines[:4]] == [
        "  0  1  2  -",
        "  = XX  =",
        " ▁▁  = ██",
        "          XX",
    ]


def test_the_heat_map_wraps_and_falls_back_to_ascii(tmp_path):
    a, b = (
        write(tmp_path / f"{n}.safetensors", {f"h.{i}.q": [1 + n * i] for i in range(40)})
        for n in (0, 1)
    )
    env = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "80"}
    done = subprocess.run(
        [sys.executable, "-m", "uqff", "diff", a, b], env=env, capture_output=True, text=True
    )
    rows = [line for line in done.stdout.splitlines() if line.startswith("q ")]
    assert [len(row.split()) - 1 for row in rows] == [21, 19]
    assert rows[-1].endswith("##")


def test_diff_as_json(cli, pair):
    status, out, _ = cli("diff", *pair, "--json")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["equal"]) == (1, False)
    rows = [
        [row[key] for key in ("status", "relative_rmse", "max_abs_error")]
        for row in result["tensors"]
    ]
    assert rows[:3] == [["shape", None, None], ["different", None, None], ["different", 1, 1]]


def test_a_wrong_call_of_diff_exits_with_2(cli):
    assert cli("diff", TINY, TINY, "--max-error", "nan").status == 2
    assert cli("diff", TINY, TINY, "--plot", "map.txt").status == 2
