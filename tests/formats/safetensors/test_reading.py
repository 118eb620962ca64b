import json
import random
import struct

import numpy as np
import pytest

import uqff
from tests.formats.safetensors.headers import (
    ACCEPTED,
    REFUSED,
    REFUSED_BY_US_ONLY,
    A,
    B,
    empty,
    entry,
    file,
    of,
)
from tests.support import REAL, pack, unpack
from uqff.formats.safetensors.reading import read_any_header, read_usual_header
from uqff.storage.buffers import as_bytes
from uqff.storage.source import MemorySource


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case):
    content = ACCEPTED[case]
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    with uqff.open(content) as model:
        assert model.metadata == (header.pop("__metadata__", None) or {})
        found = {
            name: (t.type.upper(), list(t.shape), t.offset - start) for name, t in model.items()
        }
    assert found == {
        name: (e["dtype"], e["shape"], e["data_offsets"][0]) for name, e in header.items()
    }


@pytest.mark.parametrize("case", REFUSED | REFUSED_BY_US_ONLY)
def test_refused(case):
    content, rule = (REFUSED | REFUSED_BY_US_ONLY)[case]
    with pytest.raises(uqff.UqffError) as caught:
        uqff.open(content)
    assert caught.value.rule == rule


@pytest.mark.parametrize("run_length", [1, 60, 1000])
def test_whatever_the_bulk_path_takes_the_plain_path_reads_alike(monkeypatch, run_length):
    monkeypatch.setattr("uqff.formats.safetensors.reading._RUN_LENGTH", run_length)
    sound = of(
        '"__metadata__":{"k":"v"}',
        A,
        empty("e", 1),
        B,
        entry("c", "F16", "2, 3", "2, 14"),
        nbytes=14,
    )[8:-14]
    rng, taken = random.Random(0), 0
    for _ in range(3000):
        text = list(sound.decode())
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(2)] = rng.choice(
                ["", *'"\\{}[],: 012ab-.\n', A + ",", '"":0,']
            )
        text = "".join(text)
        source = MemorySource(as_bytes(file(text, 14)))
        if bulk := read_usual_header(text, source, source.size - 14):
            metadata, entries = read_any_header(text, source, source.size - 14)
            assert (bulk[0], list(bulk[1].items())) == (metadata, list(entries.items())), text
            taken += 1
    assert 1000 < taken < 2000


@pytest.mark.parametrize(
    "path",
    [
        "safetensors-0.2.8/misaligned.safetensors",
        "safetensors-0.3.0/misaligned.safetensors",
        "torch-2.13/consolidated/model-00001-of-00001.safetensors",
    ],
)
@pytest.mark.parametrize("mmap", [True, False])
def test_misaligned_files_give_aligned_arrays(path, mmap):
    expected, _ = unpack(REAL / path.partition("/")[0] / "expected.safetensors")
    with uqff.open(REAL / path, mmap=mmap) as model:
        assert any(tensor.offset % tensor.numpy().itemsize for tensor in model.values())
        assert model.keys() == expected.keys()
        for name, (_, shape, data) in expected.items():
            array = model[name].numpy()
            assert array.ctypes.data % array.itemsize == 0
            assert list(array.shape) == shape
            assert array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}").tobytes() == data


@pytest.mark.parametrize(
    ("dtype", "data", "values"),
    [
        ("BF16", b"\x80\x3f\x00\xc0", [1.0, -2.0]),
        ("F16", b"\x00\x3c\x00\xc0", [1.0, -2.0]),
        ("F32", struct.pack("<2f", 1, -2), [1.0, -2.0]),
        ("I64", struct.pack("<2q", 1, -2), [1, -2]),
        ("C64", struct.pack("<4f", 1, 2, 3, 4), [1 + 2j, 3 + 4j]),
        ("F8_E4M3", b"\x38\xc0", [1.0, -2.0]),
        ("F4", b"\xc2", [1.0, -2.0]),
    ],
)
def test_values_are_native_on_any_machine(dtype, data, values):
    content = pack({"t": (dtype, [2], data)})
    tensor = uqff.open(content)["t"]
    for array in (
        tensor.numpy(),
        tensor[:],
        uqff.load(content)["t"],
        uqff.safetensors.numpy.load(content)["t"],
    ):
        assert array.dtype.isnative
        assert array.tolist() == values
    assert uqff.safetensors.numpy.save({"t": np.array(values).astype(array.dtype)}).endswith(data)
