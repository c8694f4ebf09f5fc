"""The few lines that instantiate a kernel of csrc/gpu: a Config, from tables and numbers alone."""

import zlib
from functools import lru_cache
from math import gcd

import torch

from torch_mmaops.common import get_dtype_name
from torch_mmaops.layout.gpu_tiling import TILE_K
from torch_mmaops.runtime.gpu.driver import KernelSource
from torch_mmaops.runtime.gpu.lookup_tables import format_lookup_table
from torch_mmaops.schedule.gpu.schedule import SIMDS, ConfigMember, Schedule
from torch_mmaops.schedule.gpu.targets import MmaVariant, Target
from torch_mmaops.schedule.gpu.traits import Access, KernelTraits
from torch_mmaops.weights.elements import GPU_TYPE_NAMES

HELPER_THREADS = 128  # Of the staging and reduction kernels.
DEQUANTIZE_SUBGROUPS = 4  # Each takes TILE_K of one packed tile.

# The names of csrc/gpu/mma.h.
_LANES = {"mma": "MmaLanes", "mfma16": "Mfma16Lanes", "mfma32": "Mfma32Lanes", "wmma": "WmmaLanes"}
_MMA_TYPES = {
    "mma_m16n8k16": "MmaSync",
    "mfma_f32_16x16x16": "Mfma16x16x16",
    "mfma_f32_16x16x32": "Mfma16x16x32",
    "mfma_f32_32x32x8": "Mfma32x32x8",
    "mfma_f32_32x32x16": "Mfma32x32x16",
    "wmma_rdna3_f32_16x16x16": "WmmaRdna3",
    "wmma_rdna4_f32_16x16x16": "WmmaRdna4",
}

Config = dict[str, ConfigMember]


def _format_member(name: str, value: ConfigMember) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    if isinstance(value, Access):
        return f"static constexpr Access {name} = Access::{value.value};"
    return f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _create_source(
    kernel: str, label: str, arch: str, config: Config, occupancy: int = 1, header: str = ""
) -> KernelSource:
    members = "".join(f"  {_format_member(name, value)}\n" for name, value in config.items())
    name = f"mmaops_{kernel}_{label}_{zlib.crc32(f'{members}{occupancy}'.encode()):08x}"
    text = (
        f'#include "gpu/{header or kernel}.h"\n\n'
        f"namespace mmaops::gpu {{\nstruct Config {{\n{members}}};\n}}\n\n"
        f"MMAOPS_KERNEL({name}, {config['kThreads']}, {occupancy}) {{\n"
        f"  mmaops::gpu::{kernel}<mmaops::gpu::Config>(p);\n}}\n"
    )
    return KernelSource(name, text, arch)


def _format_label(traits: KernelTraits) -> str:
    return get_dtype_name(traits.dtype) + (
        f"_{traits.encoding.element.name}" if traits.scales else ""
    )


def _format_mma(target: Target, mma: MmaVariant, traits: KernelTraits) -> str:
    if not mma.stem:
        return f"Fma<{_LANES[mma.layout]}, T>"
    core = f"{_MMA_TYPES[mma.stem]}<T>"
    if target.flushes_subnormals and traits.dtype == torch.float16:
        return f"SubnormalSafeMma<{core}, {str(not traits.scales).lower()}>"
    return core


def _create_weight_config(
    target: Target, mma: MmaVariant, traits: KernelTraits, tiles_n: int, block_k: int
) -> Config:
    encoding, span_k = traits.encoding, gcd(block_k, traits.group_size)
    config: Config = {
        "T": GPU_TYPE_NAMES[traits.dtype],
        "Mma": _format_mma(target, mma, traits),
        "Scale": "NibblePair" if encoding.has_nibble_parameters else GPU_TYPE_NAMES[traits.scales],
        "Zero": GPU_TYPE_NAMES[traits.zeros],
        "Decoder": encoding.element.gpu_decoder,
        "kHasOffsets": encoding.offset_dtype is not None,
        "kHasGlobalScale": encoding.has_global_scale,
        "kAccessB": traits.b,
        "kTilesN": tiles_n,
        "kBlockK": block_k,
        "kSpanK": span_k,
        "kSpanIsGroup": span_k == traits.group_size,
        "kRescales": False,
        "kBatched": traits.batched,
        "kIndexed": False,
        "kGated": False,
        "kConvertsE4M3": target.converts_e4m3,
        "kFlushesSubnormals": target.flushes_subnormals,
    }
    if traits.has_table_decoder:
        decoded_dtype = traits.dtype if mma.stem else torch.float32
        config["Table"] = format_lookup_table(encoding.element.lookup_table, decoded_dtype)
    return config


@lru_cache(maxsize=1024)
def create_product_source(
    target: Target,
    schedule: Schedule,
    traits: KernelTraits,
    has_remainder_k: bool,
    is_indexed: bool = False,
    is_gated: bool = False,
) -> KernelSource:
    """A kernel family's source. How k is sliced is left to the launch."""
    config: Config = {
        **_create_weight_config(target, schedule.mma, traits, schedule.tiles_n, schedule.block_k),
        "kIndexed": is_indexed,
        "kGated": is_gated,
        "kAccessA": traits.a,
        "kTilesM": schedule.tiles_m,
        "kStages": schedule.stages,
        "kAsyncCopy": schedule.async_copy,
        "kCluster": schedule.cluster,
        "kDependent": schedule.dependent,
        **schedule.get_config(traits, has_remainder_k),
    }
    occupancy = schedule.occupancy  # See MMAOPS_KERNEL in csrc/gpu/arch/arch.h.
    if target.is_amd:
        assert isinstance(config["kThreads"], int)
        occupancy = schedule.waves_per_eu or max(1, config["kThreads"] // schedule.lanes // SIMDS)
    label = f"{_format_label(traits)}_{schedule.tile[0]}x{schedule.tile[1]}"
    kernel, header = (f"indexed_{schedule.name}", "experts") if is_indexed else (schedule.name, "")
    return _create_source(
        kernel, label, target.name + schedule.arch_suffix, config, occupancy, header
    )


def create_dequantize_source(target: Target, layout: str, traits: KernelTraits) -> KernelSource:
    """`traits.dtype` is the result's."""
    config = _create_weight_config(target, MmaVariant(layout, None), traits, 1, TILE_K) | {
        "kMatrixLoads": False,
        "kScattered": traits.a is Access.GATHERED,
        "kThreads": DEQUANTIZE_SUBGROUPS * target.subgroup_size,
    }
    return _create_source("dequantize", _format_label(traits), target.name, config)


def _create_helper_source(
    kernel: str,
    target: Target,
    dtype: torch.dtype,
    dependent: bool,
    header: str = "",
    **members: ConfigMember,
) -> KernelSource:
    members |= {
        "T": GPU_TYPE_NAMES[dtype],
        "kDependent": dependent,
        "kThreads": HELPER_THREADS,
    }
    return _create_source(kernel, get_dtype_name(dtype), target.name, members, header=header)


def create_staging_source(
    target: Target, traits: KernelTraits, box_rows: int, dependent: bool
) -> KernelSource:
    access = Access.STRIDED if traits.a is Access.MN_MAJOR else traits.a
    return _create_helper_source(
        "stage_activations", target, traits.dtype, dependent, kAccessA=access, kBoxRows=box_rows
    )


def create_reduction_source(target: Target, traits: KernelTraits, dependent: bool) -> KernelSource:
    return _create_helper_source(
        "split_k_reduction",
        target,
        traits.dtype,
        dependent,
        kBatched=traits.batched,
        kCluster=False,
    )


def create_routing_source(
    kernel: str, target: Target, dtype: torch.dtype, access: Access, dependent: bool
) -> KernelSource:
    return _create_helper_source(kernel, target, dtype, dependent, "routing", kAccessA=access)
