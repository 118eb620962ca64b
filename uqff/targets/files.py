"""What the targets share in laying out a model's folder."""

from pathlib import Path

from uqff.core.model import Model
from uqff.core.plan import OutputFile
from uqff.formats.assets import CONFIG
from uqff.formats.jsontext import format_json
from uqff.formats.safetensors.writing import drop_own_keys
from uqff.sources.earlier_types import EARLIER_TYPES
from uqff.sources.fingerprint import FINGERPRINT
from uqff.sources.labels import is_encoding_label, read_stored_labels
from uqff.storage.folder import LocalFolder
from uqff.targets.target import Request, Variant


def plan_side_files(model: Model) -> list[OutputFile]:
    """Return the config, the tokenizer and the other files that go with a model's weights."""
    files = [] if model.config is None else [OutputFile.of_bytes(CONFIG, format_json(model.config))]
    assets = sorted(model.assets().items())
    return files + [OutputFile.of_bytes(name, read()) for name, read in assets]


def make_source_metadata(variant: Variant) -> dict[str, str]:
    """Return the keys that record what a variant was made from, as far as that is known."""
    keys = {} if variant.fingerprint is None else {FINGERPRINT: variant.fingerprint.draft}
    return keys | make_earlier_types_metadata(variant)


def make_earlier_types_metadata(variant: Variant) -> dict[str, str]:
    """Return the key that lists a variant's earlier types, if it has any."""
    return {EARLIER_TYPES: ",".join(sorted(variant.earlier_types))} if variant.earlier_types else {}


def list_present_files(folder: Path) -> list[str]:
    """Return the names in an output folder, which need not exist yet."""
    return LocalFolder(str(folder)).names() if folder.is_dir() else []


def collect_metadata(request: Request, model: Model) -> dict[str, str]:
    """Return the source's metadata, but for what describes its own files, and then the caller's."""
    carried = read_stored_labels(model) if model.format == "gguf" else drop_own_keys(model.metadata)
    kept = [key for key in carried if not key.startswith("DCP_") and not is_encoding_label(key)]
    return {key: carried[key] for key in kept} | dict(request.keys)
