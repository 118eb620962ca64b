"""The other names under which transformers loads an architecture's tensors.

A model in memory often has other names than its published checkpoint. Training programs save those,
and transformers reads both. The runtimes know only the published ones.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from uqff.architectures.description import Renames
from uqff.architectures.registry import find_architecture


def find_published_names(names: Iterable[str], config: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the published name for each of these that is not one. A name in use is not given."""
    architecture = find_architecture(config)
    if architecture is None or not architecture.renames:
        return {}
    published = {name: _rename(name, architecture.renames) for name in names}
    return {name: new for name, new in published.items() if new not in published}


def _rename(name: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name
