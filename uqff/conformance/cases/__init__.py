"""The conformance cases. spec/conformance.md says how they are laid out and run.

Each module in `MODULES` has `cases() -> Iterator[Case]`. To add a case, yield one more `valid(...)` or `refused(...)`
(see `case.py`), run `uqff fixtures cases -o fixtures/conformance --force`, and commit what changed. To add a format,
add a module and a row.

- Bytes are packed here from chosen numbers, with `struct` and the helpers in `packing.py` (dense tensors and
  safetensors files), `blocks.py` (GGML blocks), `layers.py` (layers of every kind, as records or entries) and
  `llama.py` (a whole tiny export). Nothing here may use the package's readers, writers or codecs.
- Chosen numbers come from `packing.draw`, never from a random generator, so they are the same everywhere.
- A refused case is a valid one with a single fault. Every rule in `spec/` needs a case, unless it is on the page of
  tool errors.
- An option of `decode` is defined in spec/conformance.md and carried out in `uqff/conformance/adapter.py`.
"""

import importlib
from dataclasses import replace

from uqff.conformance.cases.case import Case

# The folder of a module's cases, which is also a feature that each of them requires.
MODULES: dict[str, str] = {
    "safetensors": "safetensors",
    "shards": "shards",
    "dcp": "dcp",
    "uqff-0": "uqff0",
    "uqff-1": "uqff1",
    "verify": "verify",
    "encode": "encode",
    "gguf": "gguf",
    "imatrix": "imatrix",
}


def all_cases() -> dict[str, Case]:
    """Every case, by its path in the suite."""
    suite: dict[str, Case] = {}
    for folder, module in MODULES.items():
        for case in importlib.import_module(f"{__name__}.{module}").cases():
            if (path := f"{folder}/{case.verdict}/{case.name}") in suite:
                raise ValueError(f"two cases are named {path}")
            suite[path] = replace(case, features=tuple(dict.fromkeys((folder, *case.features))))
    return dict(sorted(suite.items()))


def suite_files() -> dict[str, bytes]:
    """The content of fixtures/conformance."""
    files = {".gitattributes": b"# No checkout may change a byte of these files.\n* -text\n"}
    for path, case in all_cases().items():
        files |= {
            f"{path}/{name}": data
            for name, data in {**case.files, "case.json": case.json()}.items()
        }
    return files
