"""Pre-tokenizers. llama.cpp knows each by a name, and tokenizer.json spells it out."""

from typing import Any, NamedTuple

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"

Step = dict[str, Any]


def byte_level(use_regex: bool = True) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _split(pattern: str) -> list[Step]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, byte_level(use_regex=False)]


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
    Splitter(
        ("smollm", "starcoder", "refact", "command-r"), [{"type": "Digits", "individual_digits": True}, byte_level()]
    ),
    Splitter(("llama-bpe", "llama3", "llama-v3", "falcon3"), _by_letters(_THREE), ignore_merges=True, adds_bos=True),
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


def splitter_of(steps: list[Step], ignore_merges: bool) -> Splitter | None:
    # Offsets do not change the ids, and older files leave `use_regex` out.
    steps = [{"use_regex": True, **s, "trim_offsets": True} if s.get("type") == "ByteLevel" else s for s in steps]
    alike = [row for row in SPLITTERS if row.steps == steps]
    return next((row for row in alike if row.ignore_merges == ignore_merges), next(iter(alike), None))
