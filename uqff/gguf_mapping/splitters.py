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
    """

    names: tuple[str, ...]
    steps: list[Step]
    ignore_merges: bool = False
    adds_bos: bool = False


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


SPLITTERS = (
    Splitter(("gpt-2", "phi-2"), [make_byte_level_step()]),
    Splitter(
        ("smollm", "starcoder", "refact", "command-r"), [_DIGITS_STEP, make_byte_level_step()]
    ),
    Splitter(
        ("llama-bpe", "llama3", "llama-v3", "falcon3"),
        _make_letter_steps(_UP_TO_THREE_DIGITS),
        ignore_merges=True,
        adds_bos=True,
    ),
    Splitter(("dbrx", "smaug-bpe"), _make_letter_steps(_UP_TO_THREE_DIGITS)),
    Splitter(("qwen2", "deepseek-r1-qwen", "stablelm2"), _make_letter_steps(_ONE_DIGIT)),
    Splitter(("tekken",), _make_case_steps(_ONE_DIGIT, ""), ignore_merges=True, adds_bos=True),
    Splitter(("gpt-4o", "llama4"), _make_case_steps(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?")),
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
