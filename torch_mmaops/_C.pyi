from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

MAX_BATCH_LOOPS: int
cpu: Any

DType = Enum(
    "DType",
    "float16 bfloat16 float32 uint8 int8 int32 int64 "
    "float8_e4m3fn float8_e8m0fnu low_nibble high_nibble",
)
Activation = Enum("Activation", "none relu gelu gelu_tanh silu")
Slot = Enum(
    "Slot",
    "A B BIAS SCALE RESIDUAL SCALES ZEROS "
    "IDS ROUTING_WEIGHTS GATE GATE_BIAS DOWN DOWN_BIAS OUT WORKSPACE",
)
Api = Enum("Api", "HOST CUDA HIP")
ArgumentKind = Enum("ArgumentKind", "TENSOR OPTIONAL_TENSOR MUTABLE_TENSOR INT FLOAT CALL")

class View:
    def __init__(
        self, slot: Slot, dtype: DType, offset_bytes: int, row: int, col: int, batch: Sequence[int]
    ) -> None: ...

class Experts:
    ids: View
    routing_weights: View
    token_count: int
    top: int
    expert_count: int
    expert_bytes: int
    rows: View
    tiles: View
    tile_count: int
    tile_rows: int
    a_has_rows: bool
    up: View
    up_bias: View
    limit: float
    alpha: float
    up_offset: float
    cpu_kernel: int
    cpu_kernel_tile_n: int

class Params:
    a: View
    b: View
    scales: View
    zeros: View
    has_offsets: bool
    super_scales: View
    super_offsets: View
    super_groups: int
    order: View
    bits: int
    group_size: int
    groups: int
    out: View
    scale: View
    bias: View
    residual: View
    activation: Activation
    workspace: View
    split_k: int
    tile_m: int
    tile_n: int
    tile_k: int
    group_multiplier: int
    group_shift: int
    prefetch_k_blocks: int
    tolerance_dtype: DType
    experts: Experts
    def __init__(self, m: int, n: int, k: int, batch: Sequence[int]) -> None: ...

class TensorLayout:
    def __init__(
        self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
    ) -> None: ...

class TensorMapRelocation:
    def __init__(self, map_offset: int, address_offset: int, layout: TensorLayout) -> None: ...

class Step:
    def __init__(
        self,
        api: Api,
        function: int,
        arguments: bytes,
        *,
        relocations: Sequence[tuple[int, int]] = ...,  # (offset, operand)
        scalar_relocations: Sequence[tuple[int, int]] = ...,  # (offset, scalar)
        tensor_maps: Sequence[TensorMapRelocation] = ...,
        grid: tuple[int, int, int] = ...,
        threads: int = ...,
        shared_bytes: int = ...,
        cluster: tuple[int, int, int] = ...,
        dependent: bool = ...,
    ) -> None: ...
    def run(self, memory: Sequence[tuple[int, int]], device: int) -> None: ...

class Allocation:
    def __init__(self, operand: int, sizes: Sequence[int], dtype: str) -> None: ...

class Record:
    def __init__(
        self,
        op_name: str,
        outputs: Sequence[Allocation],
        workspace: Allocation | None,
        steps: Sequence[Step],
        observer: Callable[[], None] | None = ...,
    ) -> None: ...

class Argument:
    def __init__(self, kind: ArgumentKind, index: int) -> None: ...

def create_matmul_step(
    api: Api,
    function: int,
    params: Params,
    grid: tuple[int, int, int] = ...,
    threads: int = ...,
    shared_bytes: int = ...,
    cluster: tuple[int, int, int] = ...,
    dependent: bool = ...,
) -> Step: ...
def create_library_step(
    op_name: str,
    views: Sequence[tuple[int, int, Sequence[int], Sequence[int]]],  # OperandView's fields
) -> Step: ...
def register_raw_op(
    name: str,
    arguments: Sequence[Argument],
    output_count: int,
    resolver: Callable[[str, dict[int, dict[str, Any]]], Record],
) -> None: ...
def set_host_target(id: int) -> None: ...
def clear_launch_cache() -> None: ...
def launch_cache_size() -> int: ...
def read_memory(address: int, nbytes: int, streams: int, ahead_bytes: int) -> int: ...
def load_cuda(binary: bytes, name: str, shared_bytes: int, device: int) -> int: ...
def load_hip(binary: bytes, name: str) -> int: ...
