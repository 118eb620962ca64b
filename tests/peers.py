"""The other programs that tests compare with.

A missing one skips the test for a user, and fails it in CI.
"""

import functools
import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI runs every test against peers")
    pytest.skip(f"needs {what}")


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return _missing(f"the Python package {module}")


def program(name):
    return Path(shutil.which(name) or _missing(f"the program {name} on the PATH"))


def node_package(name):
    """The program node, once it is known to find this package, as it does on the NODE_PATH."""
    node = program("node")
    probe = subprocess.run([node, "-e", f"require({name!r})"], capture_output=True, check=False)
    return _missing(f"the npm package {name} on the NODE_PATH") if probe.returncode else node


def unshare(flag):
    """The start of a command that runs in a new namespace of this kind, as its root."""
    call = [program("unshare"), flag, *(["-r"] if os.geteuid() else [])]
    if subprocess.run([*call, "true"], capture_output=True, check=False).returncode:
        _missing(f"the right to run unshare {flag}")
    return call


@functools.cache
def _find_model(variable, name):
    """The folder of a real model: the one that the variable names, else the Hub's copy."""
    if folder := os.environ.get(variable):
        return Path(folder)
    hub = need("huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        )
    except OSError:
        return _missing(f"the model {name}")


def smollm2():
    return _find_model("SMOLLM2", SMOLLM2)


def granite():
    return _find_model("GRANITE", "ibm-granite/granite-4.0-350m")


def smolvlm():
    return _find_model("SMOLVLM", "HuggingFaceTB/SmolVLM-256M-Instruct")


@functools.cache
def hub_config(name):
    """The path of a published model's config.json."""
    try:
        return Path(need("huggingface_hub").hf_hub_download(name, "config.json"))
    except OSError:
        return _missing(f"the config of {name}")
