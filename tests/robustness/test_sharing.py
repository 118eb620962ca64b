"""One checkpoint serves many threads, and opening leaves nothing behind."""

import gc
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, f32, pack, weights


@pytest.mark.parametrize("source", ["mapped", "unmapped", "stream"])
def test_threads_read_one_checkpoint_at_once(source):
    expected = weights()
    location = io.BytesIO((TINY / "model.safetensors").read_bytes()) if source == "stream" else TINY
    with uqff.open(location, mmap=source == "mapped") as model, ThreadPoolExecutor(16) as pool:

        def agrees(name):
            whole_agrees = np.array_equal(model[name].numpy(), expected[name])
            return whole_agrees and np.array_equal(model[name][3], expected[name][3])

        assert all(pool.map(agrees, list(expected) * 16))


def test_threads_decode_one_export_at_once():
    with uqff.open(REAL / "mistralrs-0.3.2/mixed") as model, ThreadPoolExecutor(16) as pool:
        alone = {name: tensor.numpy().tobytes() for name, tensor in model.items()}
        assert all(
            pool.map(lambda name: model[name].numpy().tobytes() == alone[name], list(alone) * 8)
        )


@pytest.mark.skipif(
    not Path("/proc/self/maps").exists(), reason="counts descriptors and mappings in /proc"
)
def test_ten_thousand_opens_leak_no_descriptor_or_mapping(tmp_path):
    good, bad = tmp_path / "good.safetensors", tmp_path / "bad.safetensors"
    good.write_bytes(pack({"t": ("U8", [1], b"\x07")}))
    bad.write_bytes(pack({"t": f32([1])})[:-1])

    def held():
        mappings = Path("/proc/self/maps").read_text().count(str(tmp_path))
        return len(os.listdir("/proc/self/fd")), mappings

    gc.collect()
    before, kept = held(), []
    for number in range(10_000):
        if number % 10 == 0:
            with pytest.raises(uqff.MalformedError) as caught:
                uqff.open(bad)
            kept.append(caught)
            continue
        with uqff.open(good, mmap=number % 2 == 0) as model:
            assert model["t"].numpy()[0] == 7
        kept.append(model)  # so that closing has to do it, not the garbage collector
    assert held() == before
    uqff.open(good)["t"].numpy()  # never closed
    gc.collect()
    assert held() == before
