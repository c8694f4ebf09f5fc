"""`mmaops.plan`: the plan of a product, from sizes instead of tensors."""

import torch

from torch_mmaops.common import FLOAT_DTYPES, check_at_least, check_choice, check_type
from torch_mmaops.layout.format import WeightFormat
from torch_mmaops.runtime import backends
from torch_mmaops.runtime.program import Backend
from torch_mmaops.schedule.options import Options
from torch_mmaops.schedule.problem import Plan, Problem, Strided
from torch_mmaops.weights.elements import INTEGER_FAMILY, resolve_element
from torch_mmaops.weights.encoding import Encoding


def get_backend_by_name(target: str | None) -> Backend:
    """The back end of "cpu" or of a GPU target; for None, the emulated one or the best device's."""
    if target is None:
        emulated = backends.is_overridden()
        return backends.get_backend(torch.device("cpu") if emulated else backends.get_best_device())
    from torch_mmaops.runtime.cpu.backend import CpuBackend
    from torch_mmaops.runtime.gpu.emulator import get_emulated_backend

    return CpuBackend() if target == "cpu" else get_emulated_backend(target)


def create_weight_problem(
    backend: Backend,
    m: int | None,
    n: int,
    k: int,
    dtype: torch.dtype,
    encoding: Encoding | None,
    options: Options,
) -> Problem:
    """`linear` of contiguous activations and a packed weight, or a plain one with no encoding."""
    for name, size, minimum in (("m", 1 if m is None else m, 0), ("n", n, 0), ("k", k, 0)):
        check_at_least(name, size, minimum)
    check_choice("dtype", dtype, FLOAT_DTYPES)
    rows, n = m or 1, n or 1  # An empty product launches nothing; it is planned as the smallest.

    b: Strided | WeightFormat = Strided(dtype, k, 1)
    if encoding:
        bits = encoding.element.bits if encoding.is_quantized else None
        b = WeightFormat(backend.select_layout(dtype, bits, options), n, k, encoding)
    a, out = (Strided(dtype, size * (rows > 1), 1) for size in (k, n))
    return Problem(rows, n, k, a, b, out, dynamic_m=m is None)


def create_linear_problem(
    backend: Backend,
    m: int | None,
    n: int,
    k: int,
    dtype: torch.dtype,
    bits: int | None,
    group_size: int | None,
    options: Options,
    family: str = INTEGER_FAMILY,
) -> Problem:
    """The same for the weight that `quantize` gives, or by default a plain one."""
    check_choice("dtype", dtype, FLOAT_DTYPES)
    encoding = None
    if bits is not None or family != INTEGER_FAMILY:
        element, group_size = resolve_element(bits, group_size, family)
        encoding = Encoding.for_quantized(element, dtype, group_size)
    elif group_size is not None:
        raise ValueError(f"group_size must be None when bits is, got {group_size}")
    return create_weight_problem(backend, m, n, k, dtype, encoding, options)


def plan(
    m: int | None,
    n: int,
    k: int,
    *,
    dtype: torch.dtype,
    bits: int | None = None,
    group_size: int | None = None,
    encoding: str = INTEGER_FAMILY,
    target: str | None = None,
    options: Options | None = None,
) -> Plan:
    """The plan of `linear` on [m, k] activations and an [n, k] weight. It compiles nothing.

    Args:
        m: None if it is dynamic, which counts as 1.
        bits, group_size, encoding: As in `quantize`. With none of them, the weight is plain.
        target: "cpu", or a GPU such as "sm_90" or "gfx942". By default the one being emulated, or
            else the best device.
    """
    options = Options() if options is None else options
    check_type("options", options, Options)
    backend = get_backend_by_name(target)
    problem = create_linear_problem(backend, m, n, k, dtype, bits, group_size, options, encoding)
    return backend.plan(problem, options)
