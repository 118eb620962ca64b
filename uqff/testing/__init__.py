"""Fixtures for tests: seeded models, named faults to put into them, and the conformance cases.

Each name is imported when it is first used, because pytest imports this package for its plugin in
every project of an environment.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uqff.testing.faults import FAULTS, damage
    from uqff.testing.faults.fault import Fault
    from uqff.testing.model import make_model
    from uqff.testing.suite_cases import ConformanceCase, cases

__all__ = ["FAULTS", "ConformanceCase", "Fault", "cases", "damage", "make_model"]

_HOMES = {
    "FAULTS": "faults",
    "ConformanceCase": "suite_cases",
    "Fault": "faults.fault",
    "cases": "suite_cases",
    "damage": "faults",
    "make_model": "model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
