"""What a remote source asks for, with a list in place of the network."""

import numpy as np
import pytest

import uqff
from tests.support import f32, hashes, pack
from uqff.storage import cache, fetching, locating, remote
from uqff.storage.fetching import Fetcher, TransientError, redact
from uqff.storage.remote import RemoteFolder, RemoteSource
from uqff.storage.source import Span


class Counted(RemoteSource):
    def __init__(self, content, fetcher=None):
        super().__init__("far", fetcher or Fetcher())
        self.content, self.size, self.asked, self.down = content, len(content), [], False

    def fetch(self, offset, out):
        if self.down:
            raise ConnectionError("down")
        self.asked.append((offset, out.size))
        out[:] = np.frombuffer(self.content, np.uint8, out.size, offset)


class OneFile(RemoteFolder):
    def __init__(self, content):
        super().__init__("far://")
        self.source = Counted(content, self.fetcher)

    def names(self):
        return ["model.safetensors"]

    def _connect(self, name):
        if name not in self.names():
            raise self.make_missing_error(name)
        return self.source


CONTENT = np.random.default_rng(0).bytes(1 << 20)


@pytest.mark.parametrize("ranged", [True, False])
def test_any_mix_of_reads_gives_the_right_bytes_within_the_cache_limit(monkeypatch, ranged):
    monkeypatch.setattr(cache, "CACHE_NBYTES", 100_000)
    monkeypatch.setattr(remote, "MAX_REQUEST_NBYTES", 30_000)
    source, random = Counted(CONTENT), np.random.default_rng(1)
    source.serves_ranges = ranged
    for step in range(600):
        nbytes = int(2 ** random.uniform(0, 17)) - 1
        offset = int(random.integers(1000, len(CONTENT) - 1000 - nbytes))
        out = np.empty(nbytes, np.uint8)
        if step % 3 == 0:
            source.prefetch([(offset + 20, 4), (offset // 2, 100)])
            out = source.read_bytes(offset, nbytes)
        elif step % 3 == 1:
            source.read_into(offset, out)
        else:
            source.read_within(Span(source, 1000, len(CONTENT) - 2000), offset - 1000, out)
        assert bytes(out) == CONTENT[offset : offset + nbytes]
        assert (
            sum(chunk.stop - chunk.start for chunk in source.fetcher.cache._chunks.values())
            <= 100_000
        )


def test_neighbouring_ranges_share_a_request():
    source, places = Counted(CONTENT), [*range(1000, 9000, 100), 500_000, 500_900]
    source.prefetch((place, 4) for place in reversed(places))
    assert [source.read_bytes(place, 4) for place in places] == [
        CONTENT[place : place + 4] for place in places
    ]
    assert len(source.asked) == 2


def test_a_header_read_field_by_field_takes_few_requests():
    source = Counted(CONTENT)
    assert (
        b"".join(source.read_bytes(at, 100) for at in range(0, 400_000, 100)) == CONTENT[:400_000]
    )
    assert len(source.asked) <= 10


def test_reading_ahead_stays_in_the_payload_and_fetches_nothing_twice():
    source = Counted(CONTENT)
    for offset in range(0, 500_000, 1000):
        source.read_within(Span(source, 7000, 500_000), offset, np.empty(1000, np.uint8))
    asked = sorted(source.asked)
    assert asked[:2] == [(7000, 1000), (8000, 1000)]
    assert (sum(nbytes for _, nbytes in asked), sum(asked[-1])) == (500_000, 507_000)
    assert len(asked) < 10


def test_a_failed_range_is_asked_for_again_and_a_closed_source_is_refused():
    source = Counted(CONTENT)
    source.down = True
    with pytest.raises(ConnectionError):
        source.read(5, 10)
    source.down = False
    assert source.read(5, 10).tobytes() == CONTENT[5:15]
    source.fetcher.close()
    with pytest.raises(ValueError, match="closed"):
        source.read(5, 10)


@pytest.mark.parametrize(
    ("type", "small_span", "most"),
    [("q4k", 64 << 20, 8), ("fp8", 64 << 20, 8), ("hqq4", 64 << 20, 15), ("hqq4", 0, 80)],
)
def test_quantizing_fetches_each_byte_once_in_few_requests(
    tmp_path, monkeypatch, type, small_span, most
):
    """Read as they come, the 8 units would take 8 requests, or 512 in HQQ."""
    values = np.random.default_rng(0).standard_normal((2048, 4096), np.float32)
    folder = OneFile(content := pack({"layer.weight": f32(values)}))
    monkeypatch.setattr(locating, "_locate_url", lambda *_: (folder, None))
    monkeypatch.setattr(remote, "_SMALL_SPAN_NBYTES", small_span)
    for source, name in (("far://", "far"), (content, "near")):
        with pytest.warns(uqff.errors.UqffWarning, match="no config.json"):
            uqff.quantize(source, tmp_path / name, type, threads=1)
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")
    assert sum(nbytes for _, nbytes in folder.source.asked) == len(content)
    assert len(folder.source.asked) <= most


@pytest.mark.parametrize(("answered", "tries"), [(False, 3), (True, 6)])
def test_retries_are_bounded_and_end_in_an_os_error(monkeypatch, answered, tries):
    monkeypatch.setattr(fetching, "DELAYS", (0,) * len(fetching.DELAYS))
    fetcher, made = Fetcher(), []
    fetcher.has_answered = answered

    def attempt():
        made.append(1)
        raise TransientError("busy")

    with pytest.raises(OSError, match=f"busy; gave up after {tries} tries"):
        fetcher.call_with_retries("far", attempt)
    assert len(made) == tries


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a@b/c?sig=1&x=2", "https://host/a@b/c"),
        ("zip://a.gguf::https://host/b.zip?sig=1", "zip://a.gguf::https://host/b.zip"),
        ("no luck at 'https://host/a?sig=1' today", "no luck at 'https://host/a' today"),
    ],
)
def test_secrets_are_taken_out_of_urls(text, shown):
    assert redact(text) == shown


def test_a_sample_of_a_tensor_that_was_read_before_fetches_nothing_ahead():
    source = Counted(CONTENT)
    span = Span(source, 0, len(CONTENT))
    for offset in range(0, 3 << 14, 1 << 14):
        source.read_within(span, offset, np.empty(1 << 14, np.uint8))
    source.read_within(span, 500_000, np.empty(128, np.uint8))
    assert [asked for asked in source.asked if asked[0] >= 500_000] == [(500_000, 128)]
