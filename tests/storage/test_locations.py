"""A path or URL that the system's own libraries choke on ends as one line, not as a traceback."""

import pytest

from tests.support import TINY


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["inspect", "file://[oops/model"], 2, "host of the file:// URL is malformed"),
        (["inspect", "file:///a%00b"], 1, "no such file or folder"),
        (["inspect", "a\0b"], 1, "no such file or folder"),
        (["inspect", "hf://"], 2, "hf://org/name"),
        (["edit", "a\0b", "--set", "k=v"], 2, "NUL character"),
        (["convert", TINY, "-o", "a\0b.safetensors"], 2, "NUL character"),
    ],
)
def test_a_malformed_location_is_one_line(arguments, status, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments)
    assert result.status == status
    (line,) = result.err.splitlines()
    assert cause in line
