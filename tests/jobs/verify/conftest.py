import pytest

import uqff
from tests.jobs.verify.damage import REAL_EXPORT
from tests.support import TINY, copy


@pytest.fixture
def real_export(tmp_path):
    """A copy of an export by mistral.rs, which has no digests."""
    return copy(REAL_EXPORT, tmp_path / "real_export")


@pytest.fixture
def ours(tmp_path):
    uqff.quantize(TINY, tmp_path / "ours", "q4k")
    return tmp_path / "ours"
