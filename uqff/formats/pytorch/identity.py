"""Telling PyTorch's checkpoints by their names or first bytes, without importing their parser."""

import re

from uqff.storage.source import Source

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
USUAL_STEM = "pytorch_model"

INDEX = re.compile(r"(?P<stem>.+)\.bin\.index(?P<variant>\.[^.]+)?\.json", re.S)
"""The name of a shard index, such as pytorch_model.bin.index.json."""

# What trainers and other runtimes leave beside a model, under the same suffixes.
_NO_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict"
    r"|custom_checkpoint|openvino)([-_.].*)?\.\w+|.*_optim_states\.pt",
    re.S,
)

# The header of a zip member that is stored or deflated, and has a name. A safetensors file may
# begin with the same four bytes, but its ninth is a brace or white space.
_ZIP_START = re.compile(rb"PK\x03\x04.{4}[\x00\x08]\x00.{16}(?!\0\0)..", re.S)
_ZIP_START_NBYTES = 28


def may_hold_weights(name: str) -> bool:
    """Tell whether a file of a folder has the name of a PyTorch checkpoint with weights."""
    return name.lower().endswith(SUFFIXES) and not _NO_WEIGHTS.fullmatch(name.lower())


def is_zip(source: Source) -> bool:
    """Tell whether a file begins as a zip archive does."""
    return bool(_ZIP_START.match(source.read_bytes(0, min(source.size, _ZIP_START_NBYTES))))
