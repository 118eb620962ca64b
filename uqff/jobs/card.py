"""The card that `--card` writes: a README.md for the model's page on the Hub.

It has front matter, a table with a row for each variant, and a command that runs one. A later job
adds its rows to that table, and leaves the rest of the card as its owner has edited it.
`evaluate` adds columns to it, and a note below it that says how they were measured.
"""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote as quote_url
from urllib.parse import unquote

import yaml

from uqff.core.model import Model
from uqff.core.plan import OutputFile, Outputs
from uqff.errors import ArgumentError, escape_unprintable
from uqff.formats.cards import CARD, read_front_matter
from uqff.jobs.summary import VariantSummary
from uqff.sources.labels import CARD_LISTS, CARD_TEXTS, NAME, list_base_models, read_labels
from uqff.spelling import format_size
from uqff.targets.mistralrs.commands import is_embedding_model
from uqff.targets.target import CardFacts, Request

_COLUMNS = ("Variant", "Files", "Size", "Bits a weight")
_TABLE = re.compile(
    rf"^(?P<head>\| *{' *[|] *'.join(_COLUMNS)} *\|.*\n\|.*(\n|\Z))(?P<rows>(\|.*(\n|\Z))*)", re.M
)
_FIGURES = ("KL divergence", "Same top token", "Perplexity")
_NOTE_START = "`uqff evaluate` compared these with the original on "
_NOTE = re.compile(rf"^{_NOTE_START}.*", re.M)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_LINK_TARGET = re.compile(r"(?<!\\)\]\(([^)]+)\)")
_MARKUP = re.compile(r"[\\`*\[\]<>|&#!~$]|(?<![^\W_])_|_(?![^\W_])")  # Q4_K_M needs no escape


def read_card(path: Path) -> str:
    """Return the text of a card, which is empty if there is none."""
    return path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""


def has_table(card: str) -> bool:
    """Tell whether a card has the table of variants."""
    return _TABLE.search(card) is not None


def add_card(
    outputs: Outputs,
    model: Model,
    variants: Sequence[VariantSummary],
    request: Request,
    facts: CardFacts,
) -> Outputs:
    """Return the outputs with a card among their files.

    Raises:
        ArgumentError: The card would replace that of the source.
    """
    path = (request.output.parent if request.file else request.output) / CARD
    old_card = read_card(path)
    old_table = _TABLE.search(old_card)
    if old_card and not old_table and _is_card_of(model, path):
        raise ArgumentError(f"--card would replace the source's own {path}; use another folder")

    changed = {*(variant.files[0] for variant in variants), *outputs.stale}
    kept_rows = list(_list_kept_rows(old_table["rows"], path.parent, changed)) if old_table else []
    rows = [*kept_rows, *map(_format_row, variants)]
    # A job that replaces every variant may bring another model, which gets a card of its own.
    if old_table and (kept_rows or not request.force):
        head = old_table["head"].rstrip("\n") + "\n"
        card = old_card[: old_table.start()] + head + "".join(rows) + old_card[old_table.end() :]
        outputs = replace(outputs, amended=outputs.amended | {CARD})
    else:
        head = _join_cells(_COLUMNS) + "|---|---|--:|--:|\n"
        card = _write_card(model, request, facts, head + "".join(rows), variants[0].files[0])
    file = OutputFile.of_bytes(CARD, card.encode("utf-8", "surrogateescape"))
    return replace(outputs, files=[*outputs.files, file])


def put_figures(
    card: str, figures: Sequence[tuple[VariantSummary, Sequence[str]]], method: str
) -> str:
    """Return a card with the three figures of some variants in its table.

    Args:
        card: The text of the card.
        figures: Each variant, with its cells. One that the table lacks gets a row.
        method: How they were measured. Figures from another method are removed, since a reader
            would compare them.

    Raises:
        ArgumentError: The card has no table of variants.
    """
    table = _TABLE.search(card)
    if table is None:
        raise ArgumentError(f"the {CARD} has no table of variants")
    titles, rules = map(_split_cells, table["head"].splitlines())
    titles += [title for title in _FIGURES if title not in titles]
    rules += ["--:"] * (len(titles) - len(rules))
    note = _NOTE_START + _escape(method)
    old_note = _NOTE.search(card, table.end())

    rows = table["rows"].splitlines()
    listed = set(map(_find_first_file, rows))
    variants = {variant.files[0]: variant for variant, _ in figures}
    rows += [_format_row(variant) for file, variant in variants.items() if file not in listed]
    cells_by_file = {variant.files[0]: cells for variant, cells in figures}
    other_cells = [""] * len(_FIGURES) if old_note and old_note[0] != note else []
    lines = [_join_cells(titles), f"|{'|'.join(rules)}|\n"]
    for row in rows:
        cells = _split_cells(row)
        cells += [""] * (len(titles) - len(cells))
        new_cells = cells_by_file.get(_find_first_file(row) or "", other_cells)
        for title, cell in zip(_FIGURES, new_cells, strict=False):
            cells[titles.index(title)] = cell
        lines.append(_join_cells(cells))

    if old_note:
        rest = card[table.end() : old_note.start()] + note + card[old_note.end() :]
    else:
        rest = f"\n{note}\n{card[table.end() :]}"
    return card[: table.start()] + "".join(lines) + rest


def _is_card_of(model: Model, path: Path) -> bool:
    return os.path.realpath(model.folder.path(CARD)) == os.path.realpath(path)


def _escape(text: str) -> str:
    """Keep a text from being read as Markdown or HTML."""
    return _MARKUP.sub(r"\\\g<0>", escape_unprintable(text))


def _join_cells(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def _format_row(variant: VariantSummary) -> str:
    links = ", ".join(f"[{_escape(name)}]({quote_url(name)})" for name in variant.files)
    bits = "" if variant.bits_per_weight is None else f"{variant.bits_per_weight:.2f}"
    name = variant.name or variant.types[0].name
    return _join_cells([_escape(name), links, format_size(variant.nbytes), bits])


def _split_cells(row: str) -> list[str]:
    cells = [cell.strip() for cell in _CELL_BORDER.split(row.strip())[1:]]
    return cells[:-1] if cells[-1:] == [""] else cells  # The last border may be left out.


def _find_first_file(row: str) -> str | None:
    link = _LINK_TARGET.search(row)
    return unquote(link[1]) if link else None


def _list_kept_rows(rows: str, folder: Path, changed: set[str]) -> Iterator[str]:
    """Yield the rows whose first file stays as it is, and those without a link, which are notes."""
    for row in rows.splitlines():
        name = _find_first_file(row)
        if name is None or (name not in changed and os.path.isfile(folder / name)):
            yield f"{row}\n"


def _write_card(model: Model, request: Request, facts: CardFacts, table: str, file: str) -> str:
    labels = read_labels(model) | dict(request.keys)
    name = _escape(str(labels.get(NAME, request.source_name)))
    fields = _make_front_matter(model, labels, request, facts)
    template = (is_embedding_model(model) and facts.embedding_command) or facts.command
    command = escape_unprintable(template.format(file=shlex.quote(file)))
    paragraphs = [
        f"---\n{yaml.safe_dump(fields, allow_unicode=True, sort_keys=False, width=1 << 20)}---",
        f"# {name} in {facts.format}",
        f"These files hold {name} for {facts.runtime}. Each row is a whole model: "
        "fewer bits take less memory, and more stay closer to the original.",
        table.rstrip(),
        "## Running it",
        f"In the folder with the files:\n\n```sh\n{command}\n```",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _make_front_matter(
    model: Model, labels: Mapping[str, Any], request: Request, facts: CardFacts
) -> dict[str, Any]:
    fields: dict[str, Any] = {
        field: escape_unprintable(labels[key]) for field, key in CARD_TEXTS.items() if key in labels
    }
    source_fields = read_front_matter(model.folder) if model.format != "gguf" else {}
    if request.source_repository is not None:
        fields |= {"base_model": request.source_repository, "base_model_relation": "quantized"}
    elif base_models := list_base_models(labels):
        # The source itself has no page that we know of, so the card says what the source's says.
        usual_relation = "merge" if len(base_models) > 1 else "finetune"
        relation = source_fields.get("base_model_relation", [usual_relation])[0]
        fields |= {"base_model": base_models, "base_model_relation": relation}
    if "pipeline_tag" in source_fields:
        fields["pipeline_tag"] = source_fields["pipeline_tag"][0]
    lists = {field: _parse_list(labels.get(key, "[]")) for field, key in CARD_LISTS.items()}
    other_formats = ("safetensors", "gguf", "uqff", "onnx")
    lists["tags"] = [tag for tag in lists["tags"] if tag not in other_formats]
    lists["tags"].append(facts.format.lower())
    return fields | {field: texts for field, texts in lists.items() if texts}


def _parse_list(value: Any) -> list[str]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return list(map(escape_unprintable, value)) if isinstance(value, list | tuple) else []
