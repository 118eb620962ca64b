"""Optional dependencies, imported when first needed."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module that one of the package's extras brings, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = (
            f"{purpose} needs {error.name}: in the uqff checkout, run pip install '.[{extra}]'"
        )
        raise ModuleNotFoundError(message, name=error.name) from None
