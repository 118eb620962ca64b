"""Feeding damaged files to the parsers. docs/limits.md says how to run it."""
