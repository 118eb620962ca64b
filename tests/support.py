"""What many tests need. Nothing here uses the package's readers or writers."""

import hashlib
import json
import re
import shutil
import struct
import warnings
from pathlib import Path

import numpy as np

from uqff.architectures.registry import ARCHITECTURES

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
TINY = FIXTURES / "tiny-llama"
REAL = FIXTURES / "real"


def pack(entries, metadata=None):
    """A safetensors file from name -> (dtype, shape, bytes), in that order and without padding."""
    header, payload = {} if metadata is None else {"__metadata__": metadata}, b""
    for name, (dtype, shape, data) in entries.items():
        header[name] = {
            "dtype": dtype,
            "shape": list(shape),
            "data_offsets": [len(payload), len(payload) + len(data)],
        }
        payload += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + payload


def unpack(path):
    """The inverse of `pack`: the entries and the metadata."""
    content = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    metadata = header.pop("__metadata__", None)
    spans = {
        name: (start + entry["data_offsets"][0], start + entry["data_offsets"][1])
        for name, entry in header.items()
    }
    return {
        name: (e["dtype"], e["shape"], content[slice(*spans[name])]) for name, e in header.items()
    }, metadata


def flip(folder, entry):
    """Flip the lowest bit of an entry's first byte, and return the file."""
    for path in [*folder.glob("*.uqff"), *folder.glob("*.safetensors")]:
        content = bytearray(path.read_bytes())
        start = 8 + struct.unpack_from("<Q", content)[0]
        if found := json.loads(content[8:start]).get(entry):
            content[start + found["data_offsets"][0]] ^= 1
            path.write_bytes(content)
            return path
    raise KeyError(entry)


def f32(array):
    """An entry for `pack`."""
    array = np.asarray(array, "<f4")
    return "F32", array.shape, array.tobytes()


def floats(entry):
    """The float32 values of an F32, F16 or BF16 entry."""
    dtype, shape, data = entry
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return (
        np.frombuffer(data, {"F32": "<f4", "F16": "<f2"}[dtype]).astype(np.float32).reshape(shape)
    )


def weights(folder=TINY):
    """The values in a folder's model.safetensors."""
    return {name: floats(entry) for name, entry in unpack(folder / "model.safetensors")[0].items()}


def relative_rmse(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def hashes(folder):
    """Every file under a folder, hidden ones too, with its SHA-256."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }


def copy(folder, target):
    return Path(shutil.copytree(folder, target, copy_function=shutil.copyfile))


def checkpoint(folder, entries, **config):
    """Write a model folder with these entries, tiny-llama's side files and a changed config."""
    if len(entries.keys() & unpack(TINY / "model.safetensors")[0].keys()) < 10:
        # A few tensors are plainly no whole model. For the rest of the test, a job may say so.
        misfits = rf"{re.escape(str(folder))}: .*config\.json|the embedding has no rows"
        warnings.filterwarnings("ignore", misfits)
    copy(TINY, folder)
    (folder / "model.safetensors").write_bytes(pack(entries))
    (folder / "config.json").write_text(
        json.dumps(json.loads((TINY / "config.json").read_text()) | config)
    )
    return folder


def is_run_faithfully(name):
    """Whether mistral.rs loads an architecture as it is, and computes what transformers does."""
    loader = ARCHITECTURES[name].mistralrs
    return loader is not None and loader.deviation is None


def tiny_with_tokens(folder, *texts):
    """Copy tiny-llama, with special tokens of these texts in its spare rows, from the id 259 on."""
    tokenizer = json.loads((copy(TINY, folder) / "tokenizer.json").read_text("utf-8"))
    vocab = tokenizer["model"]["vocab"]
    for number, text in enumerate(texts):
        vocab[text] = vocab.pop(f"<x{number}>")
        token = {"id": vocab[text], "content": text, "special": True}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | token)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
