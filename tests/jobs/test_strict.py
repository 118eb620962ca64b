"""A strict job is refused where another would warn that its output is of no use."""

import pytest

import uqff
from tests.support import TINY, copy, flip, hashes
from uqff.cli import run


@pytest.fixture
def untokenized(tmp_path):
    folder = copy(TINY, tmp_path / "untokenized")
    (folder / "tokenizer.json").unlink()
    return folder


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_fault_found_in_planning_is_refused(untokenized, tmp_path, dry_run):
    with pytest.raises(uqff.InvalidError, match=r"no tokenizer\.json") as caught:
        uqff.quantize(untokenized, tmp_path / "out", "q8_0", strict=True, dry_run=dry_run)
    assert caught.value.rule == "strict-job"
    assert not hashes(tmp_path / "out")


def test_a_fault_found_in_filling_is_refused(tmp_path):
    uqff.quantize(TINY, tmp_path / "export", "q8_0", strict=True)
    flip(tmp_path / "export", "model.norm.weight")
    with pytest.raises(uqff.InvalidError, match="digests"):
        uqff.convert(tmp_path / "export", tmp_path / "out", "safetensors", strict=True)
    assert not hashes(tmp_path / "out")


def test_other_warnings_stay_warnings(tmp_path):
    with pytest.warns(uqff.UqffWarning, match="matches no layer"):
        uqff.quantize(TINY, tmp_path / "out", "q8_0", pin={"nothing": "q4_0"}, strict=True)
    assert uqff.verify(tmp_path / "out").ok


def test_the_flag_makes_the_command_fail(untokenized, tmp_path):
    command = ["quantize", str(untokenized), "-t", "q8_0", "-o", str(tmp_path / "out")]
    assert run([*command, "--strict"]) == 1
    assert run(command) == 0
