"""Imports the optional dependencies when they are first needed.

The base install has none of them, so a missing one must end in advice and not in a traceback.
"""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module that one of the package's extras brings.

    Args:
        module: The module's full name.
        extra: The name of the extra that installs it.
        purpose: What it is needed for, such as "drawing a picture". This begins the message.

    Returns:
        The module.

    Raises:
        ModuleNotFoundError: It is not installed. The message says how to install it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f"in the uqff checkout, run pip install '.[{extra}]'"
        message = f"{purpose} needs {error.name}: {advice}"
        raise ModuleNotFoundError(message, name=error.name) from None
