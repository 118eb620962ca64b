"""The GGUF container. The conformance cases hold each rule; these hold what a case cannot."""

import io
import struct
import sys

import construct as cs
import numpy as np
import pytest

import uqff
from tests.support import REAL
from uqff.conformance.cases.gguf_packing import GgufTensor, draw_tensor, pack_gguf, swap_bytes
from uqff.formats.gguf.header import read_header
from uqff.formats.gguf.schemas import make_schemas
from uqff.storage.buffers import as_bytes
from uqff.storage.source import MemorySource

PARTS = sorted((REAL / "llama.cpp-9222").glob("*-of-*.gguf"))
TOKENS = [f"token {number} é".encode() * (number % 5) for number in range(30_000)] + [b"\xe4\xbd"]
SMALL = pack_gguf(
    {"a": ("array", ("str", ["x", "yz"])), "b": ("u32", 1)}, {"t": draw_tensor("q8_0", (1, 32))}
)


def foreign(code, nbytes):
    return GgufTensor(code, (1, 256), bytes(nbytes), None)


def test_the_parts_of_a_real_model_open_as_one():
    with uqff.open(PARTS[1]) as model:
        assert (model.format, model.version, model.config, len(model)) == ("gguf", None, None, 21)
        assert [file.name for file in model.files] == [part.name for part in PARTS]
        assert model.metadata["tokenizer.ggml.tokens"][:3] == ["<unk>", "<s>", "</s>"]
        assert "split.no" not in model.metadata
        found = model["blk.1.ffn_up.weight"]
        with open(found.file, "rb") as file:
            assert file.read()[found.offset :][: found.nbytes] == found.parts["blocks"].tobytes()


def test_a_whole_file_and_parts_of_the_same_stem_are_two_models(tmp_path):
    uqff.convert(PARTS[0], tmp_path / "m.gguf", max_shard_size="200kB")
    uqff.convert(tmp_path / "m.gguf", tmp_path / "m.gguf")
    first, *rest = sorted(path.name for path in tmp_path.glob("m-*.gguf"))
    with pytest.raises(uqff.InvalidError, match="several models") as caught:
        uqff.open(tmp_path)
    for variant, count in (("m.gguf", 1), (first, 1 + len(rest))):
        assert f"'{variant}'" in str(caught.value)
        with uqff.open(tmp_path, variant=variant) as model:
            assert len(model.files) == count


@pytest.mark.parametrize("order", "<>")
def test_strings_in_bulk_are_those_of_the_schema(order):
    content = pack_gguf({"k": ("array", ("str", TOKENS))}, order=order)
    by_schema = cs.Array(len(TOKENS), make_schemas(order).scalars["str"]).parse(content[49:])
    found = read_header(MemorySource(as_bytes(content))).metadata["k"]
    assert [text.encode(errors="surrogateescape") for text in found] == list(by_schema) == TOKENS


def test_a_long_header_takes_a_few_reads_and_leaves_most_of_the_payload():
    class Counting(io.BytesIO):
        sizes = ()

        def read(self, size):
            self.sizes += (size,)
            return super().read(size)

    stream = Counting(
        pack_gguf(
            {"k": ("array", ("str", TOKENS))},
            {"t": GgufTensor(24, (1 << 24,), bytes(1 << 24), None)},
        )
    )
    uqff.open(stream).close()
    assert len(stream.sizes) <= 6
    assert sum(stream.sizes) < 1 << 23


def test_keys_keep_their_types_and_bytes_from_gguf_to_gguf(tmp_path):
    keys = {
        "a": ("array", ("str", TOKENS[-3:])),
        "b": ("i8", -1),
        "c": ("array", ("array", [("f64", [0.1])])),
    }
    tensors = {"t": draw_tensor("mxfp4", (2, 32)), "u": draw_tensor("f16", (3,))}
    uqff.convert(
        pack_gguf(keys, tensors | {"u": swap_bytes(tensors["u"], 2, (0, 2))}, order=">"),
        tmp_path / "out.gguf",
    )
    producer = {"uqff.producer": ("str", f"uqff {uqff.__version__}")}
    assert (tmp_path / "out.gguf").read_bytes() == pack_gguf(keys | producer, tensors)


def test_any_range_of_a_translated_tensor_is_right():
    packed = draw_tensor("mxfp4", (3, 64))
    expected = np.reshape(packed.meaning.values, (3, 64))
    np.testing.assert_array_equal(
        uqff.open(pack_gguf({}, {"t": packed}))["t"][1:, 7:50], expected[1:, 7:50]
    )
    packed = draw_tensor("f32", (3, 5))
    found = uqff.open(pack_gguf({}, {"t": swap_bytes(packed, 4, (0, 4))}, order=">"))["t"]
    np.testing.assert_array_equal(
        found[1:, 2:], np.frombuffer(packed.data, "<f4").reshape(3, 5)[1:, 2:]
    )


def test_a_type_without_a_decoder_fails_only_when_it_is_decoded(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    model = uqff.open(pack_gguf({}, {"iq": foreign(21, 110), "plain": draw_tensor("f32", (2,))}))
    assert (model["iq"].type, model["iq"].parts["blocks"].size, model["plain"].numpy().size) == (
        "iq3_s",
        110,
        2,
    )
    with pytest.raises(ModuleNotFoundError, match=r"iq3_s.*\[gguf\]"):
        model["iq"].numpy()
    with pytest.raises(uqff.UnsupportedError, match=r"'iq'.*big-endian"):
        uqff.open(pack_gguf({}, {"iq": foreign(21, 110)}, order=">"))["iq"].numpy()


@pytest.mark.parametrize("is_last", [False, True])
def test_a_tensor_of_an_unknown_type_fails_only_when_it_is_decoded(is_last, tmp_path):
    payload = bytes(range(64))
    pairs = [("odd", GgufTensor(200, (3, 100), payload, None)), ("plain", draw_tensor("f32", (2,)))]
    tensors = dict(reversed(pairs) if is_last else pairs)
    content = pack_gguf({}, tensors)
    with uqff.open(content) as model:
        assert model["plain"].numpy().astype("<f4").tobytes() == tensors["plain"].data
        odd = model["odd"]
        assert (odd.type, odd.shape, odd.parts["blocks"].tobytes()) == (
            "type200",
            (3, 100),
            payload,
        )
        for decode in (odd.numpy, lambda: odd[2, 90:]):
            with pytest.raises(uqff.UnsupportedError, match=r"'odd'.*code 200.*decoded"):
                decode()
    assert [finding.rule for finding in uqff.verify(content, quick=True).findings] == ["type-known"]

    uqff.convert(content, tmp_path / "copy.gguf")
    producer = {"uqff.producer": ("str", f"uqff {uqff.__version__}")}
    assert (tmp_path / "copy.gguf").read_bytes() == pack_gguf(producer, tensors)
    with pytest.raises(uqff.UnsupportedError, match="another byte order"):
        uqff.convert(pack_gguf({}, tensors, order=">"), tmp_path / "swapped.gguf")
    with pytest.raises(uqff.MalformedError, match="cut short"):
        uqff.open(content[:-64])


def test_every_truncation_is_malformed():
    for size in range(len(SMALL) - 30):  # the rest is padding
        with pytest.raises(uqff.MalformedError):
            uqff.open(SMALL[:size])


def test_any_changed_byte_gives_a_model_or_our_error():
    refused = 0
    for at in range(4, 128):
        for value in (0, 1, 9, 0x80, 0xFF):
            try:
                uqff.open(SMALL[:at] + bytes([value]) + SMALL[at + 1 :]).close()
            except uqff.UqffError:
                refused += 1
    assert refused > 200


def test_limits():
    def array(count):
        return (
            pack_gguf({"a": ("array", ("u8", []))})[:41] + struct.pack("<Q", count) + bytes(count)
        )

    def nested(depth):
        return ("u8", []) if depth == 1 else ("array", [nested(depth - 1)])

    assert len(uqff.open(array(1 << 22)).metadata["a"]) == 1 << 22
    assert uqff.open(pack_gguf({"a": ("array", nested(64))})).metadata
    for content, rule in (
        (array((1 << 22) + 1), "limit-metadata"),
        (pack_gguf({"a": ("array", ("array", [("u8", [])] * 65_536))}), "limit-metadata"),
        (pack_gguf({"a": ("array", nested(65))}), "limit-nesting"),
        (pack_gguf({}, {"t": draw_tensor("f32", (1,) * 33)}), "limit-rank"),
        (pack_gguf({}, {"t": GgufTensor(0, (0, 2**40, 2**40), b"", None)}), "limit-elements"),
    ):
        with pytest.raises(uqff.LimitError) as caught:
            uqff.open(content)
        assert caught.value.rule == rule


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_inspect_shows_any_value_as_text(cli, tmp_path, flags):
    keys = {
        "a": ("str", b"\xff\x1b[2J"),
        "b": ("f32", float("nan")),
        "c": ("array", ("str", TOKENS)),
    }
    (tmp_path / "m.gguf").write_bytes(pack_gguf(keys))
    status, out, _ = cli("inspect", tmp_path / "m.gguf", *flags)
    assert status == 0
    assert "<30001 items>" in out
    assert "\x1b" not in out
    assert "NaN" not in out  # JSON has no such value
