"""Roles come from an architecture's description, and only otherwise from the look of a name."""

import ast

import pytest

import uqff
from tests.support import ROOT
from uqff.architectures.classifier import Classifier
from uqff.architectures.registry import ARCHITECTURES
from uqff.architectures.roles import Place, Role, Tower
from uqff.opening.models import open_model


@pytest.mark.parametrize(
    ("architecture", "name", "place"),
    [
        ("llama", "model.layers.1.post_attention_layernorm.weight", Place(Role.MLP_NORM, 1)),
        (
            "gemma2",
            "model.layers.1.post_attention_layernorm.weight",
            Place(Role.POST_ATTENTION_NORM, 1),
        ),
        (
            "mixtral",
            "model.layers.0.block_sparse_moe.experts.3.w3.weight",
            Place(Role.EXPERT_UP, 0),
        ),
        ("phi", "model.final_layernorm.bias", Place(Role.FINAL_NORM)),
        ("granitemoehybrid", "model.layers.0.mamba.in_proj.weight", Place(Role.RECURRENT, 0)),
        ("gemma3", "language_model.model.layers.1.self_attn.k_proj.weight", Place(Role.KEY, 1)),
        (
            "gemma3",
            "vision_tower.vision_model.encoder.layers.0.self_attn.k_proj.weight",
            Place(Role.KEY, None, Tower.VISION),
        ),
    ],
)
def test_a_described_tensor_has_its_place(architecture, name, place, tmp_path):
    uqff.make_model(tmp_path, architecture, hidden_size=32)
    with open_model(tmp_path) as model:
        assert name in model.views
        assert Classifier(model).find_place(name) == place


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("transformer.wpe.weight", Role.POSITION_TABLE),
        ("transformer.h.0.ln_1.weight", Role.OTHER_NORM),
        ("model.layers.0.feed_forward.router.weight", Role.ROUTER),
        ("model.layers.0.feed_forward.experts.7.w2.weight", Role.EXPERT_DOWN),
        ("blk.0.ffn_up_exps.weight", Role.OTHER_EXPERT),
        ("output.weight", Role.HEAD),
    ],
)
def test_any_other_tensor_has_its_role_guessed(name, role):
    assert Classifier().find_place(name).role == role


def test_no_module_outside_the_descriptions_compares_a_model_type():
    found = []
    for path in (ROOT / "uqff").rglob("*.py"):
        if "architectures" in path.relative_to(ROOT).parts:
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Compare):
                texts = {inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant)}
                # "llama" is also GGUF's name for SentencePiece's kind of tokenizer.
                if texts & (ARCHITECTURES.keys() - {"llama"} | {"model_type"}):
                    found.append(f"{path.name}:{node.lineno}")
    assert found == []
