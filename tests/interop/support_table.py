"""The table of architectures against targets. `python -m tests.interop.support_table` renews it.

What a target can hold comes from the descriptions. What has been run comes from the same lists
that the tests take their cases from.
"""

import re

from tests.interop import assembled_models
from tests.interop.saved_models import RECIPES
from tests.support import ROOT
from uqff.architectures.record_order import HISTORIES
from uqff.architectures.registry import ARCHITECTURES, list_examples

PAGE = ROOT / "docs/models.md"

ASSEMBLED = {
    "minicpmo": assembled_models.save_minicpmo,
    "phi3_v": assembled_models.save_phi3_v,
    "phi4mm": assembled_models.save_phi4mm,
    "gemma3n": assembled_models.save_gemma3n,
    "voxtral_consolidated": assembled_models.save_voxtral,
}
TEXT_MODELS_IN_GGUF = [
    name for name, known in ARCHITECTURES.items() if known.text_model and known.text_model.gguf
]
_HEADINGS = ("`model_type`", "Towers", "mistral.rs", "llama.cpp", "transformers", "UQFF 0.x")


def _describe_mistralrs(name, known):
    remark = ", deviates" if known.mistralrs and known.mistralrs.deviation else ""
    if name in RECIPES:
        return f"run, saved{remark}" if known.mistralrs else "run, saved, rewritten"
    if known.mistralrs is None:
        return "no loader"
    if name in ASSEMBLED:
        return f"run, assembled{remark}"
    return "run, generated" if known.example else "not run"


def _describe_llama_cpp(name, known):
    if known.gguf:
        return "run"
    if known.simplify_for_gguf:
        return "some models"
    return "run, text model" if name in TEXT_MODELS_IN_GGUF else ""


def make_table():
    rows = [_HEADINGS, ["---"] * len(_HEADINGS)]
    for name, known in sorted(ARCHITECTURES.items()):
        towers = {tower.name.lower() for tower in known.towers.values()} - {"projector"}
        rows.append(
            [
                f"`{name}`",
                ", ".join(sorted(towers, reverse=True)),
                _describe_mistralrs(name, known),
                _describe_llama_cpp(name, known),
                "run" if name in RECIPES or name in list_examples() else "not run",
                "not run" if name in HISTORIES else "",
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def refresh_page(text):
    return re.sub(r"\| `model_type` .*\n(\|.*\n)*", lambda _: make_table(), text)


if __name__ == "__main__":
    PAGE.write_text(refresh_page(PAGE.read_text("utf-8")), "utf-8", newline="\n")
