"""Open models in forked and spawned workers, and in stores that are not thread-safe."""

import gzip
import io
import multiprocessing
import os
import pickle
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import uqff
from tests.interop.server import serving
from tests.peers import need
from tests.support import REAL, TINY, copy, f32, pack, weights

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
# Forking while threads run is what these tests are about.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

NAME = "lm_head.weight"
ROWS = np.repeat(np.arange(64, dtype=np.float32)[:, None], 4096, axis=1)
CONTENT = pack({f"row{number}": f32(row) for number, row in enumerate(ROWS)})


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "rows.safetensors"
    path.write_bytes(CONTENT)
    return path


def check_rows(model, numbers):
    for number in numbers:
        np.testing.assert_array_equal(model[f"row{number}"].numpy(), ROWS[number])


def run_in_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_fork
@pytest.mark.parametrize("buffering", [0, -1])
def test_a_fork_reads_a_file_object_without_moving_its_parents_position(path, buffering):
    path.write_bytes(b"front" + CONTENT)
    with path.open("rb", buffering=buffering) as file:
        file.seek(len(b"front"))
        model = uqff.open(file)
        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        run_in_fork(lambda: check_rows(model, [40, 3]))
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == position
        check_rows(model, range(64))


@needs_fork
def test_a_fork_reads_a_stream_in_memory_and_refuses_one_that_wraps_a_file(path):
    path.write_bytes(gzip.compress(CONTENT))
    with gzip.open(path) as file:
        wrapped, in_memory = uqff.open(file), uqff.open(io.BytesIO(CONTENT))

        def read_both():
            check_rows(in_memory, [5])
            with pytest.raises(ValueError, match="opened before a fork"):
                check_rows(wrapped, [5])

        run_in_fork(read_both)
        check_rows(wrapped, [5])


@needs_fork
@pytest.mark.peer
def test_a_fork_does_not_wait_for_its_parents_requests(monkeypatch):
    need("requests")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked, released = threading.Event(), threading.Event()

    def hold_first(_):
        if not asked.is_set():
            asked.set()
            released.wait()

    with serving() as server, ThreadPoolExecutor(1) as pool:
        server.files["/rows.safetensors"] = CONTENT
        model = uqff.open(f"{server.url}/rows.safetensors")
        server.meddle = hold_first
        in_parent = pool.submit(check_rows, model, [9])
        asked.wait(60)
        try:
            run_in_fork(lambda: check_rows(model, range(64)))
        finally:
            released.set()
        in_parent.result()


@pytest.fixture(params=["tar", "zip"])
def archive_url(request, path):
    need("fsspec")
    archive = path.with_name("archive")
    if request.param == "tar":
        with tarfile.open(archive, "w") as packed:
            packed.add(path, path.name)
    else:
        with zipfile.ZipFile(archive, "w") as packed:
            packed.write(path, path.name)
    return f"{request.param}://{path.name}::{archive}"


@pytest.mark.peer
def test_threads_take_turns_in_an_archive(archive_url, monkeypatch):
    local_file = need("fsspec.implementations.local").LocalFileOpener
    seek = local_file.seek

    def seek_and_let_others_run(*arguments):
        position = seek(*arguments)
        time.sleep(0.001)
        return position

    monkeypatch.setattr(local_file, "seek", seek_and_let_others_run)
    with uqff.open(archive_url) as model, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: check_rows(model, [number]), range(64)))


@needs_fork
@pytest.mark.peer
def test_a_fork_opens_an_archive_anew(archive_url):
    with uqff.open(archive_url) as model:
        check_rows(model, [10])
        run_in_fork(lambda: check_rows(model, [50]))
        check_rows(model, range(11, 64))


def test_a_tensor_and_a_checkpoint_go_to_a_spawned_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(TINY.parent)
    model = uqff.open(TINY.name)
    monkeypatch.chdir(tmp_path)
    assert len(pickle.dumps(model[NAME])) < 2000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(np.asarray, model[NAME], np.float32).result()
        assert pool.submit(sorted, model).result() == sorted(weights())
    np.testing.assert_array_equal(found, weights()[NAME])


@pytest.mark.parametrize("layout", ["stored", "hf"])
def test_a_pickled_checkpoint_keeps_its_options(layout):
    with uqff.open(REAL / "mistralrs-0.6.0/mixtral-q8_0", layout=layout) as model:
        sent = pickle.loads(pickle.dumps(model))
        assert list(sent) == list(model)
        for name, tensor in pickle.loads(pickle.dumps(dict(sent))).items():
            np.testing.assert_equal(tensor.parts, model[name].parts)


def test_a_pickle_does_not_read_a_file_that_was_replaced(tmp_path):
    folder = copy(TINY, tmp_path / "model")
    with uqff.open(folder) as model:
        pickled = pickle.dumps(model[NAME])
    (folder / "model.safetensors").write_bytes(pack({NAME: f32([1])}))
    tensor = pickle.loads(pickled)
    with pytest.raises(uqff.InvalidError, match="changed since"):
        tensor.numpy()


def test_a_tensor_without_a_path_takes_its_bytes_along(path):
    with path.open("rb") as file, uqff.open(file) as model:
        pickled = pickle.dumps({"row7": model["row7"]})
        with pytest.raises(TypeError, match="open it by its path"):
            pickle.dumps(model)
    check_rows(pickle.loads(pickled), [7])
    encoded = uqff.encode(ROWS, "afq4")
    np.testing.assert_equal(pickle.loads(pickle.dumps(encoded)).parts, encoded.parts)
