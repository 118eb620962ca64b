"""The list of mutants that no case can kill."""

import tomllib
from pathlib import Path


def read_explained_survivors() -> set[str]:
    """Return the names of the mutants for which survivors.toml gives a reason."""
    groups = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text("utf-8"))
    return {name for group in groups["equivalent"] if group["reason"] for name in group["mutants"]}
