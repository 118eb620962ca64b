"""A short `repr` for the results of jobs, which may list thousands of tensors."""

import dataclasses
from typing import Any


def format_briefly(result: Any) -> str:
    """Show a dataclass as usual, but give each of its collections by its length alone."""
    fields = []
    for field in dataclasses.fields(result):
        value = getattr(result, field.name)
        is_version = isinstance(value, tuple) and all(isinstance(item, int) for item in value)
        if isinstance(value, tuple | dict) and value and not is_version:
            fields.append(f"{field.name}=<{len(value):,}>")
        else:
            fields.append(f"{field.name}={value!r}")
    return f"{type(result).__name__}({', '.join(fields)})"
