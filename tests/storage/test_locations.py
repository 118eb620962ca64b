"""A path or URL that the system's own libraries choke on ends as one line, not as a traceback."""

import pytest

import uqff
from tests.support import TINY


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["inspect", "file://[oops/model"], 2, "host of the file:// URL is malformed"),
        (["inspect", "file:///a%00b"], 1, "no such file or folder"),
        (["inspect", "hf://"], 2, "hf://org/name"),
    ],
)
def test_a_malformed_location_is_one_line(arguments, status, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments)
    assert result.status == status
    (line,) = result.err.splitlines()
    assert cause in line


def test_the_library_refuses_a_nul_character_in_a_path(tmp_path, monkeypatch):
    # The command line refuses any argument with one before the library sees it.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError):
        uqff.open("~a\0b")
    with pytest.raises(ValueError, match="NUL character"):
        uqff.edit("a\0b", set={"k": "v"})
    with pytest.raises(ValueError, match="NUL character"):
        uqff.convert(TINY, "a\0b.safetensors")
