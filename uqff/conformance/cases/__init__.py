"""The generator of the conformance cases. spec/conformance.md says how they are laid out and run.

Each group of cases comes from a module with a function `generate_cases`. To add a case, yield one
more `expect_valid(...)` or `expect_refusal(...)` there, run
`uqff fixtures cases -o fixtures/conformance --force`, and commit what changed. To add a format,
add a module and a row in `GROUPS`.

- Bytes are packed here from chosen numbers. Nothing in this package may use the library's readers,
  writers or codecs, since a case would then share their mistakes. The helpers are `packing.py`
  (dense tensors and safetensors files), `gguf_packing.py`, `blocks.py` (GGML blocks), `layers.py`
  (UQFF layers of every kind), `llama.py` (a whole tiny export) and `requests.py` (for writers).
- Numbers come from `packing.draw_integers` and never from a random generator, so that they are the
  same on every machine.
- A case that must be refused is a valid one with a single fault. Every rule in `spec/` needs a
  case, unless it is on the page of tool errors.
- A case tests one thing, and names the features and details that it needs (`../features.py`).
- An option of `decode` is defined in spec/conformance.md and carried out in `../adapter.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from uqff.conformance.cases import (
    dcp,
    encode,
    gguf,
    imatrix,
    safetensors,
    shards,
    uqff0,
    uqff1,
    verify,
)
from uqff.conformance.cases.case import Case

GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "safetensors": safetensors.generate_cases,
    "shards": shards.generate_cases,
    "dcp": dcp.generate_cases,
    "uqff-0": uqff0.generate_cases,
    "uqff-1": uqff1.generate_cases,
    "verify": verify.generate_cases,
    "encode": encode.generate_cases,
    "gguf": gguf.generate_cases,
    "imatrix": imatrix.generate_cases,
}
"""The generator of each group. A group's name is a folder, and a feature that its cases need."""


def generate_all_cases() -> dict[str, Case]:
    """Return every case under its path in the suite, `GROUP/VERDICT/NAME`, in sorted order."""
    suite: dict[str, Case] = {}
    for group, generate_cases in GROUPS.items():
        for case in generate_cases():
            path = f"{group}/{case.verdict}/{case.name}"
            if path in suite:
                raise ValueError(f"two cases are named {path}")
            features = tuple(dict.fromkeys((group, *case.features)))
            suite[path] = replace(case, features=features)
    return dict(sorted(suite.items()))


def generate_suite_files() -> dict[str, bytes]:
    """Return the content of fixtures/conformance, by each file's path within that folder."""
    files = {".gitattributes": b"# No checkout may change a byte of these files.\n* -text\n"}
    for path, case in generate_all_cases().items():
        for name, content in case.files.items():
            files[f"{path}/{name}"] = content
        files[f"{path}/case.json"] = case.dump_json()
    return files
