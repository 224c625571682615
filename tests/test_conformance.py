import pytest

from tmax_gym.sandbox import conformance
from tmax_gym.sandbox.backends import get_backend


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_native_backend(check):
    conformance.run(check, get_backend())
