"""The tests that are skipped on Windows, besides those marked as needing POSIX."""

import os
import tempfile
from pathlib import Path

import pytest

_OPEN_FILE = "Windows lets nobody remove, replace or shorten a file that is open or mapped"

SKIPPED = {
    "test_a_source_whose_bytes_stay_is_no_error[rename]": _OPEN_FILE,
    "test_a_source_whose_bytes_stay_is_no_error[removal]": _OPEN_FILE,
    "was_removed_leaves_its_successor_alone": _OPEN_FILE,
    "test_a_checkpoint_can_be_saved_over_itself": _OPEN_FILE,
    "test_a_file_that_shrinks_is_an_error[True]": _OPEN_FILE,
    "-c:m.safetensors-": "there the name means a drive",
    "test_a_read_only_hub_cache_of_links": "needs symbolic links, and a ? in a name",
}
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
