"""The tests that are skipped on Windows, besides those marked as needing POSIX."""

import os
import tempfile
from pathlib import Path

import pytest

SKIPPED = {}
"""The reason for each test that is skipped, by a part of its ID."""


def skip_listed(items):
    for item in items:
        for part, reason in SKIPPED.items():
            if part in item.nodeid:
                item.add_marker(pytest.mark.skip(reason=reason))


def skip_tests_that_make_links():
    """Windows lets few users make symbolic links, and Wine only pretends to make them."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        try:
            link.symlink_to("target")
            if link.is_symlink():
                return
        except OSError:
            pass

    def skip(target, link, *_, **__):
        is_made_by_pytest = os.fspath(link).endswith("current")  # It links to each new tmp_path.
        if not is_made_by_pytest:
            pytest.skip("needs symbolic links")

    os.symlink = skip
