"""Models behind HTTP, on a loopback server."""

import functools
import itertools
import json
import threading
import time
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import uqff
from tests.interop.server import serving
from tests.peers import need, smollm2
from tests.support import REAL, TINY, f32, hashes, pack, weights
from uqff import limits
from uqff.storage import fetching, http_client

pytestmark = pytest.mark.peer

HEAD = "lm_head.weight"


@pytest.fixture
def server(monkeypatch):
    need("requests")
    monkeypatch.setattr(fetching, "DELAYS", (0,) * len(fetching.DELAYS))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as running:
        yield running


def assert_right(url):
    np.testing.assert_equal(uqff.load(url, dtype="f32"), weights())


def on_payloads(server, fault, times=None):
    """Misbehave on requests for the weights, other than the one that opens the file."""
    count = itertools.count()

    def meddle(exchange):
        opening = exchange.asked.get("Range", "").startswith("bytes=0-")
        if (
            exchange.path.endswith(".safetensors")
            and not opening
            and (times is None or next(count) < times)
        ):
            fault(exchange)

    server.meddle = meddle


def test_inspecting_a_real_export_fetches_under_two_percent(server, tmp_path, cli):
    nbytes = uqff.quantize(smollm2(), tmp_path / "out", "q4k").nbytes
    url = server.add("/smol", tmp_path / "out")
    local = json.loads(cli("inspect", tmp_path / "out", "--json").out)
    assert json.loads(cli("inspect", url, "--json").out) == local | {"source": url}
    assert server.sent < 0.02 * nbytes
    assert len(server.log) < 20
    server.log.clear()
    assert cli("verify", "--quick", url).status == 0
    assert server.sent < 0.02 * nbytes


@pytest.mark.parametrize(
    "export", sorted(path.parent for path in REAL.glob("*/*/residual.safetensors")), ids=str
)
def test_mistral_rs_exports_read_as_they_do_on_disk(server, export):
    shard = min(export.glob("*.uqff"))
    np.testing.assert_equal(uqff.load(f"{server.add('/m', export)}/{shard.name}"), uqff.load(shard))


def test_a_gguf_header_takes_few_requests_and_no_weights(server, tmp_path):
    nbytes = uqff.quantize(smollm2(), tmp_path / "smol.gguf", "q8_0").nbytes
    with uqff.open(server.add("/m", tmp_path) + "/smol.gguf") as model:
        assert server.sent < 1.5 * min(tensor.offset for tensor in model.values()) < nbytes / 10
    assert len(server.log) < 20


def test_a_tensor_and_a_slice_fetch_their_own_ranges(server):
    with uqff.open(server.add("/m", TINY)) as model:
        name = "model.layers.1.mlp.up_proj.weight"
        server.log.clear()
        np.testing.assert_array_equal(model[name].numpy("f32"), weights()[name])
        np.testing.assert_array_equal(
            model[HEAD][100:110].astype(np.float32), weights()[HEAD][100:110]
        )
        assert [len(exchange.body) for exchange in server.log] == [256 * 256 * 2, 10 * 256 * 2]


def test_the_headers_of_shards_are_fetched_side_by_side(server, tmp_path):
    uqff.convert(TINY, tmp_path / "out", "safetensors", max_shard_size="150KB")
    url, waiting, most = server.add("/m", tmp_path / "out"), [], []

    def slow(exchange):
        if "-of-" in exchange.path:
            waiting.append(1)
            time.sleep(0.3)
            most.append(len(waiting))
            waiting.pop()

    server.meddle = slow
    uqff.open(url).close()
    assert max(most) >= 4


@pytest.mark.parametrize(
    "job", [["quantize", "-t", "q4k,hqq4,fp8"], ["convert", "--to", "safetensors"]]
)
@pytest.mark.parametrize("tail", ["", "/", "/model.safetensors"])
def test_jobs_write_what_they_write_from_a_local_copy(server, tmp_path, cli, job, tail):
    assert (
        cli(
            *job, server.add("/a b", TINY).replace(" ", "%20") + tail, "-o", tmp_path / "far"
        ).status
        == 0
    )
    assert cli(*job, TINY, "-o", tmp_path / "near").status == 0
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")
    assert server.sent <= sum(map(len, server.files.values())) + 20_000


def test_a_server_without_ranges_serves_a_small_file_once_and_no_large_one(server, monkeypatch):
    server.ranges, url = False, server.add("/m", TINY) + "/model.safetensors"
    assert_right(url)
    assert server.sent <= sum(map(len, server.files.values()))
    monkeypatch.setattr(limits, "UNRANGED_DOWNLOAD_NBYTES", 100_000)
    with pytest.raises(OSError, match="does not send ranges of the file; download it first"):
        uqff.open(url)


@pytest.mark.parametrize("format", ["dcp", "uqff-0"])
def test_pythons_own_server_lists_a_folder(server, tmp_path, format):
    uqff.make_model(tmp_path / "a model", format=format)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as plain:
        threading.Thread(target=plain.serve_forever, args=(0.01,), daemon=True).start()
        found = uqff.load(f"http://127.0.0.1:{plain.server_port}/a%20model")
        plain.shutdown()
    np.testing.assert_equal(found, uqff.load(tmp_path / "a model"))


def test_what_needs_a_listing_is_refused_without_one(server, tmp_path, cli):
    uqff.make_model(tmp_path / "dcp", format="dcp")
    url = server.add("/m", tmp_path / "dcp")
    for source in (url, f"{url}/{min((tmp_path / 'dcp').glob('shard-*')).name}"):
        status, _, err = cli("inspect", source)
        assert (status, "cannot be listed" in err) == (1, True)


def _shifted(exchange):
    first, last, size = map(int, exchange.headers["Content-Range"][6:].replace("/", "-").split("-"))
    exchange.body = bytes(len(exchange.body))
    exchange.headers["Content-Range"] = f"bytes {first - 1}-{last - 1}/{size}"


FAULTS = {
    "busy": lambda exchange: exchange.answer(503, b"later"),
    "too many": lambda exchange: exchange.answer(429, **{"Retry-After": 0}),
    "hangs up": lambda exchange: setattr(exchange, "cut", 0),
    "short body": lambda exchange: setattr(exchange, "body", exchange.body[1:]),
    "long body": lambda exchange: setattr(exchange, "body", b"x" + exchange.body),
    "other range": _shifted,
    "no range given": lambda exchange: exchange.headers.pop("Content-Range"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_an_error(server, fault):
    url = server.add("/m", TINY)
    on_payloads(server, FAULTS[fault], times=3)
    assert_right(url)
    with uqff.open(url) as model:
        on_payloads(server, FAULTS[fault])
        server.log.clear()
        with pytest.raises(OSError, match=r"gave up after 6 tries.*model\.safetensors"):
            model[HEAD].numpy()
        assert len(server.log) == 6


def test_a_server_that_caps_ranges_cuts_them_or_stops_serving_them_gives_the_right_bytes(server):
    url = server.add("/m", TINY)

    def capped(exchange):
        start, size = (
            int(exchange.asked["Range"][6:].split("-")[0]),
            len(server.files[exchange.path]),
        )
        exchange.body = exchange.body[:9999]
        exchange.headers["Content-Range"] = f"bytes {start}-{start + len(exchange.body) - 1}/{size}"

    def cut(exchange):
        exchange.cut, exchange.headers["Content-Length"] = 50_000, None

    for fault in (
        capped,
        cut,
        lambda exchange: exchange.answer(200, server.files[exchange.path], ETag='"1"'),
    ):
        on_payloads(server, fault)
        assert_right(url)


def test_a_stalled_or_compressing_server_is_an_error(server, monkeypatch):
    monkeypatch.setattr(http_client, "TIMEOUTS", (5, 0.05))
    url = server.add("/m", TINY) + "/model.safetensors"
    server.meddle = lambda _: time.sleep(0.3)
    with pytest.raises(OSError, match="TimeoutError"):
        uqff.open(url)
    monkeypatch.setattr(http_client, "TIMEOUTS", (5, 5))
    server.meddle = lambda exchange: exchange.headers.update({"Content-Encoding": "gzip"})
    with pytest.raises(OSError, match="compresses"):
        uqff.open(url)


@pytest.mark.parametrize(("version", "growth"), [(2, 0), (None, 1), (None, -900_000)])
def test_a_file_that_changes_midway_is_an_error(server, tmp_path, version, growth):
    server.version, url = version and 1, server.add("/m", TINY)
    size = len(server.files["/m/model.safetensors"])

    def change(*_):
        server.version, server.files["/m/model.safetensors"] = version, bytes(size + growth)

    with pytest.raises(uqff.InvalidError, match="changed while it was being read"):
        uqff.quantize(url, tmp_path / "out", "q8_0", progress=change)
    assert not (tmp_path / "out").exists()


def test_a_server_without_versions_is_announced_and_its_header_checked_again(server, tmp_path, cli):
    server.version, url = None, server.add("/m", TINY)
    assert "cannot resume" in cli("quantize", url, "-t", "q8_0", "-o", tmp_path / "a").err
    other = {"/m/model.safetensors": bytes(len(server.files["/m/model.safetensors"]))}
    with pytest.raises(uqff.InvalidError, match="changed"):
        uqff.quantize(url, tmp_path / "b", "q8_0", progress=lambda *_: server.files.update(other))


@pytest.mark.parametrize("replaced", [False, True])
def test_an_outage_keeps_the_staged_work_even_for_a_new_signature(server, tmp_path, cli, replaced):
    url, count, job = (
        server.add("/m", TINY),
        itertools.count(),
        ["quantize", "-t", "q8_0", "--threads", 1, "-o"],
    )
    on_payloads(server, lambda exchange: next(count) > 10 and exchange.answer(502))
    status, _, err = cli(*job, tmp_path / "out", url + "?sig=1")
    assert (status, "502 Bad Gateway" in err, "to resume" in err) == (1, True, True)
    server.meddle, server.log, server.version = lambda _: None, [], 1 + replaced
    assert ("afresh" if replaced else "Resuming") in cli(*job, tmp_path / "out", url + "?sig=2").err
    assert replaced or server.sent < len(server.files["/m/model.safetensors"]) / 2
    cli(*job, tmp_path / "near", TINY)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "near")


@pytest.mark.parametrize("absent", [(403, b""), (200, b"<!DOCTYPE html><p>Welcome")])
def test_other_ways_to_say_that_a_sibling_is_absent(server, tmp_path, absent):
    server.meddle = lambda exchange: exchange.status == 404 and exchange.answer(*absent)
    uqff.quantize(server.add("/m", TINY), tmp_path / "far", "q8_0")
    uqff.quantize(TINY, tmp_path / "near", "q8_0")
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "404 Not Found"), (b"", "empty"), (b"<html>Log in", "web page")]
)
def test_what_is_no_model_is_one_line(server, cli, content, cause):
    server.files["/x.safetensors"] = content
    status, _, err = cli("inspect", f"{server.url}/x.safetensors")
    assert (status, err.count("\n"), err.startswith(f"error: {server.url}/x.safetensors: ")) == (
        1,
        1,
        True,
    )
    assert cause in err


SPILLS = {
    "none": lambda exchange: None,
    "refusal": lambda exchange: exchange.answer(403, exchange.query.encode()),
    "outage": lambda exchange: exchange.answer(500),
    "hang-up": lambda exchange: setattr(exchange, "cut", 0),
    "loop": lambda exchange: exchange.answer(302, Location=f"{exchange.path}?{exchange.query}"),
    "bad redirect": lambda exchange: exchange.answer(302, Location=f"nowhere://x?{exchange.query}"),
}


@pytest.mark.parametrize("fault", SPILLS)
def test_passwords_and_signatures_are_sent_and_never_shown(server, cli, tmp_path, fault):
    url = server.add("/m", TINY).replace("//", "//me:SECRET@") + "/model.safetensors?sig=SECRET"
    server.meddle = SPILLS[fault]
    quantize = ["quantize", "-t", "q8_0", "-o", tmp_path / "out"]
    for job in (["inspect"], ["verify"], ["diff", TINY], quantize):
        status, out, err = cli(*job, url, "--json")
        assert (status, "SECRET" in out + err) == (int(fault != "none"), False)
    assert all(
        exchange.query == "sig=SECRET" and exchange.asked["Authorization"]
        for exchange in server.log
    )
    if fault != "none":
        with pytest.raises(OSError, match=r"model\.safetensors") as caught:
            uqff.open(url)
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_new_weights_under_the_same_header_are_noticed_without_versions(server):
    old, new = (pack({name: f32(np.full(50_000, value)) for name in "abc"}) for value in (1, 2))
    server.version, server.files["/m.safetensors"] = None, old
    with uqff.open(f"{server.url}/m.safetensors") as model:
        assert set(model["a"].numpy()) == {1}
        server.files["/m.safetensors"] = new
        for name in "bcb":
            with pytest.raises(uqff.InvalidError, match="changed"):
                model[name].numpy()
