"""Pre-tokenizers. llama.cpp knows each by a name, and tokenizer.json spells it out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_OTHER_SPELLINGS = {
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _SUFFIX,
    r"((?=[\p{L}])([^a-z]))": _UPPER,
    r"((?=[\p{L}])([^A-Z]))": _LOWER,
    "\r\n": r"\r\n",
}
_DIGITS = {"type": "Digits", "individual_digits": True}

Step = dict[str, Any]


def byte_level(use_regex: bool = True) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _isolating(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _split(pattern: str) -> list[Step]:
    return [_isolating(pattern), byte_level(use_regex=False)]


def _by_letters(digits: str) -> list[Step]:
    return _split(rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}")


def _by_case(digits: str, suffix: str) -> list[Step]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return _split(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}")


class Splitter(NamedTuple):
    names: tuple[str, ...]  # the first is the one that we write
    steps: list[Step]
    ignore_merges: bool = False  # whether a word that is a token stays whole
    adds_bos: bool = False  # where the file does not say


SPLITTERS = (
    Splitter(("gpt-2", "phi-2"), [byte_level()]),
    Splitter(("smollm", "starcoder", "refact", "command-r"), [_DIGITS, byte_level()]),
    Splitter(
        ("llama-bpe", "llama3", "llama-v3", "falcon3"),
        _by_letters(_THREE),
        ignore_merges=True,
        adds_bos=True,
    ),
    Splitter(("dbrx", "smaug-bpe"), _by_letters(_THREE)),
    Splitter(("qwen2", "deepseek-r1-qwen", "stablelm2"), _by_letters(_ONE)),
    Splitter(("tekken",), _by_case(_ONE, ""), ignore_merges=True, adds_bos=True),
    Splitter(("gpt-4o", "llama4"), _by_case(_THREE, f"{_SUFFIX}?")),
)


def steps_of(component: Any) -> list[Step]:
    """A normalizer, pre-tokenizer or post-processor as the list of its steps."""
    if component is None:
        return []
    if not isinstance(component, dict):
        return [{"type": None}]
    if component.get("type") != "Sequence":
        return [component]
    inner = next((value for value in component.values() if isinstance(value, list)), [])
    return [step for entry in inner for step in steps_of(entry)]


def sequence(steps: list[Step], plural: str) -> Step:
    return steps[0] if len(steps) == 1 else {"type": "Sequence", plural: steps}


def _spelled_out(steps: list[Step]) -> Iterator[Step]:
    """One spelling for steps that split alike. The engine's export of a GGUF has llama.cpp's own patterns."""
    for step in steps:
        regex = step["pattern"].get("Regex") if isinstance(step.get("pattern"), dict) else None
        if step == _DIGITS:
            yield _isolating(_ONE)
        elif (
            step.get("type") == "ByteLevel"
        ):  # offsets do not change the ids, and older files leave use_regex out
            yield from [_isolating(_GPT2)] if step.get("use_regex", True) else []
            yield step | {"trim_offsets": True, "use_regex": False}
        elif isinstance(regex, str):
            for theirs, ours in _OTHER_SPELLINGS.items():
                regex = regex.replace(theirs, ours)
            if (step.get("behavior"), step.get("invert")) == (
                "Removed",
                True,
            ):  # as every character is in a match
                step = _isolating(regex)
            yield step | {
                "pattern": {"Regex": _GPT2 if regex == _GPT2.removesuffix(r"|\s+") else regex}
            }
        else:
            yield step


def splitter_of(steps: list[Step], ignore_merges: bool) -> Splitter | None:
    alike = [row for row in SPLITTERS if list(_spelled_out(row.steps)) == list(_spelled_out(steps))]
    return next(
        (row for row in alike if row.ignore_merges == ignore_merges), next(iter(alike), None)
    )
