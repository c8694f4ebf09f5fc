"""The target table: all that the planner knows of a GPU. Rates are the vendors' nominal ones."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch_mmaops.common import check_choice, check_type

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class DeviceProperties:
    """What a device says of itself. These override the target table's row."""

    arch: str  # "sm_90", "gfx942"
    compute_units: int
    shared_bytes: int  # The most that one workgroup may ask for.
    subgroup_size: int
    l2_bytes: int


class MmaVariant(NamedTuple):
    """A way to multiply: an intrinsic on a weight layout."""

    layout: str  # A key of GPU_LAYOUTS.
    stem: str | None  # The intrinsic's id less its input type. None is plain FMA.


class GemmSeed(NamedTuple):
    """A GEMM tile to try. The deduction makes of it what divides and fits."""

    m: int  # The sizes that the deduction is handed. It gives large ones a square tile.
    n: int
    subgroups: int
    accumulators: int  # Per lane, at most.


GEMM_SEEDS = (
    GemmSeed(16, 64, 4, 64),
    GemmSeed(32, 128, 4, 64),
    GemmSeed(64, 128, 4, 64),
    GemmSeed(1024, 1024, 4, 32),
    GemmSeed(1024, 1024, 8, 64),
    GemmSeed(1024, 1024, 4, 128),
)


@dataclass(frozen=True)
class Target:
    name: str
    mmas: tuple[MmaVariant, ...]  # For 16-bit activations, the preferred one first.
    compute_units: int
    shared_bytes: int  # The most that one workgroup may ask for.
    l2_bytes: int
    memory_gb_per_s: int
    matrix_macs: int  # 16-bit multiply-adds per compute unit and clock.

    subgroup_size: int = 32
    vector_lanes: int = 128  # Lanes' instructions per compute unit and clock.
    simd_registers: int = 512  # Per lane, for all the subgroups on one of a unit's four SIMDs.
    max_registers: int = 255  # Per lane, for one.
    register_granule: int = 8  # A subgroup's registers are allocated in multiples of this.
    simd_subgroups: int = 12  # The most that a SIMD holds.
    wgp_shared_bytes: int = 0  # RDNA: the LDS of a workgroup processor (WGP).
    max_workgroups: int = 2**31 - 1  # Along a grid's first axis.

    async_copy: bool = False
    dependent_launch: bool = False  # With the L2 prefetch and clusters: sm_90 and later.
    wgmma: bool = False
    converts_e4m3: bool = False  # To float16, in one instruction.
    flushes_subnormals: bool = False  # Its matrix cores read 16-bit subnormals as zero.

    # Tuning values.
    gemm_seeds: tuple[GemmSeed, ...] = GEMM_SEEDS
    plain_rows: int = 64  # Above this many rows the vendor's BLAS is the default.
    packed_rows: int = 256  # The same where the weight must first be written out.
    clock_mhz: int = 1700
    latency_us: float = 0.6  # Of a load from memory.
    launch_us: float = 2.5  # What one more kernel adds to a call.
    cluster_us: float = 0.8  # What summing over a cluster adds.

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def unit_shared_bytes(self) -> int:
        """Shared memory for all workgroups resident on a compute unit. It bounds occupancy."""
        return self.wgp_shared_bytes or self.shared_bytes


def _create_nvidia_target(
    sm: int, units: int, shared_kib: int, l2_mib: int, speed: int, macs: int
) -> Target:
    return Target(
        f"sm_{sm}",
        (MmaVariant("mma", "mma_m16n8k16" if macs else None),),
        units,
        shared_kib * KIB,
        l2_mib * MIB,
        speed,
        macs,
        vector_lanes=64 if sm <= 80 else 128,
        simd_subgroups={75: 8, 80: 16, 90: 16, 100: 16}.get(sm, 12),
        async_copy=sm >= 80,
        dependent_launch=sm >= 90,
        wgmma=sm == 90,
        converts_e4m3=sm >= 89,
    )


# RDNA's two register files: 768 KiB and 512 KiB per WGP, over four SIMDs of 32 lanes.
_RDNA_768_KIB: dict[str, Any] = {"simd_registers": 1536, "register_granule": 24}
_RDNA_512_KIB: dict[str, Any] = {"simd_registers": 1024, "register_granule": 16}


def _create_amd_target(name: str, mmas: tuple[MmaVariant, ...], *rates: int) -> Target:
    units, shared_kib, l2_mib, speed, macs = rates
    row = Target(name, mmas, units, shared_kib * KIB, l2_mib * MIB, speed, macs)
    # A grid has fewer than 2^32 threads along an axis, and a workgroup here at most 512.
    row = replace(row, max_registers=256, max_workgroups=2**23 - 1)
    if mmas[0].layout == "wmma":  # HIP's compute unit is RDNA's workgroup processor.
        register_file = _RDNA_512_KIB if name == "gfx1030" else _RDNA_768_KIB
        return replace(row, simd_subgroups=16, wgp_shared_bytes=128 * KIB, **register_file)
    return replace(
        row,
        subgroup_size=64,
        vector_lanes=64,
        simd_subgroups=8,
        flushes_subnormals=name == "gfx90a",
    )


_CDNA = (MmaVariant("mfma16", "mfma_f32_16x16x16"), MmaVariant("mfma32", "mfma_f32_32x32x8"))
_CDNA4 = (MmaVariant("mfma16", "mfma_f32_16x16x32"), MmaVariant("mfma32", "mfma_f32_32x32x16"))
_RDNA3 = (MmaVariant("wmma", "wmma_rdna3_f32_16x16x16"),)
_RDNA4 = (MmaVariant("wmma", "wmma_rdna4_f32_16x16x16"),)

# Compute units, shared KiB, L2 MiB, memory GB/s, matrix multiply-adds per unit and clock.
_ROWS = (
    _create_nvidia_target(75, 40, 64, 4, 320, 0),  # T4
    _create_nvidia_target(80, 108, 163, 40, 2039, 1024),  # A100
    _create_nvidia_target(86, 82, 99, 6, 936, 256),  # RTX 3090
    _create_nvidia_target(89, 128, 99, 72, 1008, 256),  # RTX 4090
    _create_nvidia_target(90, 132, 227, 50, 3350, 2048),  # H100 SXM
    _create_nvidia_target(
        100, 148, 227, 126, 8000, 2048
    ),  # B200, taken to run mma.sync as the H100 does
    _create_nvidia_target(120, 170, 99, 96, 1792, 256),  # RTX 5090
    _create_amd_target("gfx90a", _CDNA, 110, 64, 8, 1638, 512),  # One die of an MI250X
    _create_amd_target("gfx942", _CDNA, 304, 64, 32, 5300, 1024),  # MI300X
    _create_amd_target("gfx950", _CDNA4, 256, 160, 32, 8000, 2048),  # MI355X
    _create_amd_target("gfx1030", (MmaVariant("wmma", None),), 40, 64, 4, 512, 0),  # RX 6900 XT
    _create_amd_target("gfx1100", _RDNA3, 48, 64, 6, 960, 512),  # RX 7900 XTX
    _create_amd_target("gfx1151", _RDNA3, 20, 64, 2, 256, 512),  # Ryzen AI Max+ 395
    _create_amd_target("gfx1201", _RDNA4, 32, 64, 8, 640, 1024),  # RX 9070 XT
)
TARGETS = {row.name: row for row in _ROWS}

# Chips with the instructions of another's row, and the fields in which they differ from it.
_ARCH_ALIASES = {
    alias.name: alias
    for alias in (
        replace(TARGETS["sm_86"], name="sm_87"),
        replace(TARGETS["sm_100"], name="sm_103"),
        # Jetson Thor is sm_101 under CUDA 12, and sm_110 from CUDA 13.
        replace(TARGETS["sm_100"], name="sm_101", simd_subgroups=12, memory_gb_per_s=273),
        replace(TARGETS["sm_100"], name="sm_110", simd_subgroups=12, memory_gb_per_s=273),
        replace(TARGETS["sm_120"], name="sm_121"),
        replace(TARGETS["gfx1100"], name="gfx1101"),
        replace(TARGETS["gfx1100"], name="gfx1102", **_RDNA_512_KIB),
        # Integrated GPUs take the memory bandwidth of gfx1151, the nearest row.
        replace(TARGETS["gfx1151"], name="gfx1103", **_RDNA_512_KIB),
        replace(TARGETS["gfx1151"], name="gfx1150", **_RDNA_512_KIB),
        replace(TARGETS["gfx1151"], name="gfx1152", **_RDNA_512_KIB),
        replace(TARGETS["gfx1151"], name="gfx1153", **_RDNA_512_KIB),
        replace(TARGETS["gfx1201"], name="gfx1200"),
    )
}


def get_target_by_name(name: str) -> Target:
    check_type("target", name, str)
    if name in _ARCH_ALIASES:
        return _ARCH_ALIASES[name]
    check_choice("target", name, TARGETS)
    return TARGETS[name]


def get_device_target(device: DeviceProperties) -> Target:
    """The device's row, with what it says of itself. A chip that has no row gets plain FMA."""
    row = TARGETS.get(device.arch) or _ARCH_ALIASES.get(device.arch)
    if row is None or row.subgroup_size != device.subgroup_size:
        if not device.arch.startswith("gfx"):
            row = TARGETS["sm_75"]
        elif device.subgroup_size == 32:
            row = TARGETS["gfx1030"]
        else:
            row = replace(TARGETS["gfx90a"], mmas=(MmaVariant("mfma16", None),), simd_registers=256)
    return replace(
        row,
        name=device.arch,
        compute_units=device.compute_units,
        shared_bytes=device.shared_bytes,
        l2_bytes=device.l2_bytes,
    )
