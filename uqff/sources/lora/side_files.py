"""An adapter's tokenizer and chat template, which win over those of its base."""

from dataclasses import replace

from uqff.core.model import Model
from uqff.formats.assets import TEMPLATE, TEMPLATE_FOLDER, TOKENIZER_CONFIG
from uqff.sources.side_files import SPECIAL_TOKENS, SideFiles

# These would overrule a tokenizer_config.json that they were not saved with.
_OLDER_TOKEN_FILES = (SPECIAL_TOKENS, "added_tokens.json")


def adopt_side_files(base: Model, adapter: Model) -> Model:
    """Return the base with the side files of the adapter, and without those that they outdate."""
    own = adapter.assets()
    if not own:
        return base
    kept = dict(base.assets())
    if TOKENIZER_CONFIG in own:
        kept = {name: read for name, read in kept.items() if name not in _OLDER_TOKEN_FILES}

    templates = SideFiles(adapter).list_templates()
    if templates:
        kept = {name: read for name, read in kept.items() if not _is_template(name)}
    else:
        templates = SideFiles(base).list_templates()
    assets = {**kept, **own}
    merged = replace(base, assets=lambda: assets)
    # The template that is to count may lie in a file that was replaced, or that another overrules.
    if "default" in templates and _read_template(merged) != templates["default"]:
        assets[TEMPLATE] = templates["default"].encode
    return merged


def _is_template(name: str) -> bool:
    return name in (TEMPLATE, "chat_template.json") or name.startswith(f"{TEMPLATE_FOLDER}/")


def _read_template(model: Model) -> str | None:
    return SideFiles(model).list_templates().get("default")
