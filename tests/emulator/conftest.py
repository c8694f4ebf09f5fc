import pytest
from emulation import KERNELS

import torch_mmaops as mmaops


@pytest.fixture(params=KERNELS)
def options(request):
    """Emulates a target, and gives the options that select one of its kernels."""
    target, options = KERNELS[request.param]
    with mmaops.testing.emulate(target):
        yield options
