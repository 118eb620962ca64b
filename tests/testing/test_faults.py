import os

import pytest

import uqff
from tests.support import REAL, TINY, copy, f32, hashes, pack
from uqff.testing import FAULTS, damage

pytestmark = pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")

SMALL = {"hidden_size": 64, "layers": 1}
FORMATS = ["safetensors", "sharded", "dcp", "uqff-0", "uqff", "gguf"]
PAIRS = [(format, name) for name, fault in FAULTS.items() for format in fault.formats]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    for format in FORMATS:
        uqff.make_model(root / format, format=format, **SMALL)
    uqff.make_model(root / "big-endian", format="gguf", type="q4_0", big_endian=True, **SMALL)
    return root


def rules(source):
    return {finding.rule for finding in uqff.verify(source).findings}


def test_every_format_has_at_least_ten_faults():
    for format in FORMATS:
        assert sum(format in fault.formats for fault in FAULTS.values()) >= 10


@pytest.mark.parametrize(("format", "name"), PAIRS)
def test_verify_reports_the_rule_of_each_fault(format, name, sound, tmp_path):
    folder = copy(sound / format, tmp_path / "model")
    done = damage(folder, name)
    changed = {file for file, _ in hashes(folder).items() ^ hashes(sound / format).items()}
    assert changed == {os.path.basename(done.file)}
    result = uqff.verify(folder)
    found = {finding.rule for finding in result.findings}
    assert (FAULTS[name].rule in found, result.ok) == (True, False)
    assert ("digests-match" in found) == (name == "flipped-bit")


@pytest.mark.parametrize("format", FORMATS)
def test_without_a_fault_no_such_rule_is_reported(format, sound):
    assert not rules(sound / format) & {fault.rule for fault in FAULTS.values()}


@pytest.mark.parametrize(
    ("source", "least"),
    [
        (REAL / "mistralrs-0.9.5" / "q4k", 20),
        (REAL / "mistralrs-0.6.0" / "afq3", 18),
        (REAL / "torch-2.13" / "sharded", 12),
        ("big-endian", 15),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_faults_apply_to_files_that_other_programs_wrote(source, least, sound, tmp_path):
    applied = []
    for name, fault in FAULTS.items():
        folder = copy(sound / source, tmp_path / name)
        try:
            damage(folder, fault)
        except ValueError:
            assert hashes(folder) == hashes(sound / source)
        else:
            applied.append(name)
            assert fault.rule in rules(folder), name
    assert len(applied) >= least


def test_a_link_is_replaced_and_its_target_is_spared(tmp_path):
    content = pack({"a": f32([1, 2])})
    (tmp_path / "blob").write_bytes(content)
    (tmp_path / "a.safetensors").symlink_to(tmp_path / "blob")
    damage(tmp_path / "a.safetensors", "NaN_value")
    assert (tmp_path / "blob").read_bytes() == content
    assert (tmp_path / "a.safetensors").read_bytes() == content[:-8] + b"\xff" * 4 + content[-4:]
    assert sorted(os.listdir(tmp_path)) == ["a.safetensors", "blob"]


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        ("", "gremlins", "choose from truncated"),
        ("", "newer-minor", "is for uqff; for safetensors choose from"),
        ("model.safetensors", "truncated-config", "name the folder"),
    ],
)
def test_a_fault_without_a_place_changes_nothing(file, name, message, tmp_path):
    folder = copy(TINY, tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        damage(folder / file, name)
    assert hashes(folder) == hashes(TINY)


@pytest.mark.parametrize(
    ("format", "name"), [("uqff", "nan-value"), ("sharded", "missing-shard"), ("gguf", "truncated")]
)
def test_a_model_made_with_a_fault_is_the_sound_one_damaged(format, name, sound, tmp_path):
    damage(expected := copy(sound / format, tmp_path / "expected"), name)
    replaced = copy(sound / format, tmp_path / "replaced")
    with pytest.raises(FileExistsError):
        uqff.make_model(replaced, format=format, fault=name, **SMALL)
    assert hashes(replaced) == hashes(sound / format)
    result = uqff.make_model(replaced, format=format, fault=name, force=True, **SMALL)
    assert hashes(replaced) == hashes(expected)
    assert {file.name: file.nbytes for file in result.files} == {
        path.name: path.stat().st_size for path in replaced.iterdir()
    }


def test_the_commands(cli, tmp_path):
    listed = cli("fixtures", "faults").out
    assert all(f"\n{name} " in listed for name in FAULTS)
    path = tmp_path / "a.gguf"
    options = ["-o", path, "--format", "gguf", "--hidden-size", 64]
    assert cli("fixtures", "model", *options, "--fault", "flipped-bit").status == 2
    assert not path.exists()
    assert cli("fixtures", "model", *options, "--fault", "empty-tensor").status == 0
    assert "[gguf-portable]" in cli("verify", path).out
    assert "gguf-version" in cli("fixtures", "damage", path, "newer-gguf-version").out
    assert cli("fixtures", "damage", path, "truncated").status == 1
