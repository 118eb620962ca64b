"""A model's labels: what it is called, its licence, where it comes from, and how it was encoded.

Labels are texts under GGUF's keys, such as `general.license`. A GGUF has them as typed keys, and a
checkpoint has some in its card. UQFF and safetensors files carry them in their metadata, so that
they survive the way from one GGUF to another.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.core.model import Model
from uqff.formats.cards import read_front_matter
from uqff.formats.uqff1.writing import RESIDUAL

NAME = "general.name"
BASE_MODEL = "general.base_model"
HUB_PAGE = "https://huggingface.co/"

CARD_TEXTS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
CARD_LISTS = {"language": "general.languages", "tags": "general.tags"}
"""These two give the label for each field of a card. A list's label holds it as JSON."""

REPOSITORY = re.compile(r"(?P<organization>\w[\w.-]*)/(?P<name>\w[\w.-]*)", re.ASCII)

_ENCODING = re.compile(r"general\.(file_type|quantization_version)|quantize\.imatrix\..*")
# These describe the file, or have their place in the config and the side files.
_NO_LABEL = re.compile(r"general\.(architecture|type|alignment|sampling\..*)")


def is_encoding_label(key: str) -> bool:
    """Tell whether a key says how the tensors were encoded, and so holds only while they stay."""
    return _ENCODING.fullmatch(key) is not None


def read_stored_labels(model: Model) -> dict[str, str]:
    """Return the labels in a model's own files, but for those of its encoding."""
    return {
        key: text
        for key, text in _spell_values(model.metadata)
        if key.startswith("general.") and not is_encoding_label(key)
    }


def read_encoding_labels(model: Model) -> dict[str, str]:
    """Return the labels of a model's encoding. UQFF's residual, which variants share, has none."""
    files = [file for file in model.files if file.name != RESIDUAL]
    labels = _spell_values(files[0].metadata if files else {})
    return {key: text for key, text in labels if is_encoding_label(key)}


def read_labels(model: Model) -> dict[str, str]:
    """Return the stored labels, together with what the card beside a checkpoint adds to them."""
    stored = read_stored_labels(model)
    if model.format == "gguf" or model.config is None:  # A card beside it may be another model's.
        return stored
    fields = read_front_matter(model.folder)
    labels = {key: ", ".join(fields[field]) for field, key in CARD_TEXTS.items() if field in fields}
    labels |= {
        key: json.dumps(fields[field]) for field, key in CARD_LISTS.items() if field in fields
    }
    if not any(key.startswith(BASE_MODEL) for key in stored):
        labels |= _label_base_models(fields.get("base_model", []))
    return labels | stored


def list_base_models(labels: Mapping[str, str]) -> list[str]:
    """Return the base models' repositories on the Hub, such as `org/name`."""
    urls = [
        url for key, url in labels.items() if re.fullmatch(rf"{BASE_MODEL}\.\d+\.repo_url", key)
    ]
    return list(filter(REPOSITORY.fullmatch, (url.removeprefix(HUB_PAGE) for url in urls)))


def _label_base_models(names: list[str]) -> dict[str, str]:
    """Trainers also put local paths there, which are of no use to anybody else."""
    repositories = list(filter(None, map(REPOSITORY.fullmatch, names)))
    labels = {f"{BASE_MODEL}.count": str(len(repositories))} if repositories else {}
    for number, repository in enumerate(repositories):
        fields = repository.groupdict() | {"repo_url": HUB_PAGE + repository[0]}
        labels |= {f"{BASE_MODEL}.{number}.{field}": text for field, text in fields.items()}
    return labels


def _spell_values(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in metadata.items():
        if key.startswith(("general.", "quantize.")) and not _NO_LABEL.fullmatch(key):
            text = value if isinstance(value, str) else json.dumps(value)
            yield key, text.encode(errors="replace").decode()  # A GGUF's text need not be UTF-8.
