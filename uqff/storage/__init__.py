"""Bytes only: where they come from, how they are aligned, and how they are written safely."""
