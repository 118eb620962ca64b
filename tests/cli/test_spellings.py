"""Paths and names as people type them, and files among whatever else people keep in a folder."""

import json
import os

import click
import numpy as np
import pytest

import uqff
from tests.support import TINY, copy, f32, pack
from uqff.cli import cli as group
from uqff.safetensors.numpy import load_file, save_file

ONES = {"w": np.ones(2, np.float32)}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder with a model in it, and an empty working folder."""
    home = tmp_path / "home"
    copy(TINY, home / "tiny")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return home


def test_a_tilde_is_the_home_folder_in_every_command(home, cli):
    (home / "topology.yml").write_text("0-1: {isq: q4k}")
    for command in (
        "quantize ~/tiny -t 8 --topology=~/topology.yml --output=~/q",
        "verify ~/q --original=~/tiny",
        "convert ~/tiny --output=~/c.safetensors --max-shard-size 1MB",
        "inspect ~/c.safetensors",
        "diff ~/tiny ~/c.safetensors",
        "edit ~/tiny/model.safetensors --set format=pt",
        "fixtures model --output=~/made",
    ):
        status, _, err = cli(*command.split())
        assert status == 0, err
    assert {"q", "c.safetensors.index.json", "made"} <= set(os.listdir(home))
    assert os.listdir() == []


def test_a_tilde_is_the_home_folder_in_every_function(home):
    uqff.save("~/saved.safetensors", ONES)
    with uqff.Writer("~/written.safetensors") as writer:
        writer.add("w", ONES["w"])
    uqff.save_dcp("~/ranks", {"w": (ONES["w"], (0,))}, rank=0)
    save_file(ONES, "~/dropped.safetensors")
    uqff.quantize("~/tiny", "~/q", "q8_0")
    uqff.convert("~/tiny", "~/c.safetensors")
    uqff.make_model("~/made")
    np.testing.assert_equal(load_file("~/saved.safetensors"), ONES)
    for name in ("written.safetensors", "ranks", "dropped.safetensors"):
        np.testing.assert_equal(uqff.load(f"~/{name}"), ONES)
    assert (len(os.listdir(home)), os.listdir()) == (8, [])


def test_a_folder_that_is_really_named_tilde_is_reached_through_a_dot(home):
    uqff.save("./~/w.safetensors", ONES)
    np.testing.assert_equal(uqff.load("./~/w.safetensors"), ONES)
    assert os.listdir(home) == ["tiny"]


def list_options(kind, command=group):
    yield from (option for option in command.params if isinstance(option.type, kind))
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from list_options(kind, command.get_command(None, name))


def test_every_option_that_click_parses_as_a_path_expands_a_tilde(home):
    for option in list_options(click.Path):
        given = "tiny/config.json" if option.type.file_okay else "tiny"
        assert os.path.samefile(option.type.convert(f"~/{given}", option, None), home / given)


def test_every_option_with_choices_takes_them_in_any_case():
    options = list(list_options(click.Choice))
    assert len(options) >= 3
    for option in options:
        for choice in option.type.choices:
            assert option.type.convert(choice.upper(), option, None) == choice


@pytest.mark.parametrize(
    ("words", "usual", "others"),
    [
        ("convert --to {}", "gguf", ["GGUF", ".gguf"]),
        ("convert --to {}", "uqff-0", ["UQFF0", "uqff_0"]),
        ("quantize -t 4 --to {}", "uqff", ["UQFF"]),
        ("quantize -t {}", "q4k", ["Q4_K", " 4"]),
        ("quantize -t 4 --pin lm_head={}", "f16", ["FP16", "float16", "half", "torch.float16"]),
        ("convert --to uqff --fallback {}", "f32", ["fp32", "Float32"]),
        ("convert --to gguf --dtype {}", "f16", ["FP16", "float16", "HALF", "torch.float16"]),
    ],
)
def test_spellings_mean_the_same(cli, tmp_path, words, usual, others):
    def plan(spelling):
        arguments = [word.format(spelling) for word in words.split()]
        status, out, err = cli(*arguments, TINY, "-o", tmp_path / "out", "--dry-run", "--json")
        assert status == 0, err
        return json.loads(out)

    expected = plan(usual)
    for spelling in others:
        assert plan(spelling) == expected


def test_the_library_takes_the_same_spellings(tmp_path):
    uqff.make_model(tmp_path / "made", format="SafeTensors", type="FP16")
    uqff.quantize(tmp_path / "made", tmp_path / "out", "q4k,q8_0", to="GGUF")
    uqff.convert(tmp_path / "made", tmp_path / "wide", "SAFETENSORS", dtype="fp32")
    with uqff.open(tmp_path / "out", variant="Q4_K") as model:
        assert model.files[0].name == "model-q4k.gguf"
    assert uqff.load(tmp_path / "wide", dtype="fp16")["lm_head.weight"].dtype == np.float16
    assert uqff.Tensor.from_parts("float32", [2], {"data": ONES["w"]}).type == "f32"


def test_an_unknown_pin_lists_the_dense_types_too(cli, tmp_path):
    status, _, err = cli("quantize", TINY, "-t", 4, "--pin", "a=f15", "-o", tmp_path / "out")
    assert (status, "q4k" in err, "bf16" in err) == (2, True, True)


@pytest.mark.parametrize(
    "content",
    [b"{ // mine\n}", b"[1]", b"", b"\xff\x00\xfe", b'{"a": 1, "a": 2}', b'{"theme": "dark"}'],
)
def test_another_programs_config_does_not_block_a_file(tmp_path, cli, content):
    file = tmp_path / "vectors.safetensors"
    file.write_bytes(pack({"w": f32([1, 1])}))
    (tmp_path / "config.json").write_bytes(content)
    output = tmp_path / "half.safetensors"
    for command in (["inspect"], ["verify"], ["diff", file], ["convert", "-o", output]):
        status, out, err = cli(*command, file)
        assert status == 0, out + err
    assert (tmp_path / "config.json").read_bytes() == content


def test_a_models_own_damaged_config_is_still_an_error(tmp_path):
    folder = copy(TINY, tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "llama", "hidden_si')
    with pytest.raises(uqff.MalformedError, match=r"config\.json"):
        uqff.open(folder / "model.safetensors")
