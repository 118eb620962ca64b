"""Driving llama.cpp through its programs."""

import json
import subprocess

import numpy as np

from tests.peers import need, program

MIXED_TEXT = (
    "Hello, World! It's 2024: they'LL pay $1,234,567.89 (or 0.5%)...\n\n"
    "def f(x):\n\treturn x**2  # camelCaseName, snake_case/PATH\r\n    indented   gaps  \n"
    "Füße, naïve café; Привет, мир; 你好，世界；こんにちは 🙂👍🏽 ١٢٣ the rain is in the hills"  # noqa: RUF001
)


def run(name, *arguments):
    done = subprocess.run(
        [program(name), *map(str, arguments)], stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def logits(model, text, context=256):
    """The ids of a text, and the logits after each."""
    results = model.with_name(f"{model.stem}.results")
    exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-fit", "off", "-t", 1)
    run("llama-results", "-m", model, "-p", text, "-o", results, "-c", context, *exact)
    found = {
        tensor.name: np.array(tensor.data) for tensor in need("gguf").GGUFReader(results).tensors
    }
    return found["tokens"].tolist(), found["logits"].reshape(found["tokens"].size, -1)


def token_ids(model, text):
    file = model.with_name("prompt.txt")
    file.write_bytes(text.encode())
    return json.loads(
        run("llama-tokenize", "-m", model, "-f", file, "--ids", "--log-disable", "--no-escape")
    )


def complete(model, prompt):
    greedy = ("-n", 8, "--temp", 0, "-no-cnv", "--no-display-prompt", "-c", 256, "-t", 1)
    return run("llama-completion", "-m", model, "-p", prompt, *greedy)


def find_failure(model, *command):
    """What llama.cpp says as it fails to generate from a file, or None if it does generate."""
    name, *arguments = command or ("llama-completion", "-no-cnv")
    usual = ("-m", model, "-p", "hello", "-n", 2, "-c", 256, "-t", 1, "-fit", "off")
    call = [program(name), *map(str, (*usual, *arguments))]
    done = subprocess.run(call, stdin=subprocess.DEVNULL, capture_output=True)
    return done.stderr.decode(errors="replace") if done.returncode else None


def rewrite(source, target, change):
    """Copy a GGUF with gguf-py. `change` edits its keys, as (value, *types), and its tensors."""
    gguf = need("gguf")
    reader = gguf.GGUFReader(source)
    keys = {
        name: (field.contents(), *field.types[:2])
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    }
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture")[0])
    for name, typed_value in keys.items():
        writer.add_key_value(name, *typed_value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
