import os
import sys
from typing import NamedTuple

import pytest

from tests import windows

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # the tests that run under emulation do without it
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=100,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_collection_modifyitems(items):
    if sys.platform == "win32":
        windows.skip_listed(items)
        windows.skip_tests_that_make_links()


class Printed(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""
    from uqff.cli import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Printed(status, *capsys.readouterr())

    return call
