"""Ways to damage a copy of a model. None uses the package's readers or writers."""

import json
import struct
from contextlib import contextmanager

import uqff
from tests.support import REAL, pack, unpack

REAL_EXPORT = REAL / "mistralrs-0.9.5" / "q4k"
KEY = "model.layers.1.mlp.up_proj"
LAYER = f"{KEY}.weight"
_WIDTHS = {"F64": 8, "F32": 4, "U32": 4, "F16": 2, "BF16": 2}


def aligned(entries, metadata=None, shift=0):
    """`pack`, with every payload aligned unless there is a `shift`."""
    content = pack(
        dict(sorted(entries.items(), key=lambda item: -_WIDTHS.get(item[1][0], 1))), metadata
    )
    length = struct.unpack_from("<Q", content)[0]
    spaces = (shift - length) % 8
    return (
        struct.pack("<Q", length + spaces)
        + content[8 : 8 + length]
        + b" " * spaces
        + content[8 + length :]
    )


@contextmanager
def entries_of(path, *, digests=True):
    """Change a file's entries in place. Without `digests` it is left as mistral.rs writes it."""
    entries, metadata = unpack(path)
    yield entries
    kept = {
        key: value for key, value in (metadata or {}).items() if digests or key != "uqff.digests"
    }
    path.write_bytes(aligned(entries, kept))


@contextmanager
def json_of(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def overwrite(entries, name, at, data):
    dtype, shape, old = entries[name]
    entries[name] = dtype, shape, old[:at] + data + old[at + len(data) :]


def zero(entries, name):
    overwrite(entries, name, 0, bytes(len(entries[name][2])))


def take(entries, key):
    return {name: entries.pop(name) for name in list(entries) if name.startswith(f"{key}.")}


def found(source, severity="error", **options):
    """The rule and the tensor of each finding."""
    result = uqff.verify(source, **options)
    assert result.ok == all(finding.severity == "warning" for finding in result.findings)
    return [
        (finding.rule, finding.tensor)
        for finding in result.findings
        if finding.severity == severity
    ]


def only_message(source, **options):
    (finding,) = uqff.verify(source, **options).findings
    return str(finding)
