"""The extension's kernel table matches the elements that Python defines."""

from dataclasses import replace

import pytest
import torch

from torch_mmaops import _C, Options
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime.cpu.backend import CpuBackend
from torch_mmaops.schedule.problem import Problem, Strided
from torch_mmaops.weights.elements import ELEMENTS
from torch_mmaops.weights.encoding import Encoding


@pytest.mark.parametrize("isa", _C.cpu.KERNELS)
def test_decoders_match_elements(isa):
    decoders = {decoder for _, decoder in _C.cpu.KERNELS[isa]}
    assert decoders == {element.cpu_decoder for element in ELEMENTS.values()}


def test_missing_decoder_is_named_in_error():
    element = replace(ELEMENTS["int4"], cpu_decoder="absent")
    weight = WeightFormat("cpu", 32, 64, Encoding(element, torch.float32))
    problem = Problem(
        1, 32, 64, Strided(torch.float32, 64, 1), weight, Strided(torch.float32, 32, 1)
    )
    with pytest.raises(NotImplementedError, match=r"cpu_decoder='absent'.*decoders\.h"):
        CpuBackend().plan(problem, Options())
