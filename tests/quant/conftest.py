import pytest

from uqff.quant import kernels


@pytest.fixture(params=kernels.list_variants())
def variant(request, monkeypatch):
    """Run the test once in each variant that this machine has."""
    monkeypatch.setenv("UQFF_KERNELS", request.param)
    return request.param
