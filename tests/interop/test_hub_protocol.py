"""The Hub's protocol, on a loopback server that `huggingface_hub` itself can download from."""

import itertools
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import uqff
from tests.interop.server import PAGE, serving
from tests.peers import need
from tests.support import TINY, hashes, weights
from uqff.storage import fetching

pytestmark = pytest.mark.peer

COMMIT = "c" * 40
TEMPLATE = b"{{ messages }}"


class Hub:
    """Serves org/tiny in pages of two files, and its weights from a store behind signed links.

    A link is good while `epoch` stays, and only for the range that it was resolved with, if any.
    """

    def __init__(self, site, store):
        self.site, self.store, self.epoch = site, store, 0
        self.fault = lambda exchange: None
        self.files = {path.name: path.read_bytes() for path in TINY.iterdir()}
        self.files["chat_template.jinja"] = TEMPLATE
        for name, content in self.files.items():
            site.files[f"/org/tiny/resolve/{COMMIT}/{name}"] = content
        store.files["/blob"] = self.files["model.safetensors"]
        site.meddle, store.meddle = self.answer, self.check_link

    def answer(self, exchange):
        if "/old-name/" in exchange.path:
            exchange.answer(307, Location=exchange.path.replace("/old-name/", "/tiny/"))
        elif exchange.path.startswith("/api/models/org/tiny/revision/"):
            exchange.answer(200, json.dumps({"id": "org/tiny", "sha": COMMIT}).encode())
        elif exchange.path.removeprefix("/api/models/org/tiny/tree/") in ("main", COMMIT):
            self.list_page(exchange)
        elif exchange.path.endswith("/model.safetensors"):
            link = f"{self.store.url}/blob?{self.epoch},{exchange.asked.get('Range', '')}"
            size = len(self.files["model.safetensors"])
            exchange.answer(302, Location=link, **{"X-Linked-Etag": "e", "X-Linked-Size": size})
        exchange.headers["X-Repo-Commit"] = COMMIT
        self.fault(exchange)

    def list_page(self, exchange):
        start = int(exchange.query.partition("cursor=")[2] or 0)
        entries = [{"type": "directory", "path": "empty.gguf", "oid": "0"}] + [
            {"type": "file", "path": name, "size": len(content), "oid": "0"}
            for name, content in sorted(self.files.items())
        ]
        exchange.answer(200, json.dumps(entries[start : start + 2]).encode())
        if start + 2 < len(entries):
            url = f"{self.site.url}{exchange.path}?cursor={start + 2}"
            exchange.headers["Link"] = f'<{url}>; rel="next"'

    def check_link(self, exchange):
        epoch, _, bound_range = exchange.query.partition(",")
        if int(epoch) != self.epoch or bound_range not in ("", exchange.asked.get("Range")):
            exchange.answer(403)
        self.fault(exchange)

    def count_links(self):
        return sum(exchange.status == 302 for exchange in self.site.log)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    constants = need("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(fetching, "DELAYS", (0,) * len(fetching.DELAYS))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", "these tests must not reach the real Hub"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    with serving() as site, serving() as store:
        template = site.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", site.url)
        monkeypatch.setenv("HF_ENDPOINT", site.url)
        yield Hub(site, store)


def assert_right(source):
    np.testing.assert_equal(uqff.load(source, dtype="f32"), weights())


def test_what_the_hubs_client_downloaded_opens_when_the_hub_hides_it(hub):
    snapshot = need("huggingface_hub").snapshot_download(
        "org/tiny", endpoint=hub.site.url, allow_patterns=["model.safetensors", "config.json"]
    )
    assert snapshot.endswith(COMMIT)
    hub.fault = lambda exchange: exchange.answer(401, **{"X-Error-Code": "RepoNotFound"})
    assert_right("hf://org/tiny")
    shutil.rmtree(snapshot)
    with pytest.raises(PermissionError, match="for a private model run `hf auth login`"):
        uqff.open("hf://org/tiny")


@pytest.mark.parametrize(
    "address",
    [
        "hf://models/org/tiny",
        "hf://models/org/tiny@main/model.safetensors",
        "hf://org/old-name",
        "hf.co/org/tiny",
        "huggingface.co/org/tiny/tree/main",
        "http://hf.co/org/tiny/",
        "https://www.huggingface.co/org/tiny#model-card",
        "https://huggingface.co/org/tiny?library=transformers",
        "https://huggingface.co/org/tiny/blob/refs%2Fpr%2F1/model.safetensors",
        "https://hf.co/org/tiny/raw/main/model.safetensors",
        "https://hf.co/org/tiny/resolve/main/model.safetensors?download=true",
        "{endpoint}/org/tiny/tree/main",
    ],
)
def test_each_address_is_resolved_once_and_without_a_range(hub, address):
    assert_right(address.format(endpoint=hub.site.url))
    assert hub.count_links() == 1
    assert {exchange.status for exchange in hub.store.log} == {206}


def test_a_name_without_an_owner_is_asked_for_as_it_is(hub):
    with pytest.raises(FileNotFoundError, match="'hf://gpt2@v1'"):
        uqff.open("hf://gpt2@v1")
    assert {exchange.path for exchange in hub.site.log} == {"/api/models/gpt2/revision/v1"}


def test_a_folder_that_is_named_for_the_site_is_a_folder(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TINY, "huggingface.co/org/tiny")
    assert_right("huggingface.co/org/tiny")
    assert not hub.site.log


def test_a_plain_url_whose_link_is_bound_to_a_range_is_resolved_anew(hub, monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT")
    assert_right(f"{hub.site.url}/org/tiny/resolve/{COMMIT}/model.safetensors")
    assert hub.count_links() == 2


def test_a_link_that_expires_is_renewed_once_for_all_threads(hub):
    expected = weights()
    names = [name for name in expected if "proj" in name][:8]
    all_refused = threading.Barrier(len(names), timeout=30)
    with uqff.open("hf://org/tiny") as model, ThreadPoolExecutor(len(names)) as pool:
        hub.epoch += 1
        hub.fault = lambda exchange: exchange.status == 403 and all_refused.wait()
        found = list(pool.map(lambda name: model[name].numpy("f32"), names))
    np.testing.assert_equal(found, [expected[name] for name in names])
    assert hub.count_links() == 2


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_is_named_as_such(hub, cli, status):
    hub.fault = lambda exchange: (
        "/resolve/" in exchange.path and exchange.answer(status, **{"X-Error-Code": "GatedRepo"})
    )
    found, _, err = cli("inspect", "hf://org/tiny")
    assert (found, err.count("\n"), "the repository is gated" in err) == (1, 1, True)


@pytest.mark.parametrize("answer", [(404,), (503,), PAGE], ids=["404", "503", "page"])
def test_no_single_bad_answer_changes_the_output(hub, tmp_path, answer):
    def export(name):
        hub.site.log.clear()
        uqff.convert("hf://org/tiny", tmp_path / name, "safetensors")
        return hashes(tmp_path / name)

    expected = export("undisturbed")
    assert (tmp_path / "undisturbed" / "chat_template.jinja").read_bytes() == TEMPLATE
    for turn in range(len(hub.site.log)):
        count = itertools.count()
        hub.fault = lambda exchange, count=count, turn=turn: (
            exchange.path != "/blob" and next(count) == turn and exchange.answer(*answer)
        )
        assert export(str(turn)) == expected


def test_one_redirect_to_a_page_is_not_followed_again(hub):
    hub.store.files["/maintenance"] = PAGE[1]
    hub.store.meddle = lambda exchange: None
    wrong_links = [f"{hub.store.url}/maintenance"]
    hub.fault = lambda exchange: (
        exchange.status == 302 and wrong_links and exchange.answer(302, Location=wrong_links.pop())
    )
    assert_right("hf://org/tiny")
    assert not wrong_links


def test_a_partial_cache_does_not_stand_in_for_a_listing_that_fails(hub, tmp_path):
    shutil.copytree(TINY, tmp_path / "cache" / "models--org--tiny" / "snapshots" / COMMIT)
    hub.fault = lambda exchange: "/tree/" in exchange.path and exchange.answer(503)
    with pytest.raises(ConnectionError, match="503"):
        uqff.open(f"hf://org/tiny@{COMMIT}")


@pytest.mark.parametrize("broken", ["cursor=4", "chat_template.jinja"])
def test_a_page_that_keeps_coming_is_an_error(hub, tmp_path, broken):
    hub.fault = lambda exchange: broken in exchange.path + exchange.query and exchange.answer(*PAGE)
    with pytest.raises(OSError, match=r"not the Hub's|web page"):
        uqff.convert("hf://org/tiny", tmp_path / "out", "safetensors")
