"""The one Granite that mistral.rs neither runs nor can be given as a Llama."""

import pytest

import uqff
from tests.interop import mistral_rs

pytestmark = pytest.mark.peer


def test_mistralrs_fails_as_we_warn_on_a_mixture_whose_blocks_are_all_attention(tmp_path):
    config = {"layer_types": ["attention"] * 2}
    with pytest.warns(uqff.UqffWarning, match="blocks are all attention"):
        uqff.make_model(tmp_path, "granitemoehybrid", "uqff", config=config, hidden_size=64)
    with pytest.raises(Exception, match="recurrent state pool"):
        mistral_rs.log_probabilities(mistral_rs.load(tmp_path))
