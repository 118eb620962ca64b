"""Tokenizers of every kind that GGUF holds.

llama.cpp, the original tokenizer and the rebuilt one must all give the same ids.
"""

import json

import pytest

import uqff
from tests.interop import llama_cpp
from tests.peers import need
from uqff.gguf_mapping.splitters import SPLITTERS

pytestmark = pytest.mark.peer

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERNS = {
    "llama-bpe": LLAMA3,
    "dbrx": LLAMA3,
    "qwen2": LLAMA3.replace("{1,3}", ""),
    "tekken": TEKKEN,
    "gpt-4o": TEKKEN.replace("M}]+|", f"M}}]+{SUFFIX}|").replace(
        r"]*|\p{N}|", rf"]*{SUFFIX}|\p{{N}}{{1,3}}|"
    ),
}
PATTERNS["qwen35"] = (
    PATTERNS["qwen2"].replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
)
SEQUENCES = {
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
        " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"],
}
PIECES = ("llama", "gemma", "phi3", "metaspace")
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"]
TEXT = f"{llama_cpp.MIXED_TEXT}<|end|> after<think>more</s>"
ROWS = 640


def byte_level(kind):
    t = need("tokenizers")
    pre = t.pre_tokenizers
    # It is trained without splitting, so that there are merges across every boundary that a wrong
    # pattern would miss.
    tokenizer = t.Tokenizer(t.models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = last = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {
        "special_tokens": SPECIAL,
        "initial_alphabet": pre.ByteLevel.alphabet(),
        "max_token_length": 5,
    }
    tokenizer.train_from_iterator(
        [llama_cpp.MIXED_TEXT], t.trainers.BpeTrainer(vocab_size=600, **options)
    )
    if kind in PATTERNS:
        behaviour = ("removed", True) if kind == "gpt-4o" else ("isolated", False)
        steps = [pre.Split(t.Regex(PATTERNS[kind]), *behaviour), last]
    elif kind in SEQUENCES:
        steps = [*(pre.Split(t.Regex(pattern), "isolated") for pattern in SEQUENCES[kind]), last]
    else:
        steps = [pre.Digits(individual_digits=True)] * (kind == "smollm") + [
            pre.ByteLevel(add_prefix_space=False)
        ]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    return tokenizer


def pieces(kind):
    t = need("tokenizers")
    tokenizer = t.Tokenizer(t.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    steps = [t.normalizers.Prepend("▁")] * (kind != "gemma") + [t.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = t.normalizers.Sequence(steps)
    options = {
        "special_tokens": SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)],
        "max_token_length": 5,
    }
    tokenizer.train_from_iterator(
        [llama_cpp.MIXED_TEXT[:-40]], t.trainers.BpeTrainer(vocab_size=420, **options)
    )
    content = json.loads(tokenizer.to_str())
    content["added_tokens"] = content["added_tokens"][: len(SPECIAL)]
    if kind == "gemma":
        content["model"]["vocab"]["<unused>"] = content["model"]["vocab"].pop("<0x09>")
    for token in content["added_tokens"]:
        token["rstrip"] = kind == "phi3" and token["content"] in ("</s>", "<|end|>")
    if kind == "metaspace":
        content["normalizer"] = None
        content["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "never",
            "split": False,
        }
    return t.Tokenizer.from_str(json.dumps(content))


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", *PATTERNS, *SEQUENCES, *PIECES])
def test_ids_are_the_same_there_and_back(kind, tmp_path):
    t, is_pieces = need("tokenizers"), kind in PIECES
    tokenizer = (pieces if is_pieces else byte_level)(kind)
    tokenizer.add_tokens([t.AddedToken("<think>", normalized=False, rstrip=kind == "phi3")])
    if kind in ("llama", "gemma", "tekken", "qwen2"):
        tokenizer.post_processor = t.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    uqff.make_model(tmp_path / "source", hidden_size=32, layers=1, vocab_size=ROWS)
    tokenizer.save(str(tmp_path / "source" / "tokenizer.json"))
    uqff.convert(tmp_path / "source", model := tmp_path / "model.gguf")
    with uqff.open(model) as written:
        assert written.metadata["tokenizer.ggml.pre"] == ("default" if is_pieces else kind)
    expected = tokenizer.encode(TEXT).ids
    assert llama_cpp.token_ids(model, TEXT) == expected
    uqff.convert(model, tmp_path / "back", "safetensors")
    rebuilt = t.Tokenizer.from_file(str(tmp_path / "back" / "tokenizer.json"))
    assert rebuilt.encode(TEXT).ids == expected
    assert rebuilt.decode(rebuilt.encode(llama_cpp.MIXED_TEXT).ids) == llama_cpp.MIXED_TEXT


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    """A GGUF that leaves it to the splitter whether a text starts with the BOS token.

    One token is a word that no merge makes, so that ignoring the merges shows too.
    """
    folder = tmp_path_factory.mktemp("unnamed")
    content = json.loads(byte_level("gpt-2").to_str())
    content["model"]["vocab"]["Ġindented"] = len(content["model"]["vocab"])
    uqff.make_model(folder / "source", hidden_size=32, layers=1, vocab_size=ROWS)
    (folder / "source" / "tokenizer.json").write_text(json.dumps(content))
    uqff.convert(folder / "source", folder / "model.gguf")
    uqff.edit(folder / "model.gguf", unset="tokenizer.ggml.add_bos_token")
    return folder / "model.gguf"


@pytest.mark.parametrize("name", sorted({name for row in SPLITTERS for name in row.names}))
def test_each_name_of_a_splitter_means_what_it_does_to_llama_cpp(name, unnamed, tmp_path):
    uqff.convert(unnamed, model := tmp_path / "model.gguf", set={"tokenizer.ggml.pre": name})
    uqff.convert(model, tmp_path / "back", "safetensors")
    rebuilt = need("tokenizers").Tokenizer.from_file(str(tmp_path / "back" / "tokenizer.json"))
    assert rebuilt.encode(TEXT).ids == llama_cpp.token_ids(model, TEXT)
