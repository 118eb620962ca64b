"""What has to go from a folder when a job writes a model into it.

A runtime loads whatever config, tokenizer and chat template it finds beside the weights. So those
of an earlier model go with that model. Other files, such as a licence or notes, are left alone.
"""

import contextlib
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from uqff.core.model import Model
from uqff.errors import UqffError, quote, warn_of_fault
from uqff.formats.assets import CONFIG, NAMES, make_asset_lister, mentions_model
from uqff.storage.folder import LocalFolder
from uqff.targets.target import Request

# A job copies these with a model, but no runtime loads them unless the model's config names them.
_NOT_LOADED = re.compile(r"^(model[-_])?(licen[cs]e|notice|copying|use_policy|readme)|\.py$", re.I)


def is_loaded(name: str) -> bool:
    """Tell whether a runtime loads a side file merely because it lies beside the weights."""
    return not _NOT_LOADED.search(name)


def _has_model_config(folder: Path) -> bool:
    """Other programs call their settings config.json too."""
    with contextlib.closing(LocalFolder(str(folder), mapped=False)) as present:
        return present.has(CONFIG) and mentions_model(present)


def list_foreign_side_files(folder: Path, model: Model) -> list[str]:
    """List the files in a folder that a model lacks, and that a runtime would load with it."""
    with contextlib.closing(LocalFolder(str(folder), mapped=False)) as present:
        candidates = {CONFIG, *NAMES} if _has_model_config(folder) else set(NAMES)
        if folder.is_dir():
            with contextlib.suppress(UqffError):  # A damaged list of modules names no more.
                candidates.update(make_asset_lister(present)())
        own = {*model.assets(), *([] if model.config is None else [CONFIG])}
        # A list of modules may spell one subfolder in several ways, as "a" and "./a/".
        lacking = set(map(posixpath.normpath, candidates)) - set(map(posixpath.normpath, own))
        return sorted(name for name in lacking if is_loaded(name) and present.has(name))


def find_stale_side_files(
    request: Request, model: Model, old_weights: Collection[str]
) -> list[str]:
    """Return the side files that go with the model that this one replaces.

    If no model is replaced they may be the user's own, so they stay, and draw a warning.
    """
    foreign = list_foreign_side_files(request.output, model)
    replaces_config = model.config is not None and _has_model_config(request.output)
    if old_weights or (request.force and replaces_config):
        return foreign
    if foreign:
        warn_of_fault(
            f"{request.output} holds {quote(foreign, 400)}, which this model lacks, and which "
            "would be loaded with it; remove what belongs to another model"
        )
    return []
