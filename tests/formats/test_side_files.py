"""A config and an asset become text in the same way, and fail in the same words."""

import pytest

import uqff
from tests.support import TINY, copy

TEXT = '{"name": "café"}'


def convert_with(tmp_path, name, content):
    source = copy(TINY, tmp_path / "model")
    (source / name).write_bytes(content)
    uqff.convert(source, tmp_path / "out", to="safetensors")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["vocab.json", "chat_template.jinja"])
def test_an_asset_is_copied_as_plain_utf8(tmp_path, name, encoding):
    convert_with(tmp_path, name, TEXT.encode(encoding))
    assert (tmp_path / "out" / name).read_bytes() == TEXT.encode()


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "chat_template.jinja"])
def test_another_encoding_is_refused_with_the_file_and_the_cause(tmp_path, name):
    message = r"is not UTF-8 text \(.*0xe9 in position 13.*\); save it as UTF-8"
    with pytest.raises(uqff.MalformedError, match=message) as caught:
        convert_with(tmp_path, name, TEXT.encode("latin-1"))
    assert caught.value.file == str(tmp_path / "model" / name)
