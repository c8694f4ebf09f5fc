"""llama.cpp's kernels as a contender, through the ggml library of `llama-cpp-python`.

pip builds that package from source, for the machine. As in llama.cpp, a weight is repacked where
ggml has a faster layout for it, and activations are rounded to 8 bits. All the copies of a weight
run as one graph, on as many threads as torch has.
"""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from cpu_gguf_blocks import encode_blocks
from torch import Tensor

from torch_mmaops.bench import Prepared, Weight


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_POINTER = c_void_p
_LogCallback = ctypes.CFUNCTYPE(None, c_int, _POINTER, _POINTER)
_discard_log = _LogCallback(lambda *_: None)  # It has a line for each tensor that it repacks.
_SIGNATURES = {  # The result's type, and then the arguments'.
    "init": (_POINTER, _InitParams),
    "log_set": (None, _LogCallback, _POINTER),
    "free": (None, _POINTER),
    "new_tensor_2d": (_POINTER, _POINTER, c_int, c_int64, c_int64),
    "mul_mat": (_POINTER,) * 4,
    "new_graph": (_POINTER,) * 2,
    "build_forward_expand": (None, _POINTER, _POINTER),
    "backend_cpu_init": (_POINTER,),
    "backend_cpu_set_n_threads": (None, _POINTER, c_int),
    "backend_cpu_buffer_type": (_POINTER,),
    "backend_get_device": (_POINTER,) * 2,
    "backend_dev_backend_reg": (_POINTER,) * 2,
    "backend_reg_get_proc_address": (_POINTER, _POINTER, ctypes.c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (_POINTER,) * 3,
    "backend_buffer_free": (None, _POINTER),
    "backend_supports_op": (c_bool, _POINTER, _POINTER),
    "backend_tensor_set": (None, _POINTER, _POINTER, c_size_t, c_size_t),
    "backend_tensor_get": (None, _POINTER, _POINTER, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _POINTER, _POINTER),
}
_CONTEXT_BYTES = 4 << 20  # For the descriptions of the tensors and the graph.


class _Ggml:
    """The library's functions without their prefix, and its CPU back end."""

    def __init__(self) -> None:
        package = find_spec("llama_cpp")
        if package is None or package.origin is None:
            raise ModuleNotFoundError("No module named 'llama_cpp'", name="llama_cpp")
        self._library = ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libggml-cpu.so"))
        self.log_set(_discard_log, None)
        self.backend = self.backend_cpu_init()

    def __getattr__(self, name: str) -> Callable:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *arguments = _SIGNATURES[name]
        function.argtypes = arguments
        setattr(self, name, function)
        return function

    def list_buffer_types(self) -> list[int]:
        """In llama.cpp's order of preference."""
        device = self.backend_get_device(self.backend)
        address = self.backend_reg_get_proc_address(
            self.backend_dev_backend_reg(device), b"ggml_backend_dev_get_extra_bufts"
        )
        extra_types = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)(address)(device)
        return [*iter(iter(extra_types).__next__, None), self.backend_cpu_buffer_type()]


_load_ggml = cache(_Ggml)


class _Context:
    """Tensors that share one buffer. Both are freed with this object."""

    def __init__(self) -> None:
        self._ggml = _load_ggml()
        self.handle = self._ggml.init(_InitParams(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, self._ggml.free, self.handle)

    def create_matrix(self, type_name: str, row_count: int, k: int) -> int:
        from gguf import GGMLQuantizationType

        return self._ggml.new_tensor_2d(self.handle, GGMLQuantizationType[type_name], k, row_count)

    def allocate(self, buffer_type: int) -> None:
        buffer = self._ggml.backend_alloc_ctx_tensors_from_buft(self.handle, buffer_type)
        weakref.finalize(self, self._ggml.backend_buffer_free, buffer)


def _allocate_weights(type_name: str, n: int, k: int, count: int) -> tuple[_Context, list[int]]:
    """In the first buffer type whose product the back end supports."""
    ggml = _load_ggml()
    *extra_types, plain_type = ggml.list_buffer_types()
    for buffer_type in (*extra_types, plain_type):
        context = _Context()
        weights = [context.create_matrix(type_name, n, k) for _ in range(count)]
        context.allocate(buffer_type)
        product = ggml.mul_mat(context.handle, weights[0], context.create_matrix("F32", 1, k))
        if ggml.backend_supports_op(ggml.backend, product):
            return context, weights
    raise NotImplementedError(f"it has no product for {type_name}")


def prepare_ggml(weight: Weight, dtype: torch.dtype) -> Prepared:
    ggml, n, k = _load_ggml(), weight.layer.n, weight.layer.k
    type_name = weight.layer.encoding.upper()
    blocks, factor = encode_blocks(weight.unpack(), type_name)
    context, copies = _allocate_weights(type_name, n, k, weight.count_copies(blocks.nbytes))
    for copy in copies:
        ggml.backend_tensor_set(copy, blocks.data_ptr(), 0, blocks.nbytes)
    ggml.backend_cpu_set_n_threads(ggml.backend, torch.get_num_threads())

    @cache
    def build_graph(m: int) -> tuple[int, int, int, tuple[_Context, ...]]:
        nodes = _Context()
        graph, x = ggml.new_graph(nodes.handle), nodes.create_matrix("F32", m, k)
        products = [ggml.mul_mat(nodes.handle, copy, x) for copy in copies]
        for product in products:
            ggml.build_forward_expand(graph, product)
        nodes.allocate(ggml.backend_cpu_buffer_type())
        return graph, x, products[0], (nodes, context)

    def call(x: Tensor) -> Tensor:
        graph, operand, product, _ = build_graph(len(x))
        out = x.new_empty(len(x), n)
        ggml.backend_tensor_set(operand, x.data_ptr(), 0, x.nbytes)
        ggml.backend_graph_compute(ggml.backend, graph)
        ggml.backend_tensor_get(product, out.data_ptr(), 0, out.nbytes)
        return out.mul_(factor)

    return Prepared([call], blocks.nbytes, len(copies))
