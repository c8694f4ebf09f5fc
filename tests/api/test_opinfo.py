"""PyTorch's own samples for its matrix products."""

import pytest
import torch
from reference import DTYPES, check_matmul

import torch_mmaops as mmaops


@pytest.fixture(scope="module")
def op_infos():
    # Importing these would otherwise freeze torch.backends' flags for every later test.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if not info.variant_test_name}


@pytest.mark.parametrize("name", ["matmul", "mm", "bmm", "mv", "nn.functional.linear"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_samples(op_infos, target, name, dtype):
    samples = list(op_infos[name].sample_inputs("cpu", dtype))
    assert samples
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        a, b, *bias = sample.input, *sample.args
        if name == "nn.functional.linear":
            out = check_matmul(a, b.t(), bias=bias[0] if bias else None)
            assert torch.equal(mmaops.linear(a, b, *bias), out)
        else:
            check_matmul(a, b)
