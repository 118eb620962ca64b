"""What `calibrate` and `evaluate` do before they need torch."""

import sys

import pytest

from tests.support import TINY
from uqff.cli.running import show_token_progress


@pytest.fixture(params=["calibrate", "evaluate"])
def call(request, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    if request.param == "calibrate":
        return "calibrate", TINY, "-o", tmp_path / "imatrix.gguf"
    return "evaluate", TINY, "--original", TINY


def test_without_the_extra_the_message_says_what_to_install(call, cli, tmp_path):
    printed = cli(*call)
    assert (printed.status, list(tmp_path.iterdir())) == (1, [])
    assert "needs torch: in the uqff checkout, run pip install '.[run]'" in printed.err


@pytest.mark.parametrize(
    ("content", "cause"), [("Füße".encode("utf-16"), "is not UTF-8"), (b" \n", "holds no text")]
)
def test_a_bad_text_is_named(content, cause, call, cli, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    printed = cli(*call, "--text", tmp_path / "text.txt")
    assert (printed.status, f"text.txt {cause}" in printed.err) == (2, True)


@pytest.mark.parametrize("option", ["--tokens", "--context"])
def test_one_token_is_too_few(option, call, cli):
    printed = cli(*call, option, 1)
    assert (printed.status, "must be at least 2" in printed.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--card",), "quantize --card"),
        (("--plot", "kl.txt"), "ends in .png"),
        (("--max-kl", "nan"), "finite number"),
    ],
)
def test_evaluate_refuses_at_once_what_it_could_not_finish(options, cause, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    printed = cli("evaluate", TINY, "--original", TINY, *options)
    assert (printed.status, cause in printed.err) == (2, True)


def test_a_log_gets_the_time_left_now_and_then(capsys, monkeypatch):
    with monkeypatch.context() as patch, show_token_progress("Calibrating") as report:
        for seconds, done in [(100, 0), (110, 250), (140, 1000), (150, 1250)]:
            patch.setattr("time.monotonic", lambda now=seconds: now)
            report(done, 4000)
    assert capsys.readouterr().err == "Calibrating: 1,000 of 4,000 tokens, about 0:02:00 left\n"
