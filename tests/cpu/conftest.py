from functools import cache

import pytest
import torch
from cpu.subprocess_backend import BUILDS, SubprocessBackend, compile_runner

from torch_mmaops import _C
from torch_mmaops.runtime.backends import override_backend
from torch_mmaops.runtime.cpu.backend import CpuBackend

NATIVE = list(_C.cpu.KERNELS)
native_backend = cache(CpuBackend)


@pytest.fixture(scope="session")
def backend(request, tmp_path_factory):
    if request.param in NATIVE:
        yield native_backend(request.param)
        return
    base_directory = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # Each xdist worker has a subdirectory.
        base_directory = base_directory.parent
    command = compile_runner(BUILDS[request.param], base_directory / request.param)
    subprocess_backend = SubprocessBackend(command)
    yield subprocess_backend
    subprocess_backend.close()


def pytest_generate_tests(metafunc):
    """A test with `plans` runs on every instruction set; with `native` too, only on this host's."""
    if "backend" in metafunc.fixturenames:
        names = NATIVE if "native" in metafunc.fixturenames else [*NATIVE, *BUILDS]
        metafunc.parametrize("backend", names, indirect=True, scope="session")


@pytest.fixture
def plans(backend):
    """The plan of each call, which `backend` runs."""
    with override_backend(backend) as collected:
        yield collected


@pytest.fixture
def native(plans):
    return plans


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
