"""What the targets share in laying out a model's folder."""

from pathlib import Path

from uqff.core.model import Model
from uqff.core.plan import OutputFile
from uqff.formats.assets import CONFIG
from uqff.formats.jsontext import format_json
from uqff.formats.safetensors.writing import drop_own_keys
from uqff.sources.earlier_types import EARLIER_TYPES
from uqff.sources.fingerprint import FINGERPRINT
from uqff.storage.folder import LocalFolder
from uqff.targets.target import Variant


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


def select_carried_metadata(model: Model) -> dict[str, str]:
    """Return a source's safetensors metadata, but for the keys that describe its own files."""
    if model.format == "gguf":
        return {}
    foreign = drop_own_keys(model.metadata)
    return {key: value for key, value in foreign.items() if not key.startswith("DCP_")}
