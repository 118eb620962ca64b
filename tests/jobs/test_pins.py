import pytest

import uqff
from tests.support import TINY


@pytest.fixture
def chosen(tmp_path):
    """The layers whose type is not what plain q4k gives them."""

    def plan(topology=None, **options):
        if topology is not None:
            options["topology"] = tmp_path / "topology.yml"
            options["topology"].write_text(topology)
        result = uqff.quantize(TINY, tmp_path / "out", "q4k", dry_run=True, **options)
        plain = {"lm_head": "q6k", "model.embed_tokens": "q6k"}
        changed = [layer for layer in result.layers if layer.type != plain.get(layer.name, "q4k")]
        return {layer.name.removeprefix("model.layers."): layer.type for layer in changed}

    return plan


def test_the_last_pin_wins_and_a_pinned_head_is_not_promoted(chosen):
    pins = [
        r"\.0\.mlp=Q5_K",
        r"0\.mlp\.up_proj$=bf16",
        r"lm_head\.weight=4",
        r"0\.(?=mlp.gate)=afq4",
    ]
    expected = {
        "0.mlp.down_proj": "q5k",
        "0.mlp.up_proj": "bf16",
        "0.mlp.gate_proj": "afq4",
        "lm_head": "q4k",
    }
    assert chosen(pin=pins) == expected


def test_a_topology_follows_the_precedence_of_mistral_rs(chosen):
    topology = (
        "'/1.*v_proj/': {isq: Q2K}\n"
        "0-2:\n  isq: q8_0\n  device: cpu\n"
        "0: {isq: q5k}\n"
        "1: {device: cpu}\n"
        "5:\n"
    )
    found = chosen(topology, pin={"0.*o_proj": "q3k"})
    assert (found.pop("1.self_attn.v_proj"), found.pop("0.self_attn.o_proj")) == ("q2k", "q3k")
    assert list(found.values()) == ["q8_0"] * 12
    assert {name[0] for name in chosen("0-1: {isq: q8_0}")} == {"0"}


def test_a_selector_that_matches_nothing_is_a_warning(chosen):
    with pytest.warns(uqff.UqffWarning, match=r"'/q_proj\$/' matches no layer"):
        assert (
            chosen("'/q_proj$/': {isq: q8_0}") == {}
        )  # mistral.rs searches in names that end in .weight


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ("0: {isq: q9}", "unknown type 'q9'"),
        ("2-1: {isq: q4k}", "selector '2-1'"),
        ("'/(/': {isq: q4k}", "no regular expression"),
        ("'/[[:digit:]]/': {isq: q4k}", r"has '\[:digit:\]'; list the characters"),
        ("'/[_[:^alpha:]]/': {isq: q4k}", "list the characters"),
        ("'/[[0-3][7]]/': {isq: q4k}", "nested set.*list the characters"),
        ("'/[0-9&&[^4]]/': {isq: q4k}", "intersection.*list the characters"),
        ("'/(a)(?(+1)b)/': {isq: q4k}", "no regular expression"),
        ("0: q4k", "line 1 is not like"),
        ("0: {iqs: q4k}", "sets 'iqs'"),
        ("0: {isq: [q4k]}", "line 1 is not like"),
        ("- 0", "maps selectors"),
        ("0: {isq: q4k", "not YAML"),
    ],
)
def test_a_bad_topology_is_named(chosen, topology, message):
    with pytest.raises(uqff.UqffError, match=rf"topology\.yml: .*{message}") as caught:
        chosen(topology)
    assert caught.value.rule == "topology-valid"


@pytest.mark.parametrize("pin", ["q_proj", "(=q4k", "q_proj=q9"])
def test_a_bad_pin_is_a_wrong_call(chosen, pin):
    with pytest.raises(ValueError, match=r"REGEX=TYPE|regular expression|unknown type"):
        chosen(pin=[pin])


def test_an_empty_topology_is_a_warning(chosen):
    with pytest.warns(uqff.UqffWarning, match="sets no type"):
        assert chosen("") == {}
