"""Web servers that ask for a pause, answer wrongly for once, or use the rarer forms of HTTP."""

import email.utils
import itertools
import re
import ssl
import subprocess
import threading
import time

import numpy as np
import pytest

import uqff
from tests.interop.server import PAGE, Server, serving
from tests.peers import need, program
from tests.support import TINY, hashes, weights
from uqff.storage import fetching, http_client

pytestmark = pytest.mark.peer

ANSWERS = {
    "page": PAGE,
    "notice": (200, b"Back soon"),
    "nothing": (200, b""),
    "400": (400,),
    "403": (403,),
    "404": (404,),
    "416": (416,),
}


@pytest.fixture
def server(monkeypatch):
    need("requests")
    monkeypatch.setattr(fetching, "DELAYS", (0,) * len(fetching.DELAYS))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as running:
        running.add("/m", TINY)
        running.files["/m/chat_template.jinja"] = b"{{ messages }}"
        yield running


def is_payload(exchange):
    is_opening = exchange.asked.get("Range", "").startswith("bytes=0-")
    return exchange.path.endswith("model.safetensors") and not is_opening


@pytest.mark.parametrize("answer", ANSWERS)
def test_one_bad_answer_for_each_file_changes_nothing(server, tmp_path, answer):
    uqff.quantize(f"{server.url}/m/", tmp_path / "undisturbed", "q8_0")
    seen = {}

    def meddle(exchange):
        if seen.setdefault((exchange.path, is_payload(exchange)), exchange) is exchange:
            exchange.answer(*ANSWERS[answer])

    server.meddle = meddle
    uqff.quantize(f"{server.url}/m/", tmp_path / "out", "q8_0")
    assert (tmp_path / "out" / "chat_template.jinja").read_bytes() == b"{{ messages }}"
    assert hashes(tmp_path / "out") == hashes(tmp_path / "undisturbed")


@pytest.mark.parametrize("answer", ["page", "403"])
def test_a_side_file_that_is_withheld_is_an_error(server, tmp_path, answer):
    server.meddle = lambda exchange: "jinja" in exchange.path and exchange.answer(*ANSWERS[answer])
    with pytest.raises(OSError, match=r"chat_template\.jinja"):
        uqff.quantize(f"{server.url}/m/", tmp_path / "out", "q8_0")


def test_a_config_that_is_denied_does_not_block_a_file_that_was_named(server):
    server.meddle = lambda exchange: exchange.path == "/m/config.json" and exchange.answer(403)
    with pytest.warns(uqff.UqffWarning, match=r"config\.json: it is ignored.*403"):
        found = uqff.load(f"{server.url}/m/model.safetensors", dtype="f32")
    np.testing.assert_equal(found, weights())


@pytest.mark.parametrize("answer", ["page", "notice"])
def test_a_long_maintenance_keeps_the_staged_work(server, tmp_path, cli, answer):
    count = itertools.count()
    server.meddle = lambda exchange: (
        is_payload(exchange) and next(count) > 10 and exchange.answer(*ANSWERS[answer])
    )
    job = ["quantize", f"{server.url}/m/", "-t", "q8_0", "--threads", 1, "-o", tmp_path / "out"]
    status, _, err = cli(*job)
    assert (status, "in place of the file" in err) == (1, True)
    server.meddle = lambda _: None
    status, _, err = cli(*job)
    assert (status, "Resuming" in err) == (0, True)


@pytest.mark.parametrize(
    ("header", "value", "seconds"),
    [
        ("RateLimit", '"resolvers";r=0;t=240', 241),
        ("RateLimit", '"api";r=7;t=290, "pages"; t=30; r=0', 31),
        ("RateLimit", '"api";r=07;t=290', 0),
        ("Retry-After", "120", 120),
        ("Retry-After", lambda: email.utils.formatdate(time.time() + 200, usegmt=True), 200),
        ("Retry-After", "Wed, 21 Oct 2015 07:28:00 GMT", 0),
        ("Retry-After", "soon", 0),
        ("Retry-After", "99999", 600),
    ],
)
def test_the_pause_that_a_429_asks_for_is_made(server, monkeypatch, caplog, header, value, seconds):
    answers = [{header: value() if callable(value) else value}]
    server.meddle = lambda exchange: answers and exchange.answer(429, **answers.pop())
    fetcher, pauses = fetching.Fetcher(), []
    monkeypatch.setattr(fetcher._closed, "wait", pauses.append)
    client = http_client.Client(fetcher, server.url)

    def attempt():
        with client.get(f"{server.url}/m/config.json", "config") as response:
            return response.status_code

    with caplog.at_level("INFO", "uqff"):
        assert fetcher.call_with_retries("config", attempt) == 200
    assert pauses == [pytest.approx(seconds, abs=20 if callable(value) else 0)]
    assert ("asks for a pause" in caplog.text) == bool(seconds)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_content_range_may_leave_the_total_open(server, from_the_start):
    def hide_total(exchange):
        if exchange.status == 206 and (from_the_start or is_payload(exchange)):
            headers = exchange.headers
            headers["Content-Range"] = re.sub(r"/\d+", "/*", headers["Content-Range"])

    server.meddle = hide_total
    np.testing.assert_equal(uqff.load(f"{server.url}/m/", dtype="f32"), weights())


def test_ssl_cert_file_names_the_certificates_to_trust(server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    call = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(call, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Server() as secure:
        secure.socket = context.wrap_socket(secure.socket, server_side=True)
        url = secure.add("/m", TINY).replace("http:", "https:") + "/model.safetensors"
        threading.Thread(target=secure.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(OSError, match=r"(?i)certificate"):
                uqff.open(url)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            np.testing.assert_equal(uqff.load(url, dtype="f32"), weights())
        finally:
            secure.shutdown()
