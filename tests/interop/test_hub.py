"""The Hub, real and imitated on the loopback address, and fsspec's file systems."""

import json
import shutil

import numpy as np
import pytest

import uqff
from tests.interop.server import serving
from tests.peers import SMOLLM2, need, smollm2
from tests.support import TINY, hashes, weights
from uqff.execution.recipe import Inputs
from uqff.storage import fetching, hub

pytestmark = pytest.mark.peer

OLD, NEW, TOKEN = "a" * 40, "b" * 40, "hf_SECRET"


@pytest.fixture
def settings(monkeypatch, tmp_path):
    constants = need("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return constants


@pytest.fixture
def site(settings, monkeypatch):
    """A Hub that holds org/tiny.

    It redirects weights to `site.store`, with a signature that is good while it is current.
    """
    monkeypatch.setattr(fetching, "DELAYS", (0,) * len(fetching.DELAYS))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with serving() as site, serving() as site.store:
        monkeypatch.setattr(settings, "ENDPOINT", site.url)
        site.signature = "sig=SECRET1"
        site.store.add("/blob", TINY)
        site.add(f"/org/tiny/resolve/{OLD}", TINY)
        site.add(f"/org/tiny/resolve/{OLD}/sub", TINY)
        names = [path.partition(f"{OLD}/")[2] for path in site.files]
        listing = json.dumps(
            {"sha": OLD, "siblings": [{"rfilename": name} for name in names]}
        ).encode()
        site.files |= {
            f"/api/models/org/tiny/revision/{name}": listing
            for name in ("main", "refs/pr/1", "v1", OLD)
        }

        def redirect(exchange):
            if exchange.status == 206 and exchange.path.endswith(".safetensors"):
                exchange.answer(
                    302, Location=f"{site.store.url}/blob/model.safetensors?{site.signature}"
                )

        site.meddle = redirect
        site.store.meddle = lambda exchange: (
            exchange.query != site.signature and exchange.answer(403)
        )
        yield site


def assert_right(source):
    np.testing.assert_equal(uqff.load(source, dtype="f32"), weights())


def move_main(site):
    site.files["/api/models/org/tiny/revision/main"] = json.dumps(
        {"sha": NEW, "siblings": []}
    ).encode()


def test_the_real_hub_gives_the_bytes_of_a_local_copy(settings, tmp_path, monkeypatch, cli):
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        status, _, err = cli("quantize", SMOLLM2, "-t", "q4k", "-o", "far")
    assert (status, "Hugging Face Hub" in err) == (0, True), err
    assert [path.name for path in tmp_path.iterdir()] == [
        "far"
    ]  # and so nothing went into the cache
    monkeypatch.undo()
    uqff.quantize(smollm2(), tmp_path / "near", "q4k")
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")


@pytest.mark.parametrize(
    "tail", ["", "/", "@v1", "@refs/pr/1", "@refs%2Fpr%2F1/sub", f"@{OLD}/sub/model.safetensors"]
)
def test_revisions_folders_and_files(site, tail):
    assert_right(f"hf://org/tiny{tail}")
    assert all(("/sub/" in x.path) == ("sub" in tail) for x in site.log if "/resolve/" in x.path)


def test_an_address_from_the_site_means_the_repository():
    assert hub.convert_page_url("https://huggingface.co/a/b") == "hf://a/b@main"
    assert (
        hub.convert_page_url("https://huggingface.co/a/b/blob/v1/c/d%20e.gguf?download=true")
        == "hf://a/b@v1/c/d e.gguf"
    )
    assert hub.convert_page_url("https://huggingface.co.example/a/b") is None


def test_the_token_goes_to_the_hub_alone_and_a_lapsed_signature_is_renewed(site):
    with uqff.open("hf://org/tiny") as model:
        for number, (name, values) in enumerate(weights().items()):
            site.signature = f"sig=SECRET{number // 15}"
            np.testing.assert_array_equal(model[name].numpy("f32"), values)
    assert {exchange.asked.get("Authorization") for exchange in site.log} == {f"Bearer {TOKEN}"}
    assert {exchange.asked.get("Authorization") for exchange in site.store.log} == {None}
    assert sum(exchange.status == 302 for exchange in site.log) == 3 < len(site.store.log)


def test_one_commit_serves_the_whole_job_and_its_workers(site, tmp_path):
    with Inputs() as driver:
        driver.model("hf://org/tiny")
        uqff.quantize(
            "hf://org/tiny", tmp_path / "far", "q8_0", progress=lambda *_: move_main(site)
        )
        with Inputs(driver.pins) as worker:
            assert worker.model("hf://org/tiny").name == "hf://org/tiny"
            assert [source.identity for source in worker.sources] == [
                source.identity for source in driver.sources
            ]
    uqff.quantize(TINY, tmp_path / "near", "q8_0")
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")


def test_a_revision_that_is_not_utf8_is_an_unknown_one(site):
    with pytest.raises(FileNotFoundError, match="check the name and revision"):
        uqff.open("hf://org/tiny@\udcff")


def test_the_cache_is_used_and_serves_without_the_hub(site, settings, tmp_path, monkeypatch):
    repo = tmp_path / "cache" / "models--org--tiny"
    shutil.copytree(TINY, repo / "snapshots" / OLD)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(OLD)
    assert_right("hf://org/tiny")
    assert all(exchange.path.startswith("/api/") for exchange in site.log)
    site.meddle = lambda exchange: exchange.answer(503)
    assert_right("hf://org/tiny")
    site.log.clear()
    monkeypatch.setattr(settings, "HF_HUB_OFFLINE", True)
    assert_right("hf://org/tiny")
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):
        uqff.open("hf://org/tiny@v1")
    assert not site.log


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("org/typo", "hf auth login"),
        ("org/tiny@typo", "revision"),
        ("org/tiny/typo.gguf", "no such file"),
    ],
)
def test_what_is_not_there_is_one_line(site, cli, source, cause):
    status, _, err = cli("inspect", f"hf://{source}")
    assert (status, err.count("\n"), err.startswith(f"error: hf://{source}: "), cause in err) == (
        1,
        1,
        True,
        True,
    )


def test_a_gated_model_or_a_broken_token_shows_no_secret(site, cli, monkeypatch):
    site.store.meddle = lambda exchange: exchange.answer(403)
    status, _, err = cli("inspect", "hf://org/tiny")
    assert (status, "gated" in err, "SECRET" in err) == (1, True, False)
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET\u2026")
    status, _, err = cli("inspect", "hf://org/tiny")
    assert (status, "malformed" in err, "SECRET" in err) == (1, True, False)


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(fetching, "DELAYS", (0,) * len(fetching.DELAYS))
    system = need("fsspec").filesystem("memory")
    system.pipe({f"/bucket/tiny/{path.name}": path.read_bytes() for path in TINY.iterdir()})
    yield system
    system.rm("/bucket", recursive=True)


@pytest.mark.parametrize("tail", ["", "/", "/model.safetensors"])
def test_a_store_gives_the_bytes_of_a_local_copy(memory, tmp_path, tail):
    uqff.quantize(f"memory://bucket/tiny{tail}", tmp_path / "far", "q4k")
    uqff.quantize(TINY, tmp_path / "near", "q4k")
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")


def test_a_model_in_an_archive(memory, tmp_path):
    archive = shutil.make_archive(tmp_path / "tiny", "zip", TINY)
    assert_right(f"zip://model.safetensors::{(tmp_path / archive).as_uri()}")
    assert_right(f"zip://::{(tmp_path / archive).as_uri()}")


@pytest.mark.parametrize("shrinks", [0, 1_000_000])
def test_an_object_that_is_replaced_midway_is_an_error(memory, shrinks):
    with uqff.open("memory://bucket/tiny") as model:
        memory.pipe(
            "/bucket/tiny/model.safetensors",
            bytes((TINY / "model.safetensors").stat().st_size - shrinks),
        )
        with pytest.raises(uqff.InvalidError, match="changed while"):
            model["model.norm.weight"].numpy()


def test_a_stores_faults_are_retried_and_shown_without_signatures(memory, monkeypatch, cli):
    real, faults = type(memory).cat_file, [lambda: b"short", lambda: 1 / 0]
    monkeypatch.setattr(
        type(memory), "cat_file", lambda *a, **k: faults.pop()() if faults else real(*a, **k)
    )
    assert_right("memory://bucket/tiny/model.safetensors")

    def failing(*_, **__):
        raise RuntimeError("no answer from https://store.example/x?sig=SECRET")

    monkeypatch.setattr(type(memory), "cat_file", failing)
    status, _, err = cli("inspect", "memory://bucket/tiny")
    assert (status, "no answer from https://store.example/x; gave up" in err) == (1, True)


@pytest.mark.parametrize(
    ("url", "cause"), [("memory://bucket/typo", "no such file"), ("nosuch://a/b", "not known")]
)
def test_a_wrong_address_is_one_line(memory, cli, url, cause):
    status, _, err = cli("inspect", url)
    assert (status, err.count("\n"), cause in err) == (1, 1, True)
