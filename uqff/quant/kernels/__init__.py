"""The C kernels, where they were built, and the choice between them and numpy. All variants give the same bytes."""


def variant() -> str:
    """Which code does the arithmetic: "avx2", "baseline" or "numpy"."""
    return "numpy"
