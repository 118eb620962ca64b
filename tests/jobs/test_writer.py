"""`Writer` and `save`, which keep the same promises."""

import errno
import gc
import hashlib
import itertools
import json
import os
import random
import struct
import weakref

import numpy as np
import pytest

import uqff
from tests.support import TINY, hashes, unpack
from uqff.errors import ArgumentError
from uqff.formats.safetensors import streaming
from uqff.storage import disk, system_calls


def stream(path, tensors, **options):
    with uqff.Writer(path, **options) as writer:
        for name, tensor in tensors.items():
            writer.add(name, tensor)


@pytest.fixture(params=[stream, uqff.save])
def save(request):
    return request.param


@pytest.fixture
def tight(monkeypatch):
    """Limits so small that tiny tensors go straight to the file, and to the spill file."""
    for name, nbytes in {"SMALL_NBYTES": 16, "WAITING_NBYTES": 40, "ROOM_NBYTES": 0}.items():
        monkeypatch.setattr(streaming, name, nbytes)


def make_tensors(*sizes):
    return {f"t{number}": np.full(size, number, np.uint8) for number, size in enumerate(sizes)}


def to_little_endian(array):
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


def check_saved(folder, tensors):
    """Without our reader: every tensor is there once, aligned, and where the index says."""
    found, holders = {}, {}
    for path in folder.glob("*.safetensors"):
        content = path.read_bytes()
        length = struct.unpack_from("<Q", content)[0]
        header = json.loads(content[8 : 8 + length])
        header.pop("__metadata__", None)
        assert length % 8 == 0
        assert len(content) == 8 + length + sum(tensors[name].nbytes for name in header)
        assert all(
            entry["data_offsets"][0] % tensors[name].itemsize == 0 for name, entry in header.items()
        )
        assert not found.keys() & header.keys()
        found |= {name: (tuple(shape), data) for name, (_, shape, data) in unpack(path)[0].items()}
        holders |= dict.fromkeys(header, path.name)
    assert found == {
        name: (array.shape, to_little_endian(array)) for name, array in tensors.items()
    }
    if len(set(holders.values())) > 1:
        total = sum(array.nbytes for array in tensors.values())
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index == {"metadata": {"total_size": total}, "weight_map": holders}
    assert list(uqff.open(folder / "model.safetensors")) == sorted(tensors)


@pytest.mark.parametrize(
    ("sizes", "shards"),
    [
        ((4, 6, 1), [["t0", "t1"], ["t2"]]),
        ((20, 3), [["t0"], ["t1"]]),
        ((3, 20, 3, 8), [["t0"], ["t1"], ["t2"], ["t3"]]),
        ((0, 10, 0, 1), [["t0", "t1", "t2"], ["t3"]]),
    ],
)
def test_shards_roll_over_by_size(save, sizes, shards, tmp_path):
    save(
        tmp_path / "model.safetensors",
        make_tensors(*sizes),
        max_shard_size=10,
        metadata={"path": "x"},
    )
    names = [
        f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))
    ]
    assert sorted(os.listdir(tmp_path)) == [*names, "model.safetensors.index.json"]
    assert [sorted(unpack(tmp_path / name)[0]) for name in names] == shards
    assert [unpack(tmp_path / name)[1] for name in names] == [{"path": "x"}] * len(names)
    check_saved(tmp_path, make_tensors(*sizes))


@pytest.mark.parametrize("seed", range(15))
def test_random_streams_are_whole_and_aligned(seed, tight, tmp_path):
    rng, tensors = random.Random(seed), {}
    for number in range(seed * 2):
        shape = [rng.randrange(6) for _ in range(rng.randrange(3))]
        array = np.arange(number, number + np.prod(shape, dtype=int)).reshape(shape)
        dtype = rng.choice(["u1", "<f2", ">i2", "<f4", ">f4", "i8"])
        tensors[f'é"{number}'] = array.astype(dtype).T
    stream(tmp_path / "model.safetensors", tensors, max_shard_size=rng.choice([None, 100, 300]))
    check_saved(tmp_path, tensors)


@pytest.mark.parametrize(
    ("given", "stored"),
    [(None, None), ({"a": "b", "uqff.digests": "{}"}, {"a": "b"}), ({"uqff.digests": ""}, None)],
)
def test_metadata_is_what_was_given(save, given, stored, tmp_path):
    save(tmp_path / "model.safetensors", make_tensors(3), metadata=given, max_shard_size="1GB")
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert unpack(tmp_path / "model.safetensors")[1] == stored


@pytest.mark.parametrize(
    ("name", "tensors", "options", "error"),
    [
        ("m.bin", {}, {}, ValueError),
        ("m.safetensors", {}, {"metadata": {"step": 1}}, TypeError),
        ("m.safetensors", {}, {"max_shard_size": "-1KB"}, ValueError),
        ("c:m.safetensors", {"a": np.ones(1), "b": np.ones(1)}, {"max_shard_size": 1}, ValueError),
        ("m.safetensors", {"__metadata__": np.ones(1)}, {}, ValueError),
        ("m.safetensors", {"\ud800": np.ones(1)}, {}, ValueError),
        ("m.safetensors", {1: np.ones(1)}, {}, TypeError),
        ("m.safetensors", {"a": np.ones(1, complex)}, {}, TypeError),
        ("m.safetensors", {"a" * 70_000: np.ones(1)}, {}, uqff.LimitError),
        ("m.safetensors", {"a.weight": uqff.encode(np.ones((1, 32)), "q8_0")}, {}, ValueError),
        ("m.uqff", {"a": uqff.encode(np.ones((1, 32)), "q8_0")}, {}, ValueError),
        ("m.uqff", {"a.weight.format": np.ones(1)}, {}, ValueError),
        ("m.uqff", {"uqff.version.major": np.ones(1)}, {}, ValueError),
        ("m.uqff", {"a.weight": np.ones((2, 3)), "a.bias": np.ones(3)}, {}, uqff.InvalidError),
        ("m.uqff", {"a.bias": np.ones(3), "a.weight": np.ones((2, 3))}, {}, uqff.InvalidError),
    ],
)
def test_what_could_not_be_read_back_is_refused(save, name, tensors, options, error, tmp_path):
    with pytest.raises(error):
        save(tmp_path / "new" / name, tensors, **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("limit", [None, 60])
def test_a_failed_add_adds_nothing(limit, tight, tmp_path):
    rows = np.ones((3, 4), np.float32)
    with uqff.Writer(tmp_path / "model.safetensors", max_shard_size=limit) as writer:
        writer.add("a", rows)
        with pytest.raises(ValueError, match="already"):
            writer.add("a", rows)
        for chunks in (
            [rows],
            [rows] * 3,
            [rows, rows.astype(np.float16)],
            [rows, rows.T],
            [rows[0]],
        ):
            with pytest.raises(ValueError, match="'b'"):
                writer.add_chunks("b", (6, 4), "f32", chunks)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    check_saved(tmp_path, {"a": rows})
    with pytest.raises(ValueError, match="with"):
        writer.add("late", rows)


def test_the_caller_may_reuse_a_buffer_and_no_chunk_is_kept(tight, tmp_path):
    def chunks():
        for number in range(3):
            chunk = np.full((2, 4), number, np.int16)
            alive = weakref.ref(chunk)
            yield chunk
            del chunk
            assert alive() is None

    buffer = np.zeros(3, np.uint8)
    with uqff.Writer(tmp_path / "model.safetensors") as writer:
        writer.add("zeros", buffer)
        buffer += 1
        writer.add_chunks("rows", (6, 4), np.int16, chunks())
        writer.add_chunks("scalar", (), "u8", [buffer[0]])
        writer.add_chunks("empty", (0, 4), "u8", [])
    rows = np.repeat(np.arange(3, dtype=np.int16), 8).reshape(6, 4)
    check_saved(
        tmp_path,
        {
            "zeros": buffer * 0,
            "rows": rows,
            "scalar": buffer[0],
            "empty": np.ones((0, 4), np.uint8),
        },
    )


def test_payloads_are_written_once(monkeypatch, tmp_path):
    written, real = [], system_calls.write_some

    def write_some(fd, data, offset):
        written.append(len(data))
        return real(fd, data, offset)

    monkeypatch.setattr(system_calls, "write_some", write_some)
    tensors = make_tensors(5 << 20, 3, 5 << 20, (1 << 20) + 1, 8)
    stream(tmp_path / "model.safetensors", tensors)
    assert sum(written) == (tmp_path / "model.safetensors").stat().st_size < 13 << 20
    check_saved(tmp_path, tensors)


def test_a_header_may_outgrow_its_room_on_any_file_system(tight, monkeypatch, tmp_path):
    tensors = {f"{number}" * 10_000: np.full(8, number, np.int32) for number in range(10)}
    stream(tmp_path / "a" / "model.safetensors", tensors)
    monkeypatch.setattr(disk, "_fallocate", lambda *_: False)
    stream(tmp_path / "b" / "model.safetensors", tensors)
    check_saved(tmp_path / "a", tensors)
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")


def test_a_shard_ends_before_its_header_is_too_long_for_the_hub(monkeypatch, tmp_path):
    monkeypatch.setattr("uqff.limits.HUB_HEADER_NBYTES", 300)
    stream(tmp_path / "model.safetensors", make_tensors(*[1] * 10), max_shard_size="1GB")
    assert max(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < 320
    check_saved(tmp_path, make_tensors(*[1] * 10))


@pytest.mark.parametrize("suffix", [".safetensors", ".uqff"])
def test_only_an_earlier_saves_files_are_removed(save, suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    for other in ("model-best", "model-7", "model.fp16", "shard-00001-model-00001-of-00001"):
        save(tmp_path / f"{other}{suffix}", make_tensors(1))
    others = hashes(tmp_path)
    for count in (3, 2, 1, 2):
        save(path, make_tensors(*[8] * count), max_shard_size=8)
        assert hashes(tmp_path).items() > others.items()
        assert len(hashes(tmp_path)) - len(others) == count + (count > 1 and suffix != ".uqff")
        if suffix != ".uqff" or count == 1:
            assert len(uqff.open(path)) == count


def test_numbered_uqff_saves_are_not_taken_for_shards(save, tmp_path):
    for step in (1, 0, 0):
        save(tmp_path / f"step-{step}.uqff", make_tensors(*[1] * (step + 1)))
    before = hashes(tmp_path)
    with pytest.raises(FileExistsError):
        save(tmp_path / "step.uqff", make_tensors(8, 8), max_shard_size=8)
    assert hashes(tmp_path) == before
    assert [len(uqff.open(tmp_path / name)) for name in before] == [1, 2]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_new_files_follow_the_umask(save, tmp_path):
    before = os.umask(0o027)
    try:
        save(tmp_path / "model.safetensors", make_tensors(8, 8), max_shard_size=8)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_an_exception_leaves_the_old_checkpoint_and_nothing_new(tight, tmp_path):
    stream(tmp_path / "model.safetensors", make_tensors(8, 8), max_shard_size=8)
    before = hashes(tmp_path)
    with (  # noqa: PT012
        pytest.raises(KeyboardInterrupt),
        uqff.Writer(tmp_path / "model.safetensors", max_shard_size=8) as writer,
    ):
        for name, array in make_tensors(99, 64, 64).items():
            writer.add(name, array)
        raise KeyboardInterrupt
    assert hashes(tmp_path) == before
    assert len(os.listdir(tmp_path)) == len(before)


@pytest.mark.parametrize("call", ["write_some", "fsync", "replace"])
def test_any_failed_call_leaves_the_old_or_the_new(save, call, tight, monkeypatch, tmp_path):
    owner = system_calls if call == "write_some" else os
    old, new, real = make_tensors(8, 8, 8), make_tensors(64, 99), getattr(owner, call)
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        save(folder / "model.safetensors", old, max_shard_size=8)

        def flaky(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "full")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(owner, call, flaky)
            try:
                save(folder / "model.safetensors", new, max_shard_size=8)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
        assert len(os.listdir(folder)) in (3, 4)
        check_saved(folder, old if len(os.listdir(folder)) == 4 else new)
    assert failing > 2


def test_a_checkpoint_can_be_saved_over_itself(save, tmp_path):
    path, tensors = tmp_path / "model.safetensors", make_tensors(9000, 9000)
    save(path, tensors)
    with uqff.open(path) as model:
        mapped = model["t1"].numpy()
        save(path, model, max_shard_size=9000)
    gc.collect()
    check_saved(tmp_path, tensors)
    assert (mapped == 1).all()


@pytest.mark.parametrize("limit", [None, 20_000])
def test_uqff_files_hold_layers_versions_and_digests(save, limit, tight, tmp_path):
    weight = uqff.open(TINY)["model.layers.0.self_attn.k_proj.weight"].numpy("f32")
    tensors = {
        f"{type}.weight": uqff.encode(weight, type) for type in ("q4k", "hqq4", "afq3", "fp8")
    }
    tensors |= {"dense.weight": weight[:3], "q4k.bias": weight[:, 0], "step": np.array(7)}
    save(tmp_path / "m.uqff", tensors, metadata={"a": "b"}, max_shard_size=limit)
    assert sorted(os.listdir(tmp_path)) == (
        [f"m-{n}.uqff" for n in range(3)] if limit else ["m.uqff"]
    )
    stored = {}
    for path in tmp_path.iterdir():
        entries, metadata = unpack(path)
        assert json.loads(metadata["uqff.digests"]) == {
            n: hashlib.sha256(e[2]).hexdigest() for n, e in entries.items()
        }
        stored |= entries
    assert stored["uqff.version.minor"] == ("U32", [], b"\2\0\0\0")
    assert stored["q4k.weight"][2] == tensors["q4k.weight"].parts["blocks"].tobytes()
    with uqff.open(tmp_path / "m.uqff") as model:
        assert model.version == (1, 2, 0)
        assert model.metadata["a"] == "b"
        assert model.keys() == tensors.keys()
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(model[name].numpy(), np.asarray(tensor))
    assert uqff.verify(tmp_path).ok


@pytest.mark.parametrize("stem", ["a\u00a0b", "模型\u3000一", "می\u200cشود"])
def test_shards_may_be_named_in_any_script(save, stem, tmp_path):
    save(tmp_path / f"{stem}.safetensors", {"a": np.ones(1), "b": np.zeros(1)}, max_shard_size=1)
    loaded = {name: array.tolist() for name, array in uqff.load(tmp_path).items()}
    assert loaded == {"a": [1], "b": [0]}


def test_a_value_that_is_no_tensor_is_named(save, tmp_path):
    with pytest.raises(TypeError, match=r"'optimizer' \(dict\)"):
        save(tmp_path / "m.safetensors", {"a": np.ones(1), "optimizer": {}})


def test_a_ragged_list_is_the_callers_mistake(save, tmp_path):
    with pytest.raises(ArgumentError, match=r"'rows' \(list\) cannot be saved"):
        save(tmp_path / "m.safetensors", {"rows": [[1], [2, 3]]})
