"""The pytest plugin, as another project's test run meets it."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.support import FIXTURES, ROOT
from uqff.testing import cases

UNRELATED = """
import sys

def test_unrelated(request):
    assert request.config.pluginmanager.has_plugin("uqff.testing.plugin")
    assert "numpy" not in sys.modules
"""
USER = """
import pytest

def test_a_model_is_made_once(uqff_model):
    config = {"mlp_bias": True}
    folder = uqff_model("llama", hidden_size=64, config=config)
    assert (folder / "model.safetensors").is_file()
    assert uqff_model(architecture="llama", config={"mlp_bias": True}, hidden_size=64) == folder
    config["mlp_bias"] = False
    assert uqff_model("llama", hidden_size=64, config=config) != folder

@pytest.mark.uqff_cases("gguf/unsupported/*")
def test_cases(uqff_case, uqff_case_folder):
    assert uqff_case.verdict == "unsupported"
    assert {path.name for path in uqff_case_folder.iterdir()} == set(uqff_case.files)
"""


def run_pytest(folder, text):
    (folder / "test_theirs.py").write_text(text)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [plugin] = project["entry-points"]["pytest11"].values()
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    call = [sys.executable, "-m", "pytest", "-p", plugin, "--strict-markers", "-v"]
    done = subprocess.run(call, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_project_that_does_not_use_it_imports_no_numpy(tmp_path):
    assert "1 passed" in run_pytest(tmp_path, UNRELATED)


def test_the_factory_and_the_cases(tmp_path):
    printed = run_pytest(tmp_path, USER)
    names = os.listdir(FIXTURES / "conformance" / "gguf" / "unsupported")
    assert f"{len(names) + 1} passed" in printed
    assert f"test_cases[gguf/unsupported/{names[0]}] PASSED" in printed


def test_the_cases_are_the_committed_ones():
    root = FIXTURES / "conformance"
    committed = {path.parent.relative_to(root).as_posix() for path in root.glob("*/*/*/case.json")}
    assert {case.name for case in cases()} == committed
    case = cases("uqff-1/valid/*")[0]
    assert case.expected == json.loads((root / case.name / "case.json").read_text())["expected"]
    assert case.files == {name: (root / case.name / name).read_bytes() for name in case.files}
    with pytest.raises(ValueError, match="no case matches 'ggml/"):
        cases("gguf/*", "ggml/*")
