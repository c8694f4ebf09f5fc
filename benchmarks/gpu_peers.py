"""Humming, Marlin and GemLite as contenders. Each is skipped where it is not installed.

`pip install humming-kernels gemlite vllm`: Marlin is the one that vLLM maintains. Humming and
Marlin get symmetric weights, on which they are fastest; ours have zero points.
"""

import inspect
import json
import os
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from torch_mmaops.bench import Contender, Prepared, Weight
from torch_mmaops.bench.contenders import prepare_rotation
from torch_mmaops.layout.bit_fields import pack_fields

# vLLM reports usage to its vendor by default. A benchmark should make no connection.
os.environ["VLLM_NO_USAGE_STATS"] = "1"


def pack_gptq_words(codes: Tensor) -> Tensor:
    """4-bit codes [n, k] as GPTQ's qweight [k / 8, n]: int32 words that fill from the low end."""
    return pack_fields(codes, 4).view(torch.int32).t().contiguous()


def _build_copies(weight: Weight, nbytes: int, build: Callable[[], Callable]) -> Prepared:
    return Prepared([build() for _ in range(weight.count_copies(nbytes))], nbytes)


def _describe_for_humming(weight: Weight, dtype: torch.dtype) -> tuple[dict, dict[str, Tensor]]:
    """The quantization_config and the tensors of a checkpoint that holds this weight."""
    layer, unpacked = weight.layer, weight.unpack()
    codes, scales = unpacked.values, unpacked.parameters["scales"]
    if layer.encoding == "fp8":
        config = {"quant_method": "fp8", "weight_block_size": [1, layer.group_size]}
        return config, {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}
    if layer.encoding == "mxfp4":
        tensors = {"weight": pack_fields(codes, 4), "weight_scale": scales.view(torch.uint8)}
        return {"quant_method": "mxfp4"}, tensors
    if layer.encoding == "nvfp4":
        tensors = {"weight": pack_fields(codes, 4), "weight_scale": scales}
        tensors["weight_scale_2"] = unpacked.parameters["global_scale"][0]
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors
    config = {"quant_method": "gptq", "bits": 4, "group_size": layer.group_size, "sym": True}
    return config, {"qweight": pack_gptq_words(codes), "scales": scales.t().to(dtype).contiguous()}


def _prepare_humming(dependent: bool, weight: Weight, dtype: torch.dtype) -> Prepared:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    n, k = weight.layer.n, weight.layer.k
    config, tensors = _describe_for_humming(weight, dtype)

    def build() -> Callable[[Tensor], Tensor]:
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=dtype)
        layer.to(weight.device).load_from_tensors(tensors)
        layer.transform()

        # Its `use_pdl` argument governs the kernel that quantizes inputs. The product's own switch
        # is in the tuning configuration, which is otherwise the one that Humming would choose.
        @cache
        def get_tuning_config(m: int) -> str:
            chosen = get_heuristics_config(layer.humming_config, shape_m=m)
            return json.dumps(chosen | {"use_pdl": True} if dependent else chosen)

        return lambda x: layer(x, tuning_config=get_tuning_config(len(x)))

    return _build_copies(weight, sum(tensor.nbytes for tensor in tensors.values()), build)


def _bind_known_keywords(function: Callable[..., Tensor], **keywords: Any) -> Callable[..., Tensor]:
    """vLLM's releases differ in whether they take the act-order arguments, which are empty here."""
    known = inspect.signature(function).parameters
    return partial(function, **{name: x for name, x in keywords.items() if name in known})


def _prepare_marlin(weight: Weight, dtype: torch.dtype) -> Prepared:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    n, k, group_size = weight.layer.n, weight.layer.k, weight.layer.group_size
    codes, scales, _ = weight.quantized()
    empty = codes.new_empty(0, dtype=torch.int32)
    repack = _bind_known_keywords(_custom_ops.gptq_marlin_repack, perm=empty)
    apply = _bind_known_keywords(
        marlin_utils.apply_gptq_marlin_linear,
        weight_zp=empty,
        g_idx=empty,
        g_idx_sort_indices=empty,
        is_k_full=True,
        workspace=marlin_utils.marlin_make_workspace_new(codes.device),
        wtype=scalar_types.uint4b8,
        output_size_per_partition=n,
        input_size_per_partition=k,
    )
    tiles = repack(pack_gptq_words(codes), size_k=k, size_n=n, num_bits=4)
    table = marlin_utils.marlin_permute_scales(scales.t().to(dtype).contiguous(), k, n, group_size)
    return prepare_rotation(weight, apply, tiles, table)


def _prepare_gemlite(weight: Weight, dtype: torch.dtype) -> Prepared:
    from gemlite.helper import A16Wn

    codes, scales, zeros = weight.quantized()
    scales, zeros = (table.to(dtype).view(-1, 1) for table in (scales, zeros))
    maker = A16Wn(device=weight.device, dtype=dtype)
    build = partial(maker.from_weights, codes, scales, zeros, 4, weight.layer.group_size)
    return _build_copies(weight, codes.nbytes // 2 + scales.nbytes + zeros.nbytes, build)


def create_gpu_peers(dtype: torch.dtype) -> list[Contender]:
    symmetric = {"symmetric": True}
    return [
        Contender("Humming", partial(_prepare_humming, False), [dtype], symmetric),
        Contender("Humming, dependent launch", partial(_prepare_humming, True), [dtype], symmetric),
        Contender("Marlin", _prepare_marlin, [dtype], symmetric),
        Contender("GemLite", _prepare_gemlite, [dtype]),
    ]


def get_jit_peer_names() -> list[str]:
    """The installed peers whose kernels another process can compile into their cache on disk.

    Marlin is precompiled. GemLite autotunes, which needs the GPU to itself.
    """
    return ["Humming", "Humming, dependent launch"] if find_spec("humming") else []
