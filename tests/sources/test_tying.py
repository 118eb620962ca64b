import json

import numpy as np
import pytest

import uqff
from tests.support import checkpoint, f32, unpack

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ONE, OTHER = map(f32, np.random.default_rng(0).normal(size=(2, 4, 32)))


def export(tmp_path, entries, **config):
    """The export's `tie_word_embeddings`, the bytes of its weights, and the dropped names."""
    source = checkpoint(tmp_path / "source", entries, **config)
    result = uqff.quantize(source, tmp_path / "out", "q8_0", pin={".": "f32"})
    stored = {
        name: e[2]
        for name, e in unpack(tmp_path / "out/q8_0-0.uqff")[0].items()
        if name.endswith(".weight")
    }
    tied = json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]
    return tied, stored, [entry.name for entry in result.dropped]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma", "tie_word_embeddings": None},
        {"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": False}},
    ],
)
def test_a_head_of_its_own_is_kept_unless_the_config_is_plain_about_tying(tmp_path, config):
    assert export(tmp_path, {EMBEDDING: ONE, HEAD: OTHER}, **config) == (
        False,
        {EMBEDDING: ONE[2], HEAD: OTHER[2]},
        [],
    )


def test_a_head_that_differs_is_never_dropped(tmp_path):
    found = export(tmp_path, {EMBEDDING: ONE, HEAD: OTHER}, tie_word_embeddings=True)
    assert found == (False, {EMBEDDING: ONE[2], HEAD: OTHER[2]}, [])


def test_a_tied_head_alone_becomes_the_embedding(tmp_path):
    found = export(tmp_path, {HEAD: ONE}, model_type="gemma2", tie_word_embeddings=None)
    assert found == (True, {EMBEDDING: ONE[2]}, [HEAD])


def test_a_head_under_an_unknown_name_stays_untied(tmp_path):
    with pytest.warns(uqff.UqffWarning, match="architecture 'whisper' is unknown"):
        found = export(tmp_path, {EMBEDDING: ONE, "proj_out.weight": OTHER}, model_type="whisper")
    assert found == (False, {EMBEDDING: ONE[2], "proj_out.weight": OTHER[2]}, [])
