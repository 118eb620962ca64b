"""The pre-tokenizers that llama.cpp knows, called *splitters* here.

A splitter cuts a text into words before BPE merges the bytes within each. A GGUF only names its
splitter, in `tokenizer.ggml.pre`, while tokenizer.json spells it out as steps with regular
expressions. The table here holds both, and so serves both directions.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

Step: TypeAlias = dict[str, Any]
"""One step of a normalizer, pre-tokenizer, post-processor or decoder in tokenizer.json."""

# The pieces that the patterns are made of.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes the space or the mark before it along.
_UPPER_CASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER_CASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)

# This is the pattern that a ByteLevel step applies if it has `use_regex`.
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGITS_STEP = {"type": "Digits", "individual_digits": True}

# When mistral.rs exports a GGUF, its tokenizer.json has llama.cpp's own spelling of these pieces.
_OTHER_SPELLINGS = {
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    r"((?=[\p{L}])([^a-z]))": _UPPER_CASE,
    r"((?=[\p{L}])([^A-Z]))": _LOWER_CASE,
    "\r\n": r"\r\n",
}


class Splitter(NamedTuple):
    """One pre-tokenizer, in the forms of both formats.

    Attributes:
        names: The names that llama.cpp knows it by. The first is the one that we write.
        steps: Its steps in tokenizer.json.
        ignore_merges: Whether a word that is a token stays whole, whatever the merges say.
        adds_bos: Whether llama.cpp starts a text with the BOS token if the file does not say.
        joins_digits: Whether llama.cpp keeps digits together that the steps cut apart. The ids are
            then the same only if no merge joins two digits.
    """

    names: tuple[str, ...]
    steps: list[Step]
    ignore_merges: bool = False
    adds_bos: bool = False
    joins_digits: bool = False


def make_byte_level_step(use_regex: bool = True) -> Step:
    """Return the step that spells bytes as characters. With `use_regex` it splits as GPT-2 does."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _make_split_step(pattern: str) -> Step:
    """Return the step that makes a word of each match of a pattern."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _make_steps(*alternatives: str) -> list[Step]:
    return [_make_split_step("|".join(alternatives)), make_byte_level_step(use_regex=False)]


def _make_letter_steps(number: str) -> list[Step]:
    """Return the steps of a splitter for which any run of letters is a word."""
    word = _WORD_LEAD + r"\p{L}+"
    return _make_steps(_CONTRACTION, word, number, _PUNCTUATION + r"[\r\n]*", _WHITE_SPACE)


def _make_case_steps(number: str, word_ending: str) -> list[Step]:
    """Return the steps of a splitter that starts a new word where upper case follows lower."""
    lower_word = f"{_WORD_LEAD}{_UPPER_CASE}*{_LOWER_CASE}+{word_ending}"
    upper_word = f"{_WORD_LEAD}{_UPPER_CASE}+{_LOWER_CASE}*{word_ending}"
    return _make_steps(lower_word, upper_word, number, _PUNCTUATION + r"[\r\n/]*", _WHITE_SPACE)


def _list_names(names: str) -> tuple[str, ...]:
    return tuple(names.split())


_DEEPSEEK_V3_STEPS = [
    _make_split_step(_UP_TO_THREE_DIGITS),
    _make_split_step(_HAN_AND_KANA),
    *_make_steps(
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _WHITE_SPACE,
    ),
]
_DEEPSEEK_CODER_STEPS = [
    *map(_make_split_step, (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL)),
    _DIGITS_STEP,
    make_byte_level_step(use_regex=False),
]
_DEEPSEEK_LLM_STEPS = [
    _make_split_step(r"[\r\n]"),
    _make_split_step(rf"\s?[{_CASED_LETTERS}]+"),
    _make_split_step("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
    _make_split_step(r"\s+$"),
    _make_split_step(_HAN_AND_HANGUL),
]
_QWEN3_5_STEPS = _make_steps(
    _CONTRACTION,
    _WORD_LEAD + r"[\p{L}\p{M}]+",
    _ONE_DIGIT,
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _WHITE_SPACE,
)

SPLITTERS = (
    Splitter(
        _list_names(
            "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en "
            "jina-v2-code jina-v2-de jina-v2-es mellum modern-bert mpt olmo roberta-bpe trillion"
        ),
        [make_byte_level_step()],
    ),
    Splitter(
        _list_names("smollm starcoder refact command-r codeshell exaone minerva-7b"),
        [_DIGITS_STEP, make_byte_level_step()],
    ),
    Splitter(
        _list_names(
            "llama-bpe llama3 llama-v3 falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0 pixtral"
        ),
        _make_letter_steps(_UP_TO_THREE_DIGITS),
        ignore_merges=True,
        adds_bos=True,
    ),
    Splitter(("dbrx", "smaug-bpe", "chatglm-bpe", "glm4"), _make_letter_steps(_UP_TO_THREE_DIGITS)),
    Splitter(
        _list_names(
            "qwen2 deepseek-r1-qwen stablelm2 f2llmv2 grok-2 hunyuan kormo megrez solar-open"
        ),
        _make_letter_steps(_ONE_DIGIT),
    ),
    Splitter(("qwen35",), _QWEN3_5_STEPS),
    Splitter(("tekken",), _make_case_steps(_ONE_DIGIT, ""), ignore_merges=True, adds_bos=True),
    Splitter(
        ("gpt-4o", "llama4", "kanana2", "minimax-m2"),
        _make_case_steps(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?"),
    ),
    Splitter(("deepseek-v3", "hunyuan-dense", "joyai-llm"), _DEEPSEEK_V3_STEPS),
    Splitter(("deepseek-coder",), _DEEPSEEK_CODER_STEPS),
    Splitter(("deepseek-llm",), [*_DEEPSEEK_LLM_STEPS, *_make_steps(r"\p{N}+")]),
    Splitter(
        ("deepseek-llm",), [*_DEEPSEEK_LLM_STEPS, *_make_steps(_ONE_DIGIT)], joins_digits=True
    ),
)


def find_splitter_by_name(name: object) -> Splitter | None:
    """Return the splitter that a GGUF names, or None if it is unknown."""
    return next((splitter for splitter in SPLITTERS if name in splitter.names), None)


def find_splitter_by_steps(steps: list[Step], ignore_merges: bool) -> Splitter | None:
    """Return a splitter that splits as these steps do, or None if llama.cpp has none.

    Of several, the one that agrees on `ignore_merges` is preferred.
    """
    wanted = list(_standardize(steps))
    alike = [splitter for splitter in SPLITTERS if list(_standardize(splitter.steps)) == wanted]
    for splitter in alike:
        if splitter.ignore_merges == ignore_merges:
            return splitter
    return alike[0] if alike else None


def list_steps(component: Any) -> list[Step]:
    """Flatten a normalizer, pre-tokenizer or post-processor into the list of its steps."""
    if component is None:
        return []
    if not isinstance(component, dict):
        return [{"type": None}]  # This matches nothing that we know, and so leads to a refusal.
    if component.get("type") != "Sequence":
        return [component]
    # The key of a sequence's list depends on the kind of component.
    members = next((value for value in component.values() if isinstance(value, list)), [])
    return [step for member in members for step in list_steps(member)]


def join_steps(steps: list[Step], list_key: str) -> Step:
    """Make one component of some steps. `list_key` names their list, as "decoders" does."""
    return steps[0] if len(steps) == 1 else {"type": "Sequence", list_key: steps}


def _standardize(steps: list[Step]) -> Iterator[Step]:
    """Rewrite steps so that those which split alike are also spelled alike."""
    for step in steps:
        pattern = step.get("pattern")
        regex = pattern.get("Regex") if isinstance(pattern, dict) else None
        if step == _DIGITS_STEP:
            yield _make_split_step(_ONE_DIGIT)
        elif step.get("type") == "ByteLevel":
            if step.get("use_regex", True):  # Older files leave this key out.
                yield _make_split_step(_GPT2_PATTERN)
            yield step | {"trim_offsets": True, "use_regex": False}  # Offsets change no ids.
        elif isinstance(regex, str):
            yield _standardize_split(step, regex)
        else:
            yield step


def _standardize_split(step: Step, regex: str) -> Step:
    for theirs, ours in _OTHER_SPELLINGS.items():
        regex = regex.replace(theirs, ours)
    if regex == _GPT2_PATTERN.removesuffix(r"|\s+"):
        regex = _GPT2_PATTERN
    # Every character is in some match, so keeping only the matches is the same as isolating them.
    keeps_only_matches = (step.get("behavior"), step.get("invert")) == ("Removed", True)
    if keeps_only_matches:
        return _make_split_step(regex)
    return step | {"pattern": {"Regex": regex}}
