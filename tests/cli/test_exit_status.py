"""A bug of ours is told apart from a wrong call, and nothing that can be typed passes for one."""

import shutil

import pytest

from tests.support import TINY

QUANTIZE = ["quantize", TINY, "-t", "8", "-o", "out", "--dry-run"]
CONVERT = ["convert", TINY, "-o", "out.safetensors", "--dry-run"]
NOT_UTF8 = "\udcff"  # how Python presents the byte FF in an argument


@pytest.mark.parametrize("error", [ValueError, TypeError, KeyError])
def test_an_unexpected_error_is_reported_as_our_bug(cli, monkeypatch, error):
    def fail_to_print(_):
        raise error("from a file: \x1b[2J")

    monkeypatch.setattr("uqff.cli.inspect.print_json", fail_to_print)
    status, out, err = cli("inspect", TINY, "--json")
    assert (status, out) == (70, "")
    assert err.startswith("Traceback (most recent call last):")
    assert "in fail_to_print" in err
    assert f"{error.__name__}: " in err
    assert "this is a bug in uqff" in err.splitlines()[-1]
    assert "\x1b" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "a\0b"], "no argument can have"),
        ([*QUANTIZE, "-o", "a\0b"], "no argument can have"),
        ([*QUANTIZE, "-t", NOT_UTF8], "unknown type"),
        ([*QUANTIZE, "--max-shard-size", "1e3"], "no size"),
        ([*QUANTIZE, "--max-shard-size", "²"], "no size"),
        ([*QUANTIZE, "--max-shard-size", "0.1"], "no size"),
        *(([*CONVERT, "--dtype", text], "no dtype") for text in ("", "1,(2", "a,(", NOT_UTF8)),
        (["edit", "model.safetensors", "--set", f"key={NOT_UTF8}"], "surrogate pair"),
        (["conformance", "--command", "'open"], "no closing quotation"),
    ],
)
def test_an_odd_value_is_a_wrong_call(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TINY / "model.safetensors", tmp_path)
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert message in err
