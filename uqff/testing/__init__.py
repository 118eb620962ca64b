"""Fixtures for tests: seeded models of any architecture, size and format."""
